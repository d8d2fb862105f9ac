//! Reading and serving requests.

use std::os::fd::{AsFd, OwnedFd};

use rustix::net::RecvFlags;

use super::source::ConnectionId;
use super::{Role, Service};
use crate::channel::{self, Fds, Message};
use crate::protocol::{Counters, Event, Introduction, Reply, Request, Status, Ticket};
use crate::{Block, Error, LinkChoice, Refusal};

impl Service {
    /// Takes one request, so that a busy client cannot starve the others.
    pub(super) fn read_request(&mut self, id: ConnectionId) {
        let Some(connection) = self.connections.get(&id) else { return };
        let role = connection.role;
        let served = channel::try_receive(connection.replies.as_fd(), RecvFlags::empty())
            .and_then(|message| message.map_or(Ok(None), |message| self.dispatch(id, role, message)));
        match served {
            Ok(None) => {}
            Ok(Some(reply)) => self.reply(id, &reply, Vec::new()),
            Err(Error::Refused(refusal)) => self.reply(id, &Reply::Refused(refusal), Vec::new()),
            Err(error) => {
                if !matches!(error, Error::Disconnected) {
                    tracing::warn!(%error, "closing a connection");
                    self.counters.protocol_errors += 1;
                }
                self.disconnect(id);
            }
        }
    }

    /// A client that cannot be replied to is disconnected, or it would match later replies to the wrong requests.
    pub(super) fn reply(&mut self, id: ConnectionId, reply: &Reply, fds: Vec<OwnedFd>) {
        if self.connections.get_mut(&id).is_some_and(|connection| connection.replies.send(reply, fds).is_err()) {
            self.disconnect(id);
        }
    }

    /// Returns the reply, unless there is none or it comes later. Any error but a refusal ends the connection.
    fn dispatch(&mut self, id: ConnectionId, role: Role, message: Message<Request>) -> Result<Option<Reply>, Error> {
        let Message { body: request, mut fds } = message;
        Ok(match (role, request) {
            (Role::Visitor, Request::Join { profile, former }) => {
                let held_acks = expect(&mut fds)?;
                let vault = former.and_then(|seat| seat.socket).map(|_| expect(&mut fds)).transpose()?;
                self.apply(id, profile, former, held_acks, vault);
                None
            }
            (Role::Visitor, Request::Status) => Some(Reply::Status(self.status())),
            (Role::Visitor, Request::Ask { from, to, question }) => self.relay_question(id, from, to, question),
            (Role::Member(block), Request::Answer { ticket: Ticket(asker), answer }) => {
                if self.connections.get(&asker).is_some_and(|connection| connection.role == Role::Asker(block)) {
                    self.relay_answer(asker, Some(answer));
                }
                None
            }
            (Role::Member(block), Request::Introduce { to }) => {
                Some(Reply::Introduced(self.introduce(block, to, vec![expect(&mut fds)?, expect(&mut fds)?])?))
            }
            (Role::Member(block), request @ (Request::JoinGroup(group) | Request::LeaveGroup(group))) => {
                self.members.set_membership(block, group, matches!(request, Request::JoinGroup(_)));
                Some(Reply::Done)
            }
            (Role::Member(block), Request::GroupMembers(group)) => {
                Some(Reply::Members(self.members.watch_group(block, group)))
            }
            (Role::Member(block), Request::Cm(request)) => self.serve_cm(block, request).map(Reply::Cm),
            _ => return Err(Error::Malformed),
        })
    }

    fn status(&self) -> Status {
        let (cm_ports, cm_connections) = self.exchange.load();
        let counters = Counters {
            notices_dropped: self.members.events_dropped,
            cm_ports,
            cm_connections,
            ..self.counters.clone()
        };
        Status { pid: std::process::id(), processes: self.members.processes(), counters }
    }

    fn introduce(&mut self, from: Block, to: Block, ring_and_bell: Vec<OwnedFd>) -> Result<Introduction, Refusal> {
        if self.members.peer(from, to).is_none() {
            return Ok(Introduction::Nobody);
        }
        let wants_udp = |block| self.members.get(block).is_some_and(|member| member.profile.link == LinkChoice::Udp);
        if wants_udp(from) && wants_udp(to) {
            return Ok(Introduction::Udp);
        }
        self.members.notify(to, &Event::Ring { from }, ring_and_bell).map(|()| Introduction::Ring)
    }

    fn relay_question(&mut self, id: ConnectionId, from: Option<Block>, to: Block, question: Vec<u8>) -> Option<Reply> {
        let reachable = from.map_or(self.members.get(to), |from| self.members.peer(from, to)).is_some();
        if !reachable || self.members.notify(to, &Event::Question { ticket: Ticket(id), question }, Vec::new()).is_err()
        {
            return Some(Reply::Answer(None));
        }
        self.set_role(id, Role::Asker(to));
        None
    }

    pub(super) fn relay_answer(&mut self, asker: ConnectionId, answer: Option<Vec<u8>>) {
        self.set_role(asker, Role::Visitor);
        self.reply(asker, &Reply::Answer(answer), Vec::new());
    }
}

/// The request's next descriptor. If the service had no room for it, that is not the client's fault.
fn expect(fds: &mut Fds) -> Result<OwnedFd, Error> {
    fds.take().map_err(|error| match error {
        Error::System { action, errno } => Refusal::system(action)(errno).into(),
        error => error,
    })
}
