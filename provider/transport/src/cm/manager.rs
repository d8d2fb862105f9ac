//! All connections of a port: matching messages to them, their timers, and the limits on what peers can make us hold.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use softverbs_wire::cm::{CommId, Drep, Message, Rej, RejectReason, Req};
use softverbs_wire::{Mtu, Qpn};

use super::reaction::{DISCONNECTED, Reaction, addressee, orphan_answer, sender};
use super::{
    Command, Connection, Event, Link, MAX_RETRIES, Opening, RESPONSE_TIMEOUT, Role, Route, SERVICE_TIMEOUT, State,
    WrongState, timeout,
};
use crate::Time;

/// The most incoming requests per link that are neither established nor dismissed by their owner.
pub const HALF_OPEN_LIMIT: usize = 4096;
/// The most finished connections that are remembered, in order to recognise late copies of their messages.
pub const LINGER_LIMIT: usize = 2048;
/// Longer than a peer takes to repeat its request, even after an MRA.
const LINGER: Duration = Duration::from_secs(150);
/// How long owners have to resume their connections with a new manager.
const RESUMPTION: Duration = Duration::from_secs(3);
/// A released connection repeats its DREQ this often, because the manager may not outlive the owner for long.
const ORPHAN_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Output<Owner> {
    Send {
        /// `None` if the message is not on behalf of any owner.
        owner: Option<Owner>,
        route: Route,
        traffic_class: u8,
        message: Message,
    },
    /// A new passive connection. Its owner must answer it, and in the end release it.
    Incoming {
        owner: Owner,
        connection: Box<Connection>,
    },
    Event {
        owner: Owner,
        id: CommId,
        event: Event,
    },
}

/// Why a message had no effect and got no answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Ignored {
    #[error("it names no connection")]
    NoConnection,
    #[error("it is a duplicate, or means nothing in state {0:?}")]
    Unexpected(State),
    #[error("too many connections are half open")]
    Flood,
}

struct Entry<Owner> {
    connection: Connection,
    /// `None` once released.
    owner: Option<Owner>,
    /// When to repeat the unanswered message; once closed, when time-wait or lingering ends.
    deadline: Option<Time>,
    retries_left: u8,
    /// When the state last changed.
    since: Time,
    /// The REJ or lookup answer with which we closed.
    farewell: Option<Box<Message>>,
    dreq_transaction: Option<u64>,
    half_open: bool,
}

/// A QP at the far end of a route. It can be in one connection only.
type RemoteQp = (Route, u64, Qpn);

/// The connection manager of a port. `Owner` is whatever the caller needs to deliver a connection's events.
///
/// After any call that takes the time, drain [`Manager::poll_output`], and call [`Manager::handle_timeout`] when
/// [`Manager::poll_deadline`] has come.
pub struct Manager<Owner> {
    /// Trees throughout: under endless churn a hash table doubles even though its population is bounded.
    entries: BTreeMap<CommId, Entry<Owner>>,
    /// Passive connections by the peer's ID, for messages that do not carry ours.
    openings: BTreeMap<(Route, CommId), CommId>,
    remote_qps: BTreeMap<RemoteQp, CommId>,
    deadlines: BTreeSet<(Time, CommId)>,
    /// Closed and released, oldest first.
    lingering: BTreeSet<(Time, CommId)>,
    half_open: BTreeMap<Link, usize>,
    outputs: VecDeque<Output<Owner>>,
    last_id: u32,
    /// Until then, what seems not to exist may yet be resumed, so it gets no answer.
    resuming_until: Time,
}

impl<Owner: Copy> Manager<Owner> {
    /// IDs count up from `first_id`. Make it random, so that a successor's differ from its predecessor's.
    pub fn new(first_id: u32) -> Self {
        Manager {
            entries: BTreeMap::new(),
            openings: BTreeMap::new(),
            remote_qps: BTreeMap::new(),
            deadlines: BTreeSet::new(),
            lingering: BTreeSet::new(),
            half_open: BTreeMap::new(),
            outputs: VecDeque::new(),
            last_id: first_id.wrapping_sub(1),
            resuming_until: Time(0),
        }
    }

    /// Sends an opening, after filling in its IDs, GIDs and CM timeouts.
    pub fn open(&mut self, now: Time, owner: Owner, route: Route, opening: Opening) -> Connection {
        let connection = Connection::active(self.fresh_id(), route, opening);
        self.resume(now, owner, connection);
        connection
    }

    /// Call this when owners start to arrive from a manager that died.
    pub fn expect_resumptions(&mut self, now: Time) {
        self.resuming_until = now + RESUMPTION;
    }

    /// Takes over a connection from its owner's copy. Returns false if its ID is taken or it makes no sense.
    pub fn resume(&mut self, now: Time, owner: Owner, connection: Connection) -> bool {
        if self.entries.contains_key(&connection.id) || !connection.is_possible() {
            return false;
        }
        self.insert(now, owner, connection);
        self.send(connection.id, connection.unanswered());
        true
    }

    pub fn handle_command(&mut self, now: Time, id: CommId, command: &Command) -> Result<(), WrongState> {
        let entry = self.entries.get_mut(&id).filter(|entry| entry.owner.is_some());
        let entry = entry.ok_or(WrongState(State::Closed))?;
        let before = entry.connection.state;
        let mut message = entry.connection.obey(command)?;
        match (&mut message, entry.dreq_transaction) {
            (Some(Message::Drep(Drep { transaction, .. })), Some(asked)) => *transaction = asked,
            (Some(farewell @ (Message::Rej(_) | Message::SidrRep(_))), _) => entry.farewell = Some(Box::new(*farewell)),
            _ => {}
        }
        let changed = entry.connection.state != before;
        self.send(id, message);
        let leaves = matches!(command, Command::Release | Command::Defer);
        if leaves {
            self.entry(id).owner = None;
        }
        if leaves || changed {
            self.settle(now, id, before);
        }
        match command {
            Command::Accept(_) => {}
            Command::Defer => self.remove(id),
            Command::DataArrived => self.tell(now, id, Event::Established),
            _ => self.end_half_open(id),
        }
        Ok(())
    }

    /// Releases every connection whose owner has gone.
    pub fn release_all(&mut self, now: Time, gone: impl Fn(Owner) -> bool) {
        let orphans = self.entries.iter().filter(|(_, entry)| entry.owner.is_some_and(&gone));
        for id in orphans.map(|(&id, _)| id).collect::<BTreeSet<_>>() {
            self.handle_command(now, id, &Command::Release).expect("any state can be released");
        }
    }

    /// `listener` is asked who owns a new request, and gives `None` if nobody listens.
    pub fn handle_message(
        &mut self,
        now: Time,
        route: Route,
        message: &Message,
        listener: impl FnOnce(&Opening) -> Option<Owner>,
    ) -> Result<(), Ignored> {
        match (self.addressed(route, message), Opening::of(message)) {
            (Some(known), None) => self.react(now, known.id, message),
            (Some(known), Some(opening)) if known.opening == opening => self.react(now, known.id, message),
            (_, Some(opening)) => self.admit(now, route, opening, listener),
            (None, None) => self.answer_for_absent(now, route, orphan_answer(message)),
        }
    }

    pub fn handle_timeout(&mut self, now: Time) {
        while let Some(&(_, id)) = self.lingering.first().filter(|&&(end, _)| end <= now) {
            self.remove(id);
        }
        while let Some(&(_, id)) = self.deadlines.first().filter(|&&(deadline, _)| deadline <= now) {
            self.expire(now, id);
        }
    }

    pub fn poll_deadline(&self) -> Option<Time> {
        self.deadlines.first().into_iter().chain(self.lingering.first()).map(|&(deadline, _)| deadline).min()
    }

    pub fn poll_output(&mut self) -> Option<Output<Owner>> {
        self.outputs.pop_front()
    }

    /// The connection that a message is for.
    pub fn addressed(&self, route: Route, message: &Message) -> Option<&Connection> {
        let id = match addressee(message) {
            CommId(0) => *self.openings.get(&(route, sender(message)))?,
            id => id,
        };
        self.entries.get(&id).map(|entry| &entry.connection).filter(|connection| connection.route == route)
    }

    pub fn owner(&self, id: CommId) -> Option<Owner> {
        self.entries.get(&id)?.owner
    }

    /// How many connections are held, lingering ones included.
    pub fn held(&self) -> usize {
        self.entries.len()
    }

    fn admit(
        &mut self,
        now: Time,
        route: Route,
        opening: Opening,
        listener: impl FnOnce(&Opening) -> Option<Owner>,
    ) -> Result<(), Ignored> {
        let refusal = |reason| opening.refusal(CommId(0), reason);
        let Some(owner) = listener(&opening) else {
            return self.answer_for_absent(now, route, Some(refusal(RejectReason::INVALID_SERVICE_ID)));
        };
        let objection = match &opening {
            Opening::Lookup(_) => None,
            Opening::Connect(req) if !matches!(req.transport, Req::RC | Req::UC) => {
                Some(RejectReason::INVALID_TRANSPORT)
            }
            Opening::Connect(req) if Mtu::from_code(req.path_mtu.into()).is_none() => Some(RejectReason::INVALID_MTU),
            Opening::Connect(req) => {
                self.evict_stale(now, (route, req.guid, req.qpn)).then_some(RejectReason::STALE_CONNECTION)
            }
        };
        if let Some(reason) = objection {
            self.answer(route, refusal(reason));
            return Ok(());
        }
        if self.half_open.get(&route.link).is_some_and(|&count| count >= HALF_OPEN_LIMIT) {
            return Err(Ignored::Flood);
        }
        let connection = Connection::passive(self.fresh_id(), route, opening);
        self.insert(now, owner, connection);
        self.outputs.push_back(Output::Incoming { owner, connection: Box::new(connection) });
        Ok(())
    }

    /// For a listener or a connection that does not exist.
    fn answer_for_absent(&mut self, now: Time, route: Route, answer: Option<Message>) -> Result<(), Ignored> {
        self.answer(route, answer.filter(|_| now >= self.resuming_until).ok_or(Ignored::NoConnection)?);
        Ok(())
    }

    fn answer(&mut self, route: Route, message: Message) {
        self.outputs.push_back(Output::Send { owner: None, route, traffic_class: 0, message });
    }

    /// A peer that offers a QP which is already connected has forgotten that connection, so it is torn down.
    fn evict_stale(&mut self, now: Time, qp: RemoteQp) -> bool {
        let Some(&id) = self.remote_qps.get(&qp) else { return false };
        if self.entries[&id].connection.state == State::Established {
            self.handle_command(now, id, &Command::Disconnect).expect("an established connection has an owner");
        }
        true
    }

    fn react(&mut self, now: Time, id: CommId, message: &Message) -> Result<(), Ignored> {
        let entry = self.entry(id);
        if let Message::Dreq(dreq) = message {
            entry.dreq_transaction = Some(dreq.transaction);
        }
        let Connection { route, state, .. } = entry.connection;
        let is_fresh = now - entry.since < timeout(RESPONSE_TIMEOUT) / 2;
        match entry.connection.react(message) {
            // An MRA stops the peer's retries for long, and only those can recover a lost RTU. Our REQ told it how
            // long to wait, so a REP that comes again sooner does not mean that it is losing patience.
            Reaction::Answer(Message::Mra(_)) if state == State::RepReceived && is_fresh => {
                return Err(Ignored::Unexpected(state));
            }
            Reaction::Answer(answer) => self.send(id, Some(answer)),
            Reaction::Tell(Event::Accepted(rep)) if self.remote_qps.contains_key(&(route, rep.guid, rep.qpn)) => {
                self.evict_stale(now, (route, rep.guid, rep.qpn));
                self.entry(id).connection.observe(&Event::Accepted(rep));
                let rej = Rej { reason: RejectReason::STALE_CONNECTION, ..Rej::default() };
                self.handle_command(now, id, &Command::Reject(rej)).expect("a REP can be rejected");
                self.tell(now, id, Event::Rejected(rej));
            }
            Reaction::Tell(event) => self.tell(now, id, event),
            Reaction::EstablishThenRetry => {
                self.tell(now, id, Event::Established);
                return self.react(now, id, message);
            }
            Reaction::Crossed => {
                self.send(id, orphan_answer(message));
                self.tell(now, id, DISCONNECTED);
            }
            Reaction::RepeatFarewell(otherwise) => {
                let farewell = self.entry(id).farewell.as_deref().copied();
                self.send(id, Some(farewell.or(otherwise).ok_or(Ignored::Unexpected(state))?));
            }
            // Nobody waits for a released connection, and its peer must not be able to keep it here for ever.
            Reaction::Wait(_) if self.owner(id).is_none() => return Err(Ignored::Unexpected(state)),
            Reaction::Wait(exponent) => {
                let wait = timeout(exponent.min(SERVICE_TIMEOUT)) + self.entry(id).retry_policy().0;
                self.set_deadline(id, Some(now + wait));
            }
            Reaction::Ignore => return Err(Ignored::Unexpected(state)),
        }
        Ok(())
    }

    fn expire(&mut self, now: Time, id: CommId) {
        self.set_deadline(id, None);
        let entry = self.entry(id);
        let connection = entry.connection;
        match connection.state {
            State::Closed => self.tell(now, id, Event::TimeWaitOver),
            _ if entry.retries_left > 0 => {
                entry.retries_left -= 1;
                let (interval, _) = entry.retry_policy();
                self.set_deadline(id, Some(now + interval));
                self.send(id, connection.unanswered());
            }
            State::DreqSent => self.tell(now, id, Event::Disconnected { timed_out: true }),
            _ => {
                entry.farewell = connection.surrender().map(Box::new);
                self.send(id, connection.surrender());
                self.tell(now, id, Event::Unreachable);
            }
        }
    }

    fn tell(&mut self, now: Time, id: CommId, event: Event) {
        let entry = self.entry(id);
        let before = entry.connection.state;
        entry.connection.observe(&event);
        let changed = entry.connection.state != before;
        if let Some(owner) = entry.owner {
            self.outputs.push_back(Output::Event { owner, id, event });
        }
        if event == Event::Established {
            self.end_half_open(id);
        }
        if changed {
            self.settle(now, id, before);
        }
    }

    fn send(&mut self, id: CommId, message: Option<Message>) {
        let Entry { connection, owner, .. } = &self.entries[&id];
        let (route, traffic_class) = (connection.route, connection.request().map_or(0, |req| req.traffic_class));
        self.outputs.extend(message.map(|message| Output::Send { owner: *owner, route, traffic_class, message }));
    }

    /// Brings the timer and the indexes in line with a connection's new state or its release.
    fn settle(&mut self, now: Time, id: CommId, before: State) {
        use State::*;
        let entry = self.entry(id);
        let (connection, released) = (entry.connection, entry.owner.is_none());
        let (interval, retries) = entry.retry_policy();
        (entry.retries_left, entry.since) = (retries, now);
        let wait = match (connection.state, connection.request()) {
            (ReqSent | RepSent | DreqSent, _) => Some(interval),
            (Closed, Some(req)) if matches!(before, DreqSent | DreqReceived) && !released => {
                Some(peer_timeout(req.ack_timeout))
            }
            _ => None,
        };
        self.set_deadline(id, wait.map(|wait| now + wait));

        if let Some(terms) = connection.terms() {
            let qp = (connection.route, terms.remote_guid, terms.remote_qpn);
            if matches!(connection.state, ReqReceived | RepSent | RepReceived | Established) {
                self.remote_qps.insert(qp, id);
            } else if self.remote_qps.get(&qp) == Some(&id) {
                self.remote_qps.remove(&qp);
            }
        }

        if connection.state == Closed && released {
            if let Some(&(_, oldest)) = self.lingering.first().filter(|_| self.lingering.len() >= LINGER_LIMIT) {
                self.remove(oldest);
            }
            self.entry(id).deadline = Some(now + LINGER);
            self.lingering.insert((now + LINGER, id));
        }
    }

    fn set_deadline(&mut self, id: CommId, deadline: Option<Time>) {
        if let Some(old) = std::mem::replace(&mut self.entry(id).deadline, deadline) {
            self.deadlines.remove(&(old, id));
            self.lingering.remove(&(old, id));
        }
        self.deadlines.extend(deadline.map(|deadline| (deadline, id)));
    }

    fn insert(&mut self, now: Time, owner: Owner, connection: Connection) {
        let Connection { id, route, role, state, opening, .. } = connection;
        let half_open = matches!(state, State::ReqReceived | State::RepSent);
        if half_open {
            *self.half_open.entry(route.link).or_default() += 1;
        }
        if role == Role::Passive {
            self.openings.insert((route, opening.sender_id()), id);
        }
        let owner = Some(owner);
        let entry = Entry {
            connection,
            owner,
            deadline: None,
            retries_left: 0,
            since: now,
            farewell: None,
            dreq_transaction: None,
            half_open,
        };
        self.entries.insert(id, entry);
        self.settle(now, id, state);
    }

    fn end_half_open(&mut self, id: CommId) {
        let entry = self.entry(id);
        if std::mem::take(&mut entry.half_open) {
            let link = entry.connection.route.link;
            if let Some(count) = self.half_open.remove(&link).filter(|&count| count > 1) {
                self.half_open.insert(link, count - 1);
            }
        }
    }

    /// Only for a closed connection.
    fn remove(&mut self, id: CommId) {
        self.end_half_open(id);
        self.set_deadline(id, None);
        let connection = &self.entries[&id].connection;
        let key = (connection.route, connection.opening.sender_id());
        if self.openings.get(&key) == Some(&id) {
            self.openings.remove(&key);
        }
        self.entries.remove(&id);
    }

    fn entry(&mut self, id: CommId) -> &mut Entry<Owner> {
        self.entries.get_mut(&id).expect("the indexes name only connections that exist")
    }

    fn fresh_id(&mut self) -> CommId {
        loop {
            self.last_id = self.last_id.wrapping_add(1);
            if self.last_id != 0 && !self.entries.contains_key(&CommId(self.last_id)) {
                return CommId(self.last_id);
            }
        }
    }
}

impl<Owner> Entry<Owner> {
    /// How long to wait for each answer, and how often to try again. The REQ decides both, for both ends.
    fn retry_policy(&self) -> (Duration, u8) {
        match (&self.owner, self.connection.role, self.connection.request()) {
            (None, ..) => (ORPHAN_INTERVAL, MAX_RETRIES),
            (_, Role::Passive, Some(req)) => (peer_timeout(req.local_response_timeout), req.max_cm_retries),
            _ => (timeout(RESPONSE_TIMEOUT), MAX_RETRIES),
        }
    }
}

/// A timeout that the peer chose, kept between 67 ms and 8.6 s.
fn peer_timeout(exponent: u8) -> Duration {
    timeout(exponent.clamp(14, 21))
}
