//! What all verbs share: no panic gets out, the call is traced, and a refusal becomes an errno.

use std::ffi::c_int;
use std::{fmt, ptr};

use rustix::io::Errno;
use softverbs_engine::{Context, Error, Result, Verb};

use crate::boundary::{guard, guard_data_path, set_errno};

/// What a verb gives on success, and how C is told of a failure.
pub trait Outcome: fmt::Debug {
    type C;
    fn success(self) -> Self::C;
    fn failure(errno: Errno) -> Self::C;
}

impl Outcome for () {
    type C = c_int;

    #[inline]
    fn success(self) -> c_int {
        0
    }

    fn failure(errno: Errno) -> c_int {
        errno.raw_os_error()
    }
}

impl<T> Outcome for *mut T {
    type C = Self;

    fn success(self) -> Self {
        self
    }

    fn failure(_: Errno) -> Self {
        ptr::null_mut()
    }
}

/// Runs a verb of the data path, which traces its own requests and completions.
#[inline(always)]
pub fn fast<T: Outcome>(context: Context, verb: Verb, body: impl FnOnce() -> Result<T>) -> T::C {
    guard_data_path(T::failure(Errno::IO), || {
        context.device().call(verb, body).map_or_else(|e| refuse::<T>(verb, e), T::success)
    })
}

/// Runs any other verb.
pub fn traced<T: Outcome>(
    context: Context,
    verb: Verb,
    arguments: fmt::Arguments,
    body: impl FnOnce() -> Result<T>,
) -> T::C {
    guard(T::failure(Errno::IO), || match context.device().call(verb, body) {
        Ok(value) => {
            tracing::debug!(target: "verbs", "{verb}({arguments}) = {value:?}");
            value.success()
        }
        Err(error) => refuse::<T>(format_args!("{verb}({arguments})"), error),
    })
}

/// Sets `errno` even where the result carries it, as the kernel's providers do: programs call `perror` there.
#[cold]
pub fn refuse<T: Outcome>(call: impl fmt::Display, error: Error) -> T::C {
    let errno = error.errno();
    tracing::debug!(target: "verbs", "{call} fails with errno {}: {error}", errno.raw_os_error());
    set_errno(errno);
    T::failure(errno)
}

/// Refuses the bits of `field` that are not `supported`.
pub fn only(field: &str, bits: impl Into<u64>, supported: u32) -> Result<()> {
    match bits.into() & !u64::from(supported) {
        0 => Ok(()),
        others => Err(Error::unsupported(format_args!("{others:#x} in {field}"))),
    }
}

/// # Safety
/// `pointer` must be null or valid for `'a`.
#[inline]
pub unsafe fn required<'a, T>(field: &str, pointer: *const T) -> Result<&'a T> {
    // SAFETY: the caller vouches for it.
    unsafe { pointer.as_ref() }.ok_or_else(|| Error::invalid(format_args!("{field} is NULL")))
}

/// # Safety
/// `first` must be null or point to `len` values that are valid for `'a`.
#[inline(always)]
pub unsafe fn array<'a, T>(field: &str, first: *const T, len: usize) -> Result<&'a [T]> {
    if len == 0 {
        Ok(&[])
    } else if first.is_null() || len > i32::MAX as usize {
        Err(bad_array(field, first.is_null()))
    } else {
        // SAFETY: the caller vouches for it.
        Ok(unsafe { std::slice::from_raw_parts(first, len) })
    }
}

#[cold]
fn bad_array(field: &str, is_null: bool) -> Error {
    Error::invalid(format_args!("{field} {}", if is_null { "is NULL" } else { "has a negative or absurd length" }))
}
