//! One round of receiving and sending.

use std::sync::atomic::{Ordering, fence};

use softverbs_host::Block;
use softverbs_host::client::HeldAcks;
use softverbs_transport::qp::{Pause, State};
use softverbs_wire::{Qpn, Service};

use super::schedule::buffer_cost;
use super::{Attachment, Habits};
use crate::device::{Core, Pulse};
use crate::diagnosis::taps::Stream;
use crate::link::{Gate, Outbox, Route, Stop};

/// The data packets that a QP may send before the next QP's turn: whole UDP trains at every MTU.
const QUOTA: u32 = 60;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pumper {
    /// A poll, after which the program may be about to answer.
    Program,
    /// Anything else.
    Device,
}

impl Pumper {
    /// Only a lease has the progress thread look after a held ACK.
    #[inline]
    pub fn of_poll(pulse: &Pulse) -> Pumper {
        if pulse.is_leased.load(Ordering::Relaxed) { Pumper::Program } else { Pumper::Device }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Turn {
    Ordinary,
    MayHoldAck,
    /// It was first at its gate.
    Admitted,
}

impl Attachment {
    /// Returns how many packets came and went.
    #[inline]
    pub fn pump(&mut self, core: &mut Core, pumper: Pumper) -> u32 {
        let mut moved = 0;
        if !core.schedule.ready.is_empty() || !core.schedule.held_acks.is_empty() {
            moved += self.transmit(core);
        }
        if let Some((file, bell)) = self.outlets.neighbours.loopback.take() {
            self.add_ring(core, file, bell);
        }
        moved += self.inbox.receive(core, &self.outlets.port);
        if std::mem::take(&mut core.unannounced_write) && pumper == Pumper::Device {
            core.habits.lingers = Habits::LINGER_TRIES;
        }
        let may_hold = pumper == Pumper::Program && core.habits.answers_again.holds() && core.observer.taps.is_none();
        moved += self.give_turns(core, if may_hold { Turn::MayHoldAck } else { Turn::Ordinary });
        self.flush(core);
        moved
    }

    /// Sends all that can go now, held ACKs included.
    #[inline]
    pub fn transmit(&mut self, core: &mut Core) -> u32 {
        core.habits.batch = (0, 0);
        for index in 0..core.schedule.held_acks.len() {
            if let Some(qp) = core.qps.find(core.schedule.held_acks[index]) {
                core.schedule.make_ready(qp);
            }
        }
        let moved = self.give_turns(core, Turn::Ordinary);
        self.flush(core);
        for (slot, _) in core.schedule.held_acks.drain(..).enumerate() {
            self.client.held_acks().release(slot);
        }
        moved
    }

    #[inline(always)]
    fn give_turns(&mut self, core: &mut Core, turn: Turn) -> u32 {
        let mut moved = 0;
        for _ in 0..core.schedule.ready.len() {
            let Some(qpn) = core.schedule.ready.pop_front() else { break };
            moved += self.serve(core, qpn, turn).0;
        }
        if !core.schedule.gates.is_empty() {
            moved += self.open_gates(core);
        }
        moved
    }

    fn open_gates(&mut self, core: &mut Core) -> u32 {
        let mut moved = 0;
        for index in 0..core.schedule.gates.len() {
            for _ in 0..core.schedule.gates[index].1.len() {
                let Some(qpn) = core.schedule.gates[index].1.pop_front() else { break };
                let (sent, stop) = self.serve(core, qpn, Turn::Admitted);
                moved += sent;
                let (gate, waiting) = &mut core.schedule.gates[index];
                if stop == Some(Stop::At(*gate)) {
                    if !self.outlets.has_stalled(*gate) {
                        break;
                    }
                    // Unreliable QPs behind this one wait no longer.
                    waiting.rotate_left(1);
                }
            }
        }
        moved
    }

    /// One QP's turn to send.
    fn serve(&mut self, core: &mut Core, qpn: Qpn, turn: Turn) -> (u32, Option<Stop>) {
        let Core { qps, resources, schedule, observer, .. } = core;
        let Some(qp) = qps.find(qpn) else { return (0, None) };
        *if turn == Turn::Admitted { &mut qp.standing.is_gated } else { &mut qp.standing.is_ready } = false;
        let (service, cost) = (qp.transport.service(), buffer_cost(qp.transport.mtu()));
        let mut window = qp.standing.charge.map(|(gate, _)| gate);
        let (mut sent, mut stop) = (0, None);

        let (has_requests, has_responses) = (qp.transport.has_requests(), qp.transport.has_responses());
        if has_requests || has_responses {
            let peer = qp.transport.peer();
            // A datagram QP finds a route for each packet, and a stopped one only flushes.
            let is_routed = service != Service::Ud && (has_responses || qp.transport.state() != State::Error);
            let route = if is_routed { self.outlets.route(peer) } else { Route::Multicast };
            let mut limit = None;
            if service == Service::Rc && route == Route::Udp {
                let gate = *window.insert(Gate::Window(peer.envelope.destination, Block::of(peer.qpn)));
                let own = qp.standing.charge.map_or(0, |(_, charge)| charge);
                let others = schedule.windows.get(&gate).map_or(0, |window| window.used.saturating_sub(own));
                let must_queue = turn != Turn::Admitted && schedule.occupied_gates().any(|other| other == gate);
                limit = Some(if must_queue { 0 } else { self.window_bytes.max(cost).saturating_sub(others) / cost });

                let may_hold = turn == Turn::MayHoldAck && !has_requests && qp.standing.answers_at_once;
                if let Some(ack) =
                    qp.transport.lone_ack().filter(|_| may_hold && schedule.held_acks.len() < HeldAcks::SLOTS)
                {
                    let mut bytes = [0; 16];
                    ack.emit(0, &mut bytes);
                    self.client.held_acks().hold(schedule.held_acks.len(), &peer.envelope, &bytes);
                    schedule.held_acks.push(qpn);
                    stop = Some(Stop::Held);
                }
            }

            if stop.is_none() {
                let stream = Stream::of(qp);
                let mut outbox = Outbox::new(&mut self.outlets, observer, &mut qp.counters, stream, route, QUOTA);
                let transport = &mut qp.transport;
                let mut adapter = crate::objects::QpAdapter { home: &mut qp.home, resources };
                // Over UDP an ACK can end the requests' train. Anything longer has to go first, or it would starve.
                let ack_goes_last = route == Route::Udp && transport.lone_ack().is_some();
                if has_responses && !ack_goes_last {
                    transport.send_responses(&mut adapter, &mut outbox);
                    sent = QUOTA - std::mem::replace(&mut outbox.quota, QUOTA);
                }
                if transport.has_requests() {
                    if transport.send_requests(&mut adapter, &mut outbox, limit) == Pause::Limit {
                        outbox.stop = outbox.stop.or(window.map(Stop::At));
                    }
                    if let Route::Ring(block) = route
                        && let Some(ring) = outbox.outlets.neighbours.ring(block).filter(|_| outbox.quota < QUOTA)
                    {
                        qp.standing.ring_mark = ring.writer.position();
                    }
                }
                qp.standing.last_sent_by_udp = outbox.route == Route::Udp;
                if ack_goes_last {
                    transport.send_responses(&mut adapter, &mut outbox);
                }
                (sent, stop) = (sent + QUOTA - outbox.quota, outbox.stop);
            }
        }

        if window.is_some() {
            let charge = window.map(|gate| (gate, qp.transport.in_flight() * cost));
            schedule.charge(&mut qp.standing, charge.filter(|(_, charge)| *charge != 0));
        }
        match stop {
            Some(Stop::Quota) => {
                schedule.make_ready(qp);
                schedule.wants_thread = true;
            }
            Some(Stop::At(gate)) => schedule.wait_at(gate, qp, turn == Turn::Admitted && sent == 0),
            Some(Stop::Held) | None => {}
        }
        if qp.transport.needs_tick() {
            schedule.time(qp);
        }
        (sent, stop)
    }

    /// Ends a round: nothing stays in a half-built train, and sleeping peers are woken.
    #[inline]
    pub fn flush(&mut self, core: &mut Core) {
        if let Some(trains) = &mut self.outlets.trains {
            trains.send(&mut core.observer);
            core.schedule.wants_thread |= trains.is_stuck();
        }
        if self.outlets.neighbours.has_written() || self.inbox.has_freed() {
            fence(Ordering::SeqCst);
            self.outlets.neighbours.wake_readers();
            self.inbox.wake_writers();
        }
    }
}
