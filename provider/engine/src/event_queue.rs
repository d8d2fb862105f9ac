//! Events behind a descriptor that behaves like the kernel's.

use std::collections::{BTreeMap, BTreeSet};
use std::io::IoSliceMut;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::{fcntl_getfl, fcntl_setfl};
use rustix::io::{self, DupFlags, ReadWriteFlags};

use crate::{Error, Result};

pub trait Event {
    /// A number for the object that it is about, with which it is purged.
    fn subject(&self) -> u64;
}

/// A semaphore eventfd with one count per event, so `poll`, `O_NONBLOCK`, signals and cancellation all work on it.
///
/// A reader first reads the descriptor, holding no lock, and then calls [`EventQueue::pop`]. If that gives nothing,
/// the event was purged in between, and the reader starts again.
#[derive(Debug)]
pub struct EventQueue<T> {
    fd: OwnedFd,
    /// By their place in the order of arrival.
    events: BTreeMap<u64, T>,
    /// Each event's subject and place, so that destroying an object does not cost a look at the others' events.
    by_subject: BTreeSet<(u64, u64)>,
}

fn semaphore() -> Result<OwnedFd> {
    eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::SEMAPHORE).map_err(Error::system("create an event descriptor"))
}

impl<T: Event> EventQueue<T> {
    pub fn new() -> Result<Self> {
        Ok(EventQueue { fd: semaphore()?, events: BTreeMap::new(), by_subject: BTreeSet::new() })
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
        let place = self.events.last_key_value().map_or(0, |(last, _)| last + 1);
        self.by_subject.insert((event.subject(), place));
        self.events.insert(place, event);
        // This fails only if the program closed the descriptor, and then nobody is waiting.
        let _ = io::write(&self.fd, &1u64.to_ne_bytes());
    }

    pub fn pop(&mut self) -> Option<T> {
        let (place, event) = self.events.pop_first()?;
        self.by_subject.remove(&(event.subject(), place));
        Some(event)
    }

    pub fn is_empty(&self) -> bool {
        self.events.is_empty()
    }

    /// Removes the unread events about `subject`, with their counts.
    pub fn purge(&mut self, subject: u64) -> Vec<T> {
        self.purge_matching(subject, |_| true)
    }

    pub fn purge_matching(&mut self, subject: u64, matches: impl Fn(&T) -> bool) -> Vec<T> {
        let about = (subject, 0)..=(subject, u64::MAX);
        let places: Vec<_> = self.by_subject.extract_if(about, |(_, place)| matches(&self.events[place])).collect();
        let purged: Vec<_> = places.iter().filter_map(|(_, place)| self.events.remove(place)).collect();
        for _ in &purged {
            // A reader may have taken the count already.
            let _ = io::preadv2(&self.fd, &mut [IoSliceMut::new(&mut [0; 8])], u64::MAX, ReadWriteFlags::NOWAIT);
        }
        purged
    }

    /// For a forked child: puts an empty semaphore of its own behind the same descriptor number.
    pub fn separate_from_parent(&mut self) -> Result<()> {
        self.events.clear();
        self.by_subject.clear();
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
