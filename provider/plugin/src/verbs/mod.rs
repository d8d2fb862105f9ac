//! The verbs: C structs to engine calls and back.

use std::ffi::c_int;

use crate::imports::Redirect;
use crate::rdma_core::{Driver, Op};
use crate::sys::{ibv_context, ibv_device};
use crate::sysfs;

pub const OPS: &[(Op, *const ())] = &[(Op::FreeContext, close as _)];

/// The imports of libibverbs that are answered here.
pub const REDIRECTS: &[Redirect] = &[
    Redirect::new(c"opendir", sysfs::opendir as _),
    Redirect::new(c"openat", sysfs::openat_in_plugin_mode as _),
    Redirect::new(c"openat64", sysfs::openat_in_plugin_mode as _),
];

#[repr(C)]
struct Context {
    ibv: ibv_context,
    driver: &'static Driver,
}

/// # Safety
/// As for [`Driver::new_context`].
pub unsafe fn open(driver: &'static Driver, device: *mut ibv_device, fd: c_int) -> *mut ibv_context {
    // SAFETY: the context is followed by room for the rest of `Context`.
    unsafe {
        let Some(context) = driver.new_context(device, fd, size_of::<Context>()) else { return std::ptr::null_mut() };
        (&raw mut (*context.cast::<Context>()).driver).write(driver);
        context
    }
}

unsafe extern "C" fn close(context: *mut Context) {
    // SAFETY: it came from `open`.
    unsafe { (*context).driver.free_context(context.cast()) }
}
