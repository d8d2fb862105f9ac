//! The service's epoll set.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;

use crate::sys;

/// Never reused, so an event or an answer for a closed connection finds nothing.
pub(super) type ConnectionId = u64;

/// What is ready.
#[derive(Clone, Copy)]
pub(super) enum Source {
    Listener,
    Qp1,
    Discard,
    Requests(ConnectionId),
    /// This member's event socket has room again.
    Events(ConnectionId),
}

impl Source {
    const KIND_BITS: u32 = 3;

    fn encode(self) -> u64 {
        match self {
            Self::Listener => 0,
            Self::Qp1 => 1,
            Self::Discard => 2,
            Self::Requests(id) => 3 | id << Self::KIND_BITS,
            Self::Events(id) => 4 | id << Self::KIND_BITS,
        }
    }

    fn decode(token: u64) -> Self {
        match token % (1 << Self::KIND_BITS) {
            0 => Self::Listener,
            1 => Self::Qp1,
            2 => Self::Discard,
            3 => Self::Requests(token >> Self::KIND_BITS),
            _ => Self::Events(token >> Self::KIND_BITS),
        }
    }

    fn interest(self) -> EventFlags {
        match self {
            // Edge-triggered, or a connection that cannot be accepted yet would spin the loop.
            Self::Listener => EventFlags::IN | EventFlags::ET,
            Self::Events(_) => EventFlags::OUT | EventFlags::ET,
            Self::Qp1 | Self::Discard | Self::Requests(_) => EventFlags::IN,
        }
    }
}

pub(super) struct Poller(OwnedFd);

impl Poller {
    pub fn new() -> Result<Self, Errno> {
        epoll::create(epoll::CreateFlags::CLOEXEC).map(Self)
    }

    pub fn add(&self, fd: impl AsFd, source: Source) -> Result<(), Errno> {
        epoll::add(&self.0, fd, EventData::new_u64(source.encode()), source.interest())
    }

    /// Needed only for a socket that is open elsewhere too; closing removes the others.
    pub fn remove(&self, fd: impl AsFd) {
        let _ = epoll::delete(&self.0, fd);
    }

    pub fn wait(&self, deadline: Option<Instant>) -> Result<Vec<Source>, Errno> {
        let timeout = deadline.map(|deadline| sys::timespec(deadline.saturating_duration_since(Instant::now())));
        let mut events = Vec::with_capacity(64);
        match epoll::wait(&self.0, spare_capacity(&mut events), timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR) => Ok(events.iter().map(|event| Source::decode(event.data.u64())).collect()),
            Err(errno) => Err(errno),
        }
    }
}
