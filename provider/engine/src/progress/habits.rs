//! What the device has learnt about the program. Three shortcuts rely on a guess about its next call. A wrong guess
//! costs one tick of the progress thread and never correctness, and switches that shortcut off for a while.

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
        let is_repeat = now - self.until < self.penalty;
        self.penalty = if is_repeat { (self.penalty * 2).min(Self::MOST_PENALTY) } else { Self::LEAST_PENALTY };
        (self.is_suspended, self.until) = (true, now + self.penalty);
    }

    #[inline]
    pub fn review(&mut self, now: Time) {
        self.is_suspended &= now < self.until;
    }
}

#[derive(Debug, Default)]
pub struct Habits {
    /// How often the program has pumped.
    pub pumps: u64,
    /// Pumps in a row that found nothing.
    pub idle_pumps: u32,

    /// A burst of posts ends in a poll, so its small sends can leave together.
    pub polls_after_burst: Guess,
    pub posts_since_pump: u32,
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
}
