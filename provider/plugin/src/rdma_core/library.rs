//! The functions that we call in one loaded copy of libibverbs.

use std::ffi::{CStr, CString, c_int, c_void};
use std::ops::RangeInclusive;

use super::Error;
use super::abi::{DeviceOps, OpTable};
use crate::imports::Object;
use crate::sys::{ibv_context, ibv_device};

/// Numbers that the private ABI may carry. It takes the number of the release that last changed it.
const PRIVATE_ABIS: RangeInclusive<u32> = 34..=200;

pub struct Library {
    pub object: Object,
    pub private_abi: u32,
    pub register_driver: unsafe extern "C" fn(*const DeviceOps),
    /// Takes the device, its descriptor, the size to allocate, the offset of the context in that, and a driver id.
    pub init_and_alloc_context: unsafe extern "C" fn(*mut ibv_device, c_int, usize, usize, u32) -> *mut c_void,
    pub set_ops: unsafe extern "C" fn(*mut c_void, *const OpTable),
    pub uninit_context: unsafe extern "C" fn(*mut c_void),
    pub open_device: unsafe extern "C" fn(*mut ibv_device) -> *mut ibv_context,
}

impl Library {
    pub fn bind(object: Object) -> Result<Library, Error> {
        // This came with release 37, the first that can open the scratch device of the layout probe.
        object.symbol(c"__verbs_log").ok_or(Error::TooOld)?;
        // SAFETY: each name is given the signature that it has had since release 34.
        unsafe {
            let (private_abi, register_driver) = PRIVATE_ABIS
                .into_iter()
                .find_map(|abi| {
                    let name = CString::new(format!("verbs_register_driver_{abi}")).ok()?;
                    Some((abi, function(&object, &name).ok()?))
                })
                .ok_or_else(|| Error::Missing("verbs_register_driver".into()))?;
            Ok(Library {
                private_abi,
                register_driver,
                init_and_alloc_context: function(&object, c"_verbs_init_and_alloc_context")?,
                set_ops: function(&object, c"verbs_set_ops")?,
                uninit_context: function(&object, c"verbs_uninit_context")?,
                open_device: function(&object, c"ibv_open_device")?,
                object,
            })
        }
    }
}

/// # Safety
/// `F` must be a function pointer type with the symbol's signature.
pub unsafe fn function<F: Copy>(object: &Object, name: &CStr) -> Result<F, Error> {
    const { assert!(size_of::<F>() == size_of::<usize>()) };
    let address = object.symbol(name).ok_or_else(|| Error::Missing(name.to_string_lossy().into()))?;
    // SAFETY: the caller vouches for the type.
    Ok(unsafe { std::mem::transmute_copy(&address) })
}
