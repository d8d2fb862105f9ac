//! Waiting on the descriptor of an engine's `EventQueue`.

use std::ffi::{c_int, c_void};

unsafe extern "C-unwind" {
    /// A cancellation point, which the libc crate declares as never unwinding.
    pub fn read(fd: c_int, buffer: *mut c_void, len: usize) -> isize;
}

/// Takes the count of one event, blocking unless the program made `fd` non-blocking. If false, `errno` says why.
///
/// Signals and `pthread_cancel` act as on the kernel's descriptor. Cancellation unwinds from here, so every caller
/// up to C must be "C-unwind", hold no lock and be outside `boundary::guard`.
pub fn wait(fd: c_int) -> bool {
    let mut count = 0u64;
    // SAFETY: the buffer has that size.
    unsafe { read(fd, (&raw mut count).cast(), size_of_val(&count)) > 0 }
}
