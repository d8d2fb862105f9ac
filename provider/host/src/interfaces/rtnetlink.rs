//! Links and addresses from rtnetlink. `getifaddrs` has no MTUs or address flags, and goes through libc's sockets.

use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, RecvFlags};

use crate::Error;
use crate::netlink::{self, ROUTE, attribute, dump};
use crate::sys::field;

/// The lengths of `ifinfomsg` and `ifaddrmsg`.
const LINK_LEN: usize = 16;
const ADDRESS_LEN: usize = 8;

pub(super) struct Link {
    pub name: String,
    pub ifindex: u32,
    pub mtu: u32,
    /// Up, with a carrier.
    pub up: bool,
    pub loopback: bool,
}

pub(super) struct Address {
    pub ip: IpAddr,
    pub ifindex: u32,
}

pub(super) fn links() -> Result<Vec<Link>, Errno> {
    dump(ROUTE, libc::RTM_GETLINK, &[0; LINK_LEN], |message| {
        let attributes = message.get(LINK_LEN..)?;
        let name = attribute(attributes, libc::IFLA_IFNAME)?.split(|&byte| byte == 0).next()?;
        let flags = i32::from_ne_bytes(field(message, 8)?);
        Some(Link {
            name: String::from_utf8_lossy(name).into(),
            ifindex: u32::from_ne_bytes(field(message, 4)?),
            mtu: u32::from_ne_bytes(field(attribute(attributes, libc::IFLA_MTU)?, 0)?),
            // `IFF_RUNNING` lags behind the carrier by up to a second.
            up: flags & libc::IFF_UP != 0 && flags & libc::IFF_LOWER_UP != 0,
            loopback: flags & libc::IFF_LOOPBACK != 0,
        })
    })
}

/// Those still being checked for duplicates are included, so that the list does not change a second later.
pub(super) fn addresses() -> Result<Vec<Address>, Errno> {
    dump(ROUTE, libc::RTM_GETADDR, &[0; ADDRESS_LEN], |message| {
        let ([family, _prefix_len, flags], attributes) = (field(message, 0)?, message.get(ADDRESS_LEN..)?);
        // On a point-to-point link `IFA_ADDRESS` is the peer's.
        let bytes = attribute(attributes, libc::IFA_LOCAL).or_else(|| attribute(attributes, libc::IFA_ADDRESS))?;
        let ip = match i32::from(family) {
            libc::AF_INET => field::<4>(bytes, 0)?.into(),
            libc::AF_INET6 if u32::from(flags) & libc::IFA_F_DADFAILED == 0 => field::<16>(bytes, 0)?.into(),
            _ => return None,
        };
        Some(Address { ip, ifindex: u32::from_ne_bytes(field(message, 4)?) })
    })
}

/// Readable when a link or an address has changed.
pub struct Watcher(OwnedFd);

impl Watcher {
    pub fn open() -> Result<Self, Error> {
        let groups = libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
        let subscribe = |socket| net::bind(&socket, &SocketAddrNetlink::new(0, groups as u32)).map(|()| Self(socket));
        netlink::socket(ROUTE).and_then(subscribe).map_err(Error::system("watch the network interfaces"))
    }

    /// Forgets the changes so far. Call it before surveying again.
    pub fn drain(&self) {
        // `NOBUFS` says that some were missed, which a new survey makes up for.
        while let Ok(_) | Err(Errno::NOBUFS) = net::recv(&self.0, &mut [0; 1], RecvFlags::DONTWAIT) {}
    }
}

impl AsFd for Watcher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
