//! rdma-core's private provider structs, as far as they have stayed the same from release 37 to 65.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;

use crate::sys::{ibv_device, ibv_mr};

/// `struct verbs_device`
#[repr(C)]
pub struct VerbsDevice {
    pub device: ibv_device,
    pub ops: *const DeviceOps,
    pub refcount: c_int,
    /// The list entry, the sysfs record and `core_support`, all set by libibverbs, and room for a later release.
    rest: [usize; 32],
}

impl VerbsDevice {
    pub fn zeroed() -> VerbsDevice {
        // SAFETY: every field is an integer, a raw pointer or an optional function.
        unsafe { std::mem::zeroed() }
    }
}

/// Gives the start of a `struct verbs_context`, or null with `errno` set.
pub type AllocContext = unsafe extern "C" fn(*mut ibv_device, c_int, *mut c_void) -> *mut c_void;

/// `struct verbs_device_ops`
#[repr(C)]
pub struct DeviceOps {
    pub name: *const c_char,
    pub match_min_abi_version: u32,
    pub match_max_abi_version: u32,
    pub match_table: *const MatchEntry,
    pub static_providers: *const c_void,
    pub match_device: *const c_void,
    pub alloc_context: AllocContext,
    pub import_context: *const c_void,
    pub alloc_device: Option<unsafe extern "C" fn(*mut c_void) -> *mut VerbsDevice>,
    pub uninit_device: Option<unsafe extern "C" fn(*mut VerbsDevice)>,
    /// Ops that a later release adds read as absent.
    pub spare: [usize; 8],
}

// SAFETY: it is never written after it is made, and points only to constants.
unsafe impl Sync for DeviceOps {}

impl DeviceOps {
    pub const fn new(alloc_context: AllocContext) -> DeviceOps {
        DeviceOps {
            name: c"softverbs".as_ptr(),
            match_min_abi_version: 0,
            match_max_abi_version: u32::MAX,
            match_table: ptr::null(),
            static_providers: ptr::null(),
            match_device: ptr::null(),
            alloc_context,
            import_context: ptr::null(),
            alloc_device: None,
            uninit_device: None,
            spare: [0; 8],
        }
    }
}

/// `struct verbs_match_ent`
#[repr(C)]
pub struct MatchEntry {
    driver_data: *const c_void,
    modalias: *const c_char,
    vendor: u16,
    device: u16,
    kind: u8,
}

impl MatchEntry {
    pub const END: MatchEntry =
        MatchEntry { driver_data: ptr::null(), modalias: ptr::null(), vendor: 0, device: 0, kind: 0 };

    pub const fn modalias(pattern: &'static std::ffi::CStr) -> MatchEntry {
        MatchEntry { modalias: pattern.as_ptr(), kind: 2, ..MatchEntry::END }
    }
}

/// `struct verbs_mr`. libibverbs reads `access` to learn whether the region was kept from forks.
#[repr(C)]
pub struct VerbsMr {
    pub ibv: ibv_mr,
    pub kind: u32,
    pub access: c_int,
}

/// The bit of `verbs_qp.comp_mask` that makes `ibv_qp_to_qp_ex` succeed.
pub const QP_IS_EXTENDED: u32 = 1 << 1;

/// More than any release's `struct verbs_qp` needs, in words of `comp_mask`'s size.
pub const QP_WORDS: usize = 128;

/// More than any release's `struct verbs_context_ops` has.
pub const OP_SLOTS: usize = 256;

/// `struct verbs_context_ops`: function pointers in an order that each release chooses anew.
pub type OpTable = [usize; OP_SLOTS];
