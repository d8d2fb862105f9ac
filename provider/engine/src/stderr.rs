//! Writing to the program's stderr without disturbing the program.

use std::fmt::Display;
use std::io::IoSlice;
use std::{mem, ptr};

use rustix::io::{self, Errno};

use crate::Uncancellable;

/// Says something in the device's name, whatever the options.
pub fn print(text: &impl Display) {
    print_str(&text.to_string());
}

/// [`print`] for a signal handler: it allocates nothing.
pub(crate) fn print_str(text: &str) {
    write_line("softverbs: ", text);
}

/// One write, so that lines of several threads and processes stay whole. Unlike `io::Stderr`, this takes no lock that
/// a fork could strand, is no cancellation point, and raises no SIGPIPE.
pub fn write_line(prefix: &str, text: &str) {
    let parts = [prefix, text, "\n"].map(|part| IoSlice::new(part.as_bytes()));
    let _shield = Uncancellable::begin();
    // SAFETY: the sets are initialised before they are read, and the mask is put back.
    unsafe {
        let (mut broken_pipe, mut earlier) = (mem::zeroed(), mem::zeroed());
        libc::sigaddset(&mut broken_pipe, libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, &broken_pipe, &mut earlier);
        // There is nowhere to report a failure.
        if io::retry_on_intr(|| io::writev(rustix::stdio::stderr(), &parts)) == Err(Errno::PIPE) {
            libc::sigtimedwait(&broken_pipe, ptr::null_mut(), &libc::timespec { tv_sec: 0, tv_nsec: 0 });
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &earlier, ptr::null_mut());
    }
}
