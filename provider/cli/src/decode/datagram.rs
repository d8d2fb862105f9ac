//! Finds the RoCEv2 datagram in a frame.

use std::net::IpAddr;

use pcap_file::DataLink;
use pnet_packet::ethernet::{EtherType, EtherTypes, EthernetPacket};
use pnet_packet::ip::IpNextHeaderProtocols::Udp;
use pnet_packet::ipv4::{Ipv4Flags, Ipv4Packet};
use pnet_packet::ipv6::Ipv6Packet;
use pnet_packet::sll::SLLPacket;
use pnet_packet::sll2::SLL2Packet;
use pnet_packet::udp::UdpPacket;
use pnet_packet::vlan::VlanPacket;
use softverbs_wire::{Envelope, UDP_PORT};

const COOKED_LEN: usize = 16;
const COOKED_2_LEN: usize = 20;

#[derive(Clone, Copy, Debug)]
pub enum Link {
    Ethernet,
    Cooked,
    Cooked2,
    RawIp,
}

impl Link {
    pub fn of(link_type: DataLink) -> Option<Link> {
        match link_type {
            DataLink::ETHERNET => Some(Self::Ethernet),
            DataLink::LINUX_SLL => Some(Self::Cooked),
            DataLink::LINUX_SLL2 => Some(Self::Cooked2),
            DataLink::RAW | DataLink::IPV4 | DataLink::IPV6 => Some(Self::RawIp),
            _ => None,
        }
    }

    /// What a frame carries, behind any VLAN tags.
    fn unwrap(self, frame: &[u8]) -> Option<(EtherType, &[u8])> {
        let (mut kind, header_len) = match self {
            Self::Ethernet => (EthernetPacket::new(frame)?.get_ethertype(), EthernetPacket::minimum_packet_size()),
            Self::Cooked => (SLLPacket::new(frame.get(..COOKED_LEN)?)?.get_protocol(), COOKED_LEN),
            Self::Cooked2 => (SLL2Packet::new(frame.get(..COOKED_2_LEN)?)?.get_protocol_type(), COOKED_2_LEN),
            Self::RawIp => (if frame.first()? >> 4 == 4 { EtherTypes::Ipv4 } else { EtherTypes::Ipv6 }, 0),
        };
        let mut rest = &frame[header_len..];
        while matches!(kind, EtherTypes::Vlan | EtherTypes::PBridge | EtherTypes::QinQ) {
            kind = VlanPacket::new(rest)?.get_ethertype();
            rest = &rest[VlanPacket::minimum_packet_size()..];
        }
        Some((kind, rest))
    }
}

#[derive(Default)]
pub struct Datagram<'a> {
    pub envelope: Envelope,
    pub ip_id: u16,
    /// An IPv4 header that RoCEv2 forbids: one with options, or without "don't fragment".
    pub irregular: bool,
    /// The length of the UDP payload on the wire.
    pub len: usize,
    /// As much of the UDP payload as was captured.
    pub bytes: &'a [u8],
}

impl<'a> Datagram<'a> {
    /// `None` for any other traffic.
    pub fn in_frame(link: Link, frame: &'a [u8]) -> Option<Self> {
        let mut datagram = match link.unwrap(frame)? {
            (EtherTypes::Ipv4, packet) => Self::in_ipv4(packet)?,
            (EtherTypes::Ipv6, packet) => Self::in_ipv6(packet)?,
            _ => return None,
        };
        let udp = UdpPacket::new(datagram.bytes).filter(|udp| udp.get_destination() == UDP_PORT)?;
        datagram.envelope.source_port = udp.get_source();
        datagram.len = datagram.len.checked_sub(UdpPacket::minimum_packet_size())?;
        // Ethernet pads short frames, and some captures keep the frame check sequence.
        let payload = &datagram.bytes[UdpPacket::minimum_packet_size()..];
        datagram.bytes = &payload[..payload.len().min(datagram.len)];
        Some(datagram)
    }

    /// Like [`Self::in_ipv6`], this leaves the UDP header in place.
    fn in_ipv4(packet: &'a [u8]) -> Option<Self> {
        let ip = Ipv4Packet::new(packet)?;
        if ip.get_next_level_protocol() != Udp || ip.get_fragment_offset() != 0 {
            return None;
        }
        let header_len = 4 * usize::from(ip.get_header_length());
        Some(Self {
            envelope: Envelope {
                source: IpAddr::from(ip.get_source()).into(),
                destination: IpAddr::from(ip.get_destination()).into(),
                traffic_class: ip.get_dscp() << 2 | ip.get_ecn(),
                hop_limit: ip.get_ttl(),
                ..Envelope::default()
            },
            ip_id: ip.get_identification(),
            irregular: ip.get_flags() != Ipv4Flags::DontFragment || header_len != Ipv4Packet::minimum_packet_size(),
            len: usize::from(ip.get_total_length()).checked_sub(header_len)?,
            bytes: packet.get(header_len..)?,
        })
    }

    fn in_ipv6(packet: &'a [u8]) -> Option<Self> {
        let ip = Ipv6Packet::new(packet).filter(|ip| ip.get_next_header() == Udp)?;
        Some(Self {
            envelope: Envelope {
                source: IpAddr::from(ip.get_source()).into(),
                destination: IpAddr::from(ip.get_destination()).into(),
                traffic_class: ip.get_traffic_class(),
                hop_limit: ip.get_hop_limit(),
                flow_label: ip.get_flow_label(),
                ..Envelope::default()
            },
            len: ip.get_payload_length().into(),
            bytes: &packet[Ipv6Packet::minimum_packet_size()..],
            ..Self::default()
        })
    }
}
