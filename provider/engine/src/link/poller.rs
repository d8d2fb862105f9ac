//! What the progress thread sleeps on.

use std::ffi::c_long;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::ptr;
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::{self, Errno};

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

impl Source {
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
}

#[derive(Debug)]
pub struct Poller {
    epoll: OwnedFd,
    kick: OwnedFd,
}

impl Poller {
    pub fn new() -> Result<Poller, Errno> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let kick = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        // Edge-triggered, so it need never be read.
        epoll::add(&epoll, &kick, EventData::new_u64(Source::Kick.encode()), EventFlags::IN | EventFlags::ET)?;
        Ok(Poller { epoll, kick })
    }

    pub fn watch(&self, fd: impl AsFd, source: Source) -> Result<(), Errno> {
        epoll::add(&self.epoll, fd, EventData::new_u64(source.encode()), EventFlags::IN)
    }

    /// Closing is not enough while a forked child has a copy of the descriptor.
    pub fn unwatch(&self, fd: impl AsFd) {
        let _ = epoll::delete(&self.epoll, fd);
    }

    pub fn kick(&self) {
        let _ = io::write(&self.kick, &1u64.to_ne_bytes());
    }

    /// Replaces `ready` with what woke it. The timeout is rounded up to milliseconds.
    pub fn wait(&self, timeout: Option<Duration>, ready: &mut Vec<Source>) -> std::io::Result<()> {
        let millis = timeout.map_or(-1, |timeout| timeout.as_micros().div_ceil(1000).min(i32::MAX as u128) as c_long);
        let mut events = [libc::epoll_event { events: 0, u64: 0 }; 32];
        let (epoll, no_mask) = (c_long::from(self.epoll.as_raw_fd()), ptr::null::<libc::sigset_t>());
        // SAFETY: the kernel fills at most the events that it is given. rustix leaves this call's last argument
        // unset, which valgrind would report in the user's program.
        let count = unsafe {
            libc::syscall(libc::SYS_epoll_pwait, epoll, events.as_mut_ptr(), events.len(), millis, no_mask, 0usize)
        };
        ready.clear();
        ready.extend(events.iter().take(count.max(0) as usize).map(|event| Source::decode(event.u64)));
        match std::io::Error::last_os_error() {
            error if count < 0 && error.kind() != std::io::ErrorKind::Interrupted => Err(error),
            _ => Ok(()),
        }
    }
}
