//! Progress on the program's own threads, inside its posts and polls.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use softverbs_transport::qp::State;
use softverbs_wire::{Qpn, Service};

use super::{Attachment, Pumper};
use crate::clock;
use crate::device::{Core, Pulse};
use crate::link::Route;

/// Empty polls since the last request for an event, after which the program is taken to be polling.
pub const LEASE_AFTER: u32 = 24;
/// The clock is read at every this many pumps.
const PUMPS_PER_CLOCK: u64 = 8;
/// Posts without a poll that make a burst.
const BURST_FROM: u32 = 4;
/// This many more posts in this time earn a lease, as polling does.
const LONG_BURST: u32 = 16;
const LONG_BURST_WITHIN: Duration = Duration::from_micros(500);
/// The requests and bytes at which a batch leaves. A ring is shared with a reader who could be at work already,
/// whereas over UDP every train that is not full is a trip through the kernel wasted.
const RING_BATCH: (u32, u32) = (32, 16 * 1024);
const UDP_BATCH: (u32, u32) = (60, 224 * 1024);

impl Attachment {
    /// For a poll that found its CQ empty. Returns whether the caller should rest.
    #[inline]
    pub fn poll(&mut self, core: &mut Core, pulse: &Pulse) -> bool {
        let moved = self.pump_for_program(core, pulse);
        let core_is_shared = pulse.core_is_shared.load(Relaxed);
        let is_time_to_look = moved > 8 || core_is_shared || core.habits.pumps.is_multiple_of(PUMPS_PER_CLOCK);
        if !is_time_to_look || !core.schedule.held_acks.is_empty() {
            return false;
        }
        let now = clock::now();
        self.run_timers(core, now);
        core.is_spinning(now, core_is_shared)
    }

    /// Sends what was just posted, unless it can wait for the rest of a burst.
    #[inline]
    pub fn posted(&mut self, core: &mut Core, pulse: &Pulse, qpn: Qpn, requests: u32, bytes: u32, is_write: bool) {
        let Some(qp) = core.qps.find(qpn) else { return };
        let habits = &mut core.habits;
        if let Some(asked_at) = qp.standing.asked_at.take() {
            qp.standing.answers_at_once = habits.is_recent(asked_at);
        }
        (qp.standing.awaits_write, habits.awaits_write) = (is_write, is_write);
        core.schedule.make_ready(qp);

        habits.posts_since_pump = habits.posts_since_pump.wrapping_add(1);
        habits.batch = (habits.batch.0 + requests, habits.batch.1.saturating_add(bytes));
        let (most_requests, most_bytes) = if qp.standing.route == Some(Route::Udp) { UDP_BATCH } else { RING_BATCH };
        // In a stream of bursts, a request is in no hurry unless the peer has acknowledged all before it.
        let is_alone = qp.transport.service() == Service::Rc && qp.transport.pending_sends() == requests as usize;
        let is_streaming = habits.last_burst > BURST_FROM && !is_alone;
        let is_long_burst = habits.posts_since_pump >= LONG_BURST;
        let may_wait = (habits.posts_since_pump > BURST_FROM || is_streaming)
            && habits.polls_after_burst.holds()
            && core.schedule.held_acks.is_empty()
            && qp.transport.state() == State::Rts;
        let has_room = habits.batch.0 < most_requests && habits.batch.1 < most_bytes;
        if may_wait && habits.posts_since_pump.is_multiple_of(LONG_BURST) && !pulse.is_leased.load(Relaxed) {
            let now = clock::now();
            if now - std::mem::replace(&mut habits.burst_mark, now) < LONG_BURST_WITHIN {
                self.grant_lease(pulse);
            }
        }
        let is_batching = may_wait && pulse.is_leased.load(Relaxed);
        if is_batching && !has_room && is_long_burst {
            // A program that posts and posts also has to receive, or it must not keep the lease.
            pulse.count_activity(1 + self.pump(core, Pumper::Device));
            self.run_timers(core, clock::now());
        } else if !is_batching || !has_room {
            self.transmit(core);
        }
    }

    /// A pump on behalf of a program that waits, which counts toward its lease.
    #[inline(always)]
    pub(super) fn pump_for_program(&mut self, core: &mut Core, pulse: &Pulse) -> u32 {
        if !pulse.is_leased.load(Relaxed) && pulse.count_empty_poll() >= LEASE_AFTER {
            self.grant_lease(pulse);
        }
        core.habits.count_pump();
        // Only a lease has the progress thread look after a held ACK.
        let moved = self.pump(core, if pulse.is_leased.load(Relaxed) { Pumper::Program } else { Pumper::Device });
        pulse.count_activity(1 + moved);
        // A look at a socket takes as long as several at rings.
        let weight = if self.outlets.trains.is_some() { 6 } else { 1 };
        core.habits.idle_pumps = if moved == 0 { core.habits.idle_pumps.saturating_add(weight) } else { 0 };
        moved
    }

    pub fn grant_lease(&mut self, pulse: &Pulse) {
        pulse.is_leased.store(true, Relaxed);
        self.inbox.stop_listening();
    }

    /// For a program that is about to sleep.
    pub fn end_lease(&mut self, core: &mut Core, pulse: &Pulse) {
        pulse.empty_polls.store(0, Relaxed);
        core.habits.waits_in_our_read = false;
        core.habits.end_burst();
        if pulse.is_leased.swap(false, Relaxed) {
            self.pump(core, Pumper::Device);
            if !self.listen(core) {
                self.poller.kick();
            }
        }
    }

    /// Moves packets until none is left at hand, within reason. For a call whose result depends on earlier posts.
    pub fn settle(&mut self, core: &mut Core) {
        for _ in 0..64 {
            if self.pump(core, Pumper::Device) == 0 {
                break;
            }
        }
    }

    /// Sends everything that is only held back, before the QP or the process that owes it goes.
    pub fn send_what_is_held(&mut self, core: &mut Core) {
        self.transmit(core);
        if core.observer.taps.is_some() {
            self.release_delayed(core, softverbs_transport::Time(u64::MAX));
        }
    }

    /// At the end of each call: wakes the thread if it has something new to look after.
    #[inline(always)]
    pub fn brief_thread(&mut self, core: &mut Core, pulse: &Pulse) {
        let is_leased = pulse.is_leased.load(Relaxed);
        let has_work = !is_leased && std::mem::take(&mut core.schedule.wants_thread);
        if has_work || self.thread_is_parked && (is_leased || core.schedule.is_touched || core.observer.has_deadlines())
        {
            self.thread_is_parked = false;
            self.poller.kick();
        }
    }
}
