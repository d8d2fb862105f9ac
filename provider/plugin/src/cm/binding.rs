//! Everything before a connection: options, ports, listening, resolving, and multicast joins.

use rustix::io::Errno;
use softverbs_engine::{Error, Result};
use softverbs_host::cm::{Claim, Sharing};
use softverbs_wire::cm::PortSpace;
use softverbs_wire::{Qpn, Service};

use super::abi::{EventType, Plain, Request, Storage, padded};
use super::address::{Address, Family, source_for};
use super::ids::{Cargo, Handle, Stage, event};
use super::path::Path;
use super::{Cm, DATAGRAM_QKEY, attach, explain};
use crate::sys::*;

/// Linux's limit, which is also what a backlog of 0 asks for.
const MAX_BACKLOG: u32 = 1024;

impl Cm {
    pub(super) fn set_option(&mut self, request: &Request) -> Result<()> {
        let rdma_ucm_set_option { id: handle, level, optname, .. } = request.body();
        let value = request.option_value()?;
        let sized = |len| match value.len() == len {
            true => Ok(value),
            false => Err(Error::invalid(format_args!("this option's length is {len}, not {}", value.len()))),
        };
        let flag = || Ok::<_, Error>(i32::from_ne_bytes(padded(sized(size_of::<i32>())?)) != 0);
        let id = self.ids.get(handle)?;
        match (level, optname) {
            (RDMA_OPTION_IB, RDMA_OPTION_IB_PATH) => return self.resolve_route(handle, Some(value)),
            (RDMA_OPTION_ID, RDMA_OPTION_ID_TOS) => id.options.traffic_class = Some(sized(1)?[0]),
            (RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT) => match (id.service, sized(1)?[0]) {
                (Service::Rc, timeout @ ..32) => id.options.ack_timeout = Some(timeout),
                _ => return Err(Error::invalid("ACK_TIMEOUT is for RC only, and at most 31")),
            },
            (RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR) => match (id.stage, flag()?) {
                (Stage::Listening { .. }, _) => return Err(id.out_of_order("rdma_create_id")),
                (Stage::Idle, reuse) | (_, reuse @ true) => id.options.reuse_address = reuse,
                (_, false) => return Err(id.out_of_order("rdma_create_id")),
            },
            (RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY) => match id.stage {
                Stage::Idle | Stage::Bound => id.options.family_only = Some(flag()?),
                _ => return Err(id.out_of_order("rdma_create_id or rdma_bind_addr")),
            },
            _ => return Err(Error::new(Errno::NOSYS, format_args!("level {level} has no option {optname}"))),
        }
        match (id.stage, id.source, optname) {
            (Stage::Bound, Some(source), RDMA_OPTION_ID_REUSEADDR | RDMA_OPTION_ID_AFONLY) => {
                self.claim(handle, source, Stage::Bound)
            }
            _ => Ok(()),
        }
    }

    pub(super) fn bind(&mut self, handle: Handle, address: Address) -> Result<()> {
        let id = self.ids.get(handle)?;
        if id.stage != Stage::Idle {
            return Err(id.out_of_order("rdma_create_id"));
        }
        let view = attach(&mut self.attachment)?.view();
        if let Some(host) = address.host.filter(|&host| !view.is_local(host)) {
            return Err(Error::new(Errno::ADDRNOTAVAIL, format_args!("{host} is not an address of this host")));
        }
        id.space = space_of(address, id.space)?;
        self.claim(handle, address, Stage::Bound)
    }

    pub(super) fn listen(&mut self, rdma_ucm_listen { id: handle, backlog }: rdma_ucm_listen) -> Result<()> {
        let id = self.ids.get(handle)?;
        if !matches!(id.stage, Stage::Idle | Stage::Bound) {
            return Err(id.out_of_order("rdma_bind_addr"));
        }
        let address = id.source.unwrap_or(Address::any(Family::Ipv4));
        let backlog = if (1..MAX_BACKLOG).contains(&backlog) { backlog } else { MAX_BACKLOG };
        self.claim(handle, address, Stage::Listening { backlog, waiting: 0 })?;
        tracing::info!(target: "listen", "listening on {}", self.ids.get(handle)?.source.unwrap_or(address));
        Ok(())
    }

    /// Takes the port of `address`, or a free one, and moves the id on to `stage`.
    fn claim(&mut self, handle: Handle, address: Address, stage: Stage) -> Result<()> {
        let id = self.ids.get(handle)?;
        let sharing = match stage {
            Stage::Listening { .. } => Sharing::Listening,
            _ if id.options.reuse_address => Sharing::Shared,
            _ => Sharing::Exclusive,
        };
        let claim =
            Claim { space: id.space, scope: address.scope(id.options.family_only), port: address.port, sharing };
        let port = attach(&mut self.attachment)?.claim(handle, claim)?;
        (id.source, id.stage) = (Some(Address { port, ..address }), stage);
        Ok(())
    }

    pub(super) fn resolve_address(
        &mut self,
        handle: Handle,
        source: Option<Storage>,
        destination: Storage,
    ) -> Result<()> {
        let destination = Address::parse(destination)?;
        if self.ids.get(handle)?.stage == Stage::Idle {
            let source = source.map_or(Ok(Address::any(destination.family)), Address::parse)?;
            self.bind(handle, Address { space: destination.space, ..source })?;
        }
        let id = self.ids.get(handle)?;
        let (Stage::Bound, Some(source)) = (id.stage, id.source) else {
            return Err(id.out_of_order("rdma_create_id or rdma_bind_addr"));
        };
        if source.family != destination.family {
            return Err(Error::invalid(format_args!("{source} and {destination} are of different address families")));
        }
        id.space = space_of(destination, id.space)?;
        let outcome = match source_for(destination.target(), source.host, &attach(&mut self.attachment)?.view()) {
            Ok(host) => {
                id.source = Some(Address { host: Some(host), ..source });
                id.destination = Some(Address { host: Some(destination.target()), ..destination });
                id.stage = Stage::AddressResolved;
                event(EventType::AddrResolved, 0)
            }
            Err(error) => {
                explain("rdma_resolve_addr", &error);
                event(EventType::AddrError, -error.errno().raw_os_error())
            }
        };
        self.ids.report(handle, outcome, Cargo::None);
        Ok(())
    }

    /// A program may bring path `records` of its own.
    pub(super) fn resolve_route(&mut self, handle: Handle, records: Option<&[u8]>) -> Result<()> {
        let id = self.ids.get(handle)?;
        let (Stage::AddressResolved, Some(source), Some(destination)) = (id.stage, id.source, id.destination) else {
            return Err(id.out_of_order("rdma_resolve_addr"));
        };
        let path = Path::new(source.target(), destination.target(), &attach(&mut self.attachment)?.view());
        id.path = Some(records.map_or(Ok(path), |records| path.as_recorded(records))?);
        id.stage = Stage::RouteResolved;
        self.ids.report(handle, event(EventType::RouteResolved, 0), Cargo::None);
        Ok(())
    }

    /// RoCE has nobody to ask: the group's GID is its IP address. A full member starts to receive when the library
    /// attaches its QP, which it leaves out for a send-only one.
    pub(super) fn join(&mut self, handle: Handle, uid: u64, group: Storage) -> Result<Handle> {
        let id = self.ids.get(handle)?;
        let (Stage::Bound | Stage::AddressResolved, Some(Address { host: Some(own), .. })) = (id.stage, id.source)
        else {
            return Err(id.out_of_order("rdma_resolve_addr, or a bind to an address other than the wildcard"));
        };
        let group = Address::parse(group)?.target();
        if id.service != Service::Ud || !group.is_multicast() {
            return Err(Error::invalid(format_args!("joining {group} takes a datagram id and a multicast address")));
        }
        let view = attach(&mut self.attachment)?.view();
        let source = source_for(group, Some(own).filter(|own| own.is_ipv4() == group.is_ipv4()), &view)?;
        let ah_attr = id.tune(Path::new(source, group, &view)).address_vector(&view)?;

        let mut joined = rdma_ucm_event_resp { uid, ..event(EventType::MulticastJoin, 0) };
        joined.param.ud =
            rdma_ucm_ud_param { qp_num: Qpn::MULTICAST.get(), qkey: DATAGRAM_QKEY.0, ah_attr, ..Plain::zeroed() };
        let join = self.ids.join(handle)?;
        self.ids.report(handle, joined, Cargo::Join(join));
        Ok(join)
    }
}

/// An `AF_IB` address must be in its id's port space, but an `RDMA_PS_IB` id takes whichever the address names.
fn space_of(address: Address, own: PortSpace) -> Result<PortSpace> {
    match address.space {
        Some(named) if named != own && own != PortSpace::Ib => {
            Err(Error::invalid(format_args!("the service ID is in port space {named:?}, and the id in {own:?}")))
        }
        named => Ok(named.unwrap_or(own)),
    }
}
