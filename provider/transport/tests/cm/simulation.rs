//! Whole exchanges under faults.

use std::time::Duration;

use softverbs_transport::cm::{Event, State};

use crate::world::{CLIENT, Fault, Program, SERVER, Scenario, World};

const SOON: Option<Duration> = Some(Duration::from_millis(10));
const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// Each scenario, with what its client and its server must be told.
fn scenarios() -> Vec<(Scenario, &'static str, Option<&'static str>)> {
    let plain = Program::default();
    let pair = |client, server| Scenario { programs: [client, server], ..Scenario::default() };
    let leaves = Program { disconnects_after: SOON, ..plain };
    let rejects = Program { rejects: true, ..plain };
    let dies = Program { dies_after: Some(seconds(100)), ..plain };
    let slow = |program| Program { thinks: seconds(100), ..program };
    let (client_done, server_done) = ("accepted disconnected over", Some("established disconnected over"));
    vec![
        (pair(plain, plain), "accepted", Some("established")),
        (pair(leaves, plain), client_done, server_done),
        (pair(plain, leaves), client_done, server_done),
        (pair(leaves, leaves), client_done, server_done),
        (pair(plain, slow(leaves)), client_done, server_done),
        (pair(slow(leaves), plain), client_done, server_done),
        (pair(plain, rejects), "rejected(28)", Some("")),
        (pair(plain, slow(rejects)), "rejected(28)", Some("")),
        (pair(rejects, plain), "accepted", Some("rejected(28)")),
        (pair(dies, plain), "accepted", server_done),
        (pair(plain, dies), client_done, Some("established")),
        (pair(Program { dies_after: Some(seconds(50)), ..plain }, slow(plain)), "", Some("rejected(4)")),
        (Scenario { no_listener: true, ..pair(plain, plain) }, "rejected(8)", None),
        (Scenario { lookup: true, ..pair(plain, plain) }, "answered(0)", Some("")),
        (Scenario { lookup: true, no_listener: true, ..pair(plain, plain) }, "answered(1)", None),
    ]
}

fn stories<F>(world: &World<F>, side: usize) -> Vec<String> {
    world.ends[side].values().map(|end| end.story()).collect()
}

#[test]
fn each_message_may_be_lost_duplicated_or_delayed() {
    let delays = [Duration::ZERO, Duration::from_millis(20), seconds(2), seconds(30)];
    let faults = delays.into_iter().flat_map(|delay| [Fault::Duplicate(delay), Fault::Delay(delay)]);
    for (scenario, client, server) in scenarios() {
        let mut clean = World::new(scenario, 1, |_| Fault::None);
        clean.run();
        for victim in 0..clean.sent.len() {
            for fault in faults.clone().chain([Fault::None, Fault::Lose]) {
                let mut world = World::new(scenario, 1, |index| if index == victim { fault } else { Fault::None });
                world.run();
                let case = format!("{fault:?} on message {victim} of {scenario:?}");
                assert_eq!(stories(&world, CLIENT), [client], "{case}");
                assert_eq!(stories(&world, SERVER), Vec::from_iter(server), "{case}");
                world.assert_nothing_leaks();
            }
        }
    }
}

#[test]
fn a_successor_finishes_what_its_predecessor_began() {
    let (scenario, client, server) = scenarios()[1];
    for side in [CLIENT, SERVER] {
        for micros in (0..250).chain(10_050..10_300).step_by(25) {
            let mut world = World::new(scenario, 1, |_| Fault::None);
            world.restart(side, Duration::from_micros(micros));
            world.run();
            // Time-wait does not outlive a manager.
            let told = [CLIENT, SERVER].map(|side| stories(&world, side).concat().replace(" over", "") + " over");
            assert_eq!(told, [client, server.unwrap()], "side {side} restarted after {micros} us");
        }
    }
}

fn random_delay(rng: &mut fastrand::Rng) -> Duration {
    Duration::from_micros(1 << rng.u32(..25))
}

fn random_program(rng: &mut fastrand::Rng) -> Program {
    Program {
        thinks: random_delay(rng),
        rejects: rng.u8(..8) == 0,
        defers: rng.u8(..16).saturating_sub(12),
        data_after: rng.bool().then(|| random_delay(rng)),
        disconnects_after: rng.bool().then(|| random_delay(rng)),
        dies_after: (rng.u8(..4) == 0).then(|| random_delay(rng)),
    }
}

#[test]
fn random_programs_converge_under_random_faults() {
    crate::seeds::for_each(3000, |rng| {
        let programs = [random_program(rng), random_program(rng)];
        let scenario = Scenario { programs, lookup: rng.u8(..8) == 0, no_listener: rng.u8(..16) == 0 };
        let (mut link, percent) = (rng.fork(), rng.u8(..60));
        let mut world = World::new(scenario, rng.u32(1..4), |_| match (link.u8(..100) < percent, link.u8(..4)) {
            (false, _) => Fault::None,
            (true, 0) => Fault::Lose,
            (true, 1) => Fault::Duplicate(random_delay(&mut link)),
            (true, 2) => Fault::Corrupt(link.u64(..)),
            (true, _) => Fault::Delay(random_delay(&mut link)),
        });
        let restarts = rng.u8(..4) == 0;
        if restarts {
            world.restart(rng.usize(..2), random_delay(rng));
        }
        world.run();

        let case = format!("{:?} and {:?}", stories(&world, CLIENT), stories(&world, SERVER));
        for end in world.ends.iter().flat_map(|ends| ends.values()) {
            assert!(end.released || matches!(end.copy.state, State::Established | State::Closed), "{case}");
            let endings = end
                .events
                .iter()
                .filter(|event| !matches!(event, Event::Accepted(_) | Event::Established | Event::TimeWaitOver));
            assert!(endings.count() <= 1, "a connection ends once; {case}");
            assert!(end.established || !end.story().contains("disconnected"), "{case}");
        }
        for server in world.ends[SERVER].values().filter(|end| end.established) {
            let rep = server.copy.reply.unwrap();
            let client = &world.ends[CLIENT][&rep.remote_id];
            assert!(client.established && client.copy.reply == Some(rep), "both ends agree on the terms; {case}");
        }
        if !restarts {
            assert!(world.ends[SERVER].len() <= world.ends[CLIENT].len(), "a request is reported once; {case}");
        }
        if percent == 0 && !restarts {
            let open = world.ends.each_ref().map(|ends| ends.values().filter(|end| end.is_open()).count());
            assert_eq!(open[CLIENT], open[SERVER], "{case}");
        }
        world.assert_nothing_leaks();
    });
}
