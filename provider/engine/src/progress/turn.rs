//! One QP's turn to send.

use softverbs_host::Block;
use softverbs_host::client::HeldAcks;
use softverbs_transport::qp::{Pause, State};
use softverbs_wire::{Qpn, Service};

use super::schedule::buffer_cost;
use super::{Attachment, Schedule};
use crate::device::Core;
use crate::diagnosis::Observer;
use crate::diagnosis::taps::Stream;
use crate::link::{Gate, Outbox, Route, Stop};
use crate::objects::{QpAdapter, QueuePair, Resources};

/// The data packets that a QP may send before the next QP's turn: whole UDP trains at every MTU.
const QUOTA: u32 = 60;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Turn {
    Ordinary,
    MayHoldAck,
    /// It was first at its gate.
    Admitted,
}

impl Attachment {
    /// Returns how many packets the QP sent, and what kept it from sending more.
    pub(super) fn serve(&mut self, core: &mut Core, qpn: Qpn, turn: Turn) -> (u32, Option<Stop>) {
        let Core { qps, resources, schedule, observer, .. } = core;
        let Some(qp) = qps.find(qpn) else { return (0, None) };
        *if turn == Turn::Admitted { &mut qp.standing.is_gated } else { &mut qp.standing.is_ready } = false;
        let mut window = qp.standing.charge.map(|(gate, _)| gate);
        let (mut sent, mut stop) = (0, None);

        if qp.transport.has_requests() || qp.transport.has_responses() {
            self.find_route(qp);
            let (service, peer) = (qp.transport.service(), qp.transport.peer());
            if service != Service::Rc || qp.standing.route != Some(Route::Udp) {
                (sent, stop) = self.send_packets(qp, resources, observer, None);
            } else {
                let gate = *window.insert(Gate::Window(peer.envelope.destination, Block::of(peer.qpn)));
                if turn != Turn::MayHoldAck || !self.hold_ack(qp, schedule) {
                    let allowance = self.allowance(qp, schedule, gate, turn);
                    (sent, stop) = self.send_packets(qp, resources, observer, Some((gate, allowance)));
                }
            }
        }

        if let Some(gate) = window {
            let charge = qp.transport.in_flight() * buffer_cost(qp.transport.mtu());
            schedule.charge(&mut qp.standing, (charge != 0).then_some((gate, charge)));
        }
        match stop {
            Some(Stop::Quota) => {
                schedule.make_ready(qp);
                schedule.wants_thread = true;
            }
            Some(Stop::At(gate)) => schedule.wait_at(gate, qp, turn == Turn::Admitted && sent == 0),
            None => {}
        }
        if qp.transport.needs_tick() {
            schedule.time(qp);
        }
        (sent, stop)
    }

    /// A datagram QP finds a route for each packet instead.
    #[inline(always)]
    fn find_route(&mut self, qp: &mut QueuePair) {
        let transport = &qp.transport;
        if transport.service() != Service::Ud {
            let only_flushes = transport.state() == State::Error && !transport.has_responses();
            qp.standing.route = (!only_flushes).then(|| self.outlets.route(transport.peer()));
        }
    }

    /// Keeps back an ACK that is all the QP has to send, if its program's answer should soon take it along.
    #[inline(always)]
    fn hold_ack(&self, qp: &QueuePair, schedule: &mut Schedule) -> bool {
        let slot = schedule.held_acks.len();
        // A second request shows that the peer is not waiting for an answer.
        let has_slot = slot < HeldAcks::SLOTS && !schedule.held_acks.contains(&qp.home.qpn);
        let may_hold = qp.standing.answers_at_once && !qp.transport.has_requests() && has_slot;
        let Some(ack) = qp.transport.lone_ack().filter(|_| may_hold) else { return false };
        let mut bytes = [0; 16];
        ack.emit(0, &mut bytes);
        self.client.held_acks().hold(slot, &qp.transport.peer().envelope, &bytes);
        schedule.held_acks.push(qp.home.qpn);
        true
    }

    /// The packets that the QP may have in flight, in the window that it shares with others.
    #[inline(always)]
    fn allowance(&self, qp: &QueuePair, schedule: &Schedule, gate: Gate, turn: Turn) -> u32 {
        if turn != Turn::Admitted && schedule.occupied_gates().any(|other| other == gate) {
            return 0;
        }
        let (own, cost) = (qp.standing.charge.map_or(0, |(_, charge)| charge), buffer_cost(qp.transport.mtu()));
        let others = schedule.windows.get(&gate).map_or(0, |window| window.used.saturating_sub(own));
        self.window_bytes.max(cost).saturating_sub(others) / cost
    }

    #[inline(always)]
    fn send_packets(
        &mut self,
        qp: &mut QueuePair,
        resources: &mut Resources,
        observer: &mut Observer,
        window: Option<(Gate, u32)>,
    ) -> (u32, Option<Stop>) {
        let (stream, route) = (Stream::of(qp), qp.standing.route);
        let QueuePair { transport, home, counters, standing, .. } = qp;
        let mut outbox = Outbox::new(&mut self.outlets, observer, counters, stream, route, QUOTA);
        let mut adapter = QpAdapter { home, resources, stores: outbox.stores };
        let mut sent = 0;
        // Over UDP an ACK can end the requests' train. Anything longer has to go first, or it would starve.
        let ack_goes_last = route == Some(Route::Udp) && transport.lone_ack().is_some();
        if transport.has_responses() && !ack_goes_last {
            transport.send_responses(&mut adapter, &mut outbox);
            sent = QUOTA - std::mem::replace(&mut outbox.quota, QUOTA);
        }
        if transport.has_requests() {
            let (gate, allowance) = window.unzip();
            if transport.send_requests(&mut adapter, &mut outbox, allowance) == Pause::Limit {
                outbox.stop = outbox.stop.or(gate.map(Stop::At));
            }
            if let Some(Route::Ring(block)) = route
                && let Some(ring) = outbox.outlets.neighbours.ring(block).filter(|_| outbox.quota < QUOTA)
            {
                standing.ring_mark = ring.writer.position();
            }
        }
        if ack_goes_last {
            transport.send_responses(&mut adapter, &mut outbox);
        }
        standing.route = outbox.route;
        (sent + QUOTA - outbox.quota, outbox.stop)
    }
}
