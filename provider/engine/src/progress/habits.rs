//! What the device has learnt about the program. Shortcuts rely on guesses about what comes next. A wrong guess
//! costs a little time and never correctness, and switches that shortcut off for a while.

use std::time::Duration;

use softverbs_transport::Time;

/// A guess that is dropped for longer each time that it fails again soon.
#[derive(Debug, Default)]
pub struct Guess {
    is_suspended: bool,
    until: Time,
    penalty: Duration,
}

impl Guess {
    const LEAST_PENALTY: Duration = Duration::from_millis(4);
    const MOST_PENALTY: Duration = Duration::from_secs(2);

    #[inline]
    pub fn holds(&self) -> bool {
        !self.is_suspended
    }

    pub fn fail(&mut self, now: Time) {
        let is_repeat = now - self.until < self.penalty * 4;
        self.penalty = if is_repeat { (self.penalty * 2).min(Self::MOST_PENALTY) } else { Self::LEAST_PENALTY };
        (self.is_suspended, self.until) = (true, now + self.penalty);
    }
}

#[derive(Debug, Default)]
pub struct Habits {
    /// How often the program has pumped.
    pub pumps: u64,
    /// Pumps in a row that found nothing.
    pub idle_pumps: u32,
    /// When a poll last read the clock, unless it has rested since.
    pub last_look: Option<Time>,
    /// Whoever gets the core from us gives it back soon.
    pub yield_is_cheap: Guess,
    /// While a poller sleeps: what it has seen.
    pub nap: Option<u64>,
    /// A thread that waits for a completion event will not wait long.
    pub event_comes_soon: Guess,
    /// Its last event did come soon, so it will look for the next one itself and keeps the lease when it arms a CQ.
    pub waits_in_our_read: bool,

    /// A burst of posts ends in a poll, so its small sends can leave together.
    pub polls_after_burst: Guess,
    pub posts_since_pump: u32,
    pub last_burst: u32,
    /// When a long burst without a lease was last timed.
    pub burst_mark: Time,
    /// The requests and bytes that have been posted and not yet sent.
    pub batch: (u32, u32),

    /// A QP that answered at once will again, so over UDP its ACK can travel with the answer.
    pub answers_again: Guess,

    /// After its WRITE completes, the program will spin on memory for the peer's WRITE, making no call. While this is
    /// not 0, the poll waits a little for that WRITE, since only a thread's wake-up would deliver it otherwise.
    pub lingers: u8,
    /// Whether the last post was a WRITE and none has come since.
    pub awaits_write: bool,
}

impl Habits {
    /// How many waits in a row may be in vain.
    pub const LINGER_TRIES: u8 = 3;

    #[inline]
    pub fn count_pump(&mut self) {
        self.pumps += 1;
        self.end_burst();
    }

    /// Before it answers, a program may well drain its CQ and look at another.
    #[inline]
    pub fn is_recent(&self, pump: u64) -> bool {
        self.pumps - pump <= 3
    }

    #[inline]
    pub fn end_burst(&mut self) {
        if self.posts_since_pump != 0 {
            self.last_burst = std::mem::take(&mut self.posts_since_pump);
        }
    }

    pub fn review(&mut self, now: Time) {
        let Habits { polls_after_burst, answers_again, yield_is_cheap, event_comes_soon, .. } = self;
        for guess in [polls_after_burst, answers_again, yield_is_cheap, event_comes_soon] {
            guess.is_suspended &= now < guess.until;
        }
    }
}
