//! Creating and destroying QPs.

use std::ffi::c_int;
use std::mem::zeroed;

use softverbs_engine::{Context, Cq, Error, QpCaps, QpOptions, Result, Srq, Verb};
use softverbs_wire::Service;

use super::acknowledgements::Acknowledgements;
use super::call::{only, required, traced};
use super::context::{driver, engine};
use super::domain::Domain;
use super::qp_ex::{self, Session};
use crate::c_heap::{free, with_tag};
use crate::rdma_core::abi::QP_WORDS;
use crate::sys::*;

#[repr(C)]
pub struct QueuePair {
    /// Starts with the `ibv_qp`.
    pub ibv: ibv_qp_ex,
    /// With `ibv`, this is the library's `verbs_qp`, whatever its size.
    _private: [u8; QP_WORDS * size_of::<u32>() - size_of::<ibv_qp_ex>()],
    pub engine: Context,
    pub session: Session,
}

pub fn caps_to_c(caps: QpCaps) -> ibv_qp_cap {
    let QpCaps { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data } = caps;
    ibv_qp_cap { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data }
}

fn service(qp_type: ibv_qp_type) -> Result<Service> {
    match qp_type {
        IBV_QPT_RC => Ok(Service::Rc),
        IBV_QPT_UC => Ok(Service::Uc),
        IBV_QPT_UD => Ok(Service::Ud),
        IBV_QPT_XRC_SEND | IBV_QPT_XRC_RECV => Err(Error::unsupported("XRC")),
        IBV_QPT_RAW_PACKET => Err(Error::unsupported("a raw-packet QP")),
        IBV_QPT_DRIVER => Err(Error::unsupported("a vendor's own QP type")),
        _ => Err(Error::invalid(format_args!("qp_type is {qp_type}; use IBV_QPT_RC, IBV_QPT_UC or IBV_QPT_UD"))),
    }
}

/// Writes the granted caps back. With `send_ops`, the QP is an extended one.
///
/// # Safety
/// The objects that `pd` and `wanted` point to must be live.
unsafe fn make(pd: *mut ibv_pd, wanted: &mut ibv_qp_init_attr, send_ops: Option<u64>) -> Result<*mut QueuePair> {
    let ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all } = *wanted;
    let ibv_qp_cap { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data } = cap;
    let service = service(qp_type)?;
    // SAFETY: the caller vouches for the objects. Zero is valid for every field of the C struct, and is what
    // initialises its mutex and condition.
    unsafe {
        let domain = required("pd", pd.cast::<Domain>())?;
        let context = domain.ibv.context;
        let (engine, mask_offset) = (engine(context), driver(context).qp_mask_offset());
        send_ops.map(|send_ops| qp_ex::check(service, send_ops, mask_offset)).transpose()?;
        let options = QpOptions {
            service,
            pd: domain.handle(),
            send_cq: Cq(required("send_cq", send_cq)?.handle),
            receive_cq: Cq(required("recv_cq", recv_cq)?.handle),
            srq: srq.as_ref().map(|srq| Srq(srq.handle)),
            caps: QpCaps { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data },
            signal_all: sq_sig_all != 0,
            tag: 0,
        };
        let qp = with_tag(|tag| -> Result<_> {
            let (qpn, granted) = engine.create_qp(&QpOptions { tag, ..options })?;
            tracing::debug!(target: "verbs", "the new QP is {qpn}, with {granted:?}");
            wanted.cap = caps_to_c(granted);
            let (handle, qp_num) = (qpn.get(), qpn.get());
            let qp_base =
                ibv_qp { context, qp_context, pd, send_cq, recv_cq, srq, handle, qp_num, qp_type, ..zeroed() };
            let session = Session::new(granted, domain.is_single_threaded());
            Ok(QueuePair { ibv: ibv_qp_ex { qp_base, ..zeroed() }, _private: [0; _], engine, session })
        })?;
        if send_ops.is_some() {
            qp_ex::install(qp, mask_offset);
        }
        Ok(qp)
    }
}

pub unsafe extern "C" fn create(pd: *mut ibv_pd, wanted: &mut ibv_qp_init_attr) -> *mut QueuePair {
    let asked = *wanted;
    // SAFETY: the verb's contract.
    unsafe {
        traced(engine((*pd).context), Verb::CreateQp, format_args!("pd={pd:?}, {asked:?}"), || make(pd, wanted, None))
    }
}

pub unsafe extern "C" fn create_ex(context: *mut ibv_context, wanted: *mut ibv_qp_init_attr_ex) -> *mut QueuePair {
    // SAFETY: the verb's contract. The struct starts like an `ibv_qp_init_attr`, whose padding is `comp_mask`; its
    // later fields are read only if that names them.
    unsafe {
        let (mut asked, mask) = (*wanted.cast::<ibv_qp_init_attr>(), (*wanted).comp_mask);
        let names = |bit| mask & bit != 0;
        let pd = if names(IBV_QP_INIT_ATTR_PD) { (*wanted).pd } else { std::ptr::null_mut() };
        let send_ops = names(IBV_QP_INIT_ATTR_SEND_OPS_FLAGS).then(|| (*wanted).send_ops_flags);
        let shown = asked;
        let arguments = format_args!("pd={pd:?}, {shown:?}, comp_mask={mask:#x}, send_ops_flags={send_ops:x?}");
        traced(engine(context), Verb::CreateQp, arguments, || {
            service(asked.qp_type)?;
            only(
                "comp_mask",
                mask,
                IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_CREATE_FLAGS | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
            )?;
            if names(IBV_QP_INIT_ATTR_CREATE_FLAGS) {
                only("create_flags", (*wanted).create_flags, 0)?;
            }
            if required("pd", pd)?.context != context {
                return Err(Error::invalid("the protection domain belongs to another context"));
            }
            make(pd, &mut asked, send_ops).inspect(|_| (*wanted).cap = asked.cap)
        })
    }
}

pub unsafe extern "C" fn destroy(qp: *mut QueuePair) -> c_int {
    // SAFETY: the verb's contract.
    unsafe {
        let (engine, ibv) = ((*qp).engine, qp.cast::<ibv_qp>());
        let handle = (*ibv).handle;
        traced(engine, Verb::DestroyQp, format_args!("qp={handle:#08x}"), || {
            let delivered = engine.destroy_qp(handle)?.asynchronous;
            if Acknowledgements::of_qp(ibv).await_all(engine, Verb::DestroyQp, delivered) {
                free(qp);
            }
            Ok(())
        })
    }
}
