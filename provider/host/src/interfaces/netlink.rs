//! Links and addresses from rtnetlink. `getifaddrs` has no MTUs or address flags, and goes through libc's sockets.

use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::{Errno, retry_on_intr};
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

use crate::Error;
use crate::sys::field;

/// The lengths of `nlmsghdr`, `ifinfomsg`, `ifaddrmsg` and `rtattr`.
const HEADER_LEN: usize = 16;
const LINK_LEN: usize = 16;
const ADDRESS_LEN: usize = 8;
const ATTRIBUTE_LEN: usize = 4;
const ALIGNMENT: usize = 4;
/// The kernel sends no more of a dump at once.
const BATCH_LEN: usize = 32 << 10;
/// How often a dump is repeated because the list changed under it.
const DUMP_ATTEMPTS: usize = 8;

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
    dump(libc::RTM_GETLINK, LINK_LEN, |message| {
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
    dump(libc::RTM_GETADDR, ADDRESS_LEN, |message| {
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
        socket().and_then(subscribe).map_err(Error::system("watch the network interfaces"))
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

fn socket() -> Result<OwnedFd, Errno> {
    net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)
}

/// Lists every object of a kind. `body_len` is that of the structure with which its messages start.
fn dump<T>(kind: u16, body_len: usize, parse: impl Fn(&[u8]) -> Option<T>) -> Result<Vec<T>, Errno> {
    let mut request = vec![0; HEADER_LEN + body_len];
    request[..4].copy_from_slice(&((HEADER_LEN + body_len) as u32).to_ne_bytes());
    request[4..6].copy_from_slice(&kind.to_ne_bytes());
    request[6..8].copy_from_slice(&((libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16).to_ne_bytes());
    let socket = socket()?;
    let mut attempt = 1;
    loop {
        net::send(&socket, &request, SendFlags::empty())?;
        let (objects, consistent) = read_dump(&socket, &parse)?;
        if consistent || attempt == DUMP_ATTEMPTS {
            return Ok(objects);
        }
        attempt += 1;
    }
}

fn read_dump<T>(socket: &OwnedFd, parse: impl Fn(&[u8]) -> Option<T>) -> Result<(Vec<T>, bool), Errno> {
    let (mut objects, mut consistent, mut batch) = (Vec::new(), true, vec![0; BATCH_LEN]);
    loop {
        let (len, _) = retry_on_intr(|| net::recv(socket, &mut batch[..], RecvFlags::empty()))?;
        let length = |bytes: &[u8]| Some(u32::from_ne_bytes(field(bytes, 0)?) as usize);
        for message in records(&batch[..len], HEADER_LEN, length) {
            let half_word = |offset| field(message, offset).map_or(0, u16::from_ne_bytes).into();
            let (kind, flags, body): (i32, i32, _) = (half_word(4), half_word(6), &message[HEADER_LEN..]);
            consistent &= flags & libc::NLM_F_DUMP_INTR == 0;
            match (kind, field(body, 0).map_or(0, i32::from_ne_bytes)) {
                (libc::NLMSG_DONE | libc::NLMSG_ERROR, error @ ..0) => return Err(Errno::from_raw_os_error(-error)),
                (libc::NLMSG_DONE | libc::NLMSG_ERROR, _) => return Ok((objects, consistent)),
                _ => objects.extend(parse(body)),
            }
        }
    }
}

fn attribute(attributes: &[u8], kind: u16) -> Option<&[u8]> {
    records(attributes, ATTRIBUTE_LEN, |bytes| Some(u16::from_ne_bytes(field(bytes, 0)?).into()))
        .find(|record| field(record, 2) == Some(kind.to_ne_bytes()))
        .map(|record| &record[ATTRIBUTE_LEN..])
}

/// Splits aligned records that each start with their own length, which is at least `header_len`.
fn records(mut rest: &[u8], header_len: usize, length: fn(&[u8]) -> Option<usize>) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let record = rest.get(..length(rest).filter(|&len| len >= header_len)?)?;
        rest = rest.get(record.len().next_multiple_of(ALIGNMENT)..).unwrap_or_default();
        Some(record)
    })
}
