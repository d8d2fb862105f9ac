//! The device as programs see it under /sys/class/infiniband and /dev/infiniband.
//!
//! The directories, links and constant files are real: `tree.txt`, unpacked once beside the plugin and never
//! changed by a run. So `find`, `cd` and `..` simply work. Two things make that a view of a live device:
//! a path under one of [`PREFIXES`] is moved into the tree, and a descriptor that turns out to be one of the changing
//! [`attributes`] is swapped for an in-memory file with its present contents.

mod attributes;
mod hooks;
mod netdev;

use std::ffi::{CStr, CString, OsStr, c_char, c_int};
use std::io::Write;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::fs::{self, MemfdFlags};
use rustix::io::{DupFlags, Errno, FdFlags};

pub use self::hooks::{on_load, openat, opendir};
use crate::boundary::{guard, keeping_errno};

/// The device's own directory, which the class directories link to.
const DEVICE: &str = "/sys/devices/virtual/softverbs";
/// The first has no end, so it also hides the host's `infiniband_verbs`, `infiniband_mad` and the like.
const PREFIXES: [&str; 3] = ["/sys/class/infiniband", "/dev/infiniband/", "/sys/devices/virtual/softverbs/"];
const ATTRIBUTES: &str = "/sys/devices/virtual/softverbs/infiniband/softverbs0/";

/// Where the tree is: beside this library, unless that had to be loaded from memory.
fn root() -> &'static Path {
    static ROOT: OnceLock<PathBuf> = OnceLock::new();
    ROOT.get_or_init(|| {
        std::env::var_os("SOFTVERBS_TREE").map(PathBuf::from).unwrap_or_else(|| {
            let mut info = MaybeUninit::<libc::Dl_info>::uninit();
            // SAFETY: the address is in this library, so dladdr fills in its path.
            let library = unsafe {
                libc::dladdr(root as *const _, info.as_mut_ptr());
                CStr::from_ptr(info.assume_init().dli_fname)
            };
            Path::new(OsStr::from_bytes(library.to_bytes())).with_file_name("")
        })
    })
    .components()
    .as_path()
}

/// Whether `path` is in the view. This is all that other paths pay, and it is safe in a signal handler.
fn in_view(path: &[u8]) -> bool {
    let tidied = || {
        let is_repeat = |at: usize| at > 0 && path[at] == b'/' && path[at - 1] == b'/';
        (0..path.len()).filter(move |&at| !is_repeat(at)).map(|at| path[at]).chain(*b"/")
    };
    PREFIXES.iter().any(|prefix| tidied().take(prefix.len()).eq(prefix.bytes()))
}

/// The real path behind a path in the view; `None` for any other.
///
/// # Safety
/// `path` must be null or a C string.
unsafe fn relocate(path: *const c_char) -> Option<CString> {
    // SAFETY: the caller vouches for it.
    let path = (!path.is_null()).then(|| unsafe { CStr::from_ptr(path) })?.to_bytes();
    if !in_view(path) {
        return None;
    }
    ENTERED.store(true, Ordering::Relaxed);
    keeping_errno(|| {
        guard(None, || {
            let path = Path::new(OsStr::from_bytes(path));
            let mut real = root().as_os_str().to_owned();
            real.push(path);
            CString::new(netdev::relocate(path).map_or(real, PathBuf::into_os_string).into_vec()).ok()
        })
    })
}

/// Whether this process has used the view, and so may hold one of its directories.
static ENTERED: AtomicBool = AtomicBool::new(false);

/// Whether a relative path can lead into the tree. A shell may have started us in there.
fn relative_paths_matter() -> bool {
    static CWD_CHECKED: AtomicBool = AtomicBool::new(false);
    if !CWD_CHECKED.swap(true, Ordering::Relaxed) {
        let is_inside = |cwd: &[u8]| [DEVICE, PREFIXES[0]].iter().any(|part| after(cwd, part).is_some());
        if with_link(c"/proc/self/cwd", is_inside) == Some(true) {
            ENTERED.store(true, Ordering::Relaxed);
        }
    }
    ENTERED.load(Ordering::Relaxed)
}

/// If the newly opened `fd` is a changing attribute, makes it read as the present value.
pub fn refresh(fd: c_int) {
    let mut link = [0; 32];
    let _ = write!(&mut link[..], "/proc/self/fd/{fd}");
    let Ok(link) = CStr::from_bytes_until_nul(&link) else { return };
    with_link(link, |path| {
        let name = str::from_utf8(after(path, ATTRIBUTES)?).ok()?;
        keeping_errno(|| guard(None, || swap(fd, attributes::read(name)?).ok()))
    });
}

fn swap(fd: c_int, value: attributes::Value) -> Result<(), Errno> {
    let replacement = match value {
        attributes::Value::Text(text) => {
            let file = fs::memfd_create(c"softverbs", MemfdFlags::CLOEXEC)?;
            rustix::io::pwrite(&file, format!("{text}\n").as_bytes(), 0)?;
            file
        }
        // Reading an epoll descriptor fails with EINVAL, just as the kernel's file would.
        attributes::Value::Invalid => rustix::event::epoll::create(rustix::event::epoll::CreateFlags::CLOEXEC)?,
    };
    // SAFETY: the descriptor is open, and not closed here.
    let mut target = ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(fd) });
    let close_on_exec = rustix::io::fcntl_getfd(target.as_fd())?.contains(FdFlags::CLOEXEC);
    rustix::io::dup3(replacement, &mut target, if close_on_exec { DupFlags::CLOEXEC } else { DupFlags::empty() })
}

/// Reads a link without allocating. The buffer suits the tree's paths and a signal handler's stack alike.
#[inline(never)]
fn with_link<T>(link: &CStr, body: impl FnOnce(&[u8]) -> T) -> Option<T> {
    let mut buffer = [MaybeUninit::uninit(); 1024];
    let (target, _) = fs::readlinkat_raw(fs::CWD, link, &mut buffer).ok()?;
    Some(body(target))
}

fn after<'a>(path: &'a [u8], part: &str) -> Option<&'a [u8]> {
    let start = path.windows(part.len()).position(|window| window == part.as_bytes())?;
    Some(&path[start + part.len()..])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_view_is_only_the_rdma_paths() {
        for path in ["/sys/class/infiniband", "/sys//class/infiniband_verbs/x", "/dev/infiniband", "/dev/infiniband/a"]
        {
            assert!(in_view(path.as_bytes()), "{path}");
        }
        for path in ["", "/", "/sys/class", "/sys/class/net", "sys/class/infiniband", "/dev/infinibandit"] {
            assert!(!in_view(path.as_bytes()), "{path}");
        }
    }
}
