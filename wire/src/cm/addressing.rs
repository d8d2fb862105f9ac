//! How rdma_cm expresses IP addresses and ports in CM messages.

use std::net::{IpAddr, Ipv4Addr};

use serde::{Deserialize, Serialize};

use crate::Gid;

/// A set of 65,536 ports. The values are both rdma_cm's constants and the prefix of a [`ServiceId`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum PortSpace {
    Ipoib = 0x0002,
    Tcp = 0x0106,
    Udp = 0x0111,
    Ib = 0x013f,
}

impl PortSpace {
    pub fn from_code(code: u64) -> Option<PortSpace> {
        [Self::Ipoib, Self::Tcp, Self::Udp, Self::Ib].into_iter().find(|&space| space as u64 == code)
    }
}

/// What a request asks to be connected to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ServiceId(pub u64);

impl ServiceId {
    pub fn new(space: PortSpace, port: u16) -> ServiceId {
        ServiceId((space as u64) << 16 | u64::from(port))
    }

    /// `None` for a service that is not rdma_cm's.
    pub fn space(self) -> Option<PortSpace> {
        PortSpace::from_code(self.0 >> 16)
    }

    pub fn port(self) -> u16 {
        self.0 as u16
    }
}

/// The start of a request's private data, unless the program uses `AF_IB` addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IpHeader {
    pub source: Gid,
    pub source_port: u16,
    pub destination: Gid,
}

impl IpHeader {
    pub const LEN: usize = 36;

    /// `None` if the data is too short, or has another header version or IP version.
    pub fn parse(private_data: &[u8]) -> Option<IpHeader> {
        let (&[version, family, port_high, port_low], rest) = private_data.split_first_chunk()?;
        let (source, rest) = rest.split_first_chunk()?;
        let address = |bytes: &[u8; 16]| match (version, family >> 4, *bytes) {
            (0, 4, [.., a, b, c, d]) => Some(Gid::from(IpAddr::V4(Ipv4Addr::new(a, b, c, d)))),
            (0, 6, bytes) => Some(Gid(bytes)),
            _ => None,
        };
        let source_port = u16::from_be_bytes([port_high, port_low]);
        Some(IpHeader { source: address(source)?, source_port, destination: address(rest.first_chunk()?)? })
    }

    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        // An IPv4 address follows twelve zeros here, and not the prefix of a mapped address.
        let (family, padding) = if self.source.is_ipv4() && self.destination.is_ipv4() { (4, 12) } else { (6, 0) };
        let mut bytes = [0; Self::LEN];
        bytes[1] = family << 4;
        bytes[2..4].copy_from_slice(&self.source_port.to_be_bytes());
        bytes[4 + padding..20].copy_from_slice(&self.source.0[padding..]);
        bytes[20 + padding..].copy_from_slice(&self.destination.0[padding..]);
        bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headers_of_other_versions_are_refused() {
        let address = Gid::from(IpAddr::from([10, 0, 0, 1]));
        let header = IpHeader { source: address, source_port: 9, destination: address };
        let bytes = header.to_bytes();
        assert_eq!(IpHeader::parse(&bytes), Some(header));
        assert_eq!(IpHeader::parse(&bytes[..35]), None);
        for (index, value) in [(0, 0x10), (1, 0x50)] {
            let mut changed = bytes;
            changed[index] = value;
            assert_eq!(IpHeader::parse(&changed), None);
        }
    }

    #[test]
    fn a_mapped_address_beside_an_ipv6_one_loses_nothing() {
        let header = IpHeader { source: Gid([1; 16]), source_port: 9, destination: IpAddr::from([10, 0, 0, 1]).into() };
        assert_eq!(IpHeader::parse(&header.to_bytes()), Some(header));
    }

    #[test]
    fn a_service_id_holds_a_port_space_and_a_port() {
        assert_eq!(ServiceId::new(PortSpace::Tcp, 7174), ServiceId(0x0106_1c06));
        assert_eq!((ServiceId(0x0111_1c06).space(), ServiceId(0x0111_1c06).port()), (Some(PortSpace::Udp), 7174));
        assert_eq!(ServiceId(0x1000_0000_0106_1c06).space(), None);
    }
}
