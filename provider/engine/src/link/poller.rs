//! What the progress thread sleeps on.

use std::ops::Deref;
use std::os::fd::OwnedFd;

use rustix::event::epoll::EventFlags;
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::{self, Errno};
use softverbs_host::poller::{self, Token};

/// What a descriptor is watched for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Kick,
    Notices,
    Interfaces,
    Socket,
    /// The bell of the inbound ring with this serial number.
    Inbound(u32),
    /// The bell of the ring to the block with this index.
    Outbound(u32),
}

impl Token for Source {
    fn encode(self) -> u64 {
        let (kind, number) = match self {
            Self::Kick => (0, 0),
            Self::Notices => (1, 0),
            Self::Interfaces => (2, 0),
            Self::Socket => (3, 0),
            Self::Inbound(serial) => (4, serial),
            Self::Outbound(index) => (5, index),
        };
        kind << 32 | u64::from(number)
    }

    fn decode(data: u64) -> Source {
        let number = data as u32;
        [Self::Kick, Self::Notices, Self::Interfaces, Self::Socket, Self::Inbound(number), Self::Outbound(number)]
            [(data >> 32) as usize]
    }

    /// A kick is edge-triggered, so it need never be read.
    fn interest(self) -> EventFlags {
        if self == Self::Kick { EventFlags::IN | EventFlags::ET } else { EventFlags::IN }
    }
}

/// The epoll set, with a way to end a wait on it.
#[derive(Debug)]
pub struct Poller {
    set: poller::Poller<Source>,
    kick: OwnedFd,
}

impl Poller {
    pub fn new() -> Result<Poller, Errno> {
        let (set, kick) = (poller::Poller::new()?, eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        set.watch(&kick, Source::Kick)?;
        Ok(Poller { set, kick })
    }

    pub fn kick(&self) {
        let _ = io::write(&self.kick, &1u64.to_ne_bytes());
    }
}

impl Deref for Poller {
    type Target = poller::Poller<Source>;

    fn deref(&self) -> &Self::Target {
        &self.set
    }
}
