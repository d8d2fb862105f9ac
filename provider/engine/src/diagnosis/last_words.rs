//! The held explanations of a process that a signal is about to end. A refusal may well be why it crashes.

use std::ffi::c_int;
use std::sync::Once;
use std::{mem, ptr};

use crate::{Device, stderr};

/// For a signal handler, so it allocates nothing.
pub fn say_what_is_held() {
    if let Some(state) = Device::existing().and_then(Device::lock_or_give_up) {
        state.core.observer.explainer.held_texts().for_each(stderr::print_str);
    }
}

/// Many programs meet a refusal with `assert` or an uncaught exception. One that has its own plans for SIGABRT keeps them.
#[cold]
pub fn watch_for_abort() {
    static WATCHING: Once = Once::new();
    // SAFETY: zeros are a valid sigaction, and the handler is a function of this library, which is never unloaded.
    WATCHING.call_once(|| unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(libc::SIGABRT, ptr::null(), &mut action);
        if action.sa_sigaction == libc::SIG_DFL {
            (action.sa_sigaction, action.sa_flags) = (on_abort as *const () as usize, libc::SA_ONSTACK);
            libc::sigaction(libc::SIGABRT, &action, ptr::null_mut());
        }
    });
}

extern "C" fn on_abort(signal: c_int) {
    say_what_is_held();
    // SAFETY: both are async-signal-safe. The signal is blocked until the handler returns, and then ends the process.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
}
