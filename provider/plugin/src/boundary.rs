//! What every function that C calls has to observe.

use std::panic::{AssertUnwindSafe, catch_unwind};

use libc::c_int;
use rustix::io::Errno;

/// Runs `body`, and gives `fallback` with `errno` set to EIO if it panics. The thread cannot be cancelled meanwhile,
/// because catching a cancellation aborts the process.
pub fn guard<T>(fallback: T, body: impl FnOnce() -> T) -> T {
    let _shield = softverbs_engine::Uncancellable::begin();
    guard_data_path(fallback, body)
}

/// [`guard`] at no cost, for a `body` that reaches no cancellation point.
#[inline(always)]
pub fn guard_data_path<T>(fallback: T, body: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|_| {
        set_errno(Errno::IO);
        fallback
    })
}

pub fn set_errno(errno: Errno) {
    set_raw_errno(errno.raw_os_error());
}

/// Runs housekeeping that may call libc, and hides from the program whatever that does to `errno`.
pub fn keeping_errno<T>(body: impl FnOnce() -> T) -> T {
    // SAFETY: the location is this thread's own and always valid.
    let saved = unsafe { *libc::__errno_location() };
    let result = body();
    set_raw_errno(saved);
    result
}

fn set_raw_errno(value: c_int) {
    // SAFETY: the location is this thread's own and always valid.
    unsafe { *libc::__errno_location() = value };
}
