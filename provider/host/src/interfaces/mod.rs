//! The device's port, as it follows from the host's network interfaces.

mod rtnetlink;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

pub use rtnetlink::Watcher;
use rtnetlink::{Address, Link};
use softverbs_wire::{Gid, Mtu};

use crate::{Error, sys};

pub const GID_TABLE_LEN: usize = 64;
/// Every network namespace gives its loopback interface this index.
pub const LOOPBACK_IFINDEX: u32 = 1;
/// Some programs look no further into the table, so the loopback addresses stay below this index.
const SEARCHED_GIDS: usize = 16;
/// They need no interface to be up, since rings carry their traffic.
const LOOPBACKS: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortView {
    /// The GID table. Indexes 0 and 1 are both the main address, since programs assume either.
    pub gids: Vec<GidEntry>,
    pub netdev: Option<Netdev>,
    /// Every address of this host, sorted.
    pub local: Vec<Gid>,
    /// Never 0, and the same for all processes in a network namespace until the host reboots.
    pub guid: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GidEntry {
    pub gid: Gid,
    pub ifindex: u32,
    pub ifname: String,
}

/// The interface that `--netdev` names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Netdev {
    pub name: String,
    pub ifindex: u32,
    pub mtu: u32,
    /// Up, with a carrier.
    pub up: bool,
}

impl PortView {
    /// Fails if `netdev` does not exist or has no address.
    pub fn survey(netdev: Option<&str>) -> Result<Self, Error> {
        let failed = Error::system("list the network interfaces");
        let (links, addresses) = (rtnetlink::links().map_err(failed)?, rtnetlink::addresses().map_err(failed)?);
        let netdev = netdev.map(|name| find_netdev(name, &links, &addresses)).transpose()?;
        let mut local: Vec<_> = addresses.iter().map(|address| address.ip).chain(LOOPBACKS).map(Gid::from).collect();
        local.sort();
        local.dedup();
        Ok(Self { gids: gid_table(netdev.as_ref(), &links, &addresses), netdev, local, guid: guid() })
    }

    /// Whether `--netdev` names an interface that leads to other hosts.
    pub fn faces_network(&self) -> bool {
        self.netdev.is_some() && !self.gids.first().is_some_and(|main| main.gid.ip().is_loopback())
    }

    pub fn is_local(&self, gid: Gid) -> bool {
        gid.ip().is_loopback() || self.local.binary_search(&gid).is_ok()
    }

    /// On an interface too small for any path MTU this is the least, and sending a full packet fails.
    pub fn active_mtu(&self) -> Mtu {
        self.netdev.as_ref().map_or(Mtu::MAX, |netdev| Mtu::fitting(netdev.mtu).unwrap_or(Mtu::Bytes256))
    }
}

fn find_netdev(name: &str, links: &[Link], addresses: &[Address]) -> Result<Netdev, Error> {
    let Some(link) = links.iter().find(|link| link.name == name) else {
        let known = links.iter().map(|link| link.name.clone()).collect();
        return Err(Error::NoSuchInterface { name: name.into(), known });
    };
    if !addresses.iter().any(|address| address.ifindex == link.ifindex) {
        return Err(Error::NoAddress(name.into()));
    }
    Ok(Netdev { name: name.into(), ifindex: link.ifindex, mtu: link.mtu, up: link.up })
}

fn gid_table(netdev: Option<&Netdev>, links: &[Link], addresses: &[Address]) -> Vec<GidEntry> {
    let link = |ifindex| links.iter().find(|link| link.ifindex == ifindex);
    let loopbacks = LOOPBACKS.map(|ip| Address { ip, ifindex: LOOPBACK_IFINDEX });
    let others = addresses.iter().filter(|address| !LOOPBACKS.contains(&address.ip));
    let mut ranked: Vec<_> =
        loopbacks.iter().chain(others).filter_map(|address| Some((address.ip, link(address.ifindex)?))).collect();
    // Best first. The sort is stable, so an interface's primary address stays ahead of its others.
    ranked.sort_by_key(|&(ip, link)| {
        let link_local = matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
        let chosen = netdev.is_some_and(|netdev| netdev.ifindex == link.ifindex);
        let kept_inside = ip.is_loopback() != (chosen && link.loopback);
        (!chosen, kept_inside, link_local, !link.up, link.loopback, ip.is_ipv6(), link.ifindex)
    });

    let mut table: Vec<GidEntry> = Vec::new();
    for (ip, link) in ranked {
        if table.iter().all(|entry| entry.gid != ip.into()) {
            table.push(GidEntry { gid: ip.into(), ifindex: link.ifindex, ifname: link.name.clone() });
        }
    }
    table.splice(..0, table.first().cloned());
    for (ip, latest) in LOOPBACKS.into_iter().zip(SEARCHED_GIDS - LOOPBACKS.len()..) {
        if let Some(index) = table.iter().position(|entry| entry.gid == ip.into()).filter(|&index| index > latest) {
            table[latest..=index].rotate_right(1);
        }
    }
    table.truncate(GID_TABLE_LEN);
    table
}

/// From the boot's ID rather than the machine's, which cloned images share and containers replace.
fn guid() -> u64 {
    const LOCALLY_ADMINISTERED: u64 = 2 << 56;
    const MULTICAST: u64 = 1 << 56;
    let mut hasher = DefaultHasher::new();
    sys::read_proc("/proc/sys/kernel/random/boot_id").hash(&mut hasher);
    rustix::fs::stat("/proc/thread-self/ns/net").map(|namespace| namespace.st_ino).ok().hash(&mut hasher);
    hasher.finish() & !MULTICAST | LOCALLY_ADMINISTERED
}
