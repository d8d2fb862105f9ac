//! Seeded random programs over a network that loses, repeats, reorders, delays and corrupts, checked against a model
//! that runs each request once and in order.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use fastrand::Rng;
use softverbs_transport::Time;
use softverbs_transport::qp::*;
use softverbs_wire::*;

use crate::node::*;

/// A node's memory: what it sends from, what the peer works on, and then a fresh range for each receive and answer.
const SOURCE: usize = 0;
const TARGET: usize = 4096;
const FRESH: usize = 8192;
const LONGEST: usize = 5 * MTU + 1;

struct Step {
    work: Work,
    flags: SendFlags,
    list: Vec<Sge>,
    /// What the peer posts for it.
    receive: Option<Vec<Sge>>,
}

impl Step {
    fn len(&self) -> usize {
        self.list.iter().map(|sge| sge.len as usize).sum()
    }
}

fn random_len(rng: &mut Rng, most: usize) -> usize {
    let len = rng.choice([0, 1, MTU - 1, MTU, MTU + 1, 2 * MTU, rng.clone().usize(..=LONGEST)]).unwrap();
    len.min(most)
}

/// Cuts `len` bytes into up to four parts, some of them empty, each wherever `place` says.
fn random_list(rng: &mut Rng, len: usize, mut place: impl FnMut(&mut Rng, usize) -> usize) -> Vec<Sge> {
    let mut cuts: Vec<_> = (0..rng.usize(..4)).map(|_| rng.usize(..=len)).chain([0, len]).collect();
    cuts.sort_unstable();
    cuts.windows(2).map(|cut| sge(place(rng, cut[1] - cut[0]), cut[1] - cut[0])).collect()
}

/// `fresh` holds where the unused memory of this node and of its peer begins.
fn random_program(rng: &mut Rng, service: Service, fresh: [&mut usize; 2]) -> Vec<Step> {
    let allot = |next: &mut usize, len: usize| std::mem::replace(next, *next + len + 1);
    let mut has_unfenced_read = false;
    let step = |_| {
        let mut len = random_len(rng, if service == Service::Ud { MTU } else { LONGEST });
        let (at, word) = (remote(TARGET + rng.usize(..2048)), remote(TARGET + 8 * rng.usize(..4)));
        let immediate = rng.bool().then(|| rng.u32(..));
        let kinds = match service {
            Service::Rc => 11,
            Service::Uc => 4,
            Service::Ud => 2,
        };
        let work = match rng.u8(..kinds) {
            0 | 1 => Work::Send(immediate.map_or(Trailer::None, Trailer::Immediate)),
            2 | 3 => Work::Write { to: at, immediate },
            4 | 5 => Work::Read { from: at },
            6 => Work::Atomic { at: word, operation: Atomic::FetchAdd(rng.u64(..3)) },
            7 => {
                Work::Atomic { at: word, operation: Atomic::CompareSwap { compare: rng.u64(..3), swap: rng.u64(..3) } }
            }
            8 => Work::AtomicWrite { to: word, value: rng.u64(..3).to_ne_bytes() },
            9 => Work::Flush { at, len: 8, how: Feth { selectivity: 0, placement: 1 } },
            _ => rng.choice([Work::Invalidate { rkey: 1 }, Work::Send(Trailer::Invalidate(1))]).unwrap(),
        };
        let mut flags = SendFlags::from_bits_truncate(rng.u8(..)) - SendFlags::FENCE;
        flags.set(SendFlags::INLINE, len <= 600 && rng.u8(..4) == 0);
        // Only a fence keeps a later store from showing in an earlier READ.
        if has_unfenced_read && matches!(work, Work::Write { .. } | Work::Atomic { .. } | Work::AtomicWrite { .. }) {
            (flags, has_unfenced_read) = (flags | SendFlags::FENCE, false);
        }
        has_unfenced_read |= matches!(work, Work::Read { .. });
        let list = match work {
            Work::Send(_) | Work::Write { .. } => random_list(rng, len, |rng, _| SOURCE + rng.usize(..2048)),
            Work::Read { .. } => random_list(rng, len, |_, len| allot(fresh[0], len)),
            Work::Atomic { .. } => random_list(rng, 8, |_, len| allot(fresh[0], len)),
            _ => Vec::new(),
        };
        len += if service == Service::Ud { grh::LEN } else { 0 } + rng.usize(..2);
        let uses_receive = matches!(work, Work::Send(_) | Work::Write { immediate: Some(_), .. });
        Step { work, flags, list, receive: uses_receive.then(|| random_list(rng, len, |_, len| allot(fresh[1], len))) }
    };
    let mut steps: Vec<_> = (0..20).map(step).collect();
    steps[19].flags |= SendFlags::SIGNALED;
    steps
}

fn gather(memory: &[u8], list: &[Sge]) -> Vec<u8> {
    list.iter().flat_map(|sge| &memory[sge.address as usize..][..sge.len as usize]).copied().collect()
}

fn scatter(memory: &mut [u8], list: &[Sge], bytes: &[u8]) {
    let places = list.iter().flat_map(|sge| sge.address as usize..sge.address as usize + sge.len as usize);
    places.zip(bytes).for_each(|(place, byte)| memory[place] = *byte);
}

/// The model: what one request does to its own and its peer's memory.
fn run_in_model(step: &Step, own: &mut [u8], peer: &mut [u8]) {
    let range = |remote: Remote, len: usize| remote.address as usize..remote.address as usize + len;
    match step.work {
        Work::Send(_) => scatter(peer, step.receive.as_ref().unwrap(), &gather(own, &step.list)),
        Work::Write { to, .. } => peer[range(to, step.len())].copy_from_slice(&gather(own, &step.list)),
        Work::Read { from } => scatter(own, &step.list, &peer[range(from, step.len())]),
        Work::Atomic { at, operation } => {
            scatter(own, &step.list, &apply_atomic(&mut peer[range(at, 8)], operation).to_ne_bytes());
        }
        Work::AtomicWrite { to, value } => peer[range(to, 8)].copy_from_slice(&value),
        Work::Flush { .. } | Work::Bind(_) | Work::Invalidate { .. } => {}
    }
}

fn trailer(step: &Step) -> Trailer {
    match step.work {
        Work::Send(trailer) => trailer,
        Work::Write { immediate, .. } => immediate.map_or(Trailer::None, Trailer::Immediate),
        _ => Trailer::None,
    }
}

struct World {
    rng: Rng,
    nodes: [Node; 2],
    programs: [Vec<Step>; 2],
    /// In percent: loss, duplication, delay and corruption.
    faults: [u8; 4],
    /// The network goes dead after this many packets.
    lifetime: usize,
    /// By arrival time and order of sending: for which node, and the datagram.
    in_transit: BTreeMap<(Time, usize), (usize, Vec<u8>)>,
    sent: usize,
}

impl World {
    fn new(seed: u64, service: Service) -> World {
        let mut rng = Rng::with_seed(seed);
        let [mut first, mut second] = [FRESH; 2];
        let programs = [
            random_program(&mut rng, service, [&mut first, &mut second]),
            random_program(&mut rng, service, [&mut second, &mut first]),
        ];
        // Most connections cross the wrap of the PSNs.
        let psns = [(); 2].map(|()| Psn::new(0) - rng.u32(..60));
        let depth = rng.u8(1..5);
        let nodes = [0, 1].map(|side| {
            let (send_psn, receive_psn, min_rnr_timer) = (psns[side], psns[1 - side], rng.u8(1..10));
            let attributes = Attributes { send_psn, receive_psn, min_rnr_timer, ..attributes() };
            let mut node =
                Node::new(service, Attributes { max_rd_atomic: depth, max_dest_rd_atomic: depth, ..attributes });
            node.limit = rng.bool().then(|| rng.u32(1..40));
            rng.fill(&mut node.device.memory[..TARGET]);
            node.device.memory[TARGET..TARGET + 32].fill(0);
            node
        });
        let faults = [12, 6, 10, 4].map(|most| if rng.bool() { rng.u8(..=most) } else { 0 });
        World { rng, nodes, programs, faults, lifetime: usize::MAX, in_transit: BTreeMap::new(), sent: 0 }
    }

    fn carry(&mut self, to: usize, mut packet: Vec<u8>, now: Time) {
        let [loss, duplication, delay, corruption] = self.faults.map(|percent| self.rng.u8(..100) < percent);
        packet.extend([0; icrc::LEN]);
        icrc::seal(&attributes().address.envelope, 0, &mut packet);
        if corruption {
            let at = self.rng.usize(..packet.len());
            packet[at] ^= 1 << self.rng.u8(..8);
        }
        for copy in 0..=usize::from(duplication) {
            self.sent += 1;
            let lag = if delay || copy == 1 { self.rng.u64(..2000) } else { 0 };
            if !loss && self.sent <= self.lifetime {
                self.in_transit.insert((now + Duration::from_micros(10 + lag), self.sent), (to, packet.clone()));
            }
        }
    }

    /// Posts both programs bit by bit, their receives often too late, and runs until nothing is left to happen.
    fn run(&mut self, receives_come_first: bool) {
        let mut unposted = [0, 1].map(|side| (0..self.programs[side].len()).collect::<VecDeque<_>>());
        let mut unprepared = unposted.clone();
        let mut now = Time(0);
        for _ in 0..1_000_000 {
            let mut deadlines = Vec::new();
            for side in [0, 1] {
                while (receives_come_first || self.rng.bool())
                    && let Some(index) = unprepared[side].pop_front()
                {
                    if let Some(receive) = &self.programs[side][index].receive {
                        self.nodes[1 - side].post_receive(index as u64, receive);
                    }
                }
            }
            for side in [0, 1] {
                while self.rng.u8(..4) != 0
                    && let Some(index) = unposted[side].pop_front()
                {
                    let Step { work, flags, list, .. } = &self.programs[side][index];
                    self.nodes[side].post_with(*work, *flags, list, QKEY).unwrap();
                }
                let room = if self.rng.u8(..4) == 0 { self.rng.usize(..4) } else { usize::MAX };
                let node = &mut self.nodes[side];
                node.now = now;
                node.tick(LinkState::Lossy);
                let output = node.output_at_most(room);
                deadlines.extend(node.tick(LinkState::Lossy));
                if output.len() == room || !unposted[side].is_empty() || !unprepared[side].is_empty() {
                    deadlines.push(now + Duration::from_micros(20));
                }
                output.into_iter().for_each(|packet| self.carry(1 - side, packet, now));
            }

            let Some(next) = deadlines.into_iter().chain(self.in_transit.keys().next().map(|key| key.0)).min() else {
                return;
            };
            now = next;
            while let Some(entry) = self.in_transit.first_entry().filter(|entry| entry.key().0 <= now) {
                let (to, datagram) = entry.remove();
                if let Ok((packet, _)) = icrc::verify(&attributes().address.envelope, 0, &datagram) {
                    let _ = self.nodes[to].input(packet);
                }
            }
        }
        panic!("it does not end");
    }

    fn completions(&self, side: usize, receives: bool) -> impl Iterator<Item = &Completion> {
        self.nodes[side].device.completions.iter().filter(move |completion| completion.kind.is_receive() == receives)
    }

    fn memories(&self) -> [Vec<u8>; 2] {
        [0, 1].map(|side| self.nodes[side].device.memory.clone())
    }
}

#[test]
fn rc_runs_every_request_once_and_in_order() {
    for seed in crate::seeds(3000) {
        let mut world = World::new(seed, Service::Rc);
        let [mut first, mut second] = world.memories();
        world.run(false);

        world.programs[0].iter().for_each(|step| run_in_model(step, &mut first, &mut second));
        world.programs[1].iter().for_each(|step| run_in_model(step, &mut second, &mut first));
        for (side, model) in [first, second].into_iter().enumerate() {
            let node = &world.nodes[side];
            assert_eq!((node.qp.failure(), &node.device.events[..]), (None, &[][..]), "seed {seed}");
            assert!(node.device.memory == model, "seed {seed}: the memory of node {side} differs from the model");

            let steps = || (0..).zip(&world.programs[side]);
            let signalled = steps().filter(|(_, step)| step.flags.contains(SendFlags::SIGNALED));
            let sends = world.completions(side, false).map(|done| (done.id, done.kind, done.status));
            assert!(sends.eq(signalled.map(|(id, step)| (id, step.work.kind(), Status::Success))), "seed {seed}");
            assert_eq!(world.completions(side, false).map(|done| done.slots).sum::<u32>(), 20, "seed {seed}");

            let messages = steps().filter(|(_, step)| step.receive.is_some());
            let messages =
                messages.map(|(id, step)| (id, step.len(), trailer(step), step.flags.contains(SendFlags::SOLICITED)));
            let receives = world
                .completions(1 - side, true)
                .map(|done| (done.id, done.len as usize, done.trailer, done.solicited));
            assert!(receives.eq(messages), "seed {seed}");
        }
    }
}

#[test]
fn rc_completes_or_flushes_every_request_when_the_network_dies() {
    for seed in crate::seeds(1000) {
        let mut world = World::new(seed, Service::Rc);
        world.lifetime = world.rng.usize(..60);
        world.run(false);
        for side in [0, 1] {
            let sends: Vec<_> = world.completions(side, false).collect();
            assert!(sends.is_sorted_by_key(|done| done.id), "seed {seed}");
            assert_eq!(sends.iter().map(|done| done.slots).sum::<u32>(), 20, "seed {seed}");
            let mut failures = sends.iter().map(|done| done.status).skip_while(|status| *status == Status::Success);
            assert!(failures.next().is_none_or(|first| first == Status::RetryExceeded), "seed {seed}");
            assert!(failures.all(|status| status == Status::Flushed), "seed {seed}");

            // What the sender was told had arrived, did.
            let last_success = sends.iter().rfind(|done| done.status == Status::Success).map_or(0, |done| done.id + 1);
            let confirmed = world.programs[side][..last_success as usize].iter().filter(|step| step.receive.is_some());
            let arrived = world.completions(1 - side, true).filter(|done| done.status == Status::Success);
            assert!(confirmed.count() <= arrived.count(), "seed {seed}");
        }
    }
}

#[test]
fn uc_and_ud_deliver_whole_messages_or_none() {
    let (mut sent, mut delivered) = (0, 0);
    for (seed, service) in crate::seeds(1000).flat_map(|seed| [(seed, Service::Uc), (seed, Service::Ud)]) {
        let mut world = World::new(seed, service);
        let before = world.memories();
        world.run(true);
        for side in [0, 1] {
            assert!(world.completions(side, false).all(|done| done.status == Status::Success), "seed {seed}");
            assert_eq!(world.completions(side, false).map(|done| done.slots).sum::<u32>(), 20, "seed {seed}");
            let (program, memory) = (&world.programs[side], &world.nodes[1 - side].device.memory);
            assert!(memory[..TARGET] == before[1 - side][..TARGET], "seed {seed}");

            let skipped = if service == Service::Ud { grh::LEN } else { 0 };
            for done in world.completions(1 - side, true).filter(|done| done.kind == WorkKind::Receive) {
                let bytes =
                    &gather(memory, program[done.id as usize].receive.as_ref().unwrap())[skipped..done.len as usize];
                let is_it = |step: &Step| trailer(step) == done.trailer && gather(&before[side], &step.list) == bytes;
                assert!(program.iter().any(is_it), "seed {seed}: a {service} message arrived that was never sent");
            }
            let counts = (
                program.iter().filter(|step| step.receive.is_some()).count(),
                world.completions(1 - side, true).count(),
            );
            assert!(world.faults != [0; 4] || counts.0 == counts.1, "seed {seed}: lost on a perfect network");
            (sent, delivered) = (sent + counts.0, delivered + counts.1);
        }
    }
    assert!(delivered > sent / 2 && delivered < sent);
}
