//! Chooses how to fill a ring, by trying both ways.
//!
//! Between cores that share a cache, a payload crosses fastest through that cache. Between cores that share none, as
//! on two chiplets or sockets, going through memory is more than twice as fast. Nothing tells a process which it has,
//! least of all in a virtual machine, and the answer changes when either end is moved.

use std::time::Duration;

use softverbs_transport::Time;

use crate::memory::guarded::Stores;

/// The bytes that are timed at once: several times the largest ring, so that the reader sets the pace too.
const ROUND: u64 = 4 << 20;
/// The rounds between two trials, which double for as long as trials fail.
const FEWEST_ROUNDS: u32 = 2;
const MOST_ROUNDS: u32 = 64;

#[derive(Debug, Default)]
pub struct StoreTrial {
    stores: Stores,
    /// The ring's position and the time when this round began.
    start: (u64, Time),
    /// The better of the last two rounds is what a trial has to beat, since the program may have paused in one.
    paces: [Duration; 2],
    rounds: u32,
    interval: u32,
    is_trying: bool,
}

impl StoreTrial {
    #[inline(always)]
    pub fn choose(&mut self, position: u64, now: impl FnOnce() -> Time) -> Stores {
        if position - self.start.0 >= ROUND {
            self.end_round(position, now());
        }
        self.stores
    }

    #[cold]
    fn end_round(&mut self, position: u64, now: Time) {
        let (from, then) = std::mem::replace(&mut self.start, (position, now));
        let pace = (now - then).mul_f64(ROUND as f64 / (position - from) as f64);
        if !std::mem::take(&mut self.is_trying) {
            self.paces = [self.paces[1], pace];
            self.rounds += 1;
            if self.rounds >= self.interval.max(FEWEST_ROUNDS) {
                (self.rounds, self.is_trying) = (0, true);
                self.switch();
            }
            return;
        }
        // Streaming uses up memory bandwidth, so it has to be clearly faster.
        let usual = self.paces[0].min(self.paces[1]);
        let has_won = if self.stores == Stores::Streaming { pace * 5 < usual * 4 } else { pace * 4 < usual * 5 };
        if has_won {
            self.interval = FEWEST_ROUNDS;
        } else {
            self.interval = (self.interval.max(FEWEST_ROUNDS) * 2).min(MOST_ROUNDS);
            self.switch();
        }
    }

    fn switch(&mut self) {
        self.stores = if self.stores == Stores::Cached { Stores::Streaming } else { Stores::Cached };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_follows_the_faster_way_as_that_changes() {
        let (mut trial, mut position, mut now) = (StoreTrial::default(), 0, Time(0));
        for (cached_micros, faster) in
            [(150, Stores::Cached), (900, Stores::Streaming), (150, Stores::Cached), (370, Stores::Cached)]
        {
            let mut right = 0;
            for _ in 0..1000 {
                let stores = trial.choose(position, || now);
                right += u32::from(stores == faster);
                position += ROUND;
                now = now + Duration::from_micros(if stores == Stores::Cached { cached_micros } else { 350 });
            }
            assert!(right > 900, "{right} rounds of 1000 with {faster:?}");
        }
    }
}
