//! What the service waits for.

use rustix::event::epoll::EventFlags;

use crate::poller::Token;

const KIND_BITS: u32 = 3;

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

impl Token for Source {
    fn encode(self) -> u64 {
        match self {
            Self::Listener => 0,
            Self::Qp1 => 1,
            Self::Discard => 2,
            Self::Requests(id) => 3 | id << KIND_BITS,
            Self::Events(id) => 4 | id << KIND_BITS,
        }
    }

    fn decode(token: u64) -> Self {
        match token % (1 << KIND_BITS) {
            0 => Self::Listener,
            1 => Self::Qp1,
            2 => Self::Discard,
            3 => Self::Requests(token >> KIND_BITS),
            _ => Self::Events(token >> KIND_BITS),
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
