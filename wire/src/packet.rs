//! A whole packet, from the BTH through the padding.

use crate::{Header, Mtu, Parts};

/// Why bytes are not a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("a length of {len} bytes does not fit its headers and padding")]
    Length { len: usize },
    #[error("transport version {0} is not 0")]
    Version(u8),
    #[error("opcode {0:#04x} is reserved or unsupported")]
    Opcode(u8),
    #[error("AETH syndrome {0:#04x} is reserved")]
    Syndrome(u8),
    #[error("the ICRC is wrong")]
    Icrc,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packet<'a> {
    pub header: Header,
    /// Without padding.
    pub payload: &'a [u8],
}

impl<'a> Packet<'a> {
    /// No packet is longer, leaving out the ICRC.
    pub const MAX_LEN: usize = Header::MAX_LEN + Mtu::MAX.bytes() as usize;

    /// Reads a packet that has no ICRC behind it: see [`crate::icrc::verify`].
    #[inline(always)]
    pub fn parse(bytes: &'a [u8]) -> Result<Packet<'a>, Malformed> {
        Self::parse_with_head(bytes, bytes)
    }

    /// Like [`Packet::parse`], for memory that a peer can still write: the headers are read only from `head`, a
    /// private copy of the first [`Header::MAX_LEN`] bytes.
    #[inline(always)]
    pub fn parse_with_head(head: &[u8], bytes: &'a [u8]) -> Result<Packet<'a>, Malformed> {
        let (header, pad) = Header::parse(head)?;
        let opcode = header.bth.opcode;
        let most = if opcode.parts().contains(Parts::PAYLOAD) { Mtu::MAX.bytes() as usize } else { 0 };
        let payload = bytes
            .get(opcode.header_len()..bytes.len().wrapping_sub(pad))
            .filter(|payload| bytes.len().is_multiple_of(4) && payload.len() <= most)
            .ok_or(Malformed::Length { len: bytes.len() })?;
        Ok(Packet { header, payload })
    }

    /// The length on the wire, leaving out the ICRC.
    pub fn wire_len(&self) -> usize {
        self.header.packet_len(self.payload.len())
    }

    /// Writes the packet at the start of `out` and returns its length. Panics if it does not fit.
    pub fn emit(&self, out: &mut [u8]) -> usize {
        let len = self.wire_len();
        self.header.emit(self.payload.len(), &mut out[..len]).copy_from_slice(self.payload);
        len
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whatever_parses_survives_a_round_trip() {
        let mut rng = fastrand::Rng::with_seed(3);
        let mut parsed = 0;
        for _ in 0..200_000 {
            let mut bytes = vec![0; rng.usize(..56)];
            rng.fill(&mut bytes);
            if let Some(flags) = bytes.get_mut(1) {
                *flags &= 0xf0;
            }
            if let Ok(packet) = Packet::parse(&bytes) {
                let mut out = [0xaa; 56];
                let len = packet.emit(&mut out);
                assert_eq!((len, Packet::parse(&out[..len])), (bytes.len(), Ok(packet)));
                assert!(out[packet.header.bth.opcode.header_len() + packet.payload.len()..len].iter().all(|&b| b == 0));
                parsed += 1;
            }
        }
        assert!(parsed > 2000);
    }

    #[test]
    fn each_rejection_says_why() {
        let with = |start: &[u8], len: usize| {
            let mut bytes = vec![0; len];
            bytes[..start.len()].copy_from_slice(start);
            Packet::parse(&bytes).map(|packet| packet.payload.len())
        };
        assert_eq!(with(&[0x04, 0x10], 16), Ok(3));
        assert_eq!(with(&[0x04, 0x01], 16), Err(Malformed::Version(1)));
        assert_eq!(with(&[0x15], 16), Err(Malformed::Opcode(0x15)));
        assert_eq!(with(&[0x0a], 24), Err(Malformed::Length { len: 24 }), "a cut RETH");
        assert_eq!(with(&[0x04, 0x10], 12), Err(Malformed::Length { len: 12 }), "padding with no payload");
        assert_eq!(with(&[0x11], 20), Err(Malformed::Length { len: 20 }), "a payload on an ACK");
        assert_eq!(with(&[0x04], 4112), Err(Malformed::Length { len: 4112 }), "above the largest MTU");
        assert_eq!(with(&[0x11, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0x40], 16), Err(Malformed::Syndrome(0x40)));
    }
}
