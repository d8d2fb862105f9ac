//! Starting the service from inside somebody else's process, without that process noticing.
//!
//! `fork` would run the program's `pthread_atfork` handlers, and `posix_spawn` would give it a child. So this clones a
//! go-between that has no exit signal, which hides it from `wait` and `SIGCHLD`. The go-between starts the service and
//! exits, and the orphan passes to init. A program that is itself init adopts it, as it does every orphan.

use std::convert::Infallible;
use std::ffi::{CString, c_char, c_int, c_void};
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::null;
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::Instant;

use rustix::event::PollFlags;
use rustix::fs::Access;
use rustix::io::{Errno, retry_on_intr};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::Pid;

use crate::sys::{self, syscall};

const STACK_LEN: usize = 64 << 10;
const SIGNALS: usize = 64;

/// The `softverbs` command, as an absolute path: the program may change directory before it is needed again.
pub(super) fn executable() -> Option<PathBuf> {
    let on_path = || {
        std::env::split_paths(&std::env::var_os("PATH")?)
            .map(|directory| directory.join("softverbs"))
            .find(|path| rustix::fs::access(path, Access::EXEC_OK).is_ok() && is_file(path))
    };
    let named = std::env::var_os("SOFTVERBS_EXE").filter(|path| !path.is_empty()).map(PathBuf::from);
    std::path::absolute(named.or_else(on_path)?).ok()
}

fn is_file(path: &Path) -> bool {
    rustix::fs::stat(path).is_ok_and(|stat| rustix::fs::FileType::from_raw_mode(stat.st_mode).is_file())
}

/// A process that was started to stand for election as the service.
pub(super) struct Candidate {
    /// Its stdout and stderr.
    output: OwnedFd,
}

impl Candidate {
    pub fn start(executable: &Path) -> Result<Self, Errno> {
        let path = CString::new(executable.as_os_str().as_bytes()).map_err(|_| Errno::INVAL)?;
        let (output, writer) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        let mut stacks = Vec::<u8>::with_capacity(2 * STACK_LEN);
        let plan = Plan {
            argv: [path.as_ptr(), c"host".as_ptr(), null()],
            output: writer.as_raw_fd(),
            service_stack: stacks.as_mut_ptr(),
            failure: AtomicI32::new(0),
        };
        // The program's handlers must not run in the clones, which share its memory.
        let mask = swap_signal_mask(!0)?;
        // A subreaper would adopt the service, and then wait for ever for the last of its children to end.
        let subreaper = subreaper_setting();
        let set_subreaper = |setting| subreaper.map(|_| rustix::process::set_child_subreaper(setting));
        set_subreaper(None);
        // SAFETY: the second half of `stacks` is used for nothing else.
        let cloned = unsafe { run_clone(go_between, plan.service_stack.add(STACK_LEN), &plan) };
        if let Ok(pid) = cloned {
            // SAFETY: no pointers are passed. This fails only if the program, using `__WALL`, has reaped it first.
            let _ = retry_on_intr(|| unsafe { syscall(libc::SYS_wait4, [pid, 0, libc::__WALL as usize, 0, 0]) });
        }
        set_subreaper(subreaper);
        swap_signal_mask(mask)?;
        cloned?;
        match plan.failure.into_inner() {
            0 => Ok(Self { output }),
            errno => Err(Errno::from_raw_os_error(errno)),
        }
    }

    /// If it has exited by `deadline`, what it printed. One that merely lost the election prints nothing.
    pub fn last_words(&self, deadline: Instant) -> Option<String> {
        // Asking for no event still reports the hang-up.
        let exited = sys::wait(self.output.as_fd(), PollFlags::empty(), deadline) == Ok(true);
        exited.then(|| String::from_utf8_lossy(&sys::read_available(&self.output)).trim().to_owned())
    }
}

/// All that the clones need. They run in the program's memory beside its threads, so they may not allocate or lock.
struct Plan {
    argv: [*const c_char; 3],
    output: RawFd,
    service_stack: *mut u8,
    failure: AtomicI32,
}

impl Plan {
    fn fail(&self, errno: Errno) -> c_int {
        self.failure.store(errno.raw_os_error(), Ordering::Relaxed);
        1
    }
}

/// Runs `entry` in a new process that shares this one's memory, and returns its pid once it has exited or exec'd.
///
/// # Safety
/// `stack` must point to `STACK_LEN` bytes that nothing else uses.
unsafe fn run_clone(entry: extern "C" fn(*mut c_void) -> c_int, stack: *mut u8, plan: &Plan) -> Result<usize, Errno> {
    let top = stack.wrapping_add(STACK_LEN).map_addr(|address| address & !15);
    let argument = std::ptr::from_ref(plan).cast_mut().cast();
    // SAFETY: `CLONE_VFORK` suspends this thread, so the stack and the plan outlive the clone's use of them.
    let clone = || unsafe { libc::clone(entry, top.cast(), libc::CLONE_VM | libc::CLONE_VFORK, argument) };
    sys::keeping_errno(|| clone().into())
}

extern "C" fn go_between(plan: *mut c_void) -> c_int {
    // SAFETY: `run_clone` passes a live plan.
    let plan = unsafe { &*plan.cast::<Plan>() };
    // SAFETY: the first half of the stacks is used for nothing else.
    let started = rustix::process::setsid().and_then(|_| unsafe { run_clone(service, plan.service_stack, plan) });
    started.map_or_else(|errno| plan.fail(errno), |_| 0)
}

extern "C" fn service(plan: *mut c_void) -> c_int {
    // SAFETY: `run_clone` passes a live plan.
    let plan = unsafe { &*plan.cast::<Plan>() };
    let Err(errno) = shed_inheritance_and_exec(plan);
    plan.fail(errno)
}

fn shed_inheritance_and_exec(plan: &Plan) -> Result<Infallible, Errno> {
    rustix::process::chdir(c"/")?;
    let default_action = [0u64; 4];
    let environment = [null::<c_char>()];
    // SAFETY: the clone has its own descriptor table and signal dispositions, so the program's are untouched. Zeroes
    // are the kernel's `sigaction` for `SIG_DFL`, and both arrays for `execve` end with a null pointer.
    unsafe {
        // The pipe is itself 0, 1 or 2 if the program has closed those.
        let output = syscall(libc::SYS_fcntl, [plan.output as usize, libc::F_DUPFD as usize, 3, 0, 0])?;
        for standard in 0..3 {
            syscall(libc::SYS_dup3, [output, standard, 0, 0, 0])?;
        }
        syscall(libc::SYS_close_range, [3, c_int::MAX as usize, 0, 0, 0])?;
        for signal in 1..=SIGNALS {
            // SIGKILL and SIGSTOP refuse, and need no reset.
            let _ = syscall(libc::SYS_rt_sigaction, [signal, &raw const default_action as usize, 0, SIGNALS / 8, 0]);
        }
        swap_signal_mask(0)?;
        let (argv, environment) = (plan.argv.as_ptr() as usize, environment.as_ptr() as usize);
        syscall(libc::SYS_execve, [plan.argv[0] as usize, argv, environment, 0, 0])?;
    }
    Err(Errno::NOEXEC)
}

/// rustix passes an uninitialised int, which valgrind would report in the user's program.
fn subreaper_setting() -> Option<Pid> {
    let mut setting: c_int = 0;
    let args = [libc::PR_GET_CHILD_SUBREAPER as usize, &raw mut setting as usize, 0, 0, 0];
    // SAFETY: the kernel writes one int.
    unsafe { syscall(libc::SYS_prctl, args) }.ok().and(Pid::from_raw(setting))
}

fn swap_signal_mask(mask: u64) -> Result<u64, Errno> {
    let mut previous = 0u64;
    let args = [libc::SIG_SETMASK as usize, &raw const mask as usize, &raw mut previous as usize, SIGNALS / 8, 0];
    // SAFETY: both sets have the size given.
    unsafe { syscall(libc::SYS_rt_sigprocmask, args) }?;
    Ok(previous)
}
