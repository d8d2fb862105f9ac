//! Extended CQs: `ibv_start_poll` and its readers.

use std::ffi::c_int;
use std::mem::zeroed;

use rustix::time::{ClockId, clock_gettime};
use softverbs_engine::{CqOptions, Error, Verb};

use super::call::{fast, only, required, traced};
use super::completion;
use super::context::engine;
use super::cq::{self, Polled, Queue};
use super::domain::Domain;
use crate::lock::Lock;
use crate::sys::*;

const TIMESTAMPS: u32 = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;
const FIELDS: u32 = IBV_WC_EX_WITH_BYTE_LEN
    | IBV_WC_EX_WITH_IMM
    | IBV_WC_EX_WITH_QP_NUM
    | IBV_WC_EX_WITH_SRC_QP
    | IBV_WC_EX_WITH_SLID
    | IBV_WC_EX_WITH_SL
    | IBV_WC_EX_WITH_DLID_PATH_BITS
    | TIMESTAMPS;

struct Current {
    wc: ibv_wc,
    timestamp: u64,
}

/// Lasts from a successful `ibv_start_poll` to `ibv_end_poll`, and keeps other threads out for that long.
pub struct Session {
    current: Lock<Current>,
    is_single_threaded: bool,
}

impl Session {
    pub fn new() -> Session {
        // SAFETY: it is all integers.
        Session { current: Lock::new(unsafe { zeroed() }), is_single_threaded: false }
    }
}

pub unsafe extern "C" fn create(context: *mut ibv_context, wanted: *const ibv_cq_init_attr_ex) -> *mut Queue {
    // SAFETY: the verb's contract. Fields past `comp_mask` are read only if it names them.
    unsafe {
        let ibv_cq_init_attr_ex { cqe, channel, comp_vector, wc_flags, comp_mask, .. } = *wanted;
        let flags = if comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS != 0 { (*wanted).flags } else { 0 };
        let engine = engine(context);
        let arguments = format_args!(
            "cqe={cqe}, channel={channel:?}, comp_vector={comp_vector}, wc_flags={wc_flags:#x}, flags={flags:#x}"
        );
        traced(engine, Verb::CreateCq, arguments, || {
            only("comp_mask", comp_mask, IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD)
                .map_err(Error::invalid)?;
            only("flags", flags, IBV_CREATE_CQ_ATTR_SINGLE_THREADED | IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN)?;
            only("wc_flags", wc_flags, FIELDS)?;
            let domain = (comp_mask & IBV_CQ_INIT_ATTR_MASK_PD != 0)
                .then(|| required("parent_domain", (*wanted).parent_domain.cast::<Domain>()))
                .transpose()?;
            let parent_domain = domain.map(|domain| domain.add_cq(context)).transpose()?;
            let options = CqOptions {
                entries: cqe.into(),
                vector: comp_vector.into(),
                timestamps: wc_flags & u64::from(TIMESTAMPS) != 0,
                ignore_overrun: flags & IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN != 0,
                ..CqOptions::default()
            };
            let cq = cq::make(engine, channel, options)?;
            (*cq).parent_domain = parent_domain;
            (*cq).session.is_single_threaded =
                flags & IBV_CREATE_CQ_ATTR_SINGLE_THREADED != 0 || domain.is_some_and(Domain::is_single_threaded);
            install(&mut (*cq).ibv);
            Ok(cq)
        })
    }
}

fn install(cq: &mut ibv_cq_ex) {
    macro_rules! readers {
        ($($name:ident: $type:ty = |$current:ident| $value:expr;)*) => {$(
            unsafe extern "C" fn $name(cq: *mut ibv_cq_ex) -> $type {
                // SAFETY: readers are called within a session.
                unsafe {
                    let $current = &*(*cq.cast::<Queue>()).session.current.value();
                    $value
                }
            }
            cq.$name = Some($name);
        )*};
    }
    readers! {
        read_opcode: ibv_wc_opcode = |current| current.wc.opcode;
        read_vendor_err: u32 = |current| current.wc.vendor_err;
        read_byte_len: u32 = |current| current.wc.byte_len;
        read_imm_data: u32 = |current| current.wc.__bindgen_anon_1.imm_data;
        read_qp_num: u32 = |current| current.wc.qp_num;
        read_src_qp: u32 = |current| current.wc.src_qp;
        read_wc_flags: u32 = |current| current.wc.wc_flags;
        read_slid: u32 = |current| current.wc.slid.into();
        read_sl: u8 = |current| current.wc.sl;
        read_dlid_path_bits: u8 = |current| current.wc.dlid_path_bits;
        read_completion_ts: u64 = |current| current.timestamp;
        read_completion_wallclock_ns: u64 = |current| wall_clock(current.timestamp);
    }
    cq.start_poll = Some(start_poll);
    cq.next_poll = Some(next_poll);
    cq.end_poll = Some(end_poll);
}

fn wall_clock(timestamp: u64) -> u64 {
    let (wall, device) = (clock_gettime(ClockId::Realtime), softverbs_engine::now());
    (wall.tv_sec as u64 * 1_000_000_000 + wall.tv_nsec as u64).saturating_sub(device.0.saturating_sub(timestamp))
}

unsafe extern "C" fn start_poll(cq: *mut ibv_cq_ex, attributes: *mut ibv_poll_cq_attr) -> c_int {
    // SAFETY: the verb's contract, and the session is ours until it fails or `end_poll` is called.
    unsafe {
        if attributes.as_ref().is_some_and(|attributes| attributes.comp_mask != 0) {
            return libc::EINVAL;
        }
        let session = &(*cq.cast::<Queue>()).session;
        if !session.is_single_threaded {
            session.current.acquire();
        }
        let status = advance::<true>(cq.cast());
        if status != 0 {
            end_poll(cq);
        }
        status
    }
}

unsafe extern "C" fn next_poll(cq: *mut ibv_cq_ex) -> c_int {
    // SAFETY: it is called within a session.
    unsafe { advance::<false>(cq.cast()) }
}

unsafe extern "C" fn end_poll(cq: *mut ibv_cq_ex) {
    // SAFETY: it is called within a session.
    unsafe {
        let session = &(*cq.cast::<Queue>()).session;
        if !session.is_single_threaded {
            session.current.release();
        }
    }
}

/// Makes the next completion the current one. The session must be the caller's.
#[inline(always)]
unsafe fn advance<const IS_FIRST: bool>(cq: *mut Queue) -> c_int {
    // SAFETY: the session gives this thread the current completion and its two fields in the C struct.
    unsafe {
        let (engine, poller) = ((*cq).engine, &(*cq).poller);
        let keep = |completion: &_, time: softverbs_transport::Time| {
            let wc = completion::to_c(completion);
            ((*cq).ibv.wr_id, (*cq).ibv.status) = (wc.wr_id, wc.status);
            *(*cq).session.current.value() = Current { wc, timestamp: time.0 };
        };
        let poll = || if IS_FIRST { engine.poll_cq(poller, 1, keep) } else { engine.poll_cq_again(poller, 1, keep) };
        match fast(engine, Verb::PollCq, || Ok(Polled(poll()))) {
            0 => libc::ENOENT,
            1 => 0,
            failure => -failure,
        }
    }
}
