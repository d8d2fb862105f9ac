//! How a connection reacts to each message in each state.

use softverbs_wire::cm::{CommId, Drep, Message, Mra, Rej, RejectReason, Subject};

use super::{Connection, Event, SERVICE_TIMEOUT, State};

pub(super) enum Reaction {
    Answer(Message),
    Tell(Event),
    /// The DREQ of a peer whose RTU never came: it proves that the connection was established.
    EstablishThenRetry,
    /// Both ends disconnected at once.
    Crossed,
    /// Repeats the message that closed the connection, which must have been lost. Failing that, sends this.
    RepeatFarewell(Option<Message>),
    /// The peer asks for this timeout.
    Wait(u8),
    Ignore,
}

pub(super) const DISCONNECTED: Event = Event::Disconnected { timed_out: false };

impl Connection {
    /// `message` came by this connection's route, and is addressed to it.
    pub(super) fn react(&self, message: &Message) -> Reaction {
        use {Reaction::*, State::*};
        if self.request().is_none() {
            return match (message, self.state) {
                (Message::SidrRep(rep), ReqSent) => Tell(Event::LookupAnswered(*rep)),
                (Message::SidrReq(_), Closed) => RepeatFarewell(None),
                _ => Ignore,
            };
        }
        if self.remote_id().is_some_and(|remote_id| remote_id != sender(message)) {
            return orphan_answer(message).map_or(Ignore, Answer);
        }
        let stale = || Some(self.opening.refusal(self.id, RejectReason::STALE_CONNECTION));
        match (message, self.state) {
            (Message::Req(_), ReqReceived) => Answer(self.mra(Subject::REQ)),
            (Message::Req(_), RepSent) => self.unanswered().map_or(Ignore, Answer),
            (Message::Req(_), DreqSent | Closed) => RepeatFarewell(stale()),

            (Message::Rep(rep), ReqSent) => Tell(Event::Accepted(*rep)),
            (Message::Rep(_), RepReceived) => Answer(self.mra(Subject::REP)),
            (Message::Rep(_), Established | DreqSent) => Answer(self.rtu()),
            (Message::Rep(_), Closed) => RepeatFarewell(orphan_answer(message)),

            (Message::Rtu(_), RepSent) => Tell(Event::Established),
            (Message::Rtu(_), Closed) => RepeatFarewell(None),

            (Message::Mra(mra), ReqSent) if mra.subject == Subject::REQ => Wait(mra.service_timeout),
            (Message::Mra(mra), RepSent) if mra.subject == Subject::REP => Wait(mra.service_timeout),
            (Message::Mra(mra), DreqSent) if mra.subject == Subject::OTHER => Wait(mra.service_timeout),

            (Message::Rej(rej), ReqSent | ReqReceived | RepSent | RepReceived | Established) => {
                Tell(Event::Rejected(*rej))
            }
            (Message::Rej(_) | Message::Drep(_), DreqSent) => Tell(DISCONNECTED),

            (Message::Dreq(_), RepSent) => EstablishThenRetry,
            (Message::Dreq(_), Established) => Tell(DISCONNECTED),
            (Message::Dreq(_), DreqSent) => Crossed,
            (Message::Dreq(_), Closed) => orphan_answer(message).map_or(Ignore, Answer),
            _ => Ignore,
        }
    }

    fn mra(&self, subject: Subject) -> Message {
        let (transaction, local_id, remote_id) = self.heading();
        Mra { transaction, local_id, remote_id, subject, service_timeout: SERVICE_TIMEOUT, ..Mra::default() }.into()
    }
}

/// The answer to a message for a connection that does not exist, or no longer does.
pub(super) fn orphan_answer(message: &Message) -> Option<Message> {
    let (local_id, remote_id) = (addressee(message), sender(message));
    match message {
        Message::Dreq(dreq) => {
            Some(Drep { transaction: dreq.transaction, local_id, remote_id, ..Drep::default() }.into())
        }
        Message::Rep(rep) => {
            let (subject, reason) = (Subject::REP, RejectReason::INVALID_COMM_ID);
            Some(Rej { transaction: rep.transaction, local_id, remote_id, subject, reason, ..Rej::default() }.into())
        }
        _ => None,
    }
}

/// The sender's ID for the connection; zero if it has none.
pub(super) fn sender(message: &Message) -> CommId {
    ids(message).0
}

/// Our ID for the connection; zero if the sender does not know it.
pub(super) fn addressee(message: &Message) -> CommId {
    ids(message).1
}

fn ids(message: &Message) -> (CommId, CommId) {
    match message {
        Message::Req(req) => (req.local_id, CommId(0)),
        Message::Mra(mra) => (mra.local_id, mra.remote_id),
        Message::Rej(rej) => (rej.local_id, rej.remote_id),
        Message::Rep(rep) => (rep.local_id, rep.remote_id),
        Message::Rtu(rtu) => (rtu.local_id, rtu.remote_id),
        Message::Dreq(dreq) => (dreq.local_id, dreq.remote_id),
        Message::Drep(drep) => (drep.local_id, drep.remote_id),
        Message::SidrReq(req) => (req.request_id, CommId(0)),
        Message::SidrRep(rep) => (CommId(0), rep.request_id),
    }
}
