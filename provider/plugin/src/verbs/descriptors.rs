//! The descriptors that libibverbs takes for the kernel's, and its calls on them.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_int, c_ulong, c_void};
use std::os::fd::RawFd;

use rustix::io::Errno;
use softverbs_engine::{Channel, Context};

use super::{events, ioctl};
use crate::boundary::{guard, guard_data_path, set_errno};
use crate::imports::Redirect;
use crate::lock::Lock;
use crate::{event_fd, sysfs};

/// The imports of libibverbs that are answered here. Those on paths matter only in plugin mode.
pub const REDIRECTS: &[Redirect] = &[
    Redirect::new(c"ioctl", ioctl as _),
    Redirect::new(c"read", read as _),
    Redirect::new(c"__read_chk", read as _),
    Redirect::new(c"close", close as _),
    Redirect::new(c"opendir", sysfs::opendir as _),
    Redirect::new(c"openat", openat as _),
    Redirect::new(c"openat64", openat as _),
];

#[derive(Clone, Copy)]
pub enum Descriptor {
    Commands,
    AsyncEvents,
    Channel(Channel),
}

/// Nothing calls the engine while it holds this.
pub static DESCRIPTORS: Lock<BTreeMap<RawFd, (Context, Descriptor)>> = Lock::new(BTreeMap::new());

pub fn add(fd: RawFd, context: Context, descriptor: Descriptor) {
    DESCRIPTORS.with(|all| all.insert(fd, (context, descriptor)));
}

pub fn forget_context(context: Context) {
    DESCRIPTORS.with(|all| all.retain(|_, (owner, _)| *owner != context));
}

/// One of the contexts that this process has open.
pub fn any_context() -> Option<Context> {
    DESCRIPTORS.with(|all| all.values().next().map(|&(context, _)| context))
}

pub fn channel(fd: RawFd) -> Option<Channel> {
    if let (_, Descriptor::Channel(channel)) = find(fd)? { Some(channel) } else { None }
}

fn find(fd: RawFd) -> Option<(Context, Descriptor)> {
    DESCRIPTORS.with(|all| all.get(&fd).copied())
}

mod cancellable {
    unsafe extern "C-unwind" {
        pub fn close(fd: libc::c_int) -> libc::c_int;
    }
}

unsafe extern "C" fn ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
    let Some((context, Descriptor::Commands)) = find(fd) else {
        // SAFETY: libibverbs' own call, unchanged.
        return unsafe { libc::ioctl(fd, request, argument) };
    };
    // SAFETY: libibverbs makes only the verbs ioctl on this descriptor.
    match guard(Err(Errno::IO), || unsafe { ioctl::execute(context, argument.cast()) }) {
        Ok(()) => 0,
        Err(errno) => {
            set_errno(errno);
            -1
        }
    }
}

unsafe extern "C-unwind" fn read(fd: c_int, buffer: *mut c_void, len: usize) -> isize {
    // SAFETY: libibverbs passes a buffer of that length.
    unsafe {
        match find(fd) {
            Some((context, Descriptor::AsyncEvents)) => deliver(fd, buffer, len, || events::take_async(context)),
            Some((context, Descriptor::Channel(channel))) => {
                guard_data_path((), || context.anticipate_cq_event(channel));
                deliver(fd, buffer, len, || events::take_completion(context, channel))
            }
            _ => event_fd::read(fd, buffer, len),
        }
    }
}

/// Waits for an event and writes it to `buffer`, which has `len` bytes.
unsafe fn deliver<T>(fd: c_int, buffer: *mut c_void, len: usize, take: impl Fn() -> Option<T>) -> isize {
    if len < size_of::<T>() {
        set_errno(Errno::INVAL);
        return -1;
    }
    while event_fd::wait(fd) {
        if let Some(event) = guard(None, &take) {
            // SAFETY: it fits.
            unsafe { buffer.cast::<T>().write_unaligned(event) };
            return size_of::<T>() as isize;
        }
    }
    -1
}

unsafe extern "C-unwind" fn close(fd: c_int) -> c_int {
    match DESCRIPTORS.with(|all| all.remove(&fd)) {
        Some((context, Descriptor::Channel(channel))) => guard(-1, || {
            tracing::debug!(target: "verbs", "ibv_destroy_comp_channel(fd={fd})");
            context.destroy_channel(channel).map_or(-1, |()| 0)
        }),
        // SAFETY: libibverbs' own call, unchanged.
        _ => unsafe { cancellable::close(fd) },
    }
}

unsafe extern "C-unwind" fn openat(directory: c_int, path: *const c_char, flags: c_int, mode: libc::mode_t) -> c_int {
    // SAFETY: libibverbs' own call, unchanged.
    let fd = unsafe { sysfs::openat(directory, path, flags, mode) };
    if fd >= 0 {
        // The number may once have been ours, if the program has closed all its descriptors since.
        DESCRIPTORS.with(|all| all.remove(&fd));
        // In plugin mode the path leads into the tree through SYSFS_PATH, which the view does not notice.
        sysfs::refresh(fd);
    }
    fd
}
