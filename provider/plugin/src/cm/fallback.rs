//! The older commands, which know only IP addresses.
//!
//! The library binds an id when it starts, to learn whether the newer ones exist. If that fails, even for a passing
//! reason such as an interface with no address yet, it uses these for the rest of the process's life.

use softverbs_engine::Result;

use super::abi::{Plain, Request, narrowed, widened};
use super::address::{Address, carrier};
use super::queries::describe;
use super::{Cm, attach};
use crate::sys::*;

impl Cm {
    pub(super) fn bind_ip(&mut self, command: rdma_ucm_bind_ip) -> Result<()> {
        self.bind(command.id, Address::parse(widened(command.addr))?)
    }

    pub(super) fn resolve_ip(&mut self, command: rdma_ucm_resolve_ip) -> Result<()> {
        let rdma_ucm_resolve_ip { src_addr, dst_addr, id, .. } = command;
        let source = (src_addr.sin6_family != 0).then(|| widened(src_addr));
        self.resolve_address(id, source, widened(dst_addr))
    }

    pub(super) fn join_ip(&mut self, request: &Request) -> Result<()> {
        let rdma_ucm_join_ip_mcast { uid, addr, id, .. } = request.body();
        request.reply(&self.join(id, uid, widened(addr))?)
    }

    /// Addresses, GIDs and path in one answer.
    pub(super) fn query_route(&mut self, request: &Request) -> Result<()> {
        let (id, view) = (self.ids.get(request.body::<rdma_ucm_query>().id)?, attach(&mut self.attachment)?.view());
        let addresses = [id.source, id.destination];
        let answer = describe(id, addresses, &view);
        let [sgid, dgid] = addresses.map(|address| address.and_then(|address| address.host));
        let [sgid, dgid] = [sgid, dgid].map(|host| host.map(|host| carrier(host, &view)).unwrap_or_default().0);
        let record = id.path.map_or(Plain::zeroed(), |path| id.tune(path).unpacked_record());
        request.reply(&rdma_ucm_query_route_resp {
            node_guid: answer.node_guid,
            ib_route: [ib_user_path_rec { sgid, dgid, pkey: answer.pkey, ..record }, Plain::zeroed()],
            src_addr: narrowed(answer.src_addr),
            dst_addr: narrowed(answer.dst_addr),
            num_paths: id.path.is_some().into(),
            port_num: answer.port_num,
            ibdev_index: answer.ibdev_index,
            ..Plain::zeroed()
        })
    }
}
