//! The service's side of rdma_cm: joins the connection manager to the port spaces and to the processes.

use std::collections::{HashMap, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use softverbs_transport::Time;
use softverbs_transport::cm::{Ignored, Link, Manager, Opening, Output, Route, State, WrongState};
use softverbs_wire::Envelope;
use softverbs_wire::cm::Message;

use super::ports::{Holder, Port, Ports};
use super::protocol::Body;
use super::resumption::Resumptions;
use super::{Notice, Reply, Request};
use crate::Block;

const HOP_LIMIT: u8 = 64;
/// How long a request waits for a listener that seems to be coming, and how many may. qperf and perftest tell their
/// peer to connect before they listen, and count on its being slower than they are.
const LISTENER_WAIT: Duration = Duration::from_millis(500);
const MOST_EARLY: usize = 1024;

/// The process that makes a request.
pub(crate) struct Caller<'a> {
    pub block: Block,
    pub pid: u32,
    pub fabric: Option<&'a str>,
    /// Of its `--netdev`.
    pub ifindex: Option<u32>,
}

/// What the service must send.
pub(crate) enum Delivery {
    Notice(Block, Notice),
    Network { ifindex: u32, envelope: Envelope, message: Box<Message> },
}

/// A process that has registered.
struct Subscriber {
    pid: u32,
    epoch: u32,
    capture: Option<PathBuf>,
    ifindex: Option<u32>,
    /// Where it last stopped listening.
    vacated: Option<Port>,
}

impl Subscriber {
    /// The network reaches only a process that opened that very interface.
    fn hears(&self, link: Link) -> bool {
        match link {
            Link::Host { .. } => true,
            Link::Network { ifindex } => self.ifindex == Some(ifindex),
        }
    }
}

struct Arrival {
    /// For a message from this host.
    sender: Option<Block>,
    route: Route,
    envelope: Envelope,
    message: Message,
}

/// Does no I/O: after any other call, take [`Exchange::deliveries`].
pub(crate) struct Exchange {
    origin: Instant,
    manager: Manager<Block>,
    ports: Ports,
    subscribers: HashMap<Block, Subscriber>,
    /// Requests that wait for their listener, in order of deadline.
    early: VecDeque<(Instant, Arrival)>,
    /// Whether one of those may have got its listener, or lost the hope of one.
    ports_changed: bool,
    resumptions: Resumptions,
    deliveries: Vec<Delivery>,
}

impl Exchange {
    pub fn new(seed: u32) -> Exchange {
        Exchange {
            origin: Instant::now(),
            manager: Manager::new(seed),
            ports: Ports::new(seed as u16),
            subscribers: HashMap::new(),
            early: VecDeque::new(),
            ports_changed: false,
            resumptions: Resumptions::default(),
            deliveries: Vec::new(),
        }
    }

    pub fn handle_request(&mut self, caller: &Caller, request: Request) -> Reply {
        let Caller { block, pid, ifindex, .. } = *caller;
        if let Request::Register { epoch, capture } = &request {
            self.subscribers
                .insert(block, Subscriber { pid, epoch: *epoch, capture: capture.clone(), ifindex, vacated: None });
        }
        let Some(subscriber) = self.subscribers.get_mut(&block) else { return Reply::Unregistered };
        subscriber.ifindex = ifindex;

        let (now, fabric) = (self.now(), fabric_number(caller.fabric));
        // The caller's profile decides its links, whatever a request says.
        let link = |same_host| match same_host {
            true => Some(Link::Host { fabric }),
            false => ifindex.map(|ifindex| Link::Network { ifindex }),
        };
        self.ports_changed |= matches!(request, Request::Claim { .. } | Request::Unclaim { .. });
        match request {
            Request::Register { .. } => {}
            Request::Restored => _ = self.resumptions.restoring.remove(&block),
            Request::Claim { handle, claim } => {
                let pid_of = |block| self.subscribers[&block].pid;
                return Reply::Claimed(self.ports.claim(fabric, (block, handle), claim, pid_of));
            }
            Request::Unclaim { handle } => {
                if let Some(subscriber) = self.subscribers.get_mut(&block) {
                    subscriber.vacated = self.ports.listening((block, handle)).or(subscriber.vacated);
                }
                self.ports.release((block, handle));
            }
            Request::Open { local, remote, same_host, opening } => {
                let Some(link) = link(same_host) else { return Reply::NoNetwork };
                return Reply::Opened(Box::new(self.manager.open(now, block, Route { link, local, remote }, *opening)));
            }
            Request::Resume(mut connection) => {
                let Some(link) = link(matches!(connection.route.link, Link::Host { .. })) else {
                    return Reply::NoNetwork;
                };
                connection.route.link = link;
                if !self.manager.resume(now, block, *connection) {
                    return Reply::WrongState(WrongState(connection.state));
                }
                self.resumptions.note(&connection);
            }
            Request::Command { id, .. } if self.manager.owner(id) != Some(block) => {
                return Reply::WrongState(WrongState(State::Closed));
            }
            Request::Command { id, command } => {
                return self.manager.handle_command(now, id, &command).map_or_else(Reply::WrongState, |()| Reply::Done);
            }
        }
        Reply::Done
    }

    /// Makes the network reach exactly the processes that use an interface. Call it before handling its messages.
    pub fn assign_interface(&mut self, ifindex: u32, uses: impl Fn(Block) -> bool) {
        for (&block, subscriber) in &mut self.subscribers {
            subscriber.ifindex =
                if uses(block) { Some(ifindex) } else { subscriber.ifindex.filter(|&own| own != ifindex) };
        }
    }

    /// `is_open` says whether any process speaks RoCEv2 on the interface. If none does, only the connections that
    /// such processes left behind may be heard from, and strangers get no answer.
    pub fn handle_message(
        &mut self,
        ifindex: u32,
        envelope: &Envelope,
        message: &Message,
        is_open: bool,
    ) -> Result<(), Ignored> {
        let route = Route { link: Link::Network { ifindex }, local: envelope.destination, remote: envelope.source };
        if self.manager.addressed(route, message).is_none() && !is_open {
            return Err(Ignored::NoConnection);
        }
        self.arrive(Arrival { sender: None, route, envelope: *envelope, message: *message })
    }

    /// Members of a dead service may be about to bring its ports and connections.
    pub fn expect_resumptions(&mut self) {
        self.manager.expect_resumptions(self.now());
    }

    /// A member of a dead service has rejoined.
    pub fn welcome_back(&mut self, block: Block) {
        self.resumptions.restoring.insert(block);
        self.expect_resumptions();
    }

    /// Whether [`Self::disconnect_from_the_dead`] has anything to look at.
    pub fn awaits_peers(&self) -> bool {
        !self.resumptions.is_settled()
    }

    /// Ends the resumed connections whose other end is gone. `is_absent` says who may yet rejoin.
    pub fn disconnect_from_the_dead(&mut self, is_absent: impl Fn(Block) -> bool) {
        for (route, message) in self.resumptions.review(&self.manager, is_absent) {
            self.arrive_from_this_host(None, route, envelope(route.reversed(), 0), message);
        }
    }

    /// Frees the ports of a process that has gone, and disconnects its peers.
    pub fn dismiss(&mut self, block: Block) {
        self.resumptions.restoring.remove(&block);
        if self.subscribers.remove(&block).is_some() {
            self.ports_changed = true;
            self.ports.release_all(block);
            self.manager.release_all(self.now(), |owner| owner == block);
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        let timer = self.manager.poll_deadline().map(|deadline| self.origin + Duration::from_nanos(deadline.0));
        timer.into_iter().chain(self.early.front().map(|&(deadline, _)| deadline)).min()
    }

    /// Runs the timers that are due, and passes on the messages that stay on this host.
    pub fn deliveries(&mut self) -> Vec<Delivery> {
        self.manager.handle_timeout(self.now());
        self.admit_early();
        while let Some(output) = self.manager.poll_output() {
            match output {
                Output::Send { owner, route, traffic_class, message } => {
                    self.send(owner, route, traffic_class, message)
                }
                Output::Incoming { owner, connection } => {
                    // The process turns away a request whose listener has gone since.
                    let listener = listener(&self.ports, &self.subscribers, connection.route, &connection.opening);
                    let listener = listener.filter(|&(block, _)| block == owner).map(|(_, handle)| handle);
                    self.notify(owner, Body::Incoming { listener, connection });
                }
                Output::Event { owner, id, event } => self.notify(owner, Body::Event { id, event: Box::new(event) }),
            }
        }
        std::mem::take(&mut self.deliveries)
    }

    /// How many ports are claimed, and how many connections are held.
    pub fn load(&self) -> (u64, u64) {
        (self.ports.len() as u64, self.manager.held() as u64)
    }

    fn send(&mut self, owner: Option<Block>, route: Route, traffic_class: u8, message: Message) {
        let envelope = envelope(route, traffic_class);
        self.copy(owner, None, &envelope, &message);
        match route.link {
            Link::Network { ifindex } => {
                self.deliveries.push(Delivery::Network { ifindex, envelope, message: Box::new(message) });
            }
            Link::Host { .. } => self.arrive_from_this_host(owner, route.reversed(), envelope, message),
        }
    }

    fn arrive_from_this_host(&mut self, sender: Option<Block>, route: Route, envelope: Envelope, message: Message) {
        if let Err(reason) = self.arrive(Arrival { sender, route, envelope, message }) {
            tracing::debug!(%reason, "a same-host CM message was ignored");
        }
    }

    fn arrive(&mut self, arrival: Arrival) -> Result<(), Ignored> {
        if self.early.len() < MOST_EARLY && self.is_early(&arrival) {
            self.early.push_back((Instant::now() + LISTENER_WAIT, arrival));
            return Ok(());
        }
        self.receive(&arrival)
    }

    /// Goes through all of them only when ports have changed, since a flood can keep the list full.
    fn admit_early(&mut self) {
        let now = Instant::now();
        let count = match std::mem::take(&mut self.ports_changed) {
            true => self.early.len(),
            false => self.early.partition_point(|&(deadline, _)| deadline <= now),
        };
        for _ in 0..count {
            let Some((deadline, arrival)) = self.early.pop_front() else { return };
            if now < deadline && self.is_early(&arrival) {
                self.early.push_back((deadline, arrival));
            } else if let Err(reason) = self.receive(&arrival) {
                tracing::debug!(%reason, "a request that waited for its listener was ignored");
            }
        }
    }

    /// Whether it is a new request for a port on which a process may be about to listen: it has bound the port, or
    /// it last listened on that number, in any port space.
    fn is_early(&self, &Arrival { route, ref message, .. }: &Arrival) -> bool {
        let Some(opening) = Opening::of(message) else { return false };
        let Some((fabric, space, port)) = port_of(route, &opening) else { return false };
        let mut binders = self.ports.binders((fabric, space, port), route.local);
        let has_vacated = |subscriber: &Subscriber| {
            subscriber.hears(route.link) && subscriber.vacated.is_some_and(|(f, _, p)| (f, p) == (fabric, port))
        };
        listener(&self.ports, &self.subscribers, route, &opening).is_none()
            && self.manager.addressed(route, message).is_none()
            && (binders.any(|block| self.subscribers[&block].hears(route.link))
                || self.subscribers.values().any(has_vacated))
    }

    fn receive(&mut self, &Arrival { sender, route, ref envelope, ref message }: &Arrival) -> Result<(), Ignored> {
        let now = self.now();
        let owner = |opening: &Opening| Some(listener(&self.ports, &self.subscribers, route, opening)?.0);
        let result = self.manager.handle_message(now, route, message, owner);
        let addressee = self.manager.addressed(route, message).and_then(|connection| self.manager.owner(connection.id));
        self.copy(addressee, sender, envelope, message);
        result
    }

    /// Shows a message to its owner if that captures packets, unless `seen_by` writes it to the same file.
    fn copy(&mut self, owner: Option<Block>, seen_by: Option<Block>, envelope: &Envelope, message: &Message) {
        let file = |block: Option<Block>| self.subscribers.get(&block?)?.capture.as_ref();
        if let Some(owner) = owner.filter(|_| file(owner).is_some() && file(owner) != file(seen_by)) {
            self.notify(owner, Body::Traffic { envelope: *envelope, message: Box::new(*message) });
        }
    }

    fn notify(&mut self, block: Block, body: Body) {
        if let Some(&Subscriber { epoch, .. }) = self.subscribers.get(&block) {
            self.deliveries.push(Delivery::Notice(block, Notice { epoch, body: Box::new(body) }));
        }
    }

    fn now(&self) -> Time {
        Time(0) + self.origin.elapsed()
    }
}

fn envelope(route: Route, traffic_class: u8) -> Envelope {
    let (source, destination) = (route.local, route.remote);
    Envelope { source, destination, traffic_class, hop_limit: HOP_LIMIT, ..Envelope::default() }
}

fn listener(
    ports: &Ports,
    subscribers: &HashMap<Block, Subscriber>,
    route: Route,
    opening: &Opening,
) -> Option<Holder> {
    let holder = ports.listener(port_of(route, opening)?, route.local)?;
    subscribers[&holder.0].hears(route.link).then_some(holder)
}

fn port_of(route: Route, opening: &Opening) -> Option<Port> {
    let fabric = match route.link {
        Link::Host { fabric } => fabric,
        Link::Network { .. } => fabric_number(None),
    };
    Some((fabric, opening.service().space()?, opening.service().port()))
}

fn fabric_number(name: Option<&str>) -> u64 {
    let mut hasher = DefaultHasher::new();
    name.hash(&mut hasher);
    hasher.finish()
}
