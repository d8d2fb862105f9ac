//! The classic posting verbs.

use std::ffi::{c_int, c_uint};
use std::mem::offset_of;

use softverbs_engine::{
    Access, Ah, Atomic, Bind, DatagramTarget, Error, Grant, ReceivePoster, Remote, Result, SendFlags, SendPoster,
    SendRequest, Sge, Srq, Trailer, Verb, WindowType, Work,
};
use softverbs_wire::{QKey, Qpn};

use super::call::{array, fast, required};
use super::context::engine;
use super::describe;
use super::qp::QueuePair;
use crate::sys::*;

// Lists go to the engine as they are.
const _: () = assert!(
    size_of::<Sge>() == size_of::<ibv_sge>()
        && offset_of!(Sge, len) == offset_of!(ibv_sge, length)
        && offset_of!(Sge, key) == offset_of!(ibv_sge, lkey)
);

/// Like hardware, this ignores flags that it does not know.
#[inline(always)]
pub fn request(id: u64, work: Work, flags: c_uint) -> SendRequest {
    SendRequest { id, work, flags: SendFlags::from_bits_truncate(flags as u8) }
}

/// # Safety
/// `ah` must be null or live.
#[inline(always)]
pub unsafe fn target(ah: *const ibv_ah, qpn: u32, qkey: u32) -> Option<DatagramTarget> {
    // SAFETY: the caller vouches for it.
    unsafe { ah.as_ref() }.map(|ah| DatagramTarget { ah: Ah(ah.handle), qpn: Qpn::new(qpn), qkey: QKey(qkey) })
}

/// `window_type` is the type that the verb in use can bind.
///
/// # Safety
/// The window and the region must be null or live.
pub unsafe fn bind(window_type: WindowType, mw: *const ibv_mw, rkey: u32, to: &ibv_mw_bind_info) -> Result<Work> {
    // SAFETY: the caller vouches for them.
    let (window, region) = unsafe { (required("mw", mw)?.rkey, to.mr.as_ref().map_or(0, |mr| mr.lkey)) };
    let grant = Grant { address: to.addr, len: to.length, access: Access::from_bits_retain(to.mw_access_flags) };
    Ok(Work::Bind(Bind { window_type, window, rkey, region, grant }))
}

#[inline(always)]
pub fn submit(poster: &mut SendPoster, request: &SendRequest, sges: &[Sge], to: Option<DatagramTarget>) -> Result<()> {
    tracing::trace!(target: "verbs", "posting {}, {}", describe::request(request, to), describe::list(sges));
    poster.post(request, sges, to)
}

#[inline(always)]
unsafe fn work(wr: &ibv_send_wr) -> Result<Work> {
    // SAFETY: the opcode says which member of each union the program has set.
    unsafe {
        let immediate = || u32::from_be(wr.__bindgen_anon_1.imm_data);
        let remote = || Remote { address: wr.wr.rdma.remote_addr, rkey: wr.wr.rdma.rkey };
        let atomic = |operation| Work::Atomic {
            at: Remote { address: wr.wr.atomic.remote_addr, rkey: wr.wr.atomic.rkey },
            operation,
        };
        Ok(match wr.opcode {
            IBV_WR_SEND => Work::Send(Trailer::None),
            IBV_WR_SEND_WITH_IMM => Work::Send(Trailer::Immediate(immediate())),
            IBV_WR_SEND_WITH_INV => Work::Send(Trailer::Invalidate(wr.__bindgen_anon_1.invalidate_rkey)),
            IBV_WR_RDMA_WRITE => Work::Write { to: remote(), immediate: None },
            IBV_WR_RDMA_WRITE_WITH_IMM => Work::Write { to: remote(), immediate: Some(immediate()) },
            IBV_WR_RDMA_READ => Work::Read { from: remote() },
            IBV_WR_ATOMIC_CMP_AND_SWP => {
                atomic(Atomic::CompareSwap { compare: wr.wr.atomic.compare_add, swap: wr.wr.atomic.swap })
            }
            IBV_WR_ATOMIC_FETCH_AND_ADD => atomic(Atomic::FetchAdd(wr.wr.atomic.compare_add)),
            IBV_WR_LOCAL_INV => Work::Invalidate { rkey: wr.__bindgen_anon_1.invalidate_rkey },
            IBV_WR_BIND_MW => {
                let binding = &wr.__bindgen_anon_2.bind_mw;
                bind(WindowType::Two, binding.mw, binding.rkey, &binding.bind_info)?
            }
            opcode => return Err(bad_opcode(opcode)),
        })
    }
}

#[cold]
fn bad_opcode(opcode: ibv_wr_opcode) -> Error {
    match opcode {
        IBV_WR_FLUSH | IBV_WR_ATOMIC_WRITE => {
            Error::invalid("ibv_send_wr has no fields for this opcode; use ibv_wr_flush or ibv_wr_atomic_write")
        }
        IBV_WR_TSO | IBV_WR_DRIVER1 => Error::unsupported(format_args!("opcode {opcode}")),
        _ => Error::invalid(format_args!("opcode {opcode} is unknown")),
    }
}

pub unsafe extern "C" fn send(qp: *mut QueuePair, mut next: *mut ibv_send_wr, bad: *mut *mut ibv_send_wr) -> c_int {
    // SAFETY: the verb's contract.
    unsafe {
        let (engine, handle) = ((*qp).engine, (*qp).ibv.qp_base.handle);
        let is_datagram = (*qp).ibv.qp_base.qp_type == IBV_QPT_UD;
        let status = fast(engine, Verb::PostSend, || {
            tracing::trace!(target: "verbs", "ibv_post_send(qp={handle:#08x})");
            engine.post_send(handle, |poster| {
                while let Some(wr) = next.as_ref() {
                    let work = work(wr)?;
                    // Programs do not set the list of a request that has none.
                    let len = if work.operation().is_some() { wr.num_sge as usize } else { 0 };
                    let sges = array("sg_list", wr.sg_list.cast(), len)?;
                    let to = (is_datagram && matches!(work, Work::Send(_)))
                        .then(|| target(wr.wr.ud.ah, wr.wr.ud.remote_qpn, wr.wr.ud.remote_qkey));
                    submit(poster, &request(wr.wr_id, work, wr.send_flags), sges, to.flatten())?;
                    next = wr.next;
                }
                Ok(())
            })
        });
        report(status, next, bad)
    }
}

/// Tells the program which request failed, if one did.
#[inline(always)]
unsafe fn report<T>(status: c_int, failed: *mut T, bad: *mut *mut T) -> c_int {
    if status != 0 && !bad.is_null() {
        // SAFETY: the caller passes the program's `bad_wr`.
        unsafe { bad.write(failed) };
    }
    status
}

/// Leaves `next` at the request that failed.
#[inline(always)]
unsafe fn post_receives(poster: &mut ReceivePoster, next: &mut *mut ibv_recv_wr) -> Result<()> {
    // SAFETY: the caller passes the program's list.
    unsafe {
        while let Some(wr) = next.as_ref() {
            let sges = array("sg_list", wr.sg_list.cast(), wr.num_sge as usize)?;
            tracing::trace!(target: "verbs", "posting receive, wr_id={}, {}", wr.wr_id, describe::list(sges));
            poster.post(wr.wr_id, sges)?;
            *next = wr.next;
        }
    }
    Ok(())
}

pub unsafe extern "C" fn recv(qp: *mut QueuePair, mut next: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr) -> c_int {
    // SAFETY: the verb's contract.
    unsafe {
        let (engine, handle) = ((*qp).engine, (*qp).ibv.qp_base.handle);
        let status = fast(engine, Verb::PostRecv, || {
            tracing::trace!(target: "verbs", "ibv_post_recv(qp={handle:#08x})");
            engine.post_recv(handle, |poster| post_receives(poster, &mut next))
        });
        report(status, next, bad)
    }
}

pub unsafe extern "C" fn srq_recv(srq: *mut ibv_srq, mut next: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr) -> c_int {
    // SAFETY: the verb's contract.
    unsafe {
        let (engine, handle) = (engine((*srq).context), Srq((*srq).handle));
        let status = fast(engine, Verb::PostSrqRecv, || {
            tracing::trace!(target: "verbs", "ibv_post_srq_recv({srq:?})");
            engine.post_srq_recv(handle, |poster| post_receives(poster, &mut next))
        });
        report(status, next, bad)
    }
}

/// A window of type 1 gets its next key from the provider, at once.
pub unsafe extern "C" fn bind_mw(qp: *mut QueuePair, mw: *mut ibv_mw, wanted: &ibv_mw_bind) -> c_int {
    // SAFETY: the verb's contract.
    unsafe {
        let (engine, handle, old) = ((*qp).engine, (*qp).ibv.qp_base.handle, (*mw).rkey);
        let rkey = old & !0xff | old.wrapping_add(1) & 0xff;
        fast(engine, Verb::BindMw, || {
            tracing::trace!(target: "verbs", "ibv_bind_mw(qp={handle:#08x})");
            let request = request(wanted.wr_id, bind(WindowType::One, mw, rkey, &wanted.bind_info)?, wanted.send_flags);
            engine.post_send(handle, |poster| submit(poster, &request, &[], None))?;
            (*mw).rkey = rkey;
            Ok(())
        })
    }
}
