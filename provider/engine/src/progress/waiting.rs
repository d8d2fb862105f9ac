//! How a program's thread waits. A spinning program can keep the peer that it waits for off the core, and a sleeping
//! one pays for two wake-ups where it could have taken the packet itself.

use std::cell::Cell;
use std::ffi::c_long;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::fs::{OFlags, fcntl_getfl};
use rustix::thread::{Timespec, futex, sched_yield};
use softverbs_transport::Time;

use super::Habits;
use crate::device::{Core, Locked, Pulse};
use crate::diagnosis::counters::Counter;
use crate::{Channel, Device, clock};

/// After this many pumps that found nothing, which take longer than a round trip, others get a chance at the core.
const REST_AFTER: u32 = 240;
/// A program that takes longer than this between two looks at the clock has work of its own between its polls.
const SPINNING_WITHIN: Duration = Duration::from_micros(80);
/// A yield that takes this long went to a process that will not give the core back soon.
const COSTLY_YIELD: Duration = Duration::from_micros(500);
/// A yield that is quicker than this went to nobody.
const SHORTEST_SWITCH: Duration = Duration::from_nanos(1500);
/// The program may be polling other things too.
const LONGEST_NAP: Timespec = Timespec { tv_sec: 0, tv_nsec: 500_000 };
/// How long a thread looks for its completion event before it sleeps.
const EVENT_WAIT: Duration = Duration::from_micros(100);
/// How long a poll waits for the peer's WRITE. On a busy machine the peer first has to get a core.
const LINGER: Duration = Duration::from_micros(100);
const LINGER_WHEN_CROWDED: Duration = Duration::from_millis(2);

/// Whether another thread has taken this one's core since the last call.
fn was_switched_out() -> bool {
    thread_local!(static SWITCHES: Cell<c_long> = const { Cell::new(0) });
    // SAFETY: zeros are a valid `rusage`, and the call only fills it in.
    let usage = unsafe {
        let mut usage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage
    };
    SWITCHES.replace(usage.ru_nivcsw) != usage.ru_nivcsw
}

impl Core {
    /// Changes whenever a poller might have something new to see.
    #[inline]
    fn news(&self) -> u64 {
        self.resources.completions + self.observer.counters.get(Counter::ReceivedPackets)
    }

    /// For each look at the clock in a poll. Returns whether the program is spinning in vain.
    #[inline]
    pub(super) fn is_spinning(&mut self, now: Time, core_is_shared: bool) -> bool {
        let is_tight = self.habits.last_look.replace(now).is_some_and(|then| now - then < SPINNING_WITHIN);
        is_tight && self.should_rest(core_is_shared)
    }

    #[inline]
    fn should_rest(&self, core_is_shared: bool) -> bool {
        self.habits.idle_pumps >= if core_is_shared { 1 } else { REST_AFTER }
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
    /// A rest can be long. A program that was then told of an empty CQ would act on later news first, and might destroy
    /// a QP for its peer's disconnect with the last completion still to come.
    pub(crate) fn rest_and_look_again<'a>(&'a self, state: Locked<'a>) -> Locked<'a> {
        let mut state = self.rest(state);
        if let (core, Some(attachment)) = state.parts() {
            attachment.pump_for_program(core, &self.pulse);
        }
        state
    }

    /// Gives the core away. Among pollers a yield does that best. On a machine that is busy with other work each
    /// yield would cost a whole time slice, so there the thread sleeps until the progress thread has news.
    fn rest<'a>(&'a self, mut state: Locked<'a>) -> Locked<'a> {
        let (core, Some(attachment)) = state.parts() else { return state };
        core.habits.last_look = None;
        if core.habits.yield_is_cheap.holds() {
            drop(state);
            self.yield_core();
        } else {
            core.habits.nap = Some(core.news());
            let alarm = self.pulse.alarm.load(Relaxed);
            attachment.end_lease(core, &self.pulse);
            drop(state);
            let _ = futex::wait(&self.pulse.alarm, futex::Flags::PRIVATE, alarm, Some(&LONGEST_NAP));
        }
        self.lock()
    }

    /// The caller must not hold the lock.
    pub(super) fn yield_core(&self) {
        let start = clock::now();
        sched_yield();
        let now = clock::now();
        self.pulse.core_is_shared.store(now - start >= SHORTEST_SWITCH && was_switched_out(), Relaxed);
        if now - start >= COSTLY_YIELD {
            self.lock().core.habits.yield_is_cheap.fail(now);
        }
    }

    /// Moves packets for a moment if the caller is about to block on `channel`.
    pub(crate) fn anticipate(&self, channel: Channel) {
        let has_event = |core: &mut Core| {
            core.resources.notify();
            core.resources.channels.find(channel).is_none_or(|(_, events)| !events.is_empty())
        };
        let blocks = |core: &Core| {
            fcntl_getfl(core.resources.channels[channel].as_fd()).is_ok_and(|flags| !flags.contains(OFlags::NONBLOCK))
        };
        let mut state = self.lock();
        let (core, Some(attachment)) = state.parts() else { return };
        let is_promising = core.habits.event_comes_soon.holds() && core.habits.yield_is_cheap.holds();
        if has_event(core) {
            return;
        } else if !is_promising || !blocks(core) {
            return attachment.end_lease(core, &self.pulse);
        }
        attachment.grant_lease(&self.pulse);
        let (mut state, came) = self.wait_briefly(state, |_| EVENT_WAIT, has_event);
        let (core, Some(attachment)) = state.parts() else { return };
        core.habits.waits_in_our_read = came;
        if !came {
            core.habits.event_comes_soon.fail(clock::now());
            attachment.end_lease(core, &self.pulse);
        }
    }

    /// Before the completion of a program's only outstanding WRITE is handed over: see [`Habits::lingers`].
    #[cold]
    pub(crate) fn linger(&self, state: Locked) {
        let patience = |core: &Core| if core.habits.yield_is_cheap.holds() { LINGER } else { LINGER_WHEN_CROWDED };
        let (mut state, came) = self.wait_briefly(state, patience, |core| !core.habits.awaits_write);
        let (core, Some(attachment)) = state.parts() else { return };
        if came {
            core.habits.lingers = Habits::LINGER_TRIES;
        } else {
            (core.habits.lingers, core.habits.awaits_write) = (core.habits.lingers.saturating_sub(1), false);
            attachment.end_lease(core, &self.pulse);
        }
    }

    /// Polls until `is_done`, and says whether that came in time.
    fn wait_briefly<'a>(
        &'a self,
        mut state: Locked<'a>,
        patience: impl Fn(&Core) -> Duration,
        is_done: impl Fn(&mut Core) -> bool,
    ) -> (Locked<'a>, bool) {
        let mut start = clock::now();
        for round in 1u32.. {
            let (core, Some(attachment)) = state.parts() else { break };
            let moved = attachment.pump_for_program(core, &self.pulse);
            if is_done(core) {
                return (state, true);
            }
            // A long message is worth waiting for. Its packets take longer than this, so that the wait has an end.
            start = start + Duration::from_nanos(u64::from(moved) * 40);
            let core_is_shared = self.pulse.core_is_shared.load(Relaxed);
            if moved != 0 || core_is_shared || round.is_multiple_of(8) {
                let now = clock::now();
                attachment.run_timers(core, now);
                if now - start >= patience(core) {
                    break;
                } else if core.should_rest(core_is_shared) || self.pulse.is_contended() {
                    state = self.rest(state);
                }
            }
        }
        (state, false)
    }
}
