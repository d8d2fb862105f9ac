//! A process's ports and connections, as it sees them.

use std::collections::HashMap;
use std::path::PathBuf;

use rustix::io::Errno;
use softverbs_transport::cm::{Command, Connection, Event, Opening, WrongState};
use softverbs_wire::cm::{CommId, Message};
use softverbs_wire::{Envelope, Gid};

use super::protocol::Body;
use super::{Claim, Notice, PortError, Reply, Request};
use crate::client::Client;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Port(#[from] PortError),
    #[error(transparent)]
    WrongState(#[from] WrongState),
    #[error("the interface named by --netdev no longer exists")]
    NoNetwork,
    #[error(transparent)]
    Host(#[from] crate::Error),
}

impl Error {
    pub fn errno(&self) -> Errno {
        match self {
            Error::Port(PortError::InUse { .. }) => Errno::ADDRINUSE,
            Error::Port(PortError::Exhausted) => Errno::ADDRNOTAVAIL,
            Error::WrongState(_) => Errno::INVAL,
            Error::NoNetwork => Errno::NODEV,
            Error::Host(error) => error.errno(),
        }
    }
}

/// What a notice meant.
pub enum News {
    /// A new connection for the claim with this handle. It must in the end be released or deferred.
    Incoming {
        listener: Option<u32>,
        id: CommId,
    },
    Event {
        id: CommId,
        event: Box<Event>,
    },
    Traffic {
        envelope: Envelope,
        message: Box<Message>,
    },
}

/// Keeps a copy of each claim and connection, and hands them to any service that does not know them.
#[derive(Default)]
pub struct Session {
    capture: Option<PathBuf>,
    epoch: u32,
    claims: HashMap<u32, Claim>,
    connections: HashMap<CommId, Connection>,
    /// Ports that another process took while there was no service.
    lost: Vec<PortError>,
}

impl Session {
    /// A process with a `capture` file gets [`News::Traffic`].
    pub fn new(capture: Option<PathBuf>) -> Session {
        Session { capture, ..Session::default() }
    }

    /// Makes or replaces the claim named `handle`, and returns its port.
    pub fn claim(&mut self, client: &Client, handle: u32, claim: Claim) -> Result<u16, Error> {
        let Reply::Claimed(port) = self.call(client, &Request::Claim { handle, claim })? else {
            return Err(crate::Error::Malformed.into());
        };
        self.claims.insert(handle, Claim { port: port?, ..claim });
        Ok(port?)
    }

    pub fn unclaim(&mut self, client: &Client, handle: u32) {
        if self.claims.remove(&handle).is_some() {
            // A service that cannot be reached holds no port.
            let _ = self.call(client, &Request::Unclaim { handle });
        }
    }

    /// Sends an opening from `local` to `remote`.
    pub fn open(
        &mut self,
        client: &Client,
        (local, remote): (Gid, Gid),
        same_host: bool,
        opening: Opening,
    ) -> Result<CommId, Error> {
        let request = Request::Open { local, remote, same_host, opening: Box::new(opening) };
        let Reply::Opened(connection) = self.call(client, &request)? else {
            return Err(crate::Error::Malformed.into());
        };
        self.connections.insert(connection.id, *connection);
        Ok(connection.id)
    }

    pub fn connection(&self, id: CommId) -> Option<&Connection> {
        self.connections.get(&id)
    }

    pub fn command(&mut self, client: &Client, id: CommId, command: Command) -> Result<(), Error> {
        let reply = self.call(client, &Request::Command { id, command: Box::new(command) });
        if matches!(command, Command::Release | Command::Defer) {
            self.connections.remove(&id);
        }
        reply?;
        if let Some(copy) = self.connections.get_mut(&id) {
            copy.obey(&command)?;
        }
        Ok(())
    }

    /// `None` if the notice is out of date.
    pub fn handle_notice(&mut self, notice: Notice) -> Option<News> {
        if notice.epoch != self.epoch {
            return None;
        }
        Some(match *notice.body {
            Body::Incoming { listener, connection } => {
                self.connections.insert(connection.id, *connection);
                News::Incoming { listener, id: connection.id }
            }
            Body::Event { id, event } => {
                self.connections.get_mut(&id)?.observe(&event);
                News::Event { id, event }
            }
            Body::Traffic { envelope, message } => News::Traffic { envelope, message },
        })
    }

    /// Call this on [`crate::client::Notice::Rejoined`]. An error may name a port that could not be claimed again.
    pub fn handle_rejoin(&mut self, client: &Client) -> Result<(), Error> {
        self.call(client, &Request::Restored)?;
        std::mem::take(&mut self.lost).pop().map_or(Ok(()), |lost| Err(lost.into()))
    }

    fn call(&mut self, client: &Client, request: &Request) -> Result<Reply, Error> {
        loop {
            match client.call_cm(request)? {
                Reply::Unregistered => self.register(client)?,
                Reply::WrongState(state) => return Err(state.into()),
                Reply::NoNetwork => return Err(Error::NoNetwork),
                reply => return Ok(reply),
            }
        }
    }

    /// If this service dies too, the next call finds the session unregistered and starts again.
    fn register(&mut self, client: &Client) -> Result<(), crate::Error> {
        self.epoch += 1;
        client.call_cm(&Request::Register { epoch: self.epoch, capture: self.capture.clone() })?;
        // Connections go first, or a listener would take a repeated request for a new one.
        for connection in self.connections.values() {
            client.call_cm(&Request::Resume(Box::new(*connection)))?;
        }
        for (&handle, &claim) in &self.claims {
            if let Reply::Claimed(Err(lost)) = client.call_cm(&Request::Claim { handle, claim })? {
                self.lost.push(lost);
            }
        }
        Ok(())
    }
}
