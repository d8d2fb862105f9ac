//! Shared receive queues.

use std::ffi::{c_int, c_uint};
use std::mem::zeroed;

use softverbs_engine::{Error, Pd, Srq, SrqCaps, Verb};

use super::acknowledgements::Acknowledgements;
use super::call::{only, traced};
use super::context::engine;
use crate::c_heap::{free, with_tag};
use crate::sys::*;

/// libibverbs fills in the rest of the C struct.
pub unsafe extern "C" fn create(pd: &ibv_pd, wanted: &mut ibv_srq_init_attr) -> *mut ibv_srq {
    // SAFETY: the verb's contract.
    let engine = unsafe { engine(pd.context) };
    let asked = SrqCaps { max_wr: wanted.attr.max_wr, max_sge: wanted.attr.max_sge, limit: 0 };
    traced(engine, Verb::CreateSrq, format_args!("pd={pd:p}, {asked:?}"), || {
        with_tag(|tag| {
            let (Srq(handle), granted) = engine.create_srq(Pd(pd.handle), asked, tag)?;
            (wanted.attr.max_wr, wanted.attr.max_sge) = (granted.max_wr, granted.max_sge);
            // SAFETY: zero is valid for every field.
            Ok(ibv_srq { handle, ..unsafe { zeroed() } })
        })
    })
}

pub unsafe extern "C" fn modify(srq: *mut ibv_srq, attributes: &mut ibv_srq_attr, mask: c_uint) -> c_int {
    // SAFETY: the verb's contract.
    let (engine, handle) = unsafe { (engine((*srq).context), Srq((*srq).handle)) };
    let max_wr = (mask & IBV_SRQ_MAX_WR != 0).then_some(attributes.max_wr);
    let limit = (mask & IBV_SRQ_LIMIT != 0).then_some(attributes.srq_limit);
    traced(engine, Verb::ModifySrq, format_args!("{srq:?}, max_wr={max_wr:?}, srq_limit={limit:?}"), || {
        only("attr_mask", mask, IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT).map_err(Error::invalid)?;
        let granted = engine.modify_srq(handle, max_wr, limit)?;
        if max_wr.is_some() {
            attributes.max_wr = granted.max_wr;
        }
        Ok(())
    })
}

pub unsafe extern "C" fn query(srq: *mut ibv_srq, out: *mut ibv_srq_attr) -> c_int {
    // SAFETY: the verb's contract.
    unsafe {
        let engine = engine((*srq).context);
        traced(engine, Verb::QuerySrq, format_args!("{srq:?}"), || {
            let SrqCaps { max_wr, max_sge, limit } = engine.query_srq(Srq((*srq).handle))?;
            out.write(ibv_srq_attr { max_wr, max_sge, srq_limit: limit });
            Ok(())
        })
    }
}

pub unsafe extern "C" fn destroy(srq: *mut ibv_srq) -> c_int {
    // SAFETY: the verb's contract.
    unsafe {
        let engine = engine((*srq).context);
        traced(engine, Verb::DestroySrq, format_args!("{srq:?}"), || {
            let delivered = engine.destroy_srq(Srq((*srq).handle))?.asynchronous;
            if Acknowledgements::of_srq(srq).await_all(engine, Verb::DestroySrq, delivered) {
                free(srq);
            }
            Ok(())
        })
    }
}
