//! Events behind a descriptor that behaves like the kernel's.

use std::collections::VecDeque;
use std::io::IoSliceMut;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::{fcntl_getfl, fcntl_setfl};
use rustix::io::{self, DupFlags, ReadWriteFlags};

use crate::{Error, Result};

/// A semaphore eventfd with one count per event, so `poll`, `O_NONBLOCK`, signals and cancellation all work on it.
///
/// A reader first reads the descriptor, holding no lock, and then calls [`EventQueue::pop`]. If that gives nothing,
/// the event was purged in between, and the reader starts again.
#[derive(Debug)]
pub struct EventQueue<T> {
    fd: OwnedFd,
    events: VecDeque<T>,
}

fn semaphore() -> Result<OwnedFd> {
    eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::SEMAPHORE).map_err(Error::system("create an event descriptor"))
}

impl<T> EventQueue<T> {
    pub fn new() -> Result<Self> {
        Ok(EventQueue { fd: semaphore()?, events: VecDeque::new() })
    }

    /// Moves the descriptor to a number in `numbers`, if one is free.
    pub fn renumber(&mut self, numbers: Range<RawFd>) {
        if let Ok(moved) = io::fcntl_dupfd_cloexec(&self.fd, numbers.start)
            && numbers.contains(&moved.as_raw_fd())
        {
            self.fd = moved;
        }
    }

    pub fn push(&mut self, event: T) {
        self.events.push_back(event);
        // This fails only if the program closed the descriptor, and then nobody is waiting.
        let _ = io::write(&self.fd, &1u64.to_ne_bytes());
    }

    pub fn pop(&mut self) -> Option<T> {
        self.events.pop_front()
    }

    pub fn is_empty(&self) -> bool {
        self.events.is_empty()
    }

    /// Removes the unread events that match, with their counts.
    pub fn purge(&mut self, matches: impl FnMut(&T) -> bool) -> Vec<T> {
        let (purged, kept): (Vec<T>, Vec<T>) = self.events.drain(..).partition(matches);
        self.events = kept.into();
        for _ in &purged {
            // A reader may have taken the count already.
            let _ = io::preadv2(&self.fd, &mut [IoSliceMut::new(&mut [0; 8])], u64::MAX, ReadWriteFlags::NOWAIT);
        }
        purged
    }

    /// For a forked child: puts an empty semaphore of its own behind the same descriptor number.
    pub fn separate_from_parent(&mut self) -> Result<()> {
        self.events.clear();
        let fresh = semaphore()?;
        fcntl_getfl(&self.fd)
            .and_then(|flags| fcntl_setfl(&fresh, flags))
            .and_then(|()| io::dup3(&fresh, &mut self.fd, DupFlags::CLOEXEC))
            .map_err(Error::system("replace an event descriptor"))
    }
}

impl<T> AsFd for EventQueue<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
