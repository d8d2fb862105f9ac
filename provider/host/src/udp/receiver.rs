//! Receiving trains, with what their IP headers said.

use std::ffi::c_int;
use std::net::{IpAddr, SocketAddrV4, SocketAddrV6};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use libc::{SOL_IP, SOL_IPV6, SOL_SOCKET, SOL_UDP};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, sockopt};
use softverbs_wire::{Envelope, Gid, UDP_PORT};

use super::control::Control;
use super::{BUFFER_SIZE, FLOW_LABEL_MASK, Socket};
use crate::sys::{self, field};

const OPTIONS: &[(c_int, c_int, c_int)] = &[
    (SOL_SOCKET, libc::SO_REUSEPORT, 1),
    (SOL_SOCKET, libc::SO_RCVBUF, BUFFER_SIZE as c_int),
    (SOL_SOCKET, libc::SO_RXQ_OVFL, 1),
    (SOL_UDP, libc::UDP_GRO, 1),
    // RoCE devices send no UDP checksum, which IPv6 normally requires.
    (SOL_UDP, libc::UDP_NO_CHECK6_RX, 1),
    (SOL_IP, libc::IP_PKTINFO, 1),
    (SOL_IP, libc::IP_RECVTTL, 1),
    (SOL_IP, libc::IP_RECVTOS, 1),
    (SOL_IPV6, libc::IPV6_RECVPKTINFO, 1),
    (SOL_IPV6, libc::IPV6_RECVHOPLIMIT, 1),
    // The traffic class and the flow label; not reported when both are 0.
    (SOL_IPV6, libc::IPV6_FLOWINFO, 1),
    // Multicast bypasses steering, and by default reaches every socket once any has joined.
    (SOL_IP, libc::IP_MULTICAST_ALL, 0),
    (SOL_IPV6, libc::IPV6_MULTICAST_ALL, 0),
];

/// A socket on port 4791.
#[derive(Debug)]
pub struct Receiver {
    socket: OwnedFd,
    buffer_size: usize,
    /// The socket's count of drops when we got it, from the processes that had it before.
    earlier_drops: u32,
}

/// One or more packets from one sender, end to end in the caller's buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Train {
    pub len: usize,
    /// The length of each packet but the last. Never 0, so it suits `chunks`.
    pub segment_len: usize,
    pub envelope: Envelope,
    /// The interface that it arrived on. From this host, that is the loopback interface for a loopback address, the
    /// sender's interface for other IPv4 addresses, and the one that has the address for IPv6.
    pub ifindex: u32,
    /// How many trains this receiver's full buffer had dropped, in all, when this one arrived.
    pub overflowed: u32,
}

impl Train {
    /// Splits the buffer that this train was received into. An empty datagram counts as one.
    pub fn datagrams<'a>(&self, buffer: &'a [u8]) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        buffer[..self.len].chunks(self.segment_len).chain((self.len == 0).then_some(&[][..]))
    }
}

impl Receiver {
    /// Opens a socket that gets only this multicast group, from this interface. The port must be held by this user's
    /// service, or by nobody.
    pub fn join_group(group: Gid, ifindex: u32) -> Result<Self, Errno> {
        let socket = Socket::new(if group.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 })?;
        socket.configure(OPTIONS)?;
        // An IPv6 membership alone would let in the group from every interface on which anybody has joined it.
        sys::set_option(&socket.fd, SOL_SOCKET, libc::SO_BINDTOIFINDEX, ifindex)?;
        match group.ip() {
            IpAddr::V4(group) => {
                let any = std::net::Ipv4Addr::UNSPECIFIED;
                sockopt::set_ip_add_membership_with_ifindex(&socket.fd, &group, &any, ifindex)?;
                net::bind(&socket.fd, &SocketAddrV4::new(group, UDP_PORT))?;
            }
            IpAddr::V6(group) => {
                sockopt::set_ipv6_add_membership(&socket.fd, &group, ifindex)?;
                net::bind(&socket.fd, &SocketAddrV6::new(group, UDP_PORT, 0, ifindex))?;
            }
        }
        Self::adopt(socket.fd)
    }

    /// Adds a socket to this user's `SO_REUSEPORT` group on the wildcard address, or starts one.
    pub(crate) fn bind_shared() -> Result<Self, Errno> {
        let socket = Socket::dual_stack()?;
        socket.configure(OPTIONS)?;
        socket.bind_wildcard(UDP_PORT)?;
        Self::adopt(socket.fd)
    }

    /// Wraps a socket that has been set up, perhaps by another process.
    pub(crate) fn adopt(socket: OwnedFd) -> Result<Self, Errno> {
        let memory: [u32; libc::SK_MEMINFO_DROPS as usize + 1] = sys::option_words(&socket, libc::SO_MEMINFO)?;
        let buffer_size = memory[libc::SK_MEMINFO_RCVBUF as usize] as usize;
        Ok(Self { socket, buffer_size, earlier_drops: memory[libc::SK_MEMINFO_DROPS as usize] })
    }

    /// How much the kernel will queue, counting its own overhead: about as much again as a packet that arrives alone.
    pub fn buffer_size(&self) -> usize {
        self.buffer_size
    }

    /// Takes the next train, if one is waiting. What does not fit `buffer` is lost; see [`super::MAX_TRAIN_LEN`].
    pub fn receive(&self, buffer: &mut [u8]) -> Result<Option<Train>, Errno> {
        let mut control = Control::new();
        let (len, from) = match control.receive(self.socket.as_fd(), buffer) {
            Err(Errno::AGAIN) => return Ok(None),
            received => received?,
        };
        let envelope = Envelope { source: from.ip().into(), source_port: from.port(), ..Envelope::default() };
        let mut train = Train { len, segment_len: len.max(1), envelope, ifindex: 0, overflowed: 0 };
        for (level, kind, data) in control.messages() {
            self.note(&mut train, level, kind, data);
        }
        Ok(Some(train))
    }

    /// Applies one control message.
    fn note(&self, train: &mut Train, level: c_int, kind: c_int, data: &[u8]) -> Option<()> {
        let word = |offset| field(data, offset).map(u32::from_ne_bytes);
        let envelope = &mut train.envelope;
        match (level, kind) {
            (SOL_UDP, libc::UDP_GRO) => train.segment_len = word(0)?.max(1) as usize,
            (SOL_SOCKET, libc::SO_RXQ_OVFL) => train.overflowed = word(0)?.wrapping_sub(self.earlier_drops),
            // `in_pktinfo`: the interface, a local address to answer from, the header's destination.
            (SOL_IP, libc::IP_PKTINFO) => {
                (train.ifindex, envelope.destination) = (word(0)?, IpAddr::from(field::<4>(data, 8)?).into());
            }
            // `in6_pktinfo`: the destination, the interface. An IPv4 packet gets this too, before the message above.
            (SOL_IPV6, libc::IPV6_PKTINFO) => (envelope.destination, train.ifindex) = (Gid(field(data, 0)?), word(16)?),
            (SOL_IP, libc::IP_TTL) | (SOL_IPV6, libc::IPV6_HOPLIMIT) => envelope.hop_limit = word(0)? as u8,
            (SOL_IP, libc::IP_TOS) => envelope.traffic_class = *data.first()?,
            (SOL_IPV6, libc::IPV6_FLOWINFO) => {
                let flow = u32::from_be(word(0)?);
                (envelope.traffic_class, envelope.flow_label) = ((flow >> 20) as u8, flow & FLOW_LABEL_MASK);
            }
            _ => {}
        }
        Some(())
    }
}

impl AsFd for Receiver {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
