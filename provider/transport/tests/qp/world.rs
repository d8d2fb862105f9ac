//! Two nodes with a program each, and a network that loses, repeats, reorders, delays, corrupts and marks packets.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use softverbs_transport::Time;
use softverbs_transport::qp::*;
use softverbs_wire::*;

use crate::node::*;
use crate::program::{self, Layout, Step};

/// In percent of the packets.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Faults {
    pub loss: u8,
    pub duplication: u8,
    /// By up to 200 times the usual, so that others overtake it.
    pub delay: u8,
    pub corruption: u8,
}

struct Transit {
    to: usize,
    packet: Vec<u8>,
    is_marked: bool,
}

pub struct World {
    rng: Rng,
    pub layout: Layout,
    pub nodes: [Node; 2],
    pub programs: [Vec<Step>; 2],
    pub faults: Faults,
    /// The percentage of packets that meet congestion.
    congestion: u8,
    /// Whether a sender can tell that its packets have been read.
    is_ring: bool,
    /// The network goes dead after this many packets.
    pub lifetime: usize,
    /// By arrival time and order of sending.
    in_transit: BTreeMap<(Time, usize), Transit>,
    sent: usize,
    /// For each program, the steps that have been posted, and those whose receives have.
    posted: [usize; 2],
    prepared: [usize; 2],
}

impl World {
    pub fn new(rng: &mut Rng, service: Service) -> World {
        let mut layout = Layout::new(rng, service);
        let programs = [0, 1].map(|side| program::random(rng, service, &mut layout, side));
        // Most connections cross the wrap of the PSNs.
        let psns = [(); 2].map(|()| Psn::new(0) - rng.u32(..60));
        let (max_rd_atomic, min_rnr_timer) = (rng.u8(1..5), rng.u8(1..10));
        let shared = Attributes { max_rd_atomic, max_dest_rd_atomic: max_rd_atomic, min_rnr_timer, ..attributes() };
        let nodes = [0, 1].map(|side| {
            let mut node = Node::in_reset(service, rng.u8(..4) == 0);
            node.bring_up(Attributes { send_psn: psns[side], receive_psn: psns[1 - side], ..shared }, State::Rts);
            node.limit = rng.bool().then(|| rng.u32(1..40));
            let device = &mut node.device;
            (device.access, device.windows) = (Access::LOCAL_WRITE, layout.keys());
            device.memory.resize(layout.ends[side], 0xaa);
            rng.fill(&mut device.memory[..layout.target().end]);
            // So that comparisons succeed now and then.
            device.memory[layout.target()][..32].fill(0);
            node
        });
        let [loss, duplication, delay, corruption, congestion] =
            [12, 6, 10, 4, 4].map(|most| if rng.bool() { rng.u8(..=most) } else { 0 });
        World {
            rng: rng.fork(),
            layout,
            nodes,
            programs,
            faults: Faults { loss, duplication, delay, corruption },
            congestion,
            is_ring: rng.bool(),
            lifetime: usize::MAX,
            in_transit: BTreeMap::new(),
            sent: 0,
            posted: [0; 2],
            prepared: [0; 2],
        }
    }

    pub fn is_perfect(&self) -> bool {
        self.faults == Faults::default() && self.lifetime == usize::MAX
    }

    /// Runs until nothing is left to happen.
    pub fn run(&mut self) {
        let mut now = Time(0);
        for _ in 0..1_000_000 {
            (0..2).for_each(|side| self.post_receives(side));
            let deadlines = [0, 1].map(|side| self.take_turn(side, now));
            let Some(next) =
                deadlines.into_iter().flatten().chain(self.in_transit.keys().next().map(|key| key.0)).min()
            else {
                return;
            };
            // A process that is off its CPU finds many packets at once.
            now = next + Duration::from_micros(if self.rng.u8(..8) == 0 { self.rng.u64(..500) } else { 0 });
            while let Some(entry) = self.in_transit.first_entry().filter(|entry| entry.key().0 <= now) {
                let Transit { to, packet, is_marked } = entry.remove();
                let envelope = Envelope { traffic_class: 0b11 * u8::from(is_marked), ..attributes().address.envelope };
                let _ = self.nodes[to].input_from(&envelope, &Packet::parse(&packet).unwrap());
            }
        }
        panic!("it does not end");
    }

    /// For the messages of `side`. On RC they often come too late.
    fn post_receives(&mut self, side: usize) {
        let peer = &mut self.nodes[1 - side];
        while let Some(step) = self.programs[side].get(self.prepared[side])
            && (peer.qp.service() != Service::Rc || self.rng.bool())
        {
            step.receive.iter().for_each(|receive| peer.post_receive(self.prepared[side] as u64, receive));
            self.prepared[side] += 1;
        }
    }

    /// Posts a little, now and then pauses the send queue, and sends what the link takes. Returns when to come again.
    fn take_turn(&mut self, side: usize, now: Time) -> Option<Time> {
        let is_unread = self.in_transit.values().any(|transit| transit.to != side);
        let link = match (self.is_perfect(), self.is_ring, is_unread) {
            (true, _, true) => LinkState::Unread,
            (true, _, false) => LinkState::Lossless,
            (false, true, false) => LinkState::LossyAndRead,
            (false, ..) => LinkState::Lossy,
        };
        let (node, program, rng) = (&mut self.nodes[side], &self.programs[side], &mut self.rng);
        while let Some(Step { work, flags, list, .. }) = program.get(self.posted[side])
            && rng.u8(..4) != 0
        {
            node.post_with(*work, *flags, list, QKEY).unwrap();
            self.posted[side] += 1;
        }
        match (node.qp.state(), rng.u8(..64)) {
            (State::Rts, 0) => node.modify(Mask::STATE, Attributes { state: State::Sqd, ..attributes() }).unwrap(),
            (State::Sqd, ..16) => node.modify(Mask::STATE, Attributes { state: State::Rts, ..attributes() }).unwrap(),
            _ => {}
        }

        let room = if rng.u8(..4) == 0 { rng.usize(..4) } else { usize::MAX };
        node.now = now;
        node.tick(link);
        let output = node.output_at_most(room);
        let deadline = node.tick(link);
        let has_more = output.len() == room
            || node.qp.state() == State::Sqd
            || self.posted[side].min(self.prepared[side]) < program.len();
        output.into_iter().for_each(|packet| self.carry(1 - side, packet, now));
        deadline.into_iter().chain(has_more.then(|| now + Duration::from_micros(20))).min()
    }

    fn carry(&mut self, to: usize, packet: Vec<u8>, now: Time) {
        let Faults { loss, duplication, delay, corruption } = self.faults;
        let [is_lost, is_repeated, is_late, is_corrupted, is_marked] =
            [loss, duplication, delay, corruption, self.congestion].map(|percent| self.rng.u8(..100) < percent);
        let arrives = if is_corrupted { crate::corruption::survivor(&mut self.rng, &packet) } else { Some(packet) };
        for copy in 0..=usize::from(is_repeated) {
            self.sent += 1;
            let lag = if is_late || copy == 1 { self.rng.u64(..2000) } else { 0 };
            if let Some(packet) = arrives.clone().filter(|_| !is_lost && self.sent <= self.lifetime) {
                let arrival = now + Duration::from_micros(10 + lag);
                self.in_transit.insert((arrival, self.sent), Transit { to, packet, is_marked });
            }
        }
    }
}
