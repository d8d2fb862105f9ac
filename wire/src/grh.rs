//! The 40 bytes that precede the payload in a UD receive buffer.

use crate::Envelope;
use crate::address::IPV4_HEADER_LEN;

pub const LEN: usize = 40;

/// The packet's IPv6 header, or its IPv4 header behind 20 zero bytes. `packet_len` counts from the BTH through the
/// ICRC. Consumers tell the families apart by the IPv4 checksum, so it is valid.
pub fn of(envelope: &Envelope, ip_id: u16, packet_len: usize) -> [u8; LEN] {
    let mut headers = [0; Envelope::MAX_HEADERS_LEN];
    envelope.write_headers(ip_id, packet_len, &mut headers);
    let ip_len = if envelope.is_ipv4() { IPV4_HEADER_LEN } else { LEN };
    let mut grh = [0; LEN];
    grh[LEN - ip_len..].copy_from_slice(&headers[..ip_len]);
    grh
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use super::*;

    #[test]
    fn an_ipv4_header_fills_the_second_half() {
        let envelope = Envelope {
            source: IpAddr::from([192, 168, 0, 1]).into(),
            destination: IpAddr::from([192, 168, 0, 199]).into(),
            hop_limit: 64,
            ..Envelope::default()
        };
        let grh = of(&envelope, 0, 87);
        assert_eq!(grh[..20], [0; 20]);
        assert_eq!(grh[20..], [0x45, 0, 0, 0x73, 0, 0, 0x40, 0, 64, 17, 0xb8, 0x61, 192, 168, 0, 1, 192, 168, 0, 199]);
    }
}
