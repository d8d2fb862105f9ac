//! The device's clock.

use rustix::time::{ClockId, clock_gettime};
use softverbs_transport::Time;

/// Nanoseconds of `CLOCK_MONOTONIC`, which completion timestamps count too.
#[inline]
pub fn now() -> Time {
    let time = clock_gettime(ClockId::Monotonic);
    Time(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
}
