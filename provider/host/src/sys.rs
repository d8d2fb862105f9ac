//! The system calls that rustix lacks, made without libc's socket wrappers (librspreload replaces those).

use std::ffi::{c_int, c_long};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;

/// Runs a libc function that returns -1 on failure, and leaves `errno` as the program had it.
pub(crate) fn keeping_errno(call: impl FnOnce() -> c_long) -> Result<usize, Errno> {
    // SAFETY: libc gives each thread a valid location for `errno`.
    let (location, saved) = unsafe { (libc::__errno_location(), *libc::__errno_location()) };
    let result = call();
    // SAFETY: as above, and this is still the same thread.
    usize::try_from(result).map_err(|_| Errno::from_raw_os_error(unsafe { location.replace(saved) }))
}

/// A sixth argument is always 0.
///
/// # Safety
/// `args` must be what system call `number` expects, with every pointer valid for what the call does with it.
pub(crate) unsafe fn syscall(number: c_long, args: [usize; 5]) -> Result<usize, Errno> {
    // SAFETY: the caller's duty.
    keeping_errno(|| unsafe { libc::syscall(number, args[0], args[1], args[2], args[3], args[4], 0usize) })
}

pub(crate) fn set_option<T>(socket: impl AsFd, level: c_int, name: c_int, value: T) -> Result<(), Errno> {
    let fd = socket.as_fd().as_raw_fd();
    let args = [fd as usize, level as usize, name as usize, &raw const value as usize, size_of::<T>()];
    // SAFETY: the kernel only reads `value`, within the length given.
    unsafe { syscall(libc::SYS_setsockopt, args) }.map(drop)
}

/// Reads a `SOL_SOCKET` option that consists of 32-bit words.
pub(crate) fn option_words<const N: usize>(socket: impl AsFd, name: c_int) -> Result<[u32; N], Errno> {
    let mut words = [0u32; N];
    let mut len = size_of_val(&words) as libc::socklen_t;
    let fd = socket.as_fd().as_raw_fd();
    let args = [fd as usize, libc::SOL_SOCKET as usize, name as usize, &raw mut words as usize, &raw mut len as usize];
    // SAFETY: the kernel writes at most `len` bytes to `words`, for which any bytes are valid.
    unsafe { syscall(libc::SYS_getsockopt, args) }?;
    Ok(words)
}

pub(crate) fn timespec(duration: Duration) -> Timespec {
    Timespec { tv_sec: duration.as_secs() as _, tv_nsec: duration.subsec_nanos().into() }
}

/// Waits until `fd` is ready or closed. False means that the deadline came first.
pub(crate) fn wait(fd: BorrowedFd, flags: PollFlags, deadline: Instant) -> Result<bool, Errno> {
    rustix::io::retry_on_intr(|| {
        let left = timespec(deadline.saturating_duration_since(Instant::now()));
        rustix::event::poll(&mut [PollFd::new(&fd, flags)], Some(&left)).map(|ready| ready > 0)
    })
}

/// Fails unless `count` more descriptors can be opened, and keeps those numbers free for later while the result lives.
pub(crate) fn reserve_descriptors(any: impl AsFd, count: usize) -> Result<Vec<OwnedFd>, Errno> {
    (0..count).map(|_| rustix::io::fcntl_dupfd_cloexec(&any, 0)).collect()
}

/// Sleeps, unless a signal cuts it short. Unlike `std::thread::sleep`, this is no cancellation point.
pub fn pause(duration: Duration) {
    let _ = rustix::thread::nanosleep(&timespec(duration));
}

/// Reads to the end of a file, or of what a non-blocking pipe holds now.
pub(crate) fn read_available(fd: impl AsFd) -> Vec<u8> {
    let (mut contents, mut chunk) = (Vec::new(), [0; 4096]);
    while let Ok(len @ 1..) = rustix::io::read(&fd, &mut chunk) {
        contents.extend_from_slice(&chunk[..len]);
    }
    contents
}

/// The contents of a file in /proc; empty where that is not mounted.
pub(crate) fn read_proc(path: &str) -> Vec<u8> {
    use rustix::fs::{Mode, OFlags, open};
    open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).map(read_available).unwrap_or_default()
}

/// What follows `prefix` in the names of this network namespace's unix sockets. `None` where /proc is not mounted.
pub(crate) fn socket_names(prefix: &str) -> Option<Vec<String>> {
    let table = read_proc("/proc/thread-self/net/unix");
    let rest = |line: &str| Some(line.rsplit_once(prefix)?.1.to_owned());
    (!table.is_empty()).then(|| String::from_utf8_lossy(&table).lines().filter_map(rest).collect())
}

/// A random number that differs between a process and its forked children, which a thread-local generator's would not.
pub(crate) fn random() -> u32 {
    let mut bytes = std::process::id().to_ne_bytes();
    // This fails only early in boot, and nothing here needs more than the pid that then remains.
    let _ = rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::NONBLOCK);
    u32::from_ne_bytes(bytes)
}

/// `N` bytes from within a structure that the kernel wrote.
pub(crate) fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}
