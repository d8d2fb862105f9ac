//! One end of a connection, and how its owner's commands and the events it is told change it.

use serde::{Deserialize, Serialize};
use softverbs_wire::cm::{
    CommId, Drep, Dreq, Message, Rej, RejectReason, Rep, Req, Rtu, ServiceId, SidrRep, SidrReq, SidrStatus, Subject,
};

use super::{MAX_RETRIES, RESPONSE_TIMEOUT, Route};

/// The message that starts an exchange.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Opening {
    Connect(Req),
    /// Ends with its answer, and leaves nothing to disconnect.
    Lookup(SidrReq),
}

impl Opening {
    pub fn of(message: &Message) -> Option<Opening> {
        match *message {
            Message::Req(req) => Some(Opening::Connect(req)),
            Message::SidrReq(req) => Some(Opening::Lookup(req)),
            _ => None,
        }
    }

    pub fn service(&self) -> ServiceId {
        match self {
            Opening::Connect(req) => req.service,
            Opening::Lookup(req) => req.service,
        }
    }

    pub fn private_data(&self) -> &[u8] {
        match self {
            Opening::Connect(req) => &req.private_data,
            Opening::Lookup(req) => &req.private_data,
        }
    }

    pub(super) fn sender_id(&self) -> CommId {
        match self {
            Opening::Connect(req) => req.local_id,
            Opening::Lookup(req) => req.request_id,
        }
    }

    pub(super) fn transaction(&self) -> u64 {
        match self {
            Opening::Connect(req) => req.transaction,
            Opening::Lookup(req) => req.transaction,
        }
    }

    /// Says no to it, on behalf of `local_id` (zero if there is no such connection).
    pub(super) fn refusal(&self, local_id: CommId, reason: RejectReason) -> Message {
        let (transaction, remote_id) = (self.transaction(), self.sender_id());
        match self {
            Opening::Connect(_) => {
                Rej { transaction, local_id, remote_id, subject: Subject::REQ, reason, ..Rej::default() }.into()
            }
            Opening::Lookup(_) => {
                let unheard = reason == RejectReason::INVALID_SERVICE_ID;
                let status = if unheard { SidrStatus::UNSUPPORTED } else { SidrStatus::REJECTED };
                SidrRep { transaction, request_id: remote_id, status, service: self.service(), ..SidrRep::default() }
                    .into()
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// Sent the opening.
    Active,
    Passive,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum State {
    ReqSent,
    ReqReceived,
    RepSent,
    RepReceived,
    Established,
    DreqSent,
    /// The DREP waits for the owner, because it promises that the QP has stopped.
    DreqReceived,
    Closed,
}

/// What a connection's owner asks for. IDs and transactions in these messages are filled in for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Command {
    Accept(Rep),
    /// The active side's QP is ready.
    Confirm,
    Reject(Rej),
    AnswerLookup(SidrRep),
    /// Data has arrived, which proves as much as the RTU that it overtook.
    DataArrived,
    /// Does nothing where there is nothing to disconnect.
    Disconnect,
    /// The owner leaves. The peer is rejected or disconnected, as the state requires.
    Release,
    /// The owner leaves an opening unanswered, so that the peer's next retry counts as new.
    Defer,
}

impl Command {
    /// Whether `state` has overtaken it. The peer can bring that about at any moment, as when two programs connect to
    /// each other and one withdraws the request that the other is about to reject.
    pub fn is_moot_in(&self, state: State) -> bool {
        use State::*;
        matches!(
            (self, state),
            (Command::Reject(_), Closed)
                | (Command::DataArrived, RepReceived | Established | DreqSent | DreqReceived | Closed)
        )
    }
}

/// What a connection's owner is told.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Event {
    /// To the active side, which must now confirm or reject.
    Accepted(Rep),
    /// To the passive side.
    Established,
    Rejected(Rej),
    LookupAnswered(SidrRep),
    /// The peer never answered a REQ, REP or lookup.
    Unreachable,
    Disconnected {
        timed_out: bool,
    },
    /// The old connection's packets have left the network, so its QP may be used again.
    TimeWaitOver,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("the connection {}", match .0 {
    State::ReqSent => "has had no answer yet",
    State::ReqReceived => "has yet to be accepted",
    State::RepSent => "has been accepted already",
    State::RepReceived => "has yet to be confirmed with rdma_establish",
    State::Established => "is already established",
    State::DreqSent | State::DreqReceived | State::Closed => "is over: it was rejected, abandoned or disconnected",
})]
pub struct WrongState(pub State);

/// One end of a connection. An owner that passes its commands to [`Connection::obey`] and its events to
/// [`Connection::observe`] keeps a copy from which another manager can [resume](super::Manager::resume).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Connection {
    pub id: CommId,
    pub route: Route,
    pub role: Role,
    pub state: State,
    pub opening: Opening,
    pub reply: Option<Rep>,
}

impl Connection {
    pub(super) fn active(id: CommId, route: Route, mut opening: Opening) -> Connection {
        let transaction = u64::from(id.0);
        match &mut opening {
            Opening::Connect(req) => {
                (req.transaction, req.local_id) = (transaction, id);
                (req.local_gid, req.remote_gid) = (route.local, route.remote);
                (req.local_lid, req.remote_lid) = (Req::PERMISSIVE_LID, Req::PERMISSIVE_LID);
                (req.local_response_timeout, req.remote_response_timeout) = (RESPONSE_TIMEOUT, RESPONSE_TIMEOUT);
                req.max_cm_retries = MAX_RETRIES;
            }
            Opening::Lookup(req) => (req.transaction, req.request_id) = (transaction, id),
        }
        Connection { id, route, role: Role::Active, state: State::ReqSent, opening, reply: None }
    }

    pub(super) fn passive(id: CommId, route: Route, opening: Opening) -> Connection {
        Connection { id, route, role: Role::Passive, state: State::ReqReceived, opening, reply: None }
    }

    pub fn request(&self) -> Option<&Req> {
        match &self.opening {
            Opening::Connect(req) => Some(req),
            Opening::Lookup(_) => None,
        }
    }

    pub(super) fn remote_id(&self) -> Option<CommId> {
        match self.role {
            Role::Active => self.reply.map(|rep| rep.local_id),
            Role::Passive => Some(self.opening.sender_id()),
        }
    }

    /// Whether commands and events can lead to this. A copy that comes from another process may be anything.
    pub(super) fn is_possible(&self) -> bool {
        use {Role::*, State::*};
        let is_replied = self.reply.is_some();
        let fits = match (self.role, self.state) {
            (_, Closed) => true,
            (Active, ReqSent) | (Passive, ReqReceived) => !is_replied,
            (Active, RepReceived) | (Passive, RepSent) | (_, Established | DreqSent | DreqReceived) => is_replied,
            (Active, ReqReceived | RepSent) | (Passive, ReqSent | RepReceived) => false,
        };
        fits && self.id != CommId(0) && (self.request().is_some() || !is_replied)
    }

    /// Carries out a command, and returns the message that it sends.
    pub fn obey(&mut self, command: &Command) -> Result<Option<Message>, WrongState> {
        use {Command::*, State::*};
        let connects = self.request().is_some();
        let (transaction, local_id, remote_id) = self.heading();
        let (state, message) = match (*command, self.state) {
            (Accept(rep), ReqReceived) if connects => {
                self.reply = Some(Rep { transaction, local_id, remote_id, ..rep });
                (RepSent, self.reply.map(Message::from))
            }
            (AnswerLookup(rep), ReqReceived) if !connects => {
                let service = self.opening.service();
                (Closed, Some(SidrRep { transaction, request_id: remote_id, service, ..rep }.into()))
            }
            (Confirm, RepReceived) => (Established, Some(self.rtu())),
            (DataArrived, RepSent) => (Established, None),
            (Reject(rej), ReqSent | ReqReceived | RepSent | RepReceived) if connects => (Closed, Some(self.rej(rej))),
            // The peer may be established already, with its RTU still on the way.
            (Disconnect, RepSent | Established) | (Release, Established) => (DreqSent, self.dreq()),
            (Disconnect | Release, DreqReceived) => (Closed, Some(self.drep())),
            (Release, ReqSent) => (Closed, self.surrender()),
            (Release, ReqReceived) => (Closed, Some(self.opening.refusal(local_id, RejectReason::CONSUMER))),
            (Release, RepSent | RepReceived) => {
                (Closed, Some(self.rej(Rej { reason: RejectReason::CONSUMER, ..Rej::default() })))
            }
            (Defer, ReqReceived | Closed) => (Closed, None),
            (Disconnect | Release, state) => (state, None),
            (_, state) => return Err(WrongState(state)),
        };
        self.state = state;
        Ok(message)
    }

    /// Follows an event. An owner's later commands may have overtaken it, so it never moves the state back.
    pub fn observe(&mut self, event: &Event) {
        use State::*;
        self.state = match (event, self.state) {
            (Event::Accepted(rep), ReqSent) => {
                self.reply = Some(*rep);
                RepReceived
            }
            (Event::Established, RepSent) => Established,
            (Event::Disconnected { .. }, Established) => DreqReceived,
            (Event::Disconnected { .. }, DreqSent) => Closed,
            (Event::Rejected(_) | Event::LookupAnswered(_) | Event::Unreachable, _) => Closed,
            (_, state) => state,
        };
    }

    /// The message that is repeated until the peer answers.
    pub(super) fn unanswered(&self) -> Option<Message> {
        match (self.state, self.opening) {
            (State::ReqSent, Opening::Connect(req)) => Some(req.into()),
            (State::ReqSent, Opening::Lookup(req)) => Some(req.into()),
            (State::RepSent, _) => self.reply.map(Message::from),
            (State::DreqSent, _) => self.dreq(),
            _ => None,
        }
    }

    /// The transaction and IDs that most of our messages start with.
    pub(super) fn heading(&self) -> (u64, CommId, CommId) {
        (self.opening.transaction(), self.id, self.remote_id().unwrap_or_default())
    }

    pub(super) fn rtu(&self) -> Message {
        let (transaction, local_id, remote_id) = self.heading();
        Rtu { transaction, local_id, remote_id, ..Rtu::default() }.into()
    }

    fn dreq(&self) -> Option<Message> {
        let (_, local_id, remote_id) = self.heading();
        let remote_qpn = self.terms()?.remote_qpn;
        Some(Dreq { transaction: u64::from(local_id.0), local_id, remote_id, remote_qpn, ..Dreq::default() }.into())
    }

    /// The manager gives it the transaction of the DREQ that it answers.
    fn drep(&self) -> Message {
        let (transaction, local_id, remote_id) = self.heading();
        Drep { transaction, local_id, remote_id, ..Drep::default() }.into()
    }

    fn rej(&self, rej: Rej) -> Message {
        let (transaction, local_id, remote_id) = self.heading();
        let subject = match self.state {
            State::ReqReceived => Subject::REQ,
            State::RepReceived => Subject::REP,
            _ => Subject::OTHER,
        };
        Rej { transaction, local_id, remote_id, subject, ..rej }.into()
    }

    /// Tells the peer that we stopped waiting. We may not know its ID, so it finds the connection by our GUID.
    pub(super) fn surrender(&self) -> Option<Message> {
        let guid = match self.role {
            Role::Active => self.request()?.guid,
            Role::Passive => self.reply?.guid,
        };
        let mut rej = Rej { reason: RejectReason::TIMEOUT, info_len: 8, ..Rej::default() };
        rej.info[..8].copy_from_slice(&guid.to_be_bytes());
        Some(self.rej(rej))
    }
}
