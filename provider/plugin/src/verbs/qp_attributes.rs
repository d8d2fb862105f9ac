//! `ibv_modify_qp` and `ibv_query_qp`.

use std::ffi::{c_int, c_uint};
use std::mem::zeroed;

use softverbs_engine::{Access, Attributes, Error, Mask, QpStatus, Result, State, Verb};
use softverbs_wire::{Mtu, Psn, QKey, Qpn};

use super::call::traced;
use super::context::engine;
use super::qp::caps_to_c;
use super::{address, describe};
use crate::sys::*;

fn state(field: &str, code: ibv_qp_state) -> Result<State> {
    State::from_code(code).ok_or_else(|| Error::invalid(format_args!("{field} is {code}, which is no state")))
}

fn mtu(code: ibv_mtu) -> Result<Mtu> {
    Mtu::from_code(code)
        .ok_or_else(|| Error::invalid(format_args!("path_mtu is {code}; use one of IBV_MTU_256 to IBV_MTU_4096")))
}

/// Programs leave the fields that `mask` does not name uninitialised.
fn from_c(c: &ibv_qp_attr, mask: Mask) -> Result<Attributes> {
    let mut new = Attributes::default();
    macro_rules! take {
        ($($bit:ident => $field:ident = $value:expr,)*) => { $(if mask.contains(Mask::$bit) { new.$field = $value; })* };
    }
    take! {
        STATE => state = state("qp_state", c.qp_state)?,
        CUR_STATE => current_state = state("cur_qp_state", c.cur_qp_state)?,
        EN_SQD_ASYNC_NOTIFY => notify_when_drained = c.en_sqd_async_notify != 0,
        ACCESS_FLAGS => access = Access::from_bits_retain(c.qp_access_flags),
        PKEY_INDEX => pkey_index = c.pkey_index,
        PORT => port = c.port_num,
        QKEY => qkey = QKey(c.qkey),
        AV => address = address::from_c(&c.ah_attr),
        PATH_MTU => mtu = mtu(c.path_mtu)?,
        TIMEOUT => timeout = c.timeout,
        RETRY_CNT => retry_count = c.retry_cnt,
        RNR_RETRY => rnr_retry = c.rnr_retry,
        MIN_RNR_TIMER => min_rnr_timer = c.min_rnr_timer,
        RQ_PSN => receive_psn = Psn::new(c.rq_psn),
        SQ_PSN => send_psn = Psn::new(c.sq_psn),
        MAX_QP_RD_ATOMIC => max_rd_atomic = c.max_rd_atomic,
        MAX_DEST_RD_ATOMIC => max_dest_rd_atomic = c.max_dest_rd_atomic,
        DEST_QPN => destination = Qpn::new(c.dest_qp_num),
    }
    Ok(new)
}

fn to_c(status: &QpStatus) -> ibv_qp_attr {
    let now = &status.attributes;
    ibv_qp_attr {
        qp_state: now.state as ibv_qp_state,
        cur_qp_state: now.state as ibv_qp_state,
        path_mtu: now.mtu.code().into(),
        qkey: now.qkey.0,
        rq_psn: now.receive_psn.get(),
        sq_psn: now.send_psn.get(),
        dest_qp_num: now.destination.get(),
        qp_access_flags: now.access.bits(),
        cap: caps_to_c(status.caps),
        ah_attr: address::to_c(&now.address),
        pkey_index: now.pkey_index,
        en_sqd_async_notify: now.notify_when_drained.into(),
        sq_draining: status.is_draining.into(),
        max_rd_atomic: now.max_rd_atomic,
        max_dest_rd_atomic: now.max_dest_rd_atomic,
        min_rnr_timer: now.min_rnr_timer,
        port_num: now.port,
        timeout: now.timeout,
        retry_cnt: now.retry_count,
        rnr_retry: now.rnr_retry,
        // SAFETY: it is all integers.
        ..unsafe { zeroed() }
    }
}

pub unsafe extern "C" fn modify(qp: *mut ibv_qp, attributes: &ibv_qp_attr, mask: c_uint) -> c_int {
    // SAFETY: the verb's contract.
    let (engine, handle) = unsafe { (engine((*qp).context), (*qp).handle) };
    let mask = Mask::from_bits_retain(mask);
    traced(
        engine,
        Verb::ModifyQp,
        format_args!("qp={handle:#08x}, {}", describe::qp_attributes(attributes, mask)),
        || engine.modify_qp(handle, mask, &from_c(attributes, mask)?),
    )
}

pub unsafe extern "C" fn query(
    qp: *mut ibv_qp,
    out: *mut ibv_qp_attr,
    _: c_uint,
    init: *mut ibv_qp_init_attr,
) -> c_int {
    // SAFETY: the verb's contract.
    unsafe {
        let ibv_qp { context, qp_context, send_cq, recv_cq, srq, handle, qp_type, .. } = *qp;
        let engine = engine(context);
        traced(engine, Verb::QueryQp, format_args!("qp={handle:#08x}"), || {
            let status = engine.query_qp(handle)?;
            let (cap, sq_sig_all) = (caps_to_c(status.caps), status.signal_all.into());
            out.write(to_c(&status));
            init.write(ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all });
            Ok(())
        })
    }
}
