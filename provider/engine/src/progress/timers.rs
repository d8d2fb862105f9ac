//! The passing of time, for QPs, delayed packets and held explanations.

use std::time::Duration;

use softverbs_transport::Time;
use softverbs_transport::qp::{Arrival, LinkState};
use softverbs_wire::{Packet, Service};

use super::Attachment;
use super::schedule::buffer_cost;
use crate::device::Core;
use crate::diagnosis::taps::Direction;
use crate::link::{Gate, Impairment, Incoming, Route};
use crate::objects::QueuePair;

/// The least time between ticks, and what each timed QP adds to it, so that ticking stays a small share of the work.
const GRAIN: Duration = Duration::from_micros(100);
/// On a ring with injected faults, where megabytes could pass while a loss went unnoticed.
const FINE_GRAIN: Duration = Duration::from_micros(4);
const GRAIN_PER_QP: Duration = Duration::from_micros(1);
/// An RNR wait that has lasted this long is explained.
const LONG_RNR_WAIT: Duration = Duration::from_secs(2);
/// How often a full ring is looked at to see whether its reader has stalled.
const STALL_CHECK: Duration = Duration::from_millis(100);

impl Attachment {
    /// Call it after a pump, so that an answer that has come is never taken for silence.
    #[inline]
    pub fn run_timers(&mut self, core: &mut Core, now: Time) {
        if core.observer.taps.is_some() {
            self.release_delayed(core, now);
        }
        let grain = if self.outlets.neighbours.has_lossy_ring() { FINE_GRAIN } else { GRAIN };
        if now - core.schedule.last_tick >= grain + GRAIN_PER_QP * core.schedule.timed.len() as u32 {
            self.tick(core, now);
        }
    }

    fn tick(&mut self, core: &mut Core, now: Time) {
        let Core { qps, resources, schedule, observer, habits, .. } = core;
        schedule.last_tick = now;
        habits.review(now);
        observer.explainer.say_overdue(now);
        if !std::mem::take(&mut schedule.is_touched) && schedule.deadline.is_none_or(|deadline| now < deadline) {
            return;
        }

        let mut timed = std::mem::take(&mut schedule.timed);
        schedule.deadline = None;
        timed.retain(|&qpn| {
            let Some(qp) = qps.find(qpn) else { return false };
            let mut link = self.link_state(qp);
            // A peer that is only slow must have room for the probes too.
            let window = qp.standing.charge.and_then(|(gate, _)| schedule.windows.get_mut(&gate));
            let probe_cost = 2 * buffer_cost(qp.transport.mtu());
            if link == LinkState::Lossy
                && window.as_ref().is_some_and(|window| window.probed + probe_cost > self.window_bytes / 3)
            {
                link = LinkState::Lossless;
            }
            let in_flight = qp.transport.in_flight();
            let (transport, mut adapter) = qp.with(resources);
            let mut deadline = transport.tick(&mut adapter, now, link);
            if link == LinkState::Unread && (self.outlets.neighbours.has_lossy_ring() || self.inbox.is_deferring) {
                // Nothing will say when it has been read, and the wait for a probe starts then.
                deadline = deadline.and(Some(now));
            }
            if let Some(window) = window.filter(|_| transport.is_probing()) {
                window.probed += probe_cost;
            }
            if transport.receiver_not_ready_since().is_some_and(|since| now - since >= LONG_RNR_WAIT) {
                observer.endless_rnr_wait(qp);
            }
            if qp.transport.has_requests() && !qp.standing.is_gated || qp.transport.in_flight() != in_flight {
                schedule.make_ready(qp);
            }
            schedule.deadline = schedule.deadline.into_iter().chain(deadline).min();
            qp.standing.is_timed = deadline.is_some();
            qp.standing.is_timed
        });
        schedule.timed = timed;
        if schedule.timed.is_empty() {
            schedule.gates.retain(|(_, waiting)| !waiting.is_empty());
            schedule.windows.retain(|_, window| window.used != 0);
        }
        // QPs that still cannot send have no new timer to start.
        if !schedule.ready.is_empty() && self.transmit(core) == 0 {
            core.schedule.is_touched = false;
        }
    }

    fn link_state(&mut self, qp: &QueuePair) -> LinkState {
        if qp.transport.service() != Service::Rc || !qp.transport.needs_tick() {
            return LinkState::Lossless;
        }
        // Its answer may lie behind the packet that waits.
        if self.inbox.is_deferring {
            return LinkState::Unread;
        }
        match self.outlets.route(qp.transport.peer()) {
            Route::Ring(block) => {
                let neighbours = &mut self.outlets.neighbours;
                let is_unread =
                    neighbours.ring(block).is_some_and(|ring| ring.writer.has_unread(qp.standing.ring_mark));
                match neighbours.impairment(block) {
                    _ if is_unread => LinkState::Unread,
                    Impairment::None => LinkState::Lossless,
                    Impairment::Losses => LinkState::LossyAndRead,
                    Impairment::Delays => LinkState::Lossy,
                }
            }
            Route::Udp => LinkState::Lossy,
            Route::Multicast | Route::Nowhere(_) => LinkState::Lossless,
        }
    }

    /// Lets the packets go on that `--fault` held back until `now`.
    #[cold]
    pub fn release_delayed(&mut self, core: &mut Core, now: Time) {
        while let Some(delayed) = core.observer.taps.as_mut().and_then(|taps| taps.take_due(now)) {
            match delayed.direction {
                Direction::Out { to, corrupted } => {
                    let route = self.outlets.route(&to);
                    let room = self.outlets.make_room(route, &to, delayed.bytes.len(), false, &mut core.observer);
                    if room.is_err_and(|gate| !self.outlets.has_stalled(gate)) {
                        core.observer.taps.iter_mut().next().expect("it came from there").put_back(delayed);
                        break;
                    }
                    self.outlets.send(route, &to, &delayed.bytes, corrupted, &mut core.observer);
                }
                Direction::In { qpn, envelope, ip_id, via } => {
                    if let Ok(packet) = Packet::parse(&delayed.bytes) {
                        core.deliver(qpn, &Incoming { packet, arrival: Arrival { envelope: &envelope, ip_id }, via });
                    }
                }
            }
        }
        self.transmit(core);
    }

    /// When the progress thread has to look again though no packet comes.
    pub fn next_deadline(&self, core: &Core, now: Time) -> Option<Time> {
        let schedule = &core.schedule;
        let must_retry =
            self.inbox.is_deferring || self.outlets.trains.as_ref().is_some_and(|trains| trains.is_stuck());
        let gates = schedule.occupied_gates().map(|gate| if gate == Gate::Retry { now } else { now + STALL_CHECK });
        let soon = (schedule.is_touched || must_retry).then_some(now);
        let delayed = core.observer.taps.as_ref().and_then(|taps| taps.next_due());
        let deadlines = [schedule.deadline, soon, delayed, core.observer.explainer.next_due()];
        deadlines.into_iter().flatten().chain(gates).min().map(|deadline| deadline.max(now + GRAIN))
    }

    /// Has everything that could bring work wake the progress thread. Returns false if there is work already.
    pub fn listen(&mut self, core: &mut Core) -> bool {
        let mut is_quiet = core.schedule.ready.is_empty();
        if self.inbox.is_deferring {
            // The packet that waits would wake us at once.
            self.inbox.stop_listening();
        } else {
            is_quiet &= self.inbox.listen();
        }
        for gate in core.schedule.occupied_gates() {
            if let Gate::Ring(block) = gate {
                is_quiet &= self.outlets.neighbours.ring(block).is_some_and(|ring| ring.writer.await_room());
            }
        }
        core.schedule.wants_thread = false;
        is_quiet
    }
}
