//! Sending trains with IP headers that the ICRC can be computed for.

use std::ffi::c_int;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use libc::{SOL_IP, SOL_IPV6, SOL_SOCKET, SOL_UDP};
use rustix::io::Errno;
use softverbs_wire::{Envelope, UDP_PORT};

use super::control::Control;
use super::{BUFFER_SIZE, FLOW_LABEL_MASK, Socket};

const OPTIONS: &[(c_int, c_int, c_int)] = &[
    (SOL_SOCKET, libc::SO_SNDBUF, BUFFER_SIZE as c_int),
    // Nobody reads what arrives at this port.
    (SOL_SOCKET, libc::SO_RCVBUF, 0),
    // With DF forced on an unconnected socket, a train's IPv4 IDs are 0, 1, 2... The ICRC covers them.
    (SOL_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_DO),
    (SOL_IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_DO),
    (SOL_IPV6, libc::IPV6_AUTOFLOWLABEL, 0),
    // Members on this host are served by rings.
    (SOL_IP, libc::IP_MULTICAST_LOOP, 0),
    (SOL_IPV6, libc::IPV6_MULTICAST_LOOP, 0),
];

/// A socket that sends to port 4791 from a port of its own.
#[derive(Debug)]
pub struct Sender {
    socket: OwnedFd,
    port: u16,
    ifindex: u32,
}

impl Sender {
    /// Packets leave by interface `ifindex`, or as the routing table says if that is 0.
    pub fn open(ifindex: u32) -> Result<Self, Errno> {
        let socket = Socket::dual_stack()?;
        socket.configure(OPTIONS)?;
        socket.bind_wildcard(0)?;
        let port = SocketAddr::try_from(rustix::net::getsockname(&socket.fd)?)?.port();
        Ok(Self { socket: socket.fd, port, ifindex })
    }

    /// The source port, which envelopes must have when their ICRCs are computed.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Sends `train`, whose ICRCs are in place, as packets of `segment_len` bytes. A hop limit of 0 means the system's
    /// default. Among the errors:
    /// - `AGAIN`: the send buffer is full; poll for room.
    /// - `MSGSIZE`: a packet exceeds the path's MTU. For a train, older kernels say `INVAL`.
    /// - `IO`, `INVAL`: for a train, the device or the kernel will not segment it; single packets may still work.
    /// - `PERM`: a local firewall dropped it.
    pub fn send(&self, envelope: &Envelope, train: &[u8], segment_len: usize) -> Result<(), Errno> {
        let destination = envelope.destination.ip();
        // Forced out of a real interface, a packet for 127.0.0.1 would go to the network.
        let ifindex = if destination.is_loopback() { 0 } else { self.ifindex }.to_ne_bytes();
        let mut control = Control::new();
        let (level, traffic_class, hop_limit) = match (envelope.source.ip(), destination) {
            (IpAddr::V4(source), IpAddr::V4(_)) => {
                control.push(SOL_IP, libc::IP_PKTINFO, &[&ifindex, &source.octets(), &[0; 4]]);
                (SOL_IP, libc::IP_TOS, libc::IP_TTL)
            }
            (IpAddr::V6(source), IpAddr::V6(_)) => {
                control.push(SOL_IPV6, libc::IPV6_PKTINFO, &[&source.octets(), &ifindex]);
                control.push(SOL_IPV6, libc::IPV6_FLOWINFO, &[&(envelope.flow_label & FLOW_LABEL_MASK).to_be_bytes()]);
                (SOL_IPV6, libc::IPV6_TCLASS, libc::IPV6_HOPLIMIT)
            }
            _ => return Err(Errno::AFNOSUPPORT),
        };
        for (kind, value) in [(traffic_class, envelope.traffic_class), (hop_limit, envelope.hop_limit)] {
            if value != 0 {
                control.push(level, kind, &[&c_int::from(value).to_ne_bytes()]);
            }
        }
        if train.len() > segment_len {
            let segment_len = u16::try_from(segment_len).map_err(|_| Errno::MSGSIZE)?;
            control.push(SOL_UDP, libc::UDP_SEGMENT, &[&segment_len.to_ne_bytes()]);
        }
        control.send(self.socket.as_fd(), SocketAddr::new(destination, UDP_PORT), train)
    }
}

impl AsFd for Sender {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
