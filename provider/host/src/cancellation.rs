//! Keeping `pthread_cancel` away from our frames: unwinding into them would abort the process.

use std::ffi::c_int;

const PTHREAD_CANCEL_DISABLE: c_int = 1;

unsafe extern "C" {
    safe fn pthread_setcancelstate(state: c_int, previous: &mut c_int) -> c_int;
}

/// The thread cannot be cancelled while this lives. Posts and polls do without it, except on their rare paths that
/// close a descriptor, which is a cancellation point.
pub struct Uncancellable(c_int);

impl Uncancellable {
    pub fn begin() -> Uncancellable {
        let mut previous = 0;
        pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut previous);
        Uncancellable(previous)
    }
}

impl Drop for Uncancellable {
    fn drop(&mut self) {
        pthread_setcancelstate(self.0, &mut 0);
    }
}
