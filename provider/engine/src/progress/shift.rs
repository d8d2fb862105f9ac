//! The progress thread's work between two sleeps: how long it goes on, and when it should wake again.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use softverbs_transport::Time;

use super::program::LEASE_AFTER;
use super::{Attachment, Pumper};
use crate::clock;
use crate::device::{Core, Pulse};

pub const TICK: Duration = Duration::from_millis(1);
/// After a one-sided request the next usually follows soon, and waking up would take longer than serving it.
const SPIN: Duration = Duration::from_micros(200);
/// While it spins, it lets others have the core after this long with nothing to do.
const YIELD_AFTER: Duration = Duration::from_micros(20);
const ROUNDS_PER_CLOCK: u32 = 8;
/// The thread goes on ticking this long after its last work, so that a program's next post need not wake it.
const PARK_AFTER: Duration = Duration::from_millis(8);

pub enum Next {
    Round,
    Yield,
    Sleep(Option<Duration>),
}

pub struct Shift {
    start: Time,
    spin_until: Option<Time>,
    /// The last work or yield.
    idle_since: Time,
    idle_rounds: u32,
    pub last_work: Time,
}

impl Shift {
    pub fn begin(start: Time, last_work: Time) -> Shift {
        Shift { start, spin_until: None, idle_since: start, idle_rounds: 0, last_work }
    }

    pub fn round(&mut self, attachment: &mut Attachment, core: &mut Core, pulse: &Pulse) -> Next {
        attachment.thread_is_parked = false;
        if pulse.is_leased.load(Relaxed) || pulse.empty_polls.load(Relaxed) >= LEASE_AFTER {
            attachment.grant_lease(pulse);
            return Next::Sleep(Some(TICK));
        }
        let awaited = |core: &Core| core.resources.completions + core.unannounced_writes;
        let awaited_before = awaited(core);
        let is_idle = attachment.pump(core, Pumper::Device) == 0;
        self.idle_rounds = if is_idle { self.idle_rounds + 1 } else { 0 };
        let core_is_shared = pulse.core_is_shared.load(Relaxed);
        // Without a usable TSC, a look at the clock takes longer than a pump.
        if self.spin_until.is_some() && !core_is_shared && !self.idle_rounds.is_multiple_of(ROUNDS_PER_CLOCK) {
            return Next::Round;
        }

        let now = clock::now();
        if !is_idle || core.schedule.is_touched {
            self.last_work = now;
        }
        attachment.run_timers(core, now);
        core.schedule.wants_thread = false;
        if !is_idle {
            // After what it has been waiting for, the program will want the core.
            let wakes_program = awaited(core) != awaited_before;
            self.spin_until = (!wakes_program && core.habits.yield_is_cheap.holds()).then(|| now + SPIN);
            self.idle_since = now;
        }
        self.spin_until.take_if(|end| now >= *end);
        if self.spin_until.is_some() {
            attachment.inbox.stop_listening();
        } else if attachment.listen(core) {
            return Next::Sleep(self.rest(attachment, core, now));
        }

        if now - self.start >= TICK {
            // Notices and closed bells must not wait for the traffic to end.
            Next::Sleep(Some(Duration::ZERO))
        } else if is_idle && (core_is_shared || now - self.idle_since >= YIELD_AFTER) {
            self.idle_since = now;
            Next::Yield
        } else {
            Next::Round
        }
    }

    /// How long to sleep, now that any packet would wake the thread.
    fn rest(&self, attachment: &mut Attachment, core: &mut Core, now: Time) -> Option<Duration> {
        let deadline = attachment.next_deadline(core, now).map(|deadline| deadline - now);
        attachment.thread_is_parked =
            now - self.last_work >= PARK_AFTER && deadline.is_none_or(|deadline| deadline > TICK);
        core.observer.deadlines_are_known();
        if attachment.thread_is_parked { deadline } else { Some(TICK) }
    }
}
