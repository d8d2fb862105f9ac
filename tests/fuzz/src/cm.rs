//! The CM parser and the connection manager, between peers that send anything and owners that ask for anything.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use softverbs_transport::Time;
use softverbs_transport::cm::{Command, Connection, Link, Manager, Output, Role, Route, State};
use softverbs_wire::Gid;
use softverbs_wire::cm::{CommId, Message};

use crate::mad::Sketch;

type Owner = bool;

/// Connections are named by their place among those that are owned.
#[derive(Serialize, Deserialize)]
enum Step {
    Open {
        owner: Owner,
        route: u8,
        opening: Sketch,
    },
    Arrive {
        route: u8,
        message: Sketch,
        listener: Option<Owner>,
    },
    /// A message with the route and the IDs of a connection.
    ArriveFor {
        connection: u8,
        message: Sketch,
    },
    /// One of the manager's own messages comes back to it, as between two processes on a host.
    Echo {
        age: u8,
        listener: Option<Owner>,
    },
    Obey {
        connection: u8,
        command: Sketch,
    },
    /// An owner claims to have had this connection with an earlier manager.
    Resume {
        id: u8,
        route: u8,
        role: Role,
        state: State,
        opening: Sketch,
        reply: Sketch,
    },
    Wait {
        millis: u32,
    },
    Die(Owner),
    Restart,
}

/// Each conversation from its passive end and from its active end.
pub fn seeds(capture: &[u8]) -> Vec<Vec<u8>> {
    let messages = Sketch::all_in(capture);
    let from = |is_active: bool| {
        let steps = messages.iter().take(5).cloned().enumerate().map(|(index, message)| match index {
            0 if is_active => Step::Open { owner: true, route: 0, opening: message },
            0 => Step::Arrive { route: 0, message, listener: Some(true) },
            _ if is_active == index.is_multiple_of(2) => Step::Obey { connection: 0, command: message },
            _ => Step::ArriveFor { connection: 0, message },
        });
        crate::script(steps.chain([Step::Echo { age: 0, listener: Some(false) }, Step::Wait { millis: 2000 }]))
    };
    vec![from(false), from(true)]
}

struct Bench {
    manager: Manager<Owner>,
    now: Time,
    /// The owners' copies.
    owned: BTreeMap<CommId, (Owner, Connection)>,
    sent: Vec<(Route, Message)>,
}

pub fn run(input: &[u8]) {
    let mut bench = Bench { manager: Manager::new(u32::MAX), now: Time(0), owned: BTreeMap::new(), sent: Vec::new() };
    for step in crate::steps(input).take(64) {
        let (held, is_restart) = (bench.manager.held(), matches!(step, Step::Restart));
        bench.take(step);
        let sent = bench.drain();
        assert!(bench.manager.held() <= held + 1);
        assert!(is_restart || sent <= held + 2, "one step sent {sent} messages");
    }

    bench.manager.release_all(bench.now, |_| true);
    bench.owned.clear();
    let start = bench.now;
    while let Some(deadline) = bench.manager.poll_deadline() {
        bench.now = bench.now.max(deadline);
        assert!(bench.now - start < Duration::from_secs(600), "the manager never falls silent");
        bench.manager.handle_timeout(bench.now);
        bench.drain();
    }
    assert_eq!(bench.manager.held(), 0);
}

impl Bench {
    /// `None` if the step means nothing now.
    fn take(&mut self, step: Step) -> Option<()> {
        let now = self.now;
        match step {
            Step::Open { owner, route, opening } => {
                let connection = self.manager.open(now, owner, route_of(route), opening.opening()?);
                self.adopt(owner, connection);
            }
            Step::Arrive { route, message, listener } => self.arrive(route_of(route), &message.message()?, listener),
            Step::ArriveFor { connection, message } => {
                let Connection { id, route, role, reply, .. } = self.pick(connection)?;
                let sender = match role {
                    Role::Active => reply.map(|rep| rep.local_id),
                    Role::Passive => self.pick(connection)?.request().map(|req| req.local_id),
                };
                let message = Message::parse(&message.mad_between(sender.unwrap_or(CommId(7)), id)).ok()?;
                self.arrive(route, &message, Some(true));
            }
            Step::Echo { age, listener } => {
                let &(route, message) = self.sent.iter().rev().nth(age.into())?;
                self.arrive(route.reversed(), &message, listener);
            }
            Step::Obey { connection, command } => {
                let (id, command) = (self.pick(connection)?.id, command.command()?);
                let outcome = self.manager.handle_command(now, id, &command);
                assert!(outcome.is_ok() || command != Command::Release);
                outcome.ok()?;
                if matches!(command, Command::Release | Command::Defer) {
                    self.owned.remove(&id);
                } else {
                    self.owned.get_mut(&id).unwrap().1.obey(&command).expect("a copy allows what the manager allows");
                }
            }
            Step::Resume { id, route, role, state, opening, reply } => {
                let reply = if let Some(Message::Rep(rep)) = reply.message() { Some(rep) } else { None };
                let (id, route, opening) = (CommId(id.into()), route_of(route), opening.opening()?);
                let connection = Connection { id, route, role, state, opening, reply };
                self.manager.resume(now, true, connection).then(|| self.adopt(true, connection));
            }
            Step::Wait { millis } => {
                self.now = now + Duration::from_millis(millis.into());
                self.manager.handle_timeout(self.now);
                assert!(self.manager.poll_deadline().is_none_or(|deadline| deadline > self.now));
            }
            Step::Die(dead) => {
                self.manager.release_all(now, |owner| owner == dead);
                self.owned.retain(|_, (owner, _)| *owner != dead);
            }
            Step::Restart => {
                self.manager = Manager::new(0);
                self.manager.expect_resumptions(now);
                for &(owner, connection) in self.owned.values() {
                    assert!(self.manager.resume(now, owner, connection), "{connection:?}");
                }
            }
        }
        Some(())
    }

    fn arrive(&mut self, route: Route, message: &Message, listener: Option<Owner>) {
        if self.manager.handle_message(self.now, route, message, |_| listener).is_err() {
            assert_eq!(self.manager.poll_output(), None, "what is ignored has no effect");
        }
    }

    fn pick(&self, place: u8) -> Option<Connection> {
        Some(self.owned.values().nth(usize::from(place).checked_rem(self.owned.len())?)?.1)
    }

    fn adopt(&mut self, owner: Owner, connection: Connection) {
        assert!(self.owned.insert(connection.id, (owner, connection)).is_none(), "an ID was given out twice");
    }

    /// Returns how many messages were sent.
    fn drain(&mut self) -> usize {
        let before = self.sent.len();
        while let Some(output) = self.manager.poll_output() {
            match output {
                Output::Send { route, message, .. } => self.sent.push((route, message)),
                Output::Incoming { owner, connection } => self.adopt(owner, *connection),
                Output::Event { owner, id, event } => {
                    let (rightful, copy) = self.owned.get_mut(&id).expect("only an owned connection has events");
                    assert_eq!(owner, *rightful);
                    copy.observe(&event);
                }
            }
        }
        self.sent.len() - before
    }
}

fn route_of(bits: u8) -> Route {
    let link = if bits & 4 == 0 { Link::Network { ifindex: 1 } } else { Link::Host { fabric: 0 } };
    Route { link, local: Gid([bits & 1; 16]), remote: Gid([bits >> 1 & 1; 16]) }
}
