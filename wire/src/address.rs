//! Addresses, and the IP and UDP headers around a packet.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde::{Deserialize, Serialize};

/// The UDP destination port of RoCEv2.
pub const UDP_PORT: u16 = 4791;

pub(crate) const UDP_HEADER_LEN: usize = 8;
pub(crate) const IPV4_HEADER_LEN: usize = 20;
pub(crate) const IPV6_HEADER_LEN: usize = 40;
const PROTOCOL_UDP: u8 = 17;
const DONT_FRAGMENT: u8 = 0x40;

/// A port's address: an IPv6 address, or an IPv4 address mapped into one.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Gid(pub [u8; 16]);

impl Gid {
    pub const ZERO: Gid = Gid([0; 16]);

    pub fn ip(self) -> IpAddr {
        Ipv6Addr::from(self.0).to_canonical()
    }

    pub fn ipv4(self) -> Option<Ipv4Addr> {
        Ipv6Addr::from(self.0).to_ipv4_mapped()
    }

    pub fn is_ipv4(self) -> bool {
        self.ipv4().is_some()
    }

    pub fn is_multicast(self) -> bool {
        self.ip().is_multicast()
    }
}

impl From<IpAddr> for Gid {
    fn from(ip: IpAddr) -> Gid {
        match ip {
            IpAddr::V4(ip) => Gid(ip.to_ipv6_mapped().octets()),
            IpAddr::V6(ip) => Gid(ip.octets()),
        }
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.ip().fmt(f)
    }
}

impl fmt::Debug for Gid {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// What the IP and UDP headers say about a packet. The destination's family decides between IPv4 and IPv6.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Envelope {
    pub source: Gid,
    pub destination: Gid,
    pub source_port: u16,
    /// DSCP above two ECN bits.
    pub traffic_class: u8,
    pub hop_limit: u8,
    /// 20 bits; IPv6 only.
    pub flow_label: u32,
}

impl Envelope {
    /// The most bytes that [`Envelope::write_headers`] writes.
    pub const MAX_HEADERS_LEN: usize = IPV6_HEADER_LEN + UDP_HEADER_LEN;

    pub fn is_ipv4(&self) -> bool {
        self.destination.is_ipv4()
    }

    /// Whether a router marked the packet "congestion experienced".
    pub fn met_congestion(&self) -> bool {
        self.traffic_class & 0b11 == 0b11
    }

    /// Writes the IP and UDP headers for a UDP payload of `packet_len` bytes, with no UDP checksum, as RoCE sends
    /// them. Returns their length.
    pub fn write_headers(&self, ip_id: u16, packet_len: usize, out: &mut [u8; Self::MAX_HEADERS_LEN]) -> usize {
        let len = self.write_unchecksummed(ip_id, packet_len, out);
        if self.is_ipv4() {
            let checksum = ipv4_checksum(&out[..IPV4_HEADER_LEN]);
            out[10..12].copy_from_slice(&checksum.to_be_bytes());
        }
        len
    }

    #[inline]
    pub(crate) fn write_unchecksummed(
        &self,
        ip_id: u16,
        packet_len: usize,
        out: &mut [u8; Self::MAX_HEADERS_LEN],
    ) -> usize {
        let udp_len = (UDP_HEADER_LEN + packet_len) as u16;
        let ip_len = if self.is_ipv4() {
            out[..2].copy_from_slice(&[0x45, self.traffic_class]);
            out[2..4].copy_from_slice(&udp_len.wrapping_add(IPV4_HEADER_LEN as u16).to_be_bytes());
            out[4..6].copy_from_slice(&ip_id.to_be_bytes());
            out[6..12].copy_from_slice(&[DONT_FRAGMENT, 0, self.hop_limit, PROTOCOL_UDP, 0, 0]);
            out[12..16].copy_from_slice(&self.source.0[12..]);
            out[16..20].copy_from_slice(&self.destination.0[12..]);
            IPV4_HEADER_LEN
        } else {
            let first_word = 6 << 28 | u32::from(self.traffic_class) << 20 | self.flow_label & 0xf_ffff;
            out[..4].copy_from_slice(&first_word.to_be_bytes());
            out[4..6].copy_from_slice(&udp_len.to_be_bytes());
            out[6..8].copy_from_slice(&[PROTOCOL_UDP, self.hop_limit]);
            out[8..24].copy_from_slice(&self.source.0);
            out[24..40].copy_from_slice(&self.destination.0);
            IPV6_HEADER_LEN
        };
        let udp = &mut out[ip_len..ip_len + UDP_HEADER_LEN];
        udp[..2].copy_from_slice(&self.source_port.to_be_bytes());
        udp[2..4].copy_from_slice(&UDP_PORT.to_be_bytes());
        udp[4..6].copy_from_slice(&udp_len.to_be_bytes());
        udp[6..].fill(0);
        ip_len + UDP_HEADER_LEN
    }
}

fn ipv4_checksum(header: &[u8]) -> u16 {
    let sum: u32 = header.as_chunks().0.iter().map(|word| u32::from(u16::from_be_bytes(*word))).sum();
    let folded = (sum & 0xffff) + (sum >> 16);
    !((folded + (folded >> 16)) as u16)
}
