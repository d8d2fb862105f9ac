//! Completion queues.

use std::ffi::c_int;
use std::mem::zeroed;

use rustix::io::Errno;
use softverbs_engine::{Context, Cq, CqOptions, CqPoller, Error, Result, Verb};

use super::acknowledgements::Acknowledgements;
use super::call::{Outcome, fast, traced};
use super::context::engine;
use super::cq_ex::Session;
use super::domain::Use;
use super::{completion, descriptors};
use crate::c_heap::{free, with_tag};
use crate::sys::*;

/// An `ibv_cq_ex` starts with the fields of an `ibv_cq`, so this serves as either.
#[repr(C)]
pub struct Queue {
    pub ibv: ibv_cq_ex,
    /// For fields that a later release adds.
    _spare: [usize; 8],
    pub engine: Context,
    pub poller: CqPoller,
    pub session: Session,
    pub parent_domain: Option<Use>,
}

/// libibverbs fills in the rest of the C struct.
///
/// # Safety
/// `channel` must be null or live.
pub unsafe fn make(engine: Context, channel: *mut ibv_comp_channel, options: CqOptions) -> Result<*mut Queue> {
    // SAFETY: the caller vouches for it.
    let channel = unsafe { channel.as_ref() }.map(|channel| {
        descriptors::channel(channel.fd).ok_or_else(|| Error::invalid("the completion channel is not open"))
    });
    let channel = channel.transpose()?;
    with_tag(|tag| {
        let (poller, capacity) = engine.create_cq(&CqOptions { channel, tag, ..options })?;
        // SAFETY: zero is valid for every field.
        let ibv = ibv_cq_ex { handle: poller.handle.0, cqe: capacity as c_int, ..unsafe { zeroed() } };
        Ok(Queue { ibv, _spare: [0; 8], engine, poller, session: Session::new(), parent_domain: None })
    })
}

pub unsafe extern "C" fn create(
    context: *mut ibv_context,
    entries: c_int,
    channel: *mut ibv_comp_channel,
    vector: c_int,
) -> *mut Queue {
    let options = CqOptions { entries: entries.into(), vector: vector.into(), ..CqOptions::default() };
    // SAFETY: the verb's contract.
    unsafe {
        let engine = engine(context);
        traced(engine, Verb::CreateCq, format_args!("cqe={entries}, channel={channel:?}, comp_vector={vector}"), || {
            make(engine, channel, options)
        })
    }
}

pub unsafe extern "C" fn resize(cq: *mut Queue, entries: c_int) -> c_int {
    // SAFETY: the verb's contract.
    unsafe {
        let engine = (*cq).engine;
        traced(engine, Verb::ResizeCq, format_args!("{cq:?}, cqe={entries}"), || {
            (*cq).ibv.cqe = engine.resize_cq(Cq((*cq).ibv.handle), entries.into())? as c_int;
            Ok(())
        })
    }
}

pub unsafe extern "C" fn destroy(cq: *mut Queue) -> c_int {
    // SAFETY: the verb's contract.
    unsafe {
        let engine = (*cq).engine;
        traced(engine, Verb::DestroyCq, format_args!("{cq:?}"), || {
            let delivered = engine.destroy_cq(Cq((*cq).ibv.handle))?;
            (*cq).parent_domain = None;
            if Acknowledgements::of_completions(cq.cast()).await_all(engine, Verb::DestroyCq, delivered.completion)
                && Acknowledgements::of_cq(cq.cast()).await_all(engine, Verb::DestroyCq, delivered.asynchronous)
            {
                free(cq);
            }
            Ok(())
        })
    }
}

pub unsafe extern "C" fn req_notify(cq: *mut Queue, solicited_only: c_int) -> c_int {
    // SAFETY: the verb's contract.
    let (engine, handle) = unsafe { ((*cq).engine, (*cq).poller.handle) };
    fast(engine, Verb::ReqNotifyCq, || {
        tracing::trace!(target: "verbs", "ibv_req_notify_cq({cq:?}, solicited_only={solicited_only})");
        engine.req_notify_cq(handle, solicited_only != 0)
    })
}

/// How many completions a poll found. Failures are negative.
#[derive(Debug)]
pub struct Polled(pub usize);

impl Outcome for Polled {
    type C = c_int;

    #[inline]
    fn success(self) -> c_int {
        self.0 as c_int
    }

    fn failure(errno: Errno) -> c_int {
        -errno.raw_os_error()
    }
}

pub unsafe extern "C" fn poll(cq: *mut Queue, most: c_int, mut out: *mut ibv_wc) -> c_int {
    // SAFETY: the verb's contract.
    let (engine, poller) = unsafe { ((*cq).engine, &(*cq).poller) };
    fast(engine, Verb::PollCq, || {
        // SAFETY: `out` has room for `most` completions.
        Ok(Polled(engine.poll_cq(poller, most.max(0) as usize, |completion, _| unsafe {
            out.write(completion::to_c(completion));
            out = out.add(1);
        })))
    })
}
