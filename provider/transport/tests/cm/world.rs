//! Two managers, a program on each, and a faulty link between them.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use softverbs_transport::Time;
use softverbs_transport::cm::{Command, Connection, Event, Link, Manager, Opening, Output, Route, State};
use softverbs_wire::cm::{CommId, Message, Rej, RejectReason, Rep, Req, SidrRep, SidrReq, carried, carrier};
use softverbs_wire::{Gid, Mtu, Packet, Psn, Qpn};

pub const CLIENT: usize = 0;
pub const SERVER: usize = 1;
const LATENCY: Duration = Duration::from_micros(50);

/// The route as the client sees it.
pub fn route() -> Route {
    let address = |host| Gid::from(IpAddr::from([10, 0, 0, host]));
    Route { link: Link::Network { ifindex: 2 }, local: address(1), remote: address(2) }
}

pub fn request(qpn: u32) -> Req {
    Req { guid: 1, qpn: Qpn::new(qpn), path_mtu: Mtu::MAX.code(), ack_timeout: 17, ..Req::default() }
}

pub fn reply(qpn: u32) -> Rep {
    Rep { guid: 2, qpn: Qpn::new(qpn), ..Rep::default() }
}

pub fn rejection() -> Rej {
    Rej { reason: RejectReason::CONSUMER, private_data: [7; 148], ..Rej::default() }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    None,
    Lose,
    /// The copy arrives this much later.
    Duplicate(Duration),
    Delay(Duration),
    /// A bit is flipped, which this seed chooses.
    Corrupt(u64),
}

/// What a program does with its end of each connection.
#[derive(Clone, Copy, Debug, Default)]
pub struct Program {
    /// How long it takes to answer a REQ, a REP or a DREQ.
    pub thinks: Duration,
    pub rejects: bool,
    /// How many requests it turns away unanswered, as when its backlog is full.
    pub defers: u8,
    /// How long after it confirms a connection its first data reaches the peer.
    pub data_after: Option<Duration>,
    /// Counted from when it is established.
    pub disconnects_after: Option<Duration>,
    /// Counted from when it has the connection.
    pub dies_after: Option<Duration>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Scenario {
    pub programs: [Program; 2],
    pub lookup: bool,
    pub no_listener: bool,
}

/// A program's view of one connection.
#[derive(Debug)]
pub struct End {
    pub copy: Connection,
    pub events: Vec<Event>,
    pub established: bool,
    pub released: bool,
}

enum Step {
    Open(u32),
    Deliver(usize, Vec<u8>),
    Obey(usize, CommId, Box<Command>),
    Restart(usize),
}

pub struct World<F> {
    scenario: Scenario,
    /// Decides the fate of the nth message.
    fault: F,
    now: Time,
    agenda: BTreeMap<(Time, usize), Step>,
    scheduled: usize,
    managers: [Manager<()>; 2],
    pub ends: [BTreeMap<CommId, End>; 2],
    pub sent: Vec<Message>,
}

impl<F: FnMut(usize) -> Fault> World<F> {
    pub fn new(scenario: Scenario, connections: u32, fault: F) -> Self {
        let mut world = World {
            scenario,
            fault,
            now: Time(0),
            agenda: BTreeMap::new(),
            scheduled: 0,
            managers: [Manager::new(u32::MAX), Manager::new(500)],
            ends: Default::default(),
            sent: Vec::new(),
        };
        (0..connections).for_each(|index| world.schedule(LATENCY * index, Step::Open(index)));
        world
    }

    /// Replaces a manager with one that knows only what the program remembers.
    pub fn restart(&mut self, side: usize, after: Duration) {
        self.schedule(after, Step::Restart(side));
    }

    /// Runs until nothing more can happen.
    pub fn run(&mut self) {
        for _ in 0..100_000 {
            let next_step = self.agenda.keys().next().map(|&(time, _)| time);
            let Some(next) = self.managers.iter().filter_map(Manager::poll_deadline).chain(next_step).min() else {
                return;
            };
            self.now = next;
            if next_step == Some(next) {
                let (_, step) = self.agenda.pop_first().unwrap();
                self.take(step);
            }
            for side in [CLIENT, SERVER] {
                self.managers[side].handle_timeout(self.now);
                while let Some(output) = self.managers[side].poll_output() {
                    self.handle(side, output);
                }
            }
        }
        panic!("the managers never fall silent");
    }

    /// Ends both programs, and checks that the managers then forget everything.
    pub fn assert_nothing_leaks(&mut self) {
        for side in [CLIENT, SERVER] {
            for id in self.ends[side].keys().copied().collect::<Vec<_>>() {
                self.command(Duration::ZERO, side, id, Command::Release);
            }
        }
        self.run();
        assert_eq!(self.managers.each_ref().map(Manager::held), [0, 0]);
    }

    fn schedule(&mut self, after: Duration, step: Step) {
        self.scheduled += 1;
        self.agenda.insert((self.now + after, self.scheduled), step);
    }

    fn command(&mut self, after: Duration, side: usize, id: CommId, command: Command) {
        self.schedule(after, Step::Obey(side, id, Box::new(command)));
    }

    fn take(&mut self, step: Step) {
        match step {
            Step::Open(index) => {
                let lookup = self.scenario.lookup.then(|| Opening::Lookup(SidrReq::default()));
                let opening = lookup.unwrap_or(Opening::Connect(request(100 + index)));
                let connection = self.managers[CLIENT].open(self.now, (), route(), opening);
                self.adopt(CLIENT, connection);
            }
            Step::Deliver(side, packet) => {
                let message = carried(&Packet::parse(&packet).unwrap()).and_then(Message::parse).unwrap();
                let route = if side == CLIENT { route() } else { route().reversed() };
                let listener = (side == SERVER && !self.scenario.no_listener).then_some(());
                let _ = self.managers[side].handle_message(self.now, route, &message, |_| listener);
            }
            Step::Obey(side, id, command) => {
                let end = self.ends[side].get_mut(&id).unwrap();
                if end.released || self.managers[side].handle_command(self.now, id, &command).is_err() {
                    return;
                }
                end.copy.obey(&command).expect("the program's copy allows what the manager allows");
                end.released = *command == Command::Release;
                if *command == Command::Confirm {
                    let server = end.copy.reply.unwrap().local_id;
                    self.establish(side, id);
                    if let Some(after) = self.scenario.programs[side].data_after {
                        self.command(after, SERVER, server, Command::DataArrived);
                    }
                }
            }
            Step::Restart(side) => {
                let mut successor = Manager::new(1000 * self.scheduled as u32);
                successor.expect_resumptions(self.now);
                for end in self.ends[side].values().filter(|end| !end.released) {
                    assert!(successor.resume(self.now, (), end.copy));
                }
                self.managers[side] = successor;
                self.scheduled += 1;
            }
        }
    }

    fn adopt(&mut self, side: usize, copy: Connection) {
        self.ends[side].insert(copy.id, End { copy, events: Vec::new(), established: false, released: false });
        if let Some(after) = self.scenario.programs[side].dies_after {
            self.command(after, side, copy.id, Command::Release);
        }
    }

    fn establish(&mut self, side: usize, id: CommId) {
        self.ends[side].get_mut(&id).unwrap().established = true;
        if let Some(after) = self.scenario.programs[side].disconnects_after {
            self.command(after, side, id, Command::Disconnect);
        }
    }

    fn handle(&mut self, side: usize, output: Output<()>) {
        let program = self.scenario.programs[side];
        let unless_rejected = |command| if program.rejects { Command::Reject(rejection()) } else { command };
        match output {
            Output::Send { message, .. } => {
                let mut packet = Some(carrier(&message.to_bytes(), Psn::default()).to_vec());
                let delays = match (self.fault)(self.sent.len()) {
                    Fault::None => vec![Duration::ZERO],
                    Fault::Lose => vec![],
                    Fault::Duplicate(later) => vec![Duration::ZERO, later],
                    Fault::Delay(later) => vec![later],
                    Fault::Corrupt(seed) => {
                        packet = crate::corruption::survivor(&mut fastrand::Rng::with_seed(seed), &packet.unwrap());
                        vec![Duration::ZERO]
                    }
                };
                self.sent.push(message);
                for (delay, packet) in delays.into_iter().zip(packet.iter().cycle()) {
                    self.schedule(LATENCY + delay, Step::Deliver(1 - side, packet.clone()));
                }
            }
            Output::Incoming { connection, .. } if program.defers > 0 => {
                self.scenario.programs[side].defers -= 1;
                self.managers[side].handle_command(self.now, connection.id, &Command::Defer).unwrap();
            }
            Output::Incoming { connection, .. } => {
                self.adopt(side, *connection);
                let answer = match connection.opening {
                    Opening::Connect(_) => unless_rejected(Command::Accept(reply(connection.id.0))),
                    Opening::Lookup(_) => Command::AnswerLookup(SidrRep { qpn: Qpn::new(9), ..SidrRep::default() }),
                };
                self.command(program.thinks, side, connection.id, answer);
            }
            Output::Event { id, event, .. } => {
                let end = self.ends[side].get_mut(&id).unwrap();
                assert!(!end.released, "{event:?} after the release");
                end.copy.observe(&event);
                end.events.push(event);
                match event {
                    Event::Accepted(_) => self.command(program.thinks, side, id, unless_rejected(Command::Confirm)),
                    Event::Established => self.establish(side, id),
                    Event::Disconnected { .. } => self.command(program.thinks, side, id, Command::Disconnect),
                    _ => {}
                }
            }
        }
    }
}

impl End {
    /// The events as words, without their contents.
    pub fn story(&self) -> String {
        let word = |event: &Event| match event {
            Event::Accepted(_) => "accepted".into(),
            Event::Established => "established".into(),
            Event::Rejected(rej) => format!("rejected({})", rej.reason.0),
            Event::LookupAnswered(rep) => format!("answered({})", rep.status.0),
            Event::Unreachable => "unreachable".into(),
            Event::Disconnected { timed_out: false } => "disconnected".into(),
            Event::Disconnected { timed_out: true } => "abandoned".into(),
            Event::TimeWaitOver => "over".into(),
        };
        self.events.iter().map(word).collect::<Vec<String>>().join(" ")
    }

    pub fn is_open(&self) -> bool {
        !self.released && self.copy.state == State::Established
    }
}
