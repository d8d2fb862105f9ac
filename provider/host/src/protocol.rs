//! What clients and the service say to each other.
//!
//! On a new connection the service speaks first, with a [`Greeting`]. The client then sends [`Request`]s and gets one
//! [`Reply`] for each, in order, except where noted. A client that joins becomes a *member*: it owns a block of QPNs
//! until the connection closes, and gets a second socket on which the service sends [`Event`]s.

use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use softverbs_wire::Gid;

use crate::{Block, Error, Profile, Refusal, channel, cm, election, sys};

/// Raise this with any change to the messages, the page of held ACKs or the vault.
pub(crate) const VERSION: u32 = 2;

/// How long a client waits for the service, which never blocks but may be starved of CPU or stopped.
pub(crate) const PATIENCE: Duration = Duration::from_secs(15);

/// The one message that must stay the same in every version.
#[derive(Serialize, Deserialize)]
pub struct Greeting {
    pub version: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Descriptors: the page of held ACKs, then the vault if the former seat has a socket.
    Join {
        profile: Profile,
        former: Option<Seat>,
    },
    /// Descriptors: the ring and its bell.
    Introduce {
        to: Block,
    },
    JoinGroup(Gid),
    LeaveGroup(Gid),
    GroupMembers(Gid),
    Cm(cm::Request),
    /// Has no reply.
    Answer {
        ticket: Ticket,
        answer: Vec<u8>,
    },
    /// For non-members, since the reply may never come. With `from`, only that member's fabric is in reach.
    Ask {
        from: Option<Block>,
        to: Block,
        question: Vec<u8>,
    },
    /// For non-members.
    Status,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    /// Descriptors: the socket for events, then for a new seat with a socket the vault and that socket.
    Joined(Seat),
    Introduced(Introduction),
    Members(Vec<Block>),
    Answer(Option<Vec<u8>>),
    Status(Status),
    Cm(cm::Reply),
    Done,
    Refused(Refusal),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    /// Descriptors: the ring and its bell.
    Ring {
        from: Block,
    },
    Question {
        ticket: Ticket,
        question: Vec<u8>,
    },
    GroupChanged(Gid),
    Cm(cm::Notice),
    /// The first event for a member that came back with its former seat.
    Rejoined,
}

/// What a member was given, and reclaims from a successor if the service dies.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Seat {
    pub block: Block,
    /// Its index among the sockets on port 4791.
    pub socket: Option<u16>,
}

/// How to reach the owner of a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Introduction {
    /// It has been sent the ring.
    Ring,
    /// Both ends asked for `--link udp`.
    Udp,
    /// No such process, or one in another fabric. That can change: it may be about to rejoin a restarted service.
    Nobody,
}

/// Ties an answer to its question.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ticket(pub u64);

/// The service's view of the host.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    /// The service's own pid.
    pub pid: u32,
    /// In order of block.
    pub processes: Vec<Process>,
    pub counters: Counters,
}

/// A process that has the device open.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    /// As the service sees it: 0 for a process outside its pid namespace.
    pub pid: u32,
    pub block: Block,
    pub profile: Profile,
}

/// What the service has counted since it started.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    /// Packets that arrived on port 4791 for QP1.
    pub qp1_packets: u64,
    /// Those of them that were malformed, duplicates, for no connection, or part of a flood.
    pub qp1_dropped: u64,
    /// rdma_cm ports that are bound now.
    pub cm_ports: u64,
    /// rdma_cm connections that are held now. Finished ones are remembered for a while.
    pub cm_connections: u64,
    /// Packets that were too short to have a QPN, or had one of no process that uses `--netdev`.
    pub discarded_packets: u64,
    /// ACKs sent for processes that ended while holding them back.
    pub held_acks_sent: u64,
    /// Notices dropped because a process had too many unread.
    pub notices_dropped: u64,
    /// Connections closed because they came from another user.
    pub strangers_refused: u64,
    /// Connections closed because they broke the protocol.
    pub protocol_errors: u64,
}

/// Connects to the service, if one is running, and checks its version.
pub(crate) fn connect(deadline: Instant) -> Result<Option<OwnedFd>, Error> {
    let socket = loop {
        match election::find() {
            Ok(Some(socket)) => break socket,
            Ok(None) => return Ok(None),
            Err(Errno::AGAIN) if Instant::now() < deadline => sys::pause(Duration::from_millis(1)),
            Err(Errno::AGAIN) => return Err(Error::Unresponsive),
            Err(errno) => return Err(Error::system("look for the host service")(errno)),
        }
    };
    match channel::receive::<Greeting>(socket.as_fd(), deadline)?.body.version {
        VERSION => Ok(Some(socket)),
        theirs => Err(Error::Incompatible { ours: VERSION, theirs }),
    }
}
