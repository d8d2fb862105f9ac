//! Extended QPs: the `ibv_wr_*` calls. They collect a batch, which `ibv_wr_complete` posts whole or not at all.

use std::ffi::{c_int, c_void};
use std::mem::offset_of;
use std::ops::Range;

use softverbs_engine::{
    Atomic, DatagramTarget, Error, MAX_MESSAGE_LEN, QpCaps, Remote, Result, SendFlags, SendPoster, SendRequest, Sge,
    Trailer, Verb, WindowType, Work,
};
use softverbs_transport::qp::Refusal;
use softverbs_wire::{Feth, Service};

use super::call::{array, fast, only, required};
use super::post;
use super::qp::QueuePair;
use crate::lock::Lock;
use crate::rdma_core::abi::QP_IS_EXTENDED;
use crate::sys::*;

/// Lasts from `ibv_wr_start` to `ibv_wr_complete` or `ibv_wr_abort`, and keeps other threads out for that long.
pub struct Session {
    batch: Lock<Batch>,
    is_single_threaded: bool,
}

impl Session {
    pub fn new(caps: QpCaps, is_single_threaded: bool) -> Session {
        Session { batch: Lock::new(Batch { caps, ..Batch::default() }), is_single_threaded }
    }
}

/// Its vectors keep their capacity, so a QP allocates only for its largest batch so far.
#[derive(Default)]
struct Batch {
    caps: QpCaps,
    requests: Vec<Collected>,
    sges: Vec<Sge>,
    /// The program may reuse an inline buffer as soon as it has named it.
    inline: Vec<u8>,
    /// The builders return nothing, so the first error waits for `ibv_wr_complete`.
    error: Option<Error>,
}

struct Collected {
    request: SendRequest,
    /// In `inline` if the request is flagged so, else in `sges`.
    data: Range<usize>,
    target: Option<DatagramTarget>,
}

impl Batch {
    #[inline(always)]
    fn newest(&mut self) -> Result<&mut Collected> {
        self.requests.last_mut().ok_or_else(|| Error::invalid("an ibv_wr_set_* call came before any work request"))
    }

    #[inline(always)]
    fn set_sges(&mut self, sges: &[Sge]) -> Result<()> {
        if sges.len() > self.caps.max_send_sge as usize {
            return Err(Refusal::TooManySges { asked: sges.len(), granted: self.caps.max_send_sge }.into());
        }
        let start = self.sges.len();
        let newest = self.newest()?;
        newest.request.flags -= SendFlags::INLINE;
        newest.data = start..start + sges.len();
        self.sges.extend_from_slice(sges);
        Ok(())
    }

    #[inline(always)]
    unsafe fn set_inline(&mut self, buffers: &[ibv_data_buf]) -> Result<()> {
        let asked = buffers.iter().fold(0u64, |sum, buffer| sum.saturating_add(buffer.length as u64));
        if asked > self.caps.max_inline_data.into() {
            return Err(Refusal::InlineTooLong { asked, granted: self.caps.max_inline_data }.into());
        }
        let start = self.inline.len();
        let newest = self.newest()?;
        if !newest.request.work.carries_data() {
            return Err(Error::invalid("only a SEND or an RDMA WRITE can have inline data"));
        }
        newest.request.flags |= SendFlags::INLINE;
        newest.data = start..start + asked as usize;
        for buffer in buffers {
            // SAFETY: the caller passes the program's buffers.
            self.inline.extend_from_slice(unsafe { array("the inline data", buffer.addr.cast(), buffer.length) }?);
        }
        Ok(())
    }

    #[inline(always)]
    fn post(&self, poster: &mut SendPoster) -> Result<()> {
        self.requests.iter().try_for_each(|Collected { request, data, target }| {
            let inline;
            let sges = if request.flags.contains(SendFlags::INLINE) {
                let bytes = &self.inline[data.clone()];
                inline = [Sge { address: bytes.as_ptr() as u64, len: bytes.len() as u32, key: 0 }];
                &inline
            } else {
                &self.sges[data.clone()]
            };
            post::submit(poster, request, sges, *target)
        })
    }
}

/// Checks `send_ops_flags`. `mask_offset` is where the library's `ibv_qp_ex` ends.
pub fn check(service: Service, send_ops: u64, mask_offset: usize) -> Result<()> {
    let datagram = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
    let connected = datagram
        | IBV_QP_EX_WITH_RDMA_WRITE
        | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM
        | IBV_QP_EX_WITH_LOCAL_INV
        | IBV_QP_EX_WITH_BIND_MW;
    let if_library_has = |offset, flag| if offset < mask_offset { flag } else { 0 };
    let reliable = connected
        | IBV_QP_EX_WITH_SEND_WITH_INV
        | IBV_QP_EX_WITH_RDMA_READ
        | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP
        | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD
        | if_library_has(offset_of!(ibv_qp_ex, wr_atomic_write), IBV_QP_EX_WITH_ATOMIC_WRITE)
        | if_library_has(offset_of!(ibv_qp_ex, wr_flush), IBV_QP_EX_WITH_FLUSH);
    let supported = match service {
        Service::Rc => reliable,
        Service::Uc => connected,
        Service::Ud => datagram,
    };
    only(&format!("the send_ops_flags of a {service} QP"), send_ops, supported)
}

/// Makes a new QP an extended one.
///
/// # Safety
/// Nothing else may be using `qp`.
pub unsafe fn install(qp: *mut QueuePair, mask_offset: usize) {
    // SAFETY: the caller vouches for it, and the probe found the mask within the room that a `QueuePair` has for it.
    unsafe {
        (*qp).ibv = ibv_qp_ex {
            wr_start: Some(start),
            wr_complete: Some(complete),
            wr_abort: Some(end),
            wr_send: Some(send),
            wr_send_imm: Some(send_imm),
            wr_send_inv: Some(send_inv),
            wr_rdma_write: Some(write),
            wr_rdma_write_imm: Some(write_imm),
            wr_rdma_read: Some(read),
            wr_atomic_cmp_swp: Some(compare_swap),
            wr_atomic_fetch_add: Some(fetch_add),
            wr_atomic_write: Some(atomic_write),
            wr_flush: Some(flush),
            wr_bind_mw: Some(bind_mw),
            wr_local_inv: Some(local_inv),
            wr_set_ud_addr: Some(set_ud_addr),
            wr_set_sge: Some(set_sge),
            wr_set_sge_list: Some(set_sge_list),
            wr_set_inline_data: Some(set_inline_data),
            wr_set_inline_data_list: Some(set_inline_data_list),
            ..(&raw const (*qp).ibv).read()
        };
        // In an older library, private fields lie where our last slots are.
        let mask = qp.cast::<u8>().add(mask_offset);
        mask.write_bytes(0, size_of::<ibv_qp_ex>().saturating_sub(mask_offset));
        mask.cast::<u32>().write(QP_IS_EXTENDED);
    }
}

unsafe extern "C" fn start(qp: *mut ibv_qp_ex) {
    // SAFETY: the verb's contract.
    let session = unsafe { &(*qp.cast::<QueuePair>()).session };
    if !session.is_single_threaded {
        session.batch.acquire();
    }
}

unsafe extern "C" fn complete(qp: *mut ibv_qp_ex) -> c_int {
    // SAFETY: it is called within a session.
    unsafe {
        let QueuePair { engine, ref session, .. } = *qp.cast::<QueuePair>();
        let (handle, batch) = ((*qp).qp_base.handle, &mut *session.batch.value());
        let status = fast(engine, Verb::PostSend, || {
            tracing::trace!(target: "verbs", "ibv_wr_complete(qp={handle:#08x})");
            batch.error.take().map_or(Ok(()), Err)?;
            engine.post_send(handle, |poster| batch.post(poster).inspect_err(|_| poster.retract()))
        });
        end(qp);
        status
    }
}

unsafe extern "C" fn end(qp: *mut ibv_qp_ex) {
    // SAFETY: it is called within a session.
    unsafe {
        let session = &(*qp.cast::<QueuePair>()).session;
        let batch = &mut *session.batch.value();
        batch.requests.clear();
        batch.sges.clear();
        batch.inline.clear();
        batch.error = None;
        if !session.is_single_threaded {
            session.batch.release();
        }
    }
}

/// Changes the batch of a session that is the caller's, unless it has already failed.
#[inline(always)]
unsafe fn amend(qp: *mut ibv_qp_ex, change: impl FnOnce(&mut Batch) -> Result<()>) {
    // SAFETY: the session gives this thread the batch.
    let batch = unsafe { &mut *(*qp.cast::<QueuePair>()).session.batch.value() };
    if batch.error.is_none()
        && let Err(error) = change(batch)
    {
        batch.error = Some(error);
    }
}

/// Defines the calls that begin a request, from the work that each describes.
macro_rules! builders {
    ($($name:ident($($argument:ident: $type:ty),*) => $work:expr;)*) => {$(
        unsafe extern "C" fn $name(qp: *mut ibv_qp_ex, $($argument: $type),*) {
            // SAFETY: it is called within a session, and pointers are the program's, as the verb's contract says.
            unsafe {
                amend(qp, |batch| {
                    // Here a setter decides whether the data is inline.
                    let request = post::request((*qp).wr_id, $work, (*qp).wr_flags & !IBV_SEND_INLINE);
                    batch.requests.push(Collected { request, data: 0..0, target: None });
                    Ok(())
                })
            }
        }
    )*};
}

builders! {
    send() => Work::Send(Trailer::None);
    send_imm(immediate: u32) => Work::Send(Trailer::Immediate(u32::from_be(immediate)));
    send_inv(rkey: u32) => Work::Send(Trailer::Invalidate(rkey));
    write(rkey: u32, address: u64) => Work::Write { to: Remote { address, rkey }, immediate: None };
    write_imm(rkey: u32, address: u64, immediate: u32) =>
        Work::Write { to: Remote { address, rkey }, immediate: Some(u32::from_be(immediate)) };
    read(rkey: u32, address: u64) => Work::Read { from: Remote { address, rkey } };
    compare_swap(rkey: u32, address: u64, compare: u64, swap: u64) =>
        Work::Atomic { at: Remote { address, rkey }, operation: Atomic::CompareSwap { compare, swap } };
    fetch_add(rkey: u32, address: u64, addend: u64) =>
        Work::Atomic { at: Remote { address, rkey }, operation: Atomic::FetchAdd(addend) };
    atomic_write(rkey: u32, address: u64, value: *const c_void) =>
        Work::AtomicWrite { to: Remote { address, rkey }, value: *required("atomic_wr", value.cast())? };
    flush(rkey: u32, address: u64, len: usize, placement: u8, selectivity: u8) =>
        flush_work(Remote { address, rkey }, len, Feth { selectivity, placement })?;
    bind_mw(mw: *mut ibv_mw, rkey: u32, to: *const ibv_mw_bind_info) =>
        post::bind(WindowType::Two, mw, rkey, required("bind_info", to)?)?;
    local_inv(rkey: u32) => Work::Invalidate { rkey };
}

fn flush_work(at: Remote, len: usize, how: Feth) -> Result<Work> {
    let (placement, selectivity) = (u32::from(how.placement), u32::from(how.selectivity));
    if !(1..=IBV_FLUSH_GLOBAL | IBV_FLUSH_PERSISTENT).contains(&placement) || selectivity > IBV_FLUSH_MR {
        Err(Error::invalid(format_args!("a flush has no type {placement} with level {selectivity}")))
    } else if len > MAX_MESSAGE_LEN as usize && selectivity == IBV_FLUSH_RANGE {
        Err(Error::invalid(format_args!("the flush covers {len} bytes, but max_msg_sz is {MAX_MESSAGE_LEN}")))
    } else {
        Ok(Work::Flush { at, len: len as u32, how })
    }
}

unsafe extern "C" fn set_ud_addr(qp: *mut ibv_qp_ex, ah: *mut ibv_ah, qpn: u32, qkey: u32) {
    // SAFETY: as for the builders.
    unsafe { amend(qp, |batch| batch.newest().map(|newest| newest.target = post::target(ah, qpn, qkey))) }
}

unsafe extern "C" fn set_sge(qp: *mut ibv_qp_ex, key: u32, address: u64, len: u32) {
    // SAFETY: as for the builders.
    unsafe { amend(qp, |batch| batch.set_sges(&[Sge { address, len, key }])) }
}

unsafe extern "C" fn set_sge_list(qp: *mut ibv_qp_ex, count: usize, list: *const ibv_sge) {
    // SAFETY: as for the builders.
    unsafe { amend(qp, |batch| batch.set_sges(array("sg_list", list.cast(), count)?)) }
}

unsafe extern "C" fn set_inline_data(qp: *mut ibv_qp_ex, addr: *mut c_void, length: usize) {
    // SAFETY: as for the builders.
    unsafe { amend(qp, |batch| batch.set_inline(&[ibv_data_buf { addr, length }])) }
}

unsafe extern "C" fn set_inline_data_list(qp: *mut ibv_qp_ex, count: usize, list: *const ibv_data_buf) {
    // SAFETY: as for the builders.
    unsafe { amend(qp, |batch| batch.set_inline(array("buf_list", list, count)?)) }
}
