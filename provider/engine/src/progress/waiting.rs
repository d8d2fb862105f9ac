//! How a program's thread waits. A spinning program can keep the peer that it waits for off the core, and a sleeping
//! one pays for two wake-ups where it could have taken the packet itself.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::fs::{OFlags, fcntl_getfl};
use rustix::thread::{Timespec, futex, sched_yield};
use softverbs_transport::Time;

use super::{Attachment, Pumper};
use crate::device::{Core, Locked, Pulse};
use crate::diagnosis::counters::Counter;
use crate::{Channel, Device, clock};

/// After this many pumps that found nothing, others get a chance at the core.
pub const REST_AFTER: u32 = 40;
/// A program that takes longer than this between two looks at the clock has work of its own between its polls.
const SPINNING_WITHIN: Duration = Duration::from_micros(80);
/// A yield that takes this long went to a process that will not give the core back soon.
const COSTLY_YIELD: Duration = Duration::from_micros(500);
/// The program may be polling other things too.
const LONGEST_NAP: Timespec = Timespec { tv_sec: 0, tv_nsec: 500_000 };
/// How long a thread looks for its completion event before it sleeps.
const EVENT_SPIN: Duration = Duration::from_micros(60);

impl Core {
    /// Changes whenever a poller might have something new to see.
    #[inline]
    fn news(&self) -> u64 {
        self.resources.completions + self.observer.counters.get(Counter::ReceivedPackets)
    }

    /// For each look at the clock in a poll. Returns whether the program is spinning in vain.
    #[inline]
    pub(super) fn is_spinning(&mut self, now: Time) -> bool {
        let is_tight = self.habits.last_look.replace(now).is_some_and(|then| now - then < SPINNING_WITHIN);
        is_tight && self.habits.idle_pumps >= REST_AFTER
    }

    #[inline(always)]
    pub fn end_naps(&mut self, pulse: &Pulse) {
        if self.habits.nap.is_some_and(|news| news != self.news()) {
            self.habits.nap = None;
            pulse.alarm.fetch_add(1, Relaxed);
            let _ = futex::wake(&pulse.alarm, futex::Flags::PRIVATE, i32::MAX as u32);
        }
    }
}

impl Device {
    /// Gives the core away. Among pollers a yield does that best. On a machine that is busy with other work each
    /// yield would cost a whole time slice, so there the thread sleeps until the progress thread has news.
    pub(crate) fn rest(&self, mut state: Locked) {
        let (core, Some(attachment)) = state.parts() else { return };
        let start = core.habits.last_look.take().unwrap_or_default();
        if core.habits.yield_is_cheap.holds() {
            drop(state);
            sched_yield();
            let now = clock::now();
            if now - start >= COSTLY_YIELD {
                self.lock().core.habits.yield_is_cheap.fail(now);
            }
        } else {
            core.habits.nap = Some(core.news());
            let alarm = self.pulse.alarm.load(Relaxed);
            attachment.end_lease(core, &self.pulse);
            drop(state);
            let _ = futex::wait(&self.pulse.alarm, futex::Flags::PRIVATE, alarm, Some(&LONGEST_NAP));
        }
    }

    /// Moves packets for a moment if the caller is about to block on `channel`.
    pub(crate) fn anticipate(&self, channel: Channel) {
        let has_event = |core: &mut Core| {
            core.resources.notify();
            core.resources.channels.find(channel).is_none_or(|(_, events)| !events.is_empty())
        };
        let mut state = self.lock();
        let (core, Some(attachment)) = state.parts() else { return };
        let blocks = |core: &Core| {
            fcntl_getfl(core.resources.channels[channel].as_fd()).is_ok_and(|flags| !flags.contains(OFlags::NONBLOCK))
        };
        // Under a lease another thread is moving them.
        if !core.habits.event_comes_soon.holds()
            || self.pulse.is_leased.load(Relaxed)
            || has_event(core)
            || !blocks(core)
        {
            return;
        }
        attachment.grant_lease(&self.pulse);
        let mut deadline = clock::now() + EVENT_SPIN;
        for round in 1u32.. {
            let (core, Some(attachment)) = state.parts() else { return };
            let now = spin_once(attachment, core, &self.pulse, &mut deadline);
            if now >= deadline {
                core.habits.event_comes_soon.fail(now);
            }
            if now >= deadline || has_event(core) || self.pulse.is_contended() {
                return attachment.end_lease(core, &self.pulse);
            }
            if round >= REST_AFTER && round.is_multiple_of(8) {
                drop(state);
                sched_yield();
                state = self.lock();
            }
        }
    }
}

/// One pump of a wait that packets prolong a little, as a long message is worth waiting for. Returns the time.
pub(super) fn spin_once(attachment: &mut Attachment, core: &mut Core, pulse: &Pulse, deadline: &mut Time) -> Time {
    let moved = attachment.pump(core, Pumper::Device);
    pulse.count_activity(1 + moved);
    // Less than they take, so that other traffic cannot keep the caller for ever.
    *deadline = *deadline + Duration::from_nanos(u64::from(moved) * 20);
    let now = clock::now();
    attachment.run_timers(core, now);
    now
}
