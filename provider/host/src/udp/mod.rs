//! RoCEv2 on plain UDP sockets. They never block, and allocate nothing per packet.
//!
//! Packets move in *trains*: equal-sized packets and at most one shorter last one, which cross the kernel as one.

mod control;
mod receiver;
mod sender;

use std::ffi::c_int;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;

pub use receiver::{Receiver, Train};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
pub use sender::{Sender, Senders};
use softverbs_wire::UDP_PORT;

use crate::sys;

/// A receive buffer of this length holds any train.
pub const MAX_TRAIN_LEN: usize = 1 << 16;

/// What each socket asks for. The kernel grants at most `net.core.rmem_max` or `wmem_max`, and uses it only as needed.
const BUFFER_SIZE: usize = 64 << 20;
const FLOW_LABEL_MASK: u32 = 0xf_ffff;

/// A socket that is being set up.
struct Socket {
    fd: OwnedFd,
    has_ipv6: bool,
}

impl Socket {
    fn new(family: AddressFamily) -> Result<Self, Errno> {
        let fd = net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?;
        Ok(Self { fd, has_ipv6: family == AddressFamily::INET6 })
    }

    /// For both families, or for IPv4 alone on a kernel without IPv6.
    fn dual_stack() -> Result<Self, Errno> {
        match Self::new(AddressFamily::INET6) {
            Err(Errno::AFNOSUPPORT) => Self::new(AddressFamily::INET),
            socket => socket.and_then(|socket| sockopt::set_ipv6_v6only(&socket.fd, false).map(|()| socket)),
        }
    }

    /// Sets each (level, name, value) that applies to this socket's families.
    fn configure(&self, options: &[(c_int, c_int, c_int)]) -> Result<(), Errno> {
        let mut applicable = options.iter().filter(|(level, ..)| self.has_ipv6 || *level != libc::SOL_IPV6);
        applicable.try_for_each(|&(level, name, value)| sys::set_option(&self.fd, level, name, value))
    }

    fn bind_wildcard(&self, port: u16) -> Result<(), Errno> {
        let any: IpAddr = if self.has_ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
        net::bind(&self.fd, &SocketAddr::new(any, port))
    }
}

/// Whether no socket at all is bound to port 4791.
pub(crate) fn port_is_free() -> Result<bool, Errno> {
    match Socket::dual_stack()?.bind_wildcard(UDP_PORT) {
        Err(Errno::ADDRINUSE) => Ok(false),
        result => result.map(|()| true),
    }
}
