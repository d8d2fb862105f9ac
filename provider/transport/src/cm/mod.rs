//! The connection manager: the handshakes that set up and tear down connections, and find datagram QPs.
//!
//! A [`Connection`] holds one end's state and rules. The [`Manager`] holds all connections of a port: it matches
//! messages to them, retransmits, and answers for those that do not exist.

mod connection;
mod manager;
mod reaction;
mod terms;

use std::time::Duration;

use serde::{Deserialize, Serialize};
use softverbs_wire::Gid;

pub use connection::{Command, Connection, Event, Opening, Role, State, WrongState};
pub use manager::{HALF_OPEN_LIMIT, Ignored, LINGER_LIMIT, Manager, Output};
pub use terms::Terms;

/// How long we wait for an answer, as an exponent: about a second.
const RESPONSE_TIMEOUT: u8 = 18;
/// What our MRAs ask for: about 69 seconds, which the peer grants again at each retry.
const SERVICE_TIMEOUT: u8 = 24;
const MAX_RETRIES: u8 = 15;

/// The duration that a timeout field stands for.
fn timeout(exponent: u8) -> Duration {
    Duration::from_nanos(4096 << exponent)
}

/// The caller's name for a network. Messages on one link never affect connections on another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Link {
    /// Between the processes of one fabric on this host.
    Host {
        fabric: u64,
    },
    Network {
        ifindex: u32,
    },
}

/// Where a connection's messages travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Route {
    pub link: Link,
    pub local: Gid,
    pub remote: Gid,
}

impl Route {
    /// The same route as the peer sees it.
    #[must_use]
    pub fn reversed(self) -> Route {
        Route { link: self.link, local: self.remote, remote: self.local }
    }
}
