//! Memory regions, windows and device memory.

use std::ffi::{c_int, c_uint, c_void};
use std::{ptr, slice};

use softverbs_engine::{Access, Dm, Error, Mr, Mw, Pd, Registration, Result, Sge, Translation, Verb, WindowType};

use super::call::{array, only, required, traced};
use super::context::engine;
use super::describe;
use crate::c_heap::{free, leak};
use crate::rdma_core::abi::VerbsMr;
use crate::sys::*;

/// Flags that a device may ignore, such as relaxed ordering.
const OPTIONAL_ACCESS: c_uint = 0x3ff << 20;
/// `ibv_advise_mr` is to return only when it is done, as ours always does.
const ADVISE_FLUSH: u32 = 1;

fn access(flags: c_uint) -> Access {
    Access::from_bits_retain(flags & !OPTIONAL_ACCESS)
}

fn region(pd: &ibv_pd, made: Registration<Mr>, addr: *mut c_void, length: usize, access: Access) -> *mut VerbsMr {
    let Registration { handle: Mr(handle), key } = made;
    tracing::debug!(target: "verbs", "the new region has key {key:#010x}");
    let (context, pd) = (pd.context, ptr::from_ref(pd).cast_mut());
    let ibv = ibv_mr { context, pd, addr, length, handle, lkey: key, rkey: key };
    leak(VerbsMr { ibv, kind: 0, access: access.bits() as c_int })
}

pub unsafe extern "C" fn reg_mr(pd: &ibv_pd, addr: *mut c_void, len: usize, iova: u64, flags: c_uint) -> *mut VerbsMr {
    let (translation, access) = (Translation { address: addr as u64, len: len as u64, iova }, access(flags));
    // SAFETY: the verb's contract, by which the program hands this memory to the device.
    unsafe {
        let engine = engine(pd.context);
        traced(
            engine,
            Verb::RegMr,
            format_args!("pd={pd:p}, {len} bytes at {addr:?}, iova={iova:#x}, {access}"),
            || Ok(region(pd, engine.reg_mr(Pd(pd.handle), translation, access)?, addr, len, access)),
        )
    }
}

pub unsafe extern "C" fn reg_mr_ex(pd: &ibv_pd, wanted: *const ibv_mr_init_attr) -> *mut VerbsMr {
    // SAFETY: the verb's contract. Fields are read only if the mask names them.
    unsafe {
        let mask = (*wanted).comp_mask;
        let names = |bit| mask & u64::from(bit) != 0;
        let mut checked = only("comp_mask", mask, IBV_REG_MR_MASK_ADDR | IBV_REG_MR_MASK_IOVA);
        if checked.is_ok() && !names(IBV_REG_MR_MASK_ADDR) {
            checked = Err(Error::invalid("comp_mask lacks IBV_REG_MR_MASK_ADDR"));
        }
        if let Err(error) = checked {
            return traced(engine(pd.context), Verb::RegMr, format_args!("comp_mask={mask:#x}"), || {
                Err::<*mut _, _>(error)
            });
        }
        let iova = if names(IBV_REG_MR_MASK_IOVA) { (*wanted).iova } else { (*wanted).addr as u64 };
        reg_mr(pd, (*wanted).addr, (*wanted).length, iova, (*wanted).access as c_uint)
    }
}

pub unsafe extern "C" fn rereg_mr(
    mr: *mut VerbsMr,
    changes: c_uint,
    pd: *const ibv_pd,
    addr: *mut c_void,
    len: usize,
    flags: c_uint,
) -> c_int {
    let changes = |bit| changes & bit != 0;
    let translation = Translation { address: addr as u64, len: len as u64, iova: addr as u64 };
    let translation = changes(IBV_REREG_MR_CHANGE_TRANSLATION).then_some(translation);
    let access = changes(IBV_REREG_MR_CHANGE_ACCESS).then(|| access(flags));
    let pd = changes(IBV_REREG_MR_CHANGE_PD).then_some(pd);
    // SAFETY: as in `reg_mr`.
    unsafe {
        let engine = engine((*mr).ibv.context);
        traced(
            engine,
            Verb::ReregMr,
            format_args!("{mr:?}, pd={pd:?}, {len} bytes at {addr:?}, access={access:?}"),
            || {
                let pd = pd.map(|pd| required("pd", pd)).transpose()?.map(|pd| Pd(pd.handle));
                if pd.is_none() && translation.is_none() && access.is_none() {
                    return Err(Error::invalid("flags is 0, so there is nothing to change"));
                }
                engine.rereg_mr(Mr((*mr).ibv.handle), pd, translation, access)
            },
        )
    }
}

pub unsafe extern "C" fn dereg_mr(mr: *mut VerbsMr) -> c_int {
    // SAFETY: the verb's contract.
    unsafe {
        let ibv_mr { context, handle, lkey, .. } = (*mr).ibv;
        let engine = engine(context);
        traced(engine, Verb::DeregMr, format_args!("key={lkey:#010x}"), || {
            engine.dereg_mr(Mr(handle)).map(|()| free(mr))
        })
    }
}

pub unsafe extern "C" fn advise_mr(pd: &ibv_pd, advice: c_uint, flags: u32, list: *const Sge, len: u32) -> c_int {
    // SAFETY: the verb's contract; `Sge` is laid out like `ibv_sge`.
    let (engine, ranges) = unsafe { (engine(pd.context), array("sg_list", list, len as usize)) };
    traced(
        engine,
        Verb::AdviseMr,
        format_args!("pd={pd:p}, advice={advice}, {}", describe::list(ranges.as_deref().unwrap_or(&[]))),
        || {
            only("flags", flags, ADVISE_FLUSH).map_err(Error::invalid)?;
            let (for_write, fault_in) = match advice {
                IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH => (false, true),
                IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_WRITE => (true, true),
                IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT => (false, false),
                _ => return Err(Error::unsupported(format_args!("advice {advice}"))),
            };
            match ranges.clone()? {
                [] => Err(Error::invalid("num_sge is 0")),
                ranges => engine.advise_mr(Pd(pd.handle), ranges, for_write, fault_in),
            }
        },
    )
}

fn window_type(code: ibv_mw_type) -> Result<WindowType> {
    match code {
        IBV_MW_TYPE_1 => Ok(WindowType::One),
        IBV_MW_TYPE_2 => Ok(WindowType::Two),
        _ => Err(Error::invalid(format_args!("the type is {code}, but windows are of type 1 or 2"))),
    }
}

pub unsafe extern "C" fn alloc_mw(pd: *mut ibv_pd, code: ibv_mw_type) -> *mut ibv_mw {
    // SAFETY: the verb's contract.
    let (engine, ibv_pd { context, handle }) = unsafe { (engine((*pd).context), *pd) };
    traced(engine, Verb::AllocMw, format_args!("pd={pd:?}, type={code}"), || {
        let Registration { handle: Mw(handle), key } = engine.alloc_mw(Pd(handle), window_type(code)?)?;
        Ok(leak(ibv_mw { context, pd, rkey: key, handle, type_: code }))
    })
}

pub unsafe extern "C" fn dealloc_mw(mw: *mut ibv_mw) -> c_int {
    // SAFETY: the verb's contract.
    unsafe {
        let engine = engine((*mw).context);
        traced(engine, Verb::DeallocMw, format_args!("{mw:?}"), || {
            engine.dealloc_mw(Mw((*mw).handle)).map(|()| free(mw))
        })
    }
}

/// `IBV_DM_MASK_HANDLE`
const DM_HAS_HANDLE: u32 = 1;

pub unsafe extern "C" fn alloc_dm(context: *mut ibv_context, wanted: &ibv_alloc_dm_attr) -> *mut ibv_dm {
    // SAFETY: the verb's contract.
    let engine = unsafe { engine(context) };
    traced(engine, Verb::AllocDm, format_args!("{wanted:?}"), || {
        only("comp_mask", wanted.comp_mask, 0).map_err(Error::invalid)?;
        let Dm(handle) = engine.alloc_dm(wanted.length as u64)?;
        let (memcpy_to_dm, memcpy_from_dm) = (Some(copy_to_dm as _), Some(copy_from_dm as _));
        Ok(leak(ibv_dm { context, memcpy_to_dm, memcpy_from_dm, comp_mask: DM_HAS_HANDLE, handle }))
    })
}

pub unsafe extern "C" fn free_dm(dm: *mut ibv_dm) -> c_int {
    // SAFETY: the verb's contract.
    unsafe {
        let engine = engine((*dm).context);
        traced(engine, Verb::FreeDm, format_args!("{dm:?}"), || engine.free_dm(Dm((*dm).handle)).map(|()| free(dm)))
    }
}

unsafe extern "C" fn copy_to_dm(dm: *mut ibv_dm, offset: u64, from: *const c_void, len: usize) -> c_int {
    // SAFETY: the verb's contract.
    unsafe {
        let engine = engine((*dm).context);
        traced(engine, Verb::MemcpyToDm, format_args!("{dm:?}, offset={offset}, {len} bytes at {from:?}"), || {
            engine.copy_to_dm(Dm((*dm).handle), offset, array("host_addr", from.cast(), len)?)
        })
    }
}

unsafe extern "C" fn copy_from_dm(into: *mut c_void, dm: *mut ibv_dm, offset: u64, len: usize) -> c_int {
    // SAFETY: the verb's contract.
    unsafe {
        let engine = engine((*dm).context);
        traced(engine, Verb::MemcpyFromDm, format_args!("{dm:?}, offset={offset}, {len} bytes at {into:?}"), || {
            let is_empty = array::<u8>("host_addr", into.cast(), len)?.is_empty();
            let into = if is_empty { &mut [] } else { slice::from_raw_parts_mut(into.cast(), len) };
            engine.copy_from_dm(Dm((*dm).handle), offset, into)
        })
    }
}

pub unsafe extern "C" fn reg_dm_mr(
    pd: &ibv_pd,
    dm: *const ibv_dm,
    offset: u64,
    len: usize,
    flags: c_uint,
) -> *mut VerbsMr {
    let access = access(flags);
    // SAFETY: the verb's contract.
    unsafe {
        let engine = engine(pd.context);
        traced(engine, Verb::RegDmMr, format_args!("pd={pd:p}, {dm:?}, {len} bytes at {offset}, {access}"), || {
            let made = engine.reg_dm_mr(Pd(pd.handle), Dm(required("dm", dm)?.handle), offset, len as u64, access)?;
            // libibverbs did not keep this from forks, and ON_DEMAND stops it from undoing that.
            Ok(region(pd, made, ptr::null_mut(), len, access | Access::ON_DEMAND))
        })
    }
}
