//! What a [`Session`](super::Session) and the [`Exchange`](super::Exchange) say to each other.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use softverbs_transport::cm::{Command, Connection, Event, Opening, WrongState};
use softverbs_wire::cm::{CommId, Message};
use softverbs_wire::{Envelope, Gid};

use super::{Claim, PortError};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    /// Comes first. Until then, every other request gets [`Reply::Unregistered`].
    Register {
        epoch: u32,
        capture: Option<PathBuf>,
    },
    /// Follows a rejoin. Once it succeeds, the service knows all that the session has.
    Restored,
    Claim {
        handle: u32,
        claim: Claim,
    },
    Unclaim {
        handle: u32,
    },
    Open {
        local: Gid,
        remote: Gid,
        same_host: bool,
        opening: Box<Opening>,
    },
    Resume(Box<Connection>),
    Command {
        id: CommId,
        command: Box<Command>,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Unregistered,
    Done,
    Claimed(Result<u16, PortError>),
    Opened(Box<Connection>),
    WrongState(WrongState),
    /// The process has no interface, or it has gone.
    NoNetwork,
}

/// For [`Session::handle_notice`](super::Session::handle_notice).
#[derive(Debug, Serialize, Deserialize)]
pub struct Notice {
    /// Tells a dead service's last words from its successor's first.
    pub(super) epoch: u32,
    pub(super) body: Box<Body>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Body {
    Incoming {
        listener: Option<u32>,
        connection: Box<Connection>,
    },
    Event {
        id: CommId,
        event: Box<Event>,
    },
    /// A copy, for a process that captures its packets.
    Traffic {
        envelope: Envelope,
        message: Box<Message>,
    },
}
