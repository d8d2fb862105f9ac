//! librdmacm's calls on `/dev/infiniband/rdma_cm`. Its calls on any other descriptor pass through.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::os::fd::BorrowedFd;
use std::slice;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::fs::OFlags;
use rustix::io::Errno;
use softverbs_engine::{Error, Result};

use super::abi::Request;
use super::{explain, lock};
use crate::boundary::{guard, keeping_errno, set_errno};
use crate::event_fd;
use crate::imports::Redirect;
use crate::sys::RDMA_USER_CM_CMD_GET_EVENT;

const NODE: &CStr = c"/dev/infiniband/rdma_cm";

/// The imports of librdmacm that are answered here.
pub const REDIRECTS: &[Redirect] = &[
    Redirect::new(c"open", open as _),
    Redirect::new(c"open64", open as _),
    Redirect::new(c"__open_2", open as _),
    Redirect::new(c"__open64_2", open as _),
    Redirect::new(c"fstat", fstat as _),
    Redirect::new(c"fstat64", fstat as _),
    Redirect::new(c"__fxstat", versioned_fstat as _),
    Redirect::new(c"__fxstat64", versioned_fstat as _),
    Redirect::new(c"write", write as _),
    Redirect::new(c"close", close as _),
];

/// Cancellation points, which the libc crate declares as never unwinding.
mod real {
    use super::*;

    unsafe extern "C-unwind" {
        pub fn open(path: *const c_char, flags: c_int, ...) -> c_int;
        pub fn write(fd: c_int, buffer: *const c_void, len: usize) -> isize;
        pub fn close(fd: c_int) -> c_int;
        pub fn pause() -> c_int;
    }
}

/// One bit for each descriptor that is a channel, up to Linux's usual ceiling. Other descriptors thus take no lock,
/// and a forked child still knows the channels that it inherited.
static CHANNELS: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; _];

fn mark_of(fd: c_int) -> Option<(&'static AtomicU64, u64)> {
    Some((CHANNELS.get(usize::try_from(fd).ok()? / 64)?, 1 << (fd % 64)))
}

fn is_channel(fd: c_int) -> bool {
    mark_of(fd).is_some_and(|(word, bit)| word.load(Ordering::Relaxed) & bit != 0)
}

/// Gives what `body` returns, or `None` with `errno` set.
fn answer<T>(body: impl FnOnce() -> Result<T>) -> Option<T> {
    guard(None, || keeping_errno(body).map_err(|error| set_errno(error.errno())).ok())
}

unsafe extern "C-unwind" fn open(path: *const c_char, flags: c_int, mode: c_uint) -> c_int {
    // SAFETY: the library passes a C string.
    if unsafe { CStr::from_ptr(path) } != NODE {
        // SAFETY: the arguments are the caller's. The mode is read only if the flags say that there is one.
        return unsafe { real::open(path, flags, mode) };
    }
    answer(|| open_channel().inspect_err(|error| explain("rdma_create_event_channel", error))).unwrap_or(-1)
}

fn open_channel() -> Result<c_int> {
    let mut cm = lock();
    let fd = cm.ids.open_channel()?;
    let Some((word, bit)) = mark_of(fd) else {
        cm.close_channel(fd);
        return Err(Error::new(Errno::MFILE, format_args!("descriptor {fd} is too high for a channel")));
    };
    word.fetch_or(bit, Ordering::Relaxed);
    Ok(fd)
}

/// The library insists on a character device.
unsafe extern "C" fn fstat(fd: c_int, status: *mut libc::stat) -> c_int {
    // SAFETY: the library passes room for a `stat`, which is filled in if the call succeeds.
    unsafe {
        let result = libc::fstat(fd, status);
        if result == 0 && is_channel(fd) {
            (*status).st_mode = libc::S_IFCHR | 0o666;
        }
        result
    }
}

/// For libraries built against glibc before 2.33. On 64-bit systems every version is the same struct.
unsafe extern "C" fn versioned_fstat(_version: c_int, fd: c_int, status: *mut libc::stat) -> c_int {
    // SAFETY: as for `fstat`.
    unsafe { fstat(fd, status) }
}

unsafe extern "C-unwind" fn write(fd: c_int, buffer: *const c_void, len: usize) -> isize {
    // The bytes must be a command too: a program may have closed a channel behind our back, and its number be reused.
    // SAFETY: the library passes `len` bytes, and the addresses in a command are those of its own buffers.
    let request = is_channel(fd).then(|| unsafe { Request::parse(slice::from_raw_parts(buffer.cast(), len)) });
    let Some(request) = request.flatten() else {
        // SAFETY: the arguments are the caller's.
        return unsafe { real::write(fd, buffer, len) };
    };
    let done = match request.command {
        RDMA_USER_CM_CMD_GET_EVENT => await_event(fd, &request),
        _ => answer(|| own(fd)?.execute(fd, &request)),
    };
    done.map_or(-1, |()| len as isize)
}

/// The state, if this process made the channel. Linux too refuses the commands of a child that inherited one.
fn own(channel: c_int) -> Result<std::sync::MutexGuard<'static, super::Cm>> {
    let cm = lock();
    if cm.ids.has_channel(channel) {
        return Ok(cm);
    }
    if !is_channel(channel) {
        return Err(Error::new(Errno::BADF, "another thread has closed the channel"));
    }
    let error = Error::new(Errno::ACCESS, "its event channel was made before fork; make another in the child");
    explain("an rdma_cm call", &error);
    Err(error)
}

/// A thread's cancellation unwinds through here, so nothing is held while it waits.
fn await_event(channel: c_int, request: &Request) -> Option<()> {
    // SAFETY: the descriptor is only asked for its flags, which fails if it has been closed.
    let flags = rustix::fs::fcntl_getfl(unsafe { BorrowedFd::borrow_raw(channel) });
    let received = receive_event(channel, request);
    // On Linux a wait outlasts another thread's closing of the channel, and rping ends that way.
    if received.is_none() && !is_channel(channel) && !flags.is_ok_and(|flags| flags.contains(OFlags::NONBLOCK)) {
        // SAFETY: it takes no arguments.
        unsafe { real::pause() };
    }
    received
}

fn receive_event(channel: c_int, request: &Request) -> Option<()> {
    answer(|| own(channel).map(drop))?;
    while event_fd::wait(channel) {
        // There is none if it was withdrawn after the wait ended.
        if answer(|| own(channel)?.ids.read_event(channel).map(|event| request.reply(&event)).transpose())?.is_some() {
            return Some(());
        }
    }
    None
}

unsafe extern "C-unwind" fn close(fd: c_int) -> c_int {
    let was_channel = mark_of(fd).is_some_and(|(word, bit)| word.fetch_and(!bit, Ordering::Relaxed) & bit != 0);
    if was_channel && answer(|| Ok(lock().close_channel(fd))) == Some(true) {
        return 0;
    }
    // SAFETY: the descriptor is the caller's to close.
    unsafe { real::close(fd) }
}
