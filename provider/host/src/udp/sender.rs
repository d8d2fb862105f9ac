//! Sending trains with IP headers that the ICRC can be computed for.

use std::ffi::c_int;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use libc::{SOL_IP, SOL_IPV6, SOL_SOCKET, SOL_UDP};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, sockopt};
use softverbs_wire::{Envelope, Gid, UDP_PORT};

use super::control::Control;
use super::{BUFFER_SIZE, FLOW_LABEL_MASK, Socket};
use crate::Uncancellable;

/// Beyond this the socket that has been idle longest is closed, so that many peers cannot use up the descriptors.
const MOST_SOCKETS: usize = 128;
/// Opening a socket closes those that have been idle for this long, whose peers may have gone.
const IDLE_AFTER: Duration = Duration::from_secs(1);

/// What is the same for all of a socket's packets. Saying it with each one would add a sixth to their latency.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Origin {
    lane: usize,
    ifindex: u32,
    source: Gid,
    traffic_class: u8,
    hop_limit: u8,
}

/// The sockets that a process sends from. They are opened as they are needed.
#[derive(Debug, Default)]
pub struct Senders {
    /// The one last used comes first.
    open: Vec<(Origin, Sender)>,
    /// How many of them have been used since `swept`.
    busy: usize,
    swept: Option<Instant>,
    loops_multicast: bool,
}

impl Senders {
    /// With `loops_multicast`, a group's members on this host get its packets too.
    pub fn new(loops_multicast: bool) -> Self {
        Self { loops_multicast, ..Self::default() }
    }

    /// The socket for packets with this envelope that leave by interface `ifindex`, or as the routing table says if
    /// that is 0. Different lanes get different source ports. A hop limit of 0 means the system's default.
    #[inline]
    pub fn get(&mut self, ifindex: u32, lane: usize, envelope: &Envelope) -> Result<&Sender, Errno> {
        let Envelope { source, destination, traffic_class, hop_limit, .. } = *envelope;
        if source.is_ipv4() != destination.is_ipv4() {
            return Err(Errno::AFNOSUPPORT);
        }
        // Forced out of a real interface, a packet for 127.0.0.1 would go to the network.
        let ifindex = if destination.ip().is_loopback() { 0 } else { ifindex };
        let origin = Origin { lane, ifindex, source, traffic_class, hop_limit };
        let index = match self.open.iter().position(|(other, _)| *other == origin) {
            Some(index) => index,
            None => self.add(origin)?,
        };
        self.busy += usize::from(index >= self.busy);
        if index != 0 {
            self.open[..=index].rotate_right(1);
        }
        Ok(&self.open[0].1)
    }

    #[cold]
    fn add(&mut self, origin: Origin) -> Result<usize, Errno> {
        let _shield = Uncancellable::begin();
        if self.swept.is_none_or(|swept| swept.elapsed() >= IDLE_AFTER) {
            self.open.truncate(std::mem::take(&mut self.busy));
            self.swept = Some(Instant::now());
        }
        self.open.truncate(MOST_SOCKETS - 1);
        self.busy = self.busy.min(self.open.len());
        self.open.push((origin, Sender::open(&origin, self.loops_multicast)?));
        Ok(self.open.len() - 1)
    }
}

/// A socket that sends to port 4791 from a port of its own.
#[derive(Debug)]
pub struct Sender {
    socket: OwnedFd,
    port: u16,
}

impl Sender {
    fn open(origin: &Origin, loops_multicast: bool) -> Result<Self, Errno> {
        let Origin { ifindex, source, traffic_class, hop_limit, .. } = *origin;
        let socket = Socket::new(if source.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 })?;
        let (interface, hops) = (ifindex as c_int, if hop_limit == 0 { -1 } else { hop_limit.into() });
        // Nobody reads what arrives at this port.
        socket.configure(&[(SOL_SOCKET, libc::SO_SNDBUF, BUFFER_SIZE as c_int), (SOL_SOCKET, libc::SO_RCVBUF, 0)])?;
        let address = match source.ip() {
            IpAddr::V4(address) => {
                socket.configure(&[
                    // With DF forced on an unconnected socket, a train's IDs are 0, 1, 2... The ICRC covers them.
                    (SOL_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_DO),
                    (SOL_IP, libc::IP_UNICAST_IF, interface.to_be()),
                    (SOL_IP, libc::IP_TOS, traffic_class.into()),
                    (SOL_IP, libc::IP_TTL, hops),
                    (SOL_IP, libc::IP_MULTICAST_TTL, hops),
                    (SOL_IP, libc::IP_MULTICAST_LOOP, loops_multicast.into()),
                ])?;
                sockopt::set_ip_multicast_if_with_ifindex(&socket.fd, &0.into(), &0.into(), ifindex)?;
                SocketAddr::new(address.into(), 0)
            }
            IpAddr::V6(address) => {
                socket.configure(&[
                    (SOL_IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_DO),
                    (SOL_IPV6, libc::IPV6_AUTOFLOWLABEL, 0),
                    (SOL_IPV6, libc::IPV6_UNICAST_IF, interface.to_be()),
                    (SOL_IPV6, libc::IPV6_TCLASS, traffic_class.into()),
                    (SOL_IPV6, libc::IPV6_UNICAST_HOPS, hops),
                    (SOL_IPV6, libc::IPV6_MULTICAST_HOPS, hops),
                    (SOL_IPV6, libc::IPV6_MULTICAST_LOOP, loops_multicast.into()),
                    (SOL_IPV6, libc::IPV6_MULTICAST_IF, interface),
                ])?;
                // The scope counts only for a link-local address.
                SocketAddrV6::new(address, 0, 0, ifindex).into()
            }
        };
        net::bind(&socket.fd, &address)?;
        let port = SocketAddr::try_from(net::getsockname(&socket.fd)?)?.port();
        Ok(Self { socket: socket.fd, port })
    }

    /// The source port, which envelopes must have when their ICRCs are computed.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Sends `train`, whose ICRCs are in place, as packets of `segment_len` bytes. Among the errors:
    /// - `AGAIN`: the send buffer is full.
    /// - `MSGSIZE`: a packet exceeds the path's MTU. For a train, older kernels say `INVAL`.
    /// - `IO`, `INVAL`: for a train, the device or the kernel will not segment it; single packets may still work.
    /// - `PERM`: a local firewall dropped it.
    #[inline]
    pub fn send(&self, envelope: &Envelope, train: &[u8], segment_len: usize) -> Result<(), Errno> {
        let to = SocketAddr::new(envelope.destination.ip(), UDP_PORT);
        let mut control = Control::new();
        if to.is_ipv6() && envelope.flow_label != 0 {
            control.push(SOL_IPV6, libc::IPV6_FLOWINFO, &(envelope.flow_label & FLOW_LABEL_MASK).to_be_bytes());
        }
        if train.len() > segment_len {
            let segment_len = u16::try_from(segment_len).map_err(|_| Errno::MSGSIZE)?;
            control.push(SOL_UDP, libc::UDP_SEGMENT, &segment_len.to_ne_bytes());
        }
        control.send(self.socket.as_fd(), to, train)
    }
}
