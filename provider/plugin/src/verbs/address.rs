//! Address handles and multicast groups.

use std::ffi::c_int;

use softverbs_engine::{AddressVector, Ah, Pd, Verb};
use softverbs_wire::{Envelope, Gid};

use super::call::traced;
use super::context::engine;
use super::describe;
use crate::c_heap::{free, leak};
use crate::sys::*;

fn gid(gid: &ibv_gid) -> Gid {
    // SAFETY: both variants are plain bytes.
    Gid(unsafe { gid.raw })
}

/// RoCE has no use for the LID, the path bits or the rate.
pub fn from_c(attributes: &ibv_ah_attr) -> AddressVector {
    let ibv_global_route { dgid, flow_label, sgid_index, hop_limit, traffic_class } = attributes.grh;
    AddressVector {
        envelope: Envelope { destination: gid(&dgid), traffic_class, hop_limit, flow_label, ..Envelope::default() },
        gid_index: sgid_index,
        is_global: attributes.is_global != 0,
        port: attributes.port_num,
        service_level: attributes.sl,
    }
}

pub fn to_c(address: &AddressVector) -> ibv_ah_attr {
    let Envelope { destination, traffic_class, hop_limit, flow_label, .. } = address.envelope;
    let dgid = ibv_gid { raw: destination.0 };
    ibv_ah_attr {
        grh: ibv_global_route { dgid, flow_label, sgid_index: address.gid_index, hop_limit, traffic_class },
        dlid: 0,
        sl: address.service_level,
        src_path_bits: 0,
        static_rate: 0,
        is_global: address.is_global.into(),
        port_num: address.port,
    }
}

pub unsafe extern "C" fn create_ah(pd: *mut ibv_pd, attributes: &ibv_ah_attr) -> *mut ibv_ah {
    // SAFETY: the verb's contract.
    let (engine, ibv_pd { context, handle }) = unsafe { (engine((*pd).context), *pd) };
    let address = from_c(attributes);
    traced(engine, Verb::CreateAh, format_args!("pd={pd:?}, {}", describe::address(address)), || {
        Ok(leak(ibv_ah { context, pd, handle: engine.create_ah(Pd(handle), &address)?.0 }))
    })
}

pub unsafe extern "C" fn destroy_ah(ah: *mut ibv_ah) -> c_int {
    // SAFETY: the verb's contract.
    unsafe {
        let engine = engine((*ah).context);
        traced(engine, Verb::DestroyAh, format_args!("{ah:?}"), || {
            engine.destroy_ah(Ah((*ah).handle)).map(|()| free(ah))
        })
    }
}

pub unsafe extern "C" fn attach_mcast(qp: *mut ibv_qp, group: &ibv_gid, _lid: u16) -> c_int {
    // SAFETY: the verb's contract.
    let (engine, handle, group) = unsafe { (engine((*qp).context), (*qp).handle, gid(group)) };
    traced(engine, Verb::AttachMcast, format_args!("qp={handle:#08x}, {group}"), || engine.attach_mcast(handle, group))
}

pub unsafe extern "C" fn detach_mcast(qp: *mut ibv_qp, group: &ibv_gid, _lid: u16) -> c_int {
    // SAFETY: the verb's contract.
    let (engine, handle, group) = unsafe { (engine((*qp).context), (*qp).handle, gid(group)) };
    traced(engine, Verb::DetachMcast, format_args!("qp={handle:#08x}, {group}"), || engine.detach_mcast(handle, group))
}
