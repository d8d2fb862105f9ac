//! Opening and closing the device.

use std::ffi::{CStr, c_int};
use std::os::fd::{FromRawFd, IntoRawFd, OwnedFd};
use std::ptr;

use softverbs_engine::{Context, Device, Verb};

use super::call::refuse;
use super::descriptors::{self, Descriptor};
use crate::boundary::{guard, keeping_errno};
use crate::rdma_core::Driver;
use crate::sys::{ibv_context, ibv_device};

#[repr(C)]
pub struct OpenContext {
    ibv: ibv_context,
    engine: Context,
    driver: &'static Driver,
}

/// # Safety
/// `context` must be open.
#[inline(always)]
pub unsafe fn engine(context: *const ibv_context) -> Context {
    // SAFETY: only `open` makes contexts that have our ops.
    unsafe { (*context.cast::<OpenContext>()).engine }
}

/// # Safety
/// `context` must be open.
pub unsafe fn driver(context: *const ibv_context) -> &'static Driver {
    // SAFETY: as in `engine`.
    unsafe { (*context.cast::<OpenContext>()).driver }
}

/// Gives null with `errno` set on failure.
///
/// # Safety
/// As for [`Driver::new_context`].
pub unsafe fn open(driver: &'static Driver, device: *mut ibv_device, fd: c_int) -> *mut ibv_context {
    // SAFETY: the descriptor is ours, and libibverbs has named the device.
    let (fd, name) = unsafe { (OwnedFd::from_raw_fd(fd), CStr::from_ptr((*device).name.as_ptr())) };
    let engine = match keeping_errno(|| Device::get().and_then(|own| own.call(Verb::OpenDevice, || own.open()))) {
        Ok(engine) => engine,
        Err(error) => {
            drop(fd);
            return refuse::<*mut ibv_context>(Verb::OpenDevice, error);
        }
    };
    let (fd, async_fd) = (fd.into_raw_fd(), engine.async_fd());
    descriptors::add(fd, engine, Descriptor::Commands);
    descriptors::add(async_fd, engine, Descriptor::AsyncEvents);
    // SAFETY: the context is followed by room for the rest of an `OpenContext`.
    unsafe {
        let Some(context) = driver.new_context(device, fd, size_of::<OpenContext>()) else {
            keeping_errno(|| release(engine));
            return ptr::null_mut();
        };
        (*context).async_fd = async_fd;
        (*context).num_comp_vectors = Context::COMPLETION_VECTORS as c_int;
        (&raw mut (*context.cast::<OpenContext>()).engine).write(engine);
        (&raw mut (*context.cast::<OpenContext>()).driver).write(driver);
        tracing::debug!(target: "verbs", "ibv_open_device({name:?}) = {context:?}");
        context
    }
}

pub unsafe extern "C" fn close(context: *mut ibv_context) {
    // SAFETY: the verb's contract.
    guard((), || unsafe {
        tracing::debug!(target: "verbs", "ibv_close_device({context:?})");
        release(engine(context));
        // The engine has closed it.
        (*context).async_fd = -1;
        driver(context).free_context(context);
    });
}

fn release(engine: Context) {
    descriptors::forget_context(engine);
    engine.close();
}
