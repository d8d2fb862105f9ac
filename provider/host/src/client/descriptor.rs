//! A descriptor that a forked child can close without taking a lock.

use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd, OwnedFd};
use std::sync::atomic::{AtomicI32, Ordering};

use crate::{Error, sys};

const CLOSED: i32 = -1;

/// Keeps its number for life, so that other threads may use it while it is being replaced.
pub(super) struct Descriptor(AtomicI32);

impl Descriptor {
    pub fn new(fd: OwnedFd) -> Self {
        Self(AtomicI32::new(fd.into_raw_fd()))
    }

    pub fn get(&self) -> Result<BorrowedFd<'_>, Error> {
        match self.0.load(Ordering::Relaxed) {
            CLOSED => Err(Error::Abandoned),
            // SAFETY: it is closed only on drop or just after a fork, when no borrower is running.
            fd => Ok(unsafe { BorrowedFd::borrow_raw(fd) }),
        }
    }

    pub fn replace(&self, with: OwnedFd) -> Result<(), Error> {
        let args = [with.as_raw_fd() as usize, self.get()?.as_raw_fd() as usize, libc::O_CLOEXEC as usize, 0, 0];
        // SAFETY: both descriptors are ours.
        unsafe { sys::syscall(libc::SYS_dup3, args) }.map(drop).map_err(Error::system("replace a file descriptor"))
    }

    pub fn close(&self) {
        let fd = self.0.swap(CLOSED, Ordering::Relaxed);
        if fd != CLOSED {
            // SAFETY: it was ours, and the swap gives it up exactly once.
            unsafe { rustix::io::close(fd) };
        }
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        self.close();
    }
}
