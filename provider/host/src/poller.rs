//! An epoll set that reports what is ready by the caller's own names.

use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;

use crate::sys;

/// The most that one wait reports. The rest stay ready.
const BATCH: usize = 32;

/// The name of something that is watched.
pub trait Token: Copy {
    fn encode(self) -> u64;

    /// Gets only what `encode` gave.
    fn decode(data: u64) -> Self;

    fn interest(self) -> EventFlags {
        EventFlags::IN
    }
}

/// For a set that is only waited on from outside, through its own descriptor.
impl Token for () {
    fn encode(self) -> u64 {
        0
    }

    fn decode(_: u64) {}
}

#[derive(Debug)]
pub struct Poller<T>(OwnedFd, PhantomData<T>);

impl<T: Token> Poller<T> {
    pub fn new() -> Result<Self, Errno> {
        Ok(Self(epoll::create(epoll::CreateFlags::CLOEXEC)?, PhantomData))
    }

    pub fn watch(&self, fd: impl AsFd, token: T) -> Result<(), Errno> {
        epoll::add(&self.0, fd, EventData::new_u64(token.encode()), token.interest())
    }

    /// Closing is not enough while the file is open elsewhere, as in a forked child.
    pub fn unwatch(&self, fd: impl AsFd) {
        let _ = epoll::delete(&self.0, fd);
    }

    /// Replaces `ready` with what woke it, which is nothing after a signal. The timeout is rounded up to milliseconds.
    pub fn wait(&self, timeout: Option<Duration>, ready: &mut Vec<T>) -> Result<(), Errno> {
        let millis = timeout.map_or(-1, |timeout| timeout.as_nanos().div_ceil(1_000_000).min(i32::MAX as u128) as i32);
        let mut events = [libc::epoll_event { events: 0, u64: 0 }; BATCH];
        let args = [self.0.as_raw_fd() as usize, events.as_mut_ptr() as usize, BATCH, millis as usize, 0];
        // SAFETY: the kernel fills at most `BATCH` events, and there is no signal mask. rustix leaves this call's
        // last argument unset, which valgrind would report in the user's program.
        let count = match unsafe { sys::syscall(libc::SYS_epoll_pwait, args) } {
            Err(Errno::INTR) => 0,
            count => count?,
        };
        ready.clear();
        ready.extend(events[..count].iter().map(|event| T::decode(event.u64)));
        Ok(())
    }
}

impl<T> AsFd for Poller<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
