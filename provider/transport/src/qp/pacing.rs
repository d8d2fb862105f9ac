//! How fast a requester sends, and how long it waits before it suspects a loss.

use std::time::Duration;

use super::LinkState;
use crate::Time;

/// The packets that may be in flight. A loss shrinks it by a share and it grows back by a constant, so senders that
/// meet at one receiver settle on equal parts of its buffer.
#[derive(Debug)]
pub(super) struct Window {
    packets: u32,
    /// The packets acknowledged since it last changed.
    acknowledged: u32,
}

impl Window {
    const MOST: u32 = 1 << 16;

    #[inline]
    pub fn packets(&self) -> u32 {
        self.packets
    }

    /// By two packets in a round trip, and more slowly while it is so small that the receiver must be crowded.
    #[inline]
    pub fn grow(&mut self, acknowledged: u32) {
        self.acknowledged += acknowledged;
        let step = (self.packets / 2).max(8);
        if self.acknowledged >= step {
            self.packets = (self.packets + self.acknowledged / step).min(Self::MOST);
            self.acknowledged %= step;
        }
    }

    /// One loss among a few packets says little, so only a run of them takes it below nine.
    pub fn shrink(&mut self, in_flight: u32) {
        let used = self.packets.min(in_flight.max(12));
        *self = Window { packets: (used * 3 / 4).max(1), acknowledged: 0 };
    }
}

impl Default for Window {
    fn default() -> Self {
        Window { packets: Self::MOST, acknowledged: 0 }
    }
}

/// How long a silence may last before a probe: twice the round trip, doubled by each probe until a round trip has
/// been timed again. Round trips are timed from tick to tick, so the packet path never reads a clock.
#[derive(Debug, Default)]
pub(super) struct Patience {
    round_trip: Duration,
    doublings: u32,
    /// When this many packets had been sent.
    timing: Option<(Time, u64)>,
    /// When the last probe left, and how many packets had been acknowledged.
    probe: Option<(Time, u64)>,
}

impl Patience {
    /// Time for a peer to be woken, or to give up holding its ACK.
    const LEAST: Duration = Duration::from_micros(300);
    /// Time for a peer that has read a packet to answer it.
    const ONCE_READ: Duration = Duration::from_micros(10);
    const MOST: Duration = Duration::from_millis(300);

    pub fn duration(&self, link: LinkState) -> Duration {
        let usual =
            if link == LinkState::LossyAndRead { Self::ONCE_READ } else { (self.round_trip * 2).max(Self::LEAST) };
        (usual * (1 << self.doublings)).min(Self::MOST.max(usual))
    }

    pub fn observe(&mut self, now: Time, acknowledged: u64, sent: u64) {
        if let Some((start, _)) = self.timing.take_if(|(_, awaited)| acknowledged >= *awaited) {
            self.round_trip = (self.round_trip * 3 + (now - start)) / 4;
            self.doublings = 0;
        }
        // An answer so soon after a probe was most likely to it.
        if self.probe.take_if(|(_, before)| acknowledged > *before).is_some_and(|(then, _)| now - then < Self::LEAST) {
            self.vindicated();
        }
        if sent > acknowledged {
            self.timing.get_or_insert((now, sent));
        }
    }

    pub fn probed(&mut self, now: Time, acknowledged: u64) {
        self.probe = Some((now, acknowledged));
        // The next answer may be to the probe, so it times nothing.
        self.timing = None;
        self.doublings = (self.doublings + 1).min(15);
    }

    /// For an answer that shows a real loss: the probes were not too early.
    pub fn vindicated(&mut self) {
        self.doublings = 0;
    }
}

/// A rate limit that each congestion notice tightens and that quiet loosens until it is gone.
#[derive(Debug)]
pub(super) struct Throttle {
    packets_per_period: u32,
    allowance: u32,
    noticed: bool,
    period_end: Option<Time>,
}

impl Throttle {
    const PERIOD: Duration = Duration::from_millis(1);
    /// About 8 Gb/s at the largest MTU.
    const FIRST_RATE: u32 = 256;
    const UNLIMITED_FROM: u32 = 4096;

    pub fn notice(throttle: &mut Option<Throttle>) {
        let fresh = Throttle {
            packets_per_period: Self::FIRST_RATE,
            allowance: Self::FIRST_RATE,
            noticed: true,
            period_end: None,
        };
        let throttle = throttle.get_or_insert(fresh);
        // Notices come in bursts, and one burst is one signal.
        if !std::mem::replace(&mut throttle.noticed, true) {
            throttle.packets_per_period = (throttle.packets_per_period / 2).clamp(1, Self::FIRST_RATE);
            throttle.allowance = throttle.allowance.min(throttle.packets_per_period);
        }
    }

    pub fn is_spent(&self) -> bool {
        self.allowance == 0
    }

    pub fn spend(&mut self, packets: u32) {
        self.allowance = self.allowance.saturating_sub(packets);
    }

    /// Returns when the next period begins, or `None` once the limit is gone.
    pub fn tick(&mut self, now: Time) -> Option<Time> {
        if now >= *self.period_end.get_or_insert(now + Self::PERIOD) {
            if !std::mem::take(&mut self.noticed) {
                self.packets_per_period += self.packets_per_period.div_ceil(8);
            }
            self.allowance = self.packets_per_period;
            self.period_end = Some(now + Self::PERIOD);
        }
        self.period_end.filter(|_| self.packets_per_period < Self::UNLIMITED_FROM)
    }
}
