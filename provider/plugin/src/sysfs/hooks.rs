//! The libc functions that the plugin exports. They take effect only when it is preloaded.
//!
//! Each calls the next definition in the lookup order, so other preloads still see the call. Many are cancellation
//! points, hence "C-unwind". The variadic `open` family is defined with a fixed `mode`, which x86-64 and aarch64
//! pass alike.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::os::unix::ffi::OsStrExt;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

use libc::{DIR, FILE, mode_t};
use rustix::io::Errno;

use super::{in_view, refresh, relative_paths_matter, relocate, root};
use crate::boundary::{guard, keeping_errno, set_errno};
use crate::rdma_core;

type Path = *const c_char;
type Buffer = *mut c_void;

/// The definition that one of ours hides.
struct Next {
    name: &'static str,
    address: AtomicPtr<c_void>,
}

impl Next {
    fn get(&self) -> *mut c_void {
        let mut address = self.address.load(Ordering::Relaxed);
        if address.is_null() {
            // SAFETY: the name ends in a NUL.
            address = keeping_errno(|| unsafe { libc::dlsym(libc::RTLD_NEXT, self.name.as_ptr().cast()) });
            self.address.store(address, Ordering::Relaxed);
        }
        address
    }
}

/// A C result that can say "see errno".
trait Outcome {
    const FAILED: Self;

    fn failure(errno: Errno) -> Self
    where
        Self: Sized,
    {
        set_errno(errno);
        Self::FAILED
    }
}

impl Outcome for c_int {
    const FAILED: Self = -1;
}

impl Outcome for isize {
    const FAILED: Self = -1;
}

impl<T> Outcome for *mut T {
    const FAILED: Self = ptr::null_mut();
}

/// Exports each function under all its names. In the body, the identifier between bars is the next definition.
macro_rules! export {
    ($(fn [$($name:ident),+] $arguments:tt -> $result:ty = |$next:ident| $body:expr;)*) => {
        $($(export!(@one $name $arguments $result, $next, $body);)+)*

        /// Looks everything up now, because `dlsym` is not safe in a signal handler or inside an allocator.
        pub fn on_load() {
            $($($name::NEXT.get();)+)*
            // SAFETY: takes no argument. It clears the error left by a name that this libc lacks.
            unsafe { libc::dlerror() };
        }
    };
    (@one $name:ident ($($argument:ident: $type:ty),*) $result:ty, $next:ident, $body:expr) => {
        mod $name {
            pub(super) static NEXT: super::Next = super::Next {
                name: concat!(stringify!($name), "\0"),
                address: super::AtomicPtr::new(std::ptr::null_mut()),
            };
        }

        #[unsafe(no_mangle)]
        pub unsafe extern "C-unwind" fn $name($($argument: $type),*) -> $result {
            type Function = unsafe extern "C-unwind" fn($($type),*) -> $result;
            // SAFETY: the next definition has this signature, and the caller's duties are those that libc documents.
            unsafe {
                match std::mem::transmute::<*mut c_void, Option<Function>>($name::NEXT.get()) {
                    Some($next) => $body,
                    None => Outcome::failure(Errno::NOSYS),
                }
            }
        }
    };
}

export! {
    fn [open, open64](path: Path, flags: c_int, mode: mode_t) -> c_int =
        |next| open_with(path, flags, |path, flags| next(path, flags, mode));
    fn [__open_2, __open64_2](path: Path, flags: c_int) -> c_int =
        |next| open_with(path, flags, |path, flags| next(path, flags));
    fn [openat, openat64](dir: c_int, path: Path, flags: c_int, mode: mode_t) -> c_int =
        |next| open_with(path, flags, |path, flags| next(dir, path, flags, mode));
    fn [__openat_2, __openat64_2](dir: c_int, path: Path, flags: c_int) -> c_int =
        |next| open_with(path, flags, |path, flags| next(dir, path, flags));
    fn [fopen, fopen64](path: Path, mode: Path) -> *mut FILE = |next| fopen_with(path, mode, |path| next(path, mode));

    fn [stat, stat64, lstat, lstat64](path: Path, out: Buffer) -> c_int = |next| at(path, |path| next(path, out));
    fn [__xstat, __xstat64, __lxstat, __lxstat64](version: c_int, path: Path, out: Buffer) -> c_int =
        |next| at(path, |path| next(version, path, out));
    fn [fstatat, fstatat64](dir: c_int, path: Path, out: Buffer, flags: c_int) -> c_int =
        |next| at(path, |path| next(dir, path, out, flags));
    fn [__fxstatat, __fxstatat64](version: c_int, dir: c_int, path: Path, out: Buffer, flags: c_int) -> c_int =
        |next| at(path, |path| next(version, dir, path, out, flags));
    fn [statx](dir: c_int, path: Path, flags: c_int, mask: c_uint, out: Buffer) -> c_int =
        |next| at(path, |path| next(dir, path, flags, mask, out));
    fn [access, eaccess, euidaccess](path: Path, mode: c_int) -> c_int = |next| at(path, |path| next(path, mode));
    fn [faccessat](dir: c_int, path: Path, mode: c_int, flags: c_int) -> c_int =
        |next| at(path, |path| next(dir, path, mode, flags));
    fn [getxattr, lgetxattr](path: Path, name: Path, out: Buffer, size: usize) -> isize =
        |next| at(path, |path| next(path, name, out, size));
    fn [listxattr, llistxattr](path: Path, out: Buffer, size: usize) -> isize =
        |next| at(path, |path| next(path, out, size));

    fn [readlink](path: Path, out: Buffer, size: usize) -> isize = |next| at(path, |path| next(path, out, size));
    fn [__readlink_chk](path: Path, out: Buffer, size: usize, room: usize) -> isize =
        |next| at(path, |path| next(path, out, size, room));
    fn [readlinkat](dir: c_int, path: Path, out: Buffer, size: usize) -> isize =
        |next| at(path, |path| next(dir, path, out, size));
    fn [realpath](path: Path, out: Buffer) -> *mut c_char = |next| realpath_with(path, |path| next(path, out));
    fn [__realpath_chk](path: Path, out: Buffer, room: usize) -> *mut c_char =
        |next| realpath_with(path, |path| next(path, out, room));
    fn [canonicalize_file_name](path: Path) -> *mut c_char = |next| realpath_with(path, |path| next(path));

    fn [chdir](path: Path) -> c_int = |next| at(path, |path| next(path));
    fn [opendir](path: Path) -> *mut DIR = |next| {
        attach_if_listing_devices(path);
        at(path, |path| next(path))
    };
    fn [scandir, scandir64](path: Path, out: Buffer, filter: Buffer, compare: Buffer) -> c_int =
        |next| at(path, |path| next(path, out, filter, compare));
    fn [glob, glob64](pattern: Path, flags: c_int, on_error: Buffer, out: *mut Glob) -> c_int =
        |next| next(pattern, glob_flags(pattern, flags, out), on_error, out);

    // Where the kernel has RDMA, libibverbs believes its netlink answer, even if empty, and never reads sysfs.
    fn [socket](family: c_int, kind: c_int, protocol: c_int) -> c_int = |next| match (family, protocol) {
        (libc::AF_NETLINK, libc::NETLINK_RDMA) => Outcome::failure(Errno::PROTONOSUPPORT),
        _ => next(family, kind, protocol),
    };
}

/// Makes `call` with the real path behind `path`.
unsafe fn at<T>(path: Path, call: impl FnOnce(Path) -> T) -> T {
    // SAFETY: the caller passes null or a C string.
    call(unsafe { relocate(path) }.as_deref().map_or(path, CStr::as_ptr))
}

unsafe fn open_with(path: Path, flags: c_int, call: impl FnOnce(Path, c_int) -> c_int) -> c_int {
    let writes = flags & libc::O_ACCMODE != libc::O_RDONLY || flags & libc::O_TRUNC != 0;
    // SAFETY: the caller passes null or a C string.
    let (real, relative) = unsafe { (relocate(path), is_relative(path)) };
    let fd = match &real {
        Some(real) if writes && !is_device_node(real) => return Outcome::failure(Errno::ACCESS),
        Some(real) => call(real.as_ptr(), flags & !libc::O_CREAT),
        None => call(path, flags),
    };
    let reads = !writes && flags & (libc::O_PATH | libc::O_DIRECTORY) == 0;
    if fd >= 0 && reads && (real.is_some() || relative && relative_paths_matter()) {
        refresh(fd);
    }
    fd
}

unsafe fn fopen_with(path: Path, mode: Path, call: impl FnOnce(Path) -> *mut FILE) -> *mut FILE {
    let mut file = ptr::null_mut();
    // SAFETY: the caller passes C strings, and `fileno` is given an open stream.
    unsafe {
        let mode = CStr::from_ptr(mode).to_bytes();
        let flags = if mode.starts_with(b"r") && !mode.contains(&b'+') { libc::O_RDONLY } else { libc::O_RDWR };
        open_with(path, flags, |path, _| {
            file = call(path);
            if file.is_null() { -1 } else { libc::fileno(file) }
        });
    }
    file
}

/// Runs share the tree, so not even root may write to it through the view.
fn is_device_node(real: &CStr) -> bool {
    rustix::fs::stat(real).is_ok_and(|status| status.st_mode & libc::S_IFMT == libc::S_IFCHR)
}

unsafe fn is_relative(path: Path) -> bool {
    // SAFETY: a C string has at least one byte.
    !path.is_null() && unsafe { *path } != b'/' as c_char
}

/// Resolves inside the tree, and gives the result its name in the view.
unsafe fn realpath_with(path: Path, call: impl FnOnce(Path) -> *mut c_char) -> *mut c_char {
    // SAFETY: the caller passes null or a C string, and a result that is not null is a C string that we may edit.
    unsafe {
        let Some(real) = relocate(path) else { return call(path) };
        let resolved = call(real.as_ptr());
        if !resolved.is_null()
            && let Some(rest) = CStr::from_ptr(resolved).to_bytes_with_nul().strip_prefix(root().as_os_str().as_bytes())
        {
            let (skip, len) = (root().as_os_str().len(), rest.len());
            ptr::copy(resolved.add(skip), resolved, len);
        }
        resolved
    }
}

/// `ibv_get_device_list` starts by listing this directory, and librdmacm calls that before it opens anything. So
/// this is early enough for libraries that were loaded after us.
unsafe fn attach_if_listing_devices(path: Path) {
    // SAFETY: the caller passes null or a C string.
    if !path.is_null() && unsafe { CStr::from_ptr(path) }.to_bytes().ends_with(b"/class/infiniband_verbs") {
        guard((), rdma_core::attach);
    }
}

/// glibc's `glob_t`, whose callbacks the libc crate hides.
#[repr(C)]
pub struct Glob {
    results: [usize; 4],
    /// closedir, readdir, opendir, lstat and stat
    callbacks: [*const (); 5],
}

/// `glob` reads directories behind our back, unless it is handed the functions to use.
unsafe fn glob_flags(pattern: Path, flags: c_int, out: *mut Glob) -> c_int {
    // SAFETY: the caller passes a C string and a `glob_t`, where these are not null.
    unsafe {
        if pattern.is_null() || out.is_null() || !in_view(CStr::from_ptr(pattern).to_bytes()) {
            return flags;
        }
        if flags & libc::GLOB_ALTDIRFUNC == 0 {
            (*out).callbacks = [libc::closedir as _, libc::readdir as _, opendir as _, lstat as _, stat as _];
        }
    }
    flags | libc::GLOB_ALTDIRFUNC
}
