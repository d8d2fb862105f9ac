//! How the trace shows arguments. Nothing is formatted unless it is logged.

use std::fmt::{self, Display};

use softverbs_engine::{AddressVector, Completion, DatagramTarget, Mask, Remote, SendRequest, Sge, State};

use super::address;
use crate::sys::ibv_qp_attr;

pub fn list(sges: &[Sge]) -> impl Display {
    fmt::from_fn(move |f| {
        let range = |&Sge { address, len, key }| format!("{len} bytes at {address:#x} with lkey {key:#010x}");
        write!(f, "[{}]", sges.iter().map(range).collect::<Vec<_>>().join(", "))
    })
}

pub fn request(request: &SendRequest, to: Option<DatagramTarget>) -> impl Display {
    fmt::from_fn(move |f| {
        write!(f, "{}, wr_id={}", request.work.kind(), request.id)?;
        request.flags.iter_names().try_for_each(|(name, _)| write!(f, ", {name}"))?;
        if let Some(Remote { address, rkey }) = request.work.remote() {
            write!(f, ", remote_addr={address:#x}, rkey={rkey:#010x}")?;
        }
        to.map_or(Ok(()), |to| write!(f, ", remote_qpn={}, remote_qkey={}", to.qpn, to.qkey))
    })
}

pub fn completion(&Completion { id, qpn, len, status, kind, trailer, .. }: &Completion) -> impl Display {
    fmt::from_fn(move |f| write!(f, "{kind}, wr_id={id}, qp={qpn}, {status}, byte_len={len}, trailer={trailer:?}"))
}

pub fn address(address: AddressVector) -> impl Display {
    let AddressVector { envelope, gid_index, is_global, port, .. } = address;
    let (dgid, hop_limit, traffic_class) = (envelope.destination, envelope.hop_limit, envelope.traffic_class);
    fmt::from_fn(move |f| {
        write!(f, "is_global={is_global}, dgid={dgid}, sgid_index={gid_index}, ")?;
        write!(f, "hop_limit={hop_limit}, traffic_class={traffic_class}, port_num={port}")
    })
}

/// The fields that `mask` names.
pub fn qp_attributes(c: &ibv_qp_attr, mask: Mask) -> impl Display {
    fmt::from_fn(move |f| {
        write!(f, "attr_mask={:#x}", mask.bits())?;
        if let Some(state) = mask.contains(Mask::STATE).then(|| State::from_code(c.qp_state)).flatten() {
            write!(f, ", qp_state={state}")?;
        }
        macro_rules! show {
            ($format:literal: $($bit:ident => $field:ident),*) => {$(
                if mask.contains(Mask::$bit) {
                    write!(f, concat!(", ", stringify!($field), "=", $format), c.$field)?;
                }
            )*};
        }
        show!("{:#x}": ACCESS_FLAGS => qp_access_flags, QKEY => qkey, DEST_QPN => dest_qp_num, RQ_PSN => rq_psn,
            SQ_PSN => sq_psn);
        show!("{}": CUR_STATE => cur_qp_state, EN_SQD_ASYNC_NOTIFY => en_sqd_async_notify, PKEY_INDEX => pkey_index,
            PORT => port_num, PATH_MTU => path_mtu, TIMEOUT => timeout, RETRY_CNT => retry_cnt, RNR_RETRY => rnr_retry,
            MIN_RNR_TIMER => min_rnr_timer, MAX_QP_RD_ATOMIC => max_rd_atomic,
            MAX_DEST_RD_ATOMIC => max_dest_rd_atomic);
        if mask.contains(Mask::AV) {
            write!(f, ", ah_attr=({})", address(address::from_c(&c.ah_attr)))?;
        }
        Ok(())
    })
}
