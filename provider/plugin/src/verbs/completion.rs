//! A completion as verbs show it, to `ibv_poll_cq` and to the readers of an extended CQ alike.

use softverbs_engine::{Completion, DatagramSource, Trailer};

use super::describe;
use crate::sys::*;

/// A ConnectX tells the kind of a RoCE datagram in the service level, and UCX relies on that.
const ROCE_V2_IPV6: u8 = 1;
const ROCE_V2_IPV4: u8 = 2;

#[inline(always)]
pub fn to_c(completion: &Completion) -> ibv_wc {
    tracing::trace!(target: "verbs", "polled {}", describe::completion(completion));
    let (trailer_flag, imm_data) = match completion.trailer {
        Trailer::None => (0, 0),
        Trailer::Immediate(value) => (IBV_WC_WITH_IMM, value.to_be()),
        Trailer::Invalidate(rkey) => (IBV_WC_WITH_INV, rkey),
    };
    let (grh_flag, src_qp, sl) = match completion.source {
        Some(DatagramSource { qpn, ipv4 }) => (IBV_WC_GRH, qpn.get(), if ipv4 { ROCE_V2_IPV4 } else { ROCE_V2_IPV6 }),
        None => (0, 0, 0),
    };
    ibv_wc {
        wr_id: completion.id,
        status: completion.status as ibv_wc_status,
        opcode: completion.kind as ibv_wc_opcode,
        vendor_err: 0,
        byte_len: completion.len,
        __bindgen_anon_1: ibv_wc__bindgen_ty_1 { imm_data },
        qp_num: completion.qpn.get(),
        src_qp,
        wc_flags: trailer_flag | grh_flag,
        pkey_index: 0,
        slid: 0,
        sl,
        dlid_path_bits: 0,
    }
}
