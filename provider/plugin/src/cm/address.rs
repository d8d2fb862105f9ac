//! rdma_cm's socket addresses, and which of the port's GIDs reaches which.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use softverbs_engine::{Error, Result};
use softverbs_host::Advised;
use softverbs_host::cm::Scope;
use softverbs_host::interfaces::PortView;
use softverbs_wire::cm::{PortSpace, ServiceId};
use softverbs_wire::{Gid, Mtu, PKey, UDP_PORT};

use super::abi::{Plain, Storage, padded, storage_bytes};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Ipv4 = libc::AF_INET as isize,
    Ipv6 = libc::AF_INET6 as isize,
    /// A GID and a service ID. Requests then have no IP header in their private data.
    Ib = libc::AF_IB as isize,
}

#[derive(Clone, Copy, Debug)]
pub struct Address {
    pub family: Family,
    /// `None` for the wildcard.
    pub host: Option<Gid>,
    pub port: u16,
    /// Only an `AF_IB` address can name one.
    pub space: Option<PortSpace>,
}

impl Address {
    pub fn any(family: Family) -> Address {
        Address { family, host: None, port: 0, space: None }
    }

    pub fn ip(host: Gid, port: u16) -> Address {
        Address {
            family: if host.is_ipv4() { Family::Ipv4 } else { Family::Ipv6 },
            host: Some(host),
            port,
            space: None,
        }
    }

    pub fn parse(storage: Storage) -> Result<Address> {
        let bytes = storage_bytes(storage);
        let ip_port = u16::from_be_bytes(padded(&bytes[2..]));
        let (family, host, port, space) = match i32::from(u16::from_ne_bytes(padded(&bytes))) {
            libc::AF_INET => (Family::Ipv4, IpAddr::from(padded::<4>(&bytes[4..])).into(), ip_port, None),
            libc::AF_INET6 => (Family::Ipv6, Gid(padded(&bytes[8..])), ip_port, None),
            libc::AF_IB => {
                let [service, mask] = [24, 32].map(|at| u64::from_be_bytes(padded(&bytes[at..])));
                let service = ServiceId(service & mask);
                if service.space().is_none() && service.0 >> 16 != 0 {
                    return Err(Error::invalid(format_args!("service ID {:#x} is in no port space", service.0)));
                }
                (Family::Ib, Gid(padded(&bytes[8..])), service.port(), service.space())
            }
            other => {
                return Err(Error::new(Errno::AFNOSUPPORT, format_args!("address family {other} is not supported")));
            }
        };
        Ok(Address { family, host: Some(host).filter(|host| !host.ip().is_unspecified()), port, space })
    }

    /// The socket address and its length.
    pub fn emit(&self, space: PortSpace, view: &PortView) -> (Storage, u16) {
        let (family, port) = ((self.family as u16).to_ne_bytes(), self.port.to_be_bytes());
        let Gid(host) = self.host.unwrap_or_default();
        let bytes = match self.family {
            Family::Ipv4 => [&family, &port, &host[12..], &[0; 8]].concat(),
            Family::Ipv6 => [&family[..], &port, &[0; 4], &host, &scope_id(Gid(host), view).to_ne_bytes()].concat(),
            Family::Ib => {
                let (pkey, service) = (PKey::DEFAULT.0.to_be_bytes(), ServiceId::new(space, self.port).0.to_be_bytes());
                [&family[..], &pkey, &[0; 4], &host, &service, &[0xff; 8], &[0; 8]].concat()
            }
        };
        (Storage::from_bytes(&bytes), bytes.len() as u16)
    }

    /// What a bind to this address covers. As with sockets, the IPv6 wildcard takes IPv4 too unless told otherwise.
    pub fn scope(&self, family_only: Option<bool>) -> Scope {
        match (self.host, self.family, family_only) {
            (Some(host), ..) => Scope::Only(host),
            (None, Family::Ipv4, None | Some(true)) => Scope::AnyIpv4,
            (None, Family::Ipv6, Some(true)) => Scope::AnyIpv6,
            (None, ..) => Scope::Any,
        }
    }

    /// As a destination, the wildcard means this host.
    pub fn target(&self) -> Gid {
        self.host.unwrap_or(loopback(self.family == Family::Ipv4))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let any = if self.family == Family::Ipv4 { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        SocketAddr::new(self.host.map_or(any, Gid::ip), self.port).fmt(f)
    }
}

fn loopback(ipv4: bool) -> Gid {
    Gid::from(if ipv4 { IpAddr::V4(Ipv4Addr::LOCALHOST) } else { IpAddr::V6(Ipv6Addr::LOCALHOST) })
}

fn scope_id(host: Gid, view: &PortView) -> u32 {
    let own = view.gids.iter().find(|entry| entry.gid == host).map(|entry| entry.ifindex);
    let interface = own.or(view.netdev.as_ref().map(|netdev| netdev.ifindex));
    interface.filter(|_| Ipv6Addr::from(host.0).is_unicast_link_local()).unwrap_or(0)
}

/// The GID that carries the traffic of `host`. Loopback stands in for those of our addresses, such as 127.0.0.2, that
/// are not in the GID table.
pub fn carrier(host: Gid, view: &PortView) -> Gid {
    let unlisted = view.is_local(host) && view.gids.iter().all(|entry| entry.gid != host);
    if unlisted { loopback(host.is_ipv4()) } else { host }
}

/// Our address for traffic to `target`. `bound` is the one that the program chose, if it did.
pub fn source_for(target: Gid, bound: Option<Gid>, view: &PortView) -> Result<Gid> {
    if let Some(bound) = bound.filter(|bound| bound.is_ipv4() != target.is_ipv4()) {
        return Err(Error::invalid(format_args!("{bound} and {target} are of different IP versions")));
    }
    if view.is_local(target) {
        return Ok(bound.unwrap_or(carrier(target, view)));
    }
    if target.is_multicast() {
        let main = view.gids.iter().map(|entry| entry.gid).find(|gid| gid.is_ipv4() == target.is_ipv4());
        return Ok(bound.or(main).unwrap_or(loopback(target.is_ipv4())));
    }
    let Some(netdev) = &view.netdev else {
        let reason = format_args!(
            "{target} is not an address of this host; to reach other hosts, run both ends with --netdev INTERFACE"
        );
        return Err(Error::new(Errno::NETUNREACH, reason));
    };
    if !netdev.up {
        return Err(Error::new(Errno::NETDOWN, format_args!("--netdev {} is down or has no carrier", netdev.name)));
    }
    if Mtu::fitting(netdev.mtu).is_none() {
        let reason =
            format_args!("{}'s MTU of {} is too small for any RoCE path MTU; raise it", netdev.name, netdev.mtu);
        return Err(Error::new(Errno::MSGSIZE, reason));
    }
    let unrouted = |errno| Error::new(errno, format_args!("cannot find a route to {target}: {}", Advised(errno)));
    let source = bound.map_or_else(|| routed_source(target, netdev.ifindex).map_err(unrouted), Ok)?;
    if !view.gids.iter().any(|entry| entry.gid == source && entry.ifindex == netdev.ifindex) {
        let reason = format_args!(
            "traffic to {target} would leave from {source}, which is not an address of --netdev {}",
            netdev.name
        );
        return Err(Error::new(Errno::NODEV, reason));
    }
    Ok(source)
}

/// Asks the routing table: connecting a UDP socket chooses a source and sends nothing.
fn routed_source(target: Gid, ifindex: u32) -> Result<Gid, Errno> {
    let (family, address) = match target.ip() {
        IpAddr::V4(ip) => (AddressFamily::INET, SocketAddr::from((ip, UDP_PORT))),
        IpAddr::V6(ip) => (AddressFamily::INET6, SocketAddrV6::new(ip, UDP_PORT, 0, ifindex).into()),
    };
    let socket = rustix::net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    rustix::net::connect(&socket, &address)?;
    Ok(SocketAddr::try_from(rustix::net::getsockname(&socket)?)?.ip().into())
}
