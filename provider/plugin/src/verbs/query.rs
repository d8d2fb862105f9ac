//! What the device and its port say about themselves.

use std::ffi::{c_char, c_int};
use std::mem::{offset_of, zeroed};
use std::ptr;

use softverbs_engine::settings::Limits;
use softverbs_engine::{Error, MAX_MESSAGE_LEN, Verb, check_port};
use softverbs_host::interfaces::GID_TABLE_LEN;

use super::call::{only, traced};
use super::context::engine;
use crate::sys::*;

pub const FIRMWARE: &str = env!("CARGO_PKG_VERSION");
/// A locally administered OUI, so that no software takes us for a device that it has quirks for.
const VENDOR_ID: u32 = 0x02_7376;
const PART_ID: u32 = 4791;

/// The rate is nominal: four lanes of 25 Gb/s.
const WIDTH_4X: u8 = 2;
const SPEED_EDR: u8 = 32;
const SPEED_IN_100_MBPS: u64 = 1000;
const PHYSICAL_DISABLED: u8 = 3;
const PHYSICAL_LINK_UP: u8 = 5;
const LINK_LAYER_ETHERNET: u8 = 2;
const GRH_REQUIRED: u8 = 1;
/// The clock counts nanoseconds.
const CLOCK_KHZ: u64 = 1_000_000;

const CAPABILITIES: u32 = IBV_DEVICE_BAD_PKEY_CNTR
    | IBV_DEVICE_BAD_QKEY_CNTR
    | IBV_DEVICE_CURR_QP_STATE_MOD
    | IBV_DEVICE_PORT_ACTIVE_EVENT
    | IBV_DEVICE_SYS_IMAGE_GUID
    | IBV_DEVICE_RC_RNR_NAK_GEN
    | IBV_DEVICE_SRQ_RESIZE
    | IBV_DEVICE_MEM_WINDOW
    | IBV_DEVICE_MEM_WINDOW_TYPE_2B
    | IBV_DEVICE_MEM_MGT_EXTENSIONS;

fn device_attributes(limits: &Limits, guid: u64) -> ibv_device_attr_ex {
    let count = |limit: u32| limit as c_int;
    // SAFETY: it is all integers.
    let none: ibv_device_attr_ex = unsafe { zeroed() };
    let orig_attr = ibv_device_attr {
        fw_ver: std::array::from_fn(|at| FIRMWARE.as_bytes().get(at).map_or(0, |&byte| byte as c_char)),
        node_guid: guid.to_be(),
        sys_image_guid: guid.to_be(),
        max_mr_size: u64::MAX,
        page_size_cap: !(rustix::param::page_size() as u64 - 1),
        vendor_id: VENDOR_ID,
        vendor_part_id: PART_ID,
        max_qp: count(limits.max_qp),
        max_qp_wr: count(limits.max_qp_wr),
        device_cap_flags: CAPABILITIES,
        max_sge: count(limits.max_sge),
        max_sge_rd: count(limits.max_sge),
        max_cq: count(limits.max_cq),
        max_cqe: count(limits.max_cqe),
        max_mr: count(limits.max_mr),
        max_pd: count(limits.max_pd),
        max_qp_rd_atom: count(limits.max_qp_rd_atom),
        max_res_rd_atom: count(limits.max_qp * limits.max_qp_rd_atom),
        max_qp_init_rd_atom: count(limits.max_qp_init_rd_atom),
        atomic_cap: IBV_ATOMIC_HCA,
        max_mw: count(limits.max_mw),
        max_mcast_grp: count(limits.max_mcast_grp),
        max_mcast_qp_attach: count(limits.max_mcast_qp_attach),
        max_total_mcast_qp_attach: count(limits.max_mcast_grp * limits.max_mcast_qp_attach),
        max_ah: count(limits.max_ah),
        max_srq: count(limits.max_srq),
        max_srq_wr: count(limits.max_srq_wr),
        max_srq_sge: count(limits.max_srq_sge),
        max_pkeys: 1,
        local_ca_ack_delay: 15,
        phys_port_cnt: 1,
        ..none.orig_attr
    };
    let ud_odp_caps = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV | IBV_ODP_SUPPORT_SRQ_RECV;
    let uc_odp_caps = ud_odp_caps | IBV_ODP_SUPPORT_WRITE;
    let rc_odp_caps = uc_odp_caps
        | IBV_ODP_SUPPORT_READ
        | IBV_ODP_SUPPORT_ATOMIC
        | IBV_ODP_SUPPORT_FLUSH
        | IBV_ODP_SUPPORT_ATOMIC_WRITE;
    ibv_device_attr_ex {
        orig_attr,
        odp_caps: ibv_odp_caps {
            general_caps: (IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT).into(),
            per_transport_caps: ibv_odp_caps__bindgen_ty_1 { rc_odp_caps, uc_odp_caps, ud_odp_caps },
        },
        completion_timestamp_mask: u64::MAX,
        hca_core_clock: CLOCK_KHZ,
        device_cap_flags_ex: CAPABILITIES.into(),
        max_dm_size: limits.max_dm_size.into(),
        phys_port_cnt_ex: 1,
        ..none
    }
}

pub unsafe extern "C" fn device(
    context: *mut ibv_context,
    _input: *const ibv_query_device_ex_input,
    out: *mut u8,
    size: usize,
) -> c_int {
    // SAFETY: the verb's contract; `out` has `size` bytes, as many as the program's own header says.
    unsafe {
        let engine = engine(context);
        traced(engine, Verb::QueryDevice, format_args!("{context:?}"), || {
            let attributes = device_attributes(engine.limits(), engine.port()?.view.guid);
            out.write_bytes(0, size);
            ptr::copy_nonoverlapping((&raw const attributes).cast(), out, size.min(size_of_val(&attributes)));
            Ok(())
        })
    }
}

pub unsafe extern "C" fn port(context: *mut ibv_context, number: u8, out: *mut u8) -> c_int {
    // SAFETY: the verb's contract; every release's `ibv_port_attr` has the fields before `active_speed_ex`.
    unsafe {
        let engine = engine(context);
        traced(engine, Verb::QueryPort, format_args!("{context:?}, port={number}"), || {
            check_port("port_num", number.into())?;
            let port = engine.port()?;
            let attributes = ibv_port_attr {
                state: if port.is_active { IBV_PORT_ACTIVE } else { IBV_PORT_DOWN },
                phys_state: if port.is_active { PHYSICAL_LINK_UP } else { PHYSICAL_DISABLED },
                max_mtu: IBV_MTU_4096,
                active_mtu: port.view.active_mtu().code().into(),
                gid_tbl_len: GID_TABLE_LEN as c_int,
                port_cap_flags: IBV_PORT_CM_SUP | IBV_PORT_IP_BASED_GIDS,
                max_msg_sz: MAX_MESSAGE_LEN,
                bad_pkey_cntr: port.bad_pkeys.into(),
                qkey_viol_cntr: port.qkey_violations.into(),
                pkey_tbl_len: 1,
                max_vl_num: 1,
                active_width: WIDTH_4X,
                active_speed: SPEED_EDR,
                link_layer: LINK_LAYER_ETHERNET,
                flags: GRH_REQUIRED,
                ..zeroed()
            };
            ptr::copy_nonoverlapping((&raw const attributes).cast(), out, offset_of!(ibv_port_attr, active_speed_ex));
            Ok(())
        })
    }
}

pub unsafe extern "C" fn port_speed(context: *mut ibv_context, number: u32, out: *mut u64) -> c_int {
    // SAFETY: the verb's contract.
    unsafe {
        traced(engine(context), Verb::QueryPort, format_args!("{context:?}, port={number}"), || {
            check_port("port_num", number).map(|()| out.write(SPEED_IN_100_MBPS))
        })
    }
}

/// As on a ConnectX, the whole count is in `tv_nsec`.
pub unsafe extern "C" fn clock(context: *mut ibv_context, values: *mut ibv_values_ex) -> c_int {
    // SAFETY: the verb's contract.
    let (engine, values) = unsafe { (engine(context), &mut *values) };
    traced(engine, Verb::QueryDevice, format_args!("{context:?}, the clock"), || {
        only("comp_mask", values.comp_mask, IBV_VALUES_MASK_RAW_CLOCK).map_err(Error::invalid)?;
        values.raw_clock = libc::timespec { tv_sec: 0, tv_nsec: softverbs_engine::now().0 as i64 };
        Ok(())
    })
}
