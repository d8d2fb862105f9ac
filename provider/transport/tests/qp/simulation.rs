//! Seeded random programs over a faulty network, checked against a model that runs each request once and in order.

use std::cmp::Ordering;

use fastrand::Rng;
use softverbs_transport::qp::*;
use softverbs_wire::*;

use crate::model::{Model, footprint, gather, range};
use crate::node::*;
use crate::program::{Layout, Step};
use crate::world::{Faults, World};

#[test]
fn random_programs_do_what_the_model_does() {
    crate::seeds::for_each(6000, |rng| match rng.u8(..10) {
        0..4 => check_reliable(World::new(rng, Service::Rc)),
        4 => check_reliable(with_flaw(rng, Service::Rc, |step, rng, _| step.spoil(rng))),
        5 => check_reliable(with_flaw(rng, Service::Rc, Step::trespass)),
        6 => {
            let mut world = World::new(rng, Service::Rc);
            world.lifetime = rng.usize(..80);
            check_reliable(world);
        }
        7 => check_unreliable(World::new(rng, Service::Uc)),
        8 => check_unreliable(with_flaw(rng, Service::Uc, Step::trespass)),
        _ => check_unreliable(World::new(rng, Service::Ud)),
    });
}

/// A world in which one request of node 0 is spoiled.
fn with_flaw(rng: &mut Rng, service: Service, spoil: fn(&mut Step, &mut Rng, &Layout)) -> World {
    loop {
        let mut world = World::new(rng, service);
        for _ in 0..10 {
            let step = rng.choice(&mut world.programs[0]).unwrap();
            spoil(step, rng, &world.layout);
            if step.flaw.is_some() {
                return world;
            }
        }
    }
}

/// What a node's program was told.
struct Outcome {
    /// How many of its requests succeeded.
    succeeded: usize,
    /// The status of the one after those.
    failure: Option<Status>,
    /// Its receives that succeeded.
    delivered: Vec<Completion>,
}

/// Runs the world, and checks that each request and receive ends once and in order, and that only flushes follow a
/// failure. Also returns the nodes as they were at the start.
fn run(world: &mut World) -> ([Model; 2], [Outcome; 2]) {
    let start = world.nodes.each_ref().map(|node| Model::of(&node.device));
    world.run();
    let outcomes = [0, 1].map(|side| {
        let (node, program) = (&mut world.nodes[side], &world.programs[side]);
        assert_eq!(node.qp.pending_sends(), 0, "a request of node {side} never ended");
        node.modify(Mask::STATE, Attributes { state: State::Error, ..attributes() }).unwrap();
        let (receives, sends): (Vec<Completion>, Vec<_>) =
            node.device.completions.iter().partition(|done| done.kind.is_receive());

        let first_failure = sends.iter().find(|done| done.status != Status::Success);
        let (succeeded, failure) =
            first_failure.map_or((program.len(), None), |done| (done.id as usize, Some(done.status)));
        let expected = program.iter().enumerate().filter_map(|(index, step)| {
            let status = match index.cmp(&succeeded) {
                Ordering::Less => step.flags.contains(SendFlags::SIGNALED).then_some(Status::Success)?,
                Ordering::Equal => failure?,
                Ordering::Greater => Status::Flushed,
            };
            Some((index as u64, step.work.kind(), status))
        });
        assert_eq!(
            Vec::from_iter(sends.iter().map(|done| (done.id, done.kind, done.status))),
            Vec::from_iter(expected)
        );
        assert_eq!(sends.iter().map(|done| done.slots as usize).sum::<usize>(), program.len());

        // An error leaves the receives of a shared queue to other QPs.
        let posted = Vec::from_iter(messages(&world.programs[1 - side]).map(|(id, _)| id));
        let left = if node.shares_receives { node.device.receives.len() } else { 0 };
        assert_eq!(Vec::from_iter(receives.iter().map(|done| done.id)), posted[..posted.len() - left]);
        let delivered = Vec::from_iter(receives.iter().copied().take_while(|done| done.status == Status::Success));
        assert!(receives.iter().skip(delivered.len() + 1).all(|done| done.status == Status::Flushed));
        Outcome { succeeded, failure, delivered }
    });
    (start, outcomes)
}

/// The steps that use a receive, with its id.
fn messages(program: &[Step]) -> impl Iterator<Item = (u64, &Step)> {
    (0..).zip(program).filter(|(_, step)| step.receive.is_some())
}

/// Whether a receive's completion and contents are those of `step`, sent from this memory.
fn is_delivery_of(step: &Step, source: &[u8], done: &Completion, contents: &[u8]) -> bool {
    let skipped = if done.source.is_some() { grh::LEN } else { 0 };
    let is_send = matches!(step.work, Work::Send(_));
    (done.len as usize, done.trailer) == (skipped + step.len(), step.trailer())
        && (done.kind == WorkKind::Receive, done.solicited) == (is_send, step.flags.contains(SendFlags::SOLICITED))
        && (!is_send || contents[skipped..done.len as usize] == gather(source, &step.list))
}

fn contents(world: &World, sender: usize, done: &Completion) -> Vec<u8> {
    gather(&world.nodes[1 - sender].device.memory, world.programs[sender][done.id as usize].receive.as_ref().unwrap())
}

fn assert_memory_is(world: &World, models: &[Model; 2]) {
    for (side, (node, model)) in world.nodes.iter().zip(models).enumerate() {
        let differs = || node.device.memory.iter().zip(&model.memory).position(|(real, modelled)| real != modelled);
        assert!(node.device.memory == model.memory, "byte {:?} of node {side} differs from the model", differs());
    }
}

fn check_reliable(mut world: World) {
    let (mut models, outcomes) = run(&mut world);
    for (side, outcome) in outcomes.iter().enumerate() {
        check_failure(&world, side, outcome);
        let (program, delivered) = (&world.programs[side], &outcomes[1 - side].delivered);
        let [own, peer] = models.get_disjoint_mut([side, 1 - side]).unwrap();
        // The peer never gets past a spoiled request, unless it is only the answer that has nowhere to go.
        let stops_peer = |step: &Step| match step.flaw {
            Some(Status::LocalProtection) => step.work.carries_data(),
            flaw => flaw.is_some(),
        };
        let reach = program.iter().position(stops_peer).unwrap_or(program.len());
        let count_up_to = |end: usize| messages(&program[..end]).count();
        assert!((count_up_to(outcome.succeeded)..=count_up_to(reach)).contains(&delivered.len()));
        for ((_, step), done) in messages(program).zip(delivered) {
            assert!(is_delivery_of(step, &own.memory, done, &contents(&world, side, done)), "{done:?} for {step:?}");
        }

        program[..outcome.succeeded].iter().for_each(|step| own.run(step, peer));
        // A request that failed or was flushed may have been carried out in part or in full.
        let [own_device, peer_device] = [side, 1 - side].map(|side| &world.nodes[side].device);
        for step in &program[outcome.succeeded..reach] {
            peer.concede(footprint(step).as_slice(), peer_device);
        }
        // Its buffers are undefined even if it is the spoiled one, but only those that have a good key.
        let usable = |list: &[Sge]| Vec::from_iter(list.iter().copied().filter(|sge| sge.key == KEY));
        for step in program.iter().take(reach + 1).skip(outcome.succeeded) {
            match (step.work, &step.receive) {
                (Work::Read { .. } | Work::Atomic { .. }, _) => own.concede(&usable(&step.list), own_device),
                (Work::Send(_), Some(receive)) if step.flaw != Some(Status::LocalProtection) => {
                    peer.concede(&usable(receive), peer_device);
                }
                _ => {}
            }
        }
    }
    assert_memory_is(&world, &models);
    if outcomes.iter().all(|outcome| outcome.failure.is_none()) {
        for (node, model) in world.nodes.iter().zip(models) {
            assert_eq!((&node.device.windows, node.qp.failure()), (&model.windows, None));
            assert!(node.device.events.iter().all(|event| *event == QpEvent::LastWqeReached));
        }
    }
}

/// A request fails only for a cause, and with the status for that cause.
fn check_failure(world: &World, side: usize, outcome: &Outcome) {
    let flaw_of = |side: usize| world.programs[side].iter().enumerate().find_map(|(at, step)| Some((at, step.flaw?)));
    let found = outcome.failure.map(|status| (outcome.succeeded, status));
    let is_explained = match (flaw_of(side), found) {
        (flaw, found) if flaw == found => true,
        // A peer that has failed repeats neither its NAK nor its earlier answers.
        (Some((flawed, flaw)), Some((failed, Status::RetryExceeded))) => {
            failed <= flawed && flaw != Status::LocalProtection && !world.is_perfect()
        }
        (None, Some((_, Status::RetryExceeded))) => flaw_of(1 - side).is_some() || world.lifetime != usize::MAX,
        (None, Some((_, Status::Flushed))) => {
            flaw_of(1 - side).is_some_and(|(_, flaw)| flaw != Status::LocalProtection)
        }
        _ => false,
    };
    assert!(is_explained, "node {side} had {found:?}: {:?}", world.nodes[side].qp.failure());
}

/// UC and UD deliver whole messages or none, and add no fault to those of the network.
fn check_unreliable(mut world: World) {
    let (mut models, outcomes) = run(&mut world);
    let Faults { duplication, delay, .. } = world.faults;
    for side in [0, 1] {
        assert_eq!(outcomes[side].failure, None);
        let [own, peer] = models.get_disjoint_mut([side, 1 - side]).unwrap();
        let (program, peer_device) = (&world.programs[side], &world.nodes[1 - side].device);
        let sound = || program.iter().filter(|step| step.flaw.is_none());

        let mut candidates = Vec::from_iter(sound().filter(|step| step.receive.is_some()));
        let delivered = &outcomes[1 - side].delivered;
        assert!(!world.is_perfect() || delivered.len() == candidates.len(), "lost on a perfect network");
        for done in delivered {
            let contents = contents(&world, side, done);
            let place = candidates.iter().position(|step| is_delivery_of(step, &own.memory, done, &contents));
            let place = place.expect("a message arrived that was not sent, or not so often, or not in that order");
            match (duplication, delay) {
                (0, 0) => drop(candidates.drain(..=place)),
                (0, _) => drop(candidates.remove(place)),
                _ => {}
            }
        }
        // The receive after those may hold part of a message.
        for (_, step) in messages(program).take(delivered.len() + 1) {
            peer.concede(step.receive.as_ref().unwrap(), peer_device);
        }

        for step in sound().filter(|step| matches!(step.work, Work::Write { .. })) {
            if world.is_perfect() {
                own.run(step, peer);
            } else {
                // Each packet of it may have arrived or not, in any order with those of other WRITEs.
                let place = range(footprint(step).unwrap().address, step.len());
                for (at, byte) in place.zip(gather(&own.memory, &step.list)) {
                    if peer_device.memory[at] == byte {
                        peer.memory[at] = byte;
                    }
                }
            }
        }
    }
    assert_memory_is(&world, &models);
}
