//! What the library asks about an id: its addresses, its path, and the attributes for its QP.

use softverbs_engine::{Error, Result};
use softverbs_host::interfaces::PortView;
use softverbs_transport::cm::{Connection, State, WrongState};
use softverbs_wire::{Gid, PKey, Service};

use super::abi::{PathReply, Plain, Request};
use super::address::{Address, Family, carrier};
use super::ids::Id;
use super::path::PORT;
use super::{Cm, DATAGRAM_QKEY, attach};
use crate::sys::*;

impl Cm {
    pub(super) fn query(&mut self, request: &Request) -> Result<()> {
        let rdma_ucm_query { id, option, .. } = request.body();
        let (id, view) = (self.ids.get(id)?, attach(&mut self.attachment)?.view());
        let as_gid = |address: Address| Address {
            family: Family::Ib,
            host: address.host.map(|host| carrier(host, &view)),
            ..address
        };
        let addresses = match option {
            RDMA_USER_CM_QUERY_ADDR => [id.source, id.destination],
            RDMA_USER_CM_QUERY_GID => [id.source, id.destination].map(|address| address.map(as_gid)),
            RDMA_USER_CM_QUERY_PATH => {
                let path = id.path.map(|path| id.tune(path).record());
                let paths = path.is_some().into();
                return request.reply(&PathReply { paths, reserved: 0, path: path.unwrap_or(Plain::zeroed()) });
            }
            other => return Err(Error::unsupported(format_args!("query {other}"))),
        };
        request.reply(&describe(id, addresses, &view))
    }

    pub(super) fn qp_attributes(&mut self, command: rdma_ucm_init_qp_attr) -> Result<ib_uverbs_qp_attr> {
        let (id, attachment) = (self.ids.get(command.id)?, attach(&mut self.attachment)?);
        if !has_device(id) {
            return Err(id.out_of_order("rdma_resolve_addr, or a bind to an address other than the wildcard"));
        }
        let mut attr = ib_uverbs_qp_attr { qp_state: command.qp_state, port_num: PORT, ..Plain::zeroed() };
        const INIT: u32 = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT;
        if id.service == Service::Ud {
            return Ok(ib_uverbs_qp_attr { qp_attr_mask: INIT | IBV_QP_QKEY, qkey: DATAGRAM_QKEY.0, ..attr });
        }
        let Ok(connection) = id.connection().and_then(|connection| attachment.connection(connection)) else {
            return Ok(ib_uverbs_qp_attr { qp_attr_mask: INIT | IBV_QP_ACCESS_FLAGS, ..attr });
        };
        let reliable = |mask| if id.service == Service::Rc { mask } else { 0 };
        match (command.qp_state, connection.terms(), id.path.map(|path| id.tune(path))) {
            _ if matches!(connection.state, State::DreqSent | State::DreqReceived | State::Closed) => {
                return Err(Error::invalid(WrongState(connection.state)));
            }
            (IBV_QPS_INIT, ..) => {
                attr.qp_attr_mask = INIT | IBV_QP_ACCESS_FLAGS;
                attr.qp_access_flags = access(connection);
            }
            (IBV_QPS_RTR, Some(terms), Some(path)) => {
                attr.qp_attr_mask = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
                attr.qp_attr_mask |= reliable(IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
                attr.ah_attr = path.address_vector(&attachment.view())?;
                (attr.path_mtu, attr.dest_qp_num) = (path.mtu.code().into(), terms.remote_qpn.get());
                (attr.rq_psn, attr.max_dest_rd_atomic) = (id.psn.get(), terms.responder_resources);
            }
            (IBV_QPS_RTS, Some(terms), Some(path)) => {
                attr.qp_attr_mask = IBV_QP_STATE | IBV_QP_SQ_PSN;
                attr.qp_attr_mask |=
                    reliable(IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
                (attr.sq_psn, attr.max_rd_atomic) = (terms.send_psn.get(), terms.initiator_depth);
                (attr.timeout, attr.retry_cnt, attr.rnr_retry) =
                    (path.ack_timeout, terms.retry_count, terms.rnr_retry_count);
            }
            (IBV_QPS_RTR | IBV_QPS_RTS, ..) => return Err(Error::invalid("the peer has not answered yet")),
            (other, ..) => return Err(Error::invalid(format_args!("QP state {other} is not INIT, RTR or RTS"))),
        }
        Ok(attr)
    }
}

/// An id's device, with these as its addresses.
pub(super) fn describe(
    id: &Id,
    [source, destination]: [Option<Address>; 2],
    view: &PortView,
) -> rdma_ucm_query_addr_resp {
    let emit = |address: Option<Address>| address.map_or((Plain::zeroed(), 0), |address| address.emit(id.space, view));
    let ((src_addr, src_size), (dst_addr, dst_size)) = (emit(source), emit(destination));
    // Devices that netlink does not list have no index, so the library finds ours by its GUID.
    let ibdev_index = u32::MAX;
    let mut reply = rdma_ucm_query_addr_resp { src_addr, src_size, dst_addr, dst_size, ibdev_index, ..Plain::zeroed() };
    if has_device(id) && !is_held_back(id, view) {
        (reply.node_guid, reply.port_num, reply.pkey) = (view.guid.to_be(), PORT, PKey::DEFAULT.0.to_be());
    }
    reply
}

/// An id that is bound to the wildcard has none yet.
fn has_device(id: &Id) -> bool {
    id.source.is_some_and(|source| source.host.is_some())
}

/// Linux attaches no device to an id that is only bound to loopback. We follow it when the device faces a network:
/// libfabric takes such a device to mean that loopback is the address to give its peers.
fn is_held_back(id: &Id, view: &PortView) -> bool {
    let is_loopback = |gid: Gid| gid.ip().is_loopback();
    view.faces_network()
        && id.destination.is_none()
        && id.source.and_then(|source| source.host).is_some_and(is_loopback)
}

/// Reads and atomics are allowed only if the connection set resources aside for them.
fn access(connection: &Connection) -> u32 {
    let offered = connection.request().map(|req| req.responder_resources);
    match connection.terms().map(|terms| terms.responder_resources).or(offered) {
        None | Some(0) => IBV_ACCESS_REMOTE_WRITE,
        Some(_) => IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC,
    }
}
