//! The invariant CRC: the last four bytes of a packet. It covers the IP and UDP headers too, less what routers change.
//!
//! That includes the IPv4 ID, which a UDP socket neither sets nor shows. A sender can know it: Linux numbers the
//! segments of one send 0, 1, 2... on an unconnected socket that sets "don't fragment". A receiver solves for it,
//! which leaves 16 of the 32 bits to catch corruption when its guess was wrong.

use crate::address::{IPV4_HEADER_LEN, UDP_HEADER_LEN};
use crate::{Bth, Envelope, Malformed, Packet};

pub const LEN: usize = 4;

/// Stands for InfiniBand's local route header, which RoCE lacks.
const MASKED_LRH_LEN: usize = 8;
/// From the IPv4 ID field to the BTH.
const ID_TO_BTH: usize = IPV4_HEADER_LEN - 4 + UDP_HEADER_LEN;

/// The ICRC of `packet`, which runs from the BTH through the padding. Panics if it is shorter than a BTH.
#[inline]
pub fn compute(envelope: &Envelope, ip_id: u16, packet: &[u8]) -> u32 {
    let masked = Envelope { traffic_class: 0xff, hop_limit: 0xff, flow_label: u32::MAX, ..*envelope };
    let mut front = [0xff; MASKED_LRH_LEN + Envelope::MAX_HEADERS_LEN + Bth::LEN];
    let headers = front[MASKED_LRH_LEN..].first_chunk_mut().expect("sized for the longest headers");
    let headers_len = masked.write_unchecksummed(ip_id, packet.len() + LEN, headers);
    if envelope.is_ipv4() {
        headers[10..12].fill(0xff);
    }
    headers[headers_len - 2..headers_len].fill(0xff);

    let bth_at = MASKED_LRH_LEN + headers_len;
    let (bth, rest) = packet.split_at(Bth::LEN);
    front[bth_at..bth_at + Bth::LEN].copy_from_slice(bth);
    front[bth_at + 4] = 0xff; // The congestion bits may change on the way.

    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&front[..bth_at + Bth::LEN]);
    hasher.update(rest);
    hasher.finalize()
}

/// Fills the last four bytes of `datagram` with the ICRC of the rest.
#[inline]
pub fn seal(envelope: &Envelope, ip_id: u16, datagram: &mut [u8]) {
    let (packet, icrc) = datagram.split_at_mut(datagram.len() - LEN);
    icrc.copy_from_slice(&compute(envelope, ip_id, packet).to_le_bytes());
}

/// Checks a UDP payload whose IPv4 ID is unknown, trying `guessed_id` first. Returns the packet without its ICRC,
/// and the ID that it was sent with.
#[inline]
pub fn verify<'a>(envelope: &Envelope, guessed_id: u16, datagram: &'a [u8]) -> Result<(&'a [u8], u16), Malformed> {
    let (packet, icrc) = datagram
        .split_last_chunk()
        .filter(|(packet, _)| (Bth::LEN..=Packet::MAX_LEN).contains(&packet.len()) && packet.len() % 4 == 0)
        .ok_or(Malformed::Length { len: datagram.len() })?;
    let difference = compute(envelope, guessed_id, packet) ^ u32::from_le_bytes(*icrc);
    if difference == 0 {
        return Ok((packet, guessed_id));
    }
    // A CRC is linear: running the difference backwards over the packet gives the error in the word that holds the
    // ID and the flags. It must leave the flags alone.
    match multiply(difference, UNDO_WORDS[(ID_TO_BTH + packet.len()) / 4]).to_le_bytes() {
        [high, low, 0, 0] if envelope.is_ipv4() => Ok((packet, guessed_id ^ u16::from_be_bytes([high, low]))),
        _ => Err(Malformed::Icrc),
    }
}

/// CRC-32's polynomial. Here bit 31 is the coefficient of x^0.
const POLYNOMIAL: u32 = 0xedb8_8320;
const ONE: u32 = 1 << 31;

/// Entry n is x^(-32n): multiplying by it undoes n words of CRC.
static UNDO_WORDS: [u32; (ID_TO_BTH + Packet::MAX_LEN) / 4 + 1] = {
    let mut table = [0; _];
    let mut power = ONE;
    let mut bit = 0;
    while bit < table.len() * 32 {
        if bit % 32 == 0 {
            table[bit / 32] = power;
        }
        power = if power & ONE == 0 { power << 1 } else { (power ^ POLYNOMIAL) << 1 | 1 };
        bit += 1;
    }
    table
};

fn multiply(a: u32, mut b: u32) -> u32 {
    let mut product = 0;
    for bit in (0..32).rev() {
        product ^= b & (a >> bit & 1).wrapping_neg();
        b = b >> 1 ^ POLYNOMIAL & (b & 1).wrapping_neg();
    }
    product
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use super::*;

    fn sealed(address: &str, ip_id: u16, len: usize, rng: &mut fastrand::Rng) -> (Envelope, Vec<u8>) {
        let gid = address.parse::<IpAddr>().unwrap().into();
        let envelope = Envelope { source: gid, destination: gid, source_port: rng.u16(..), ..Envelope::default() };
        let mut datagram = vec![0; len + LEN];
        rng.fill(&mut datagram);
        seal(&envelope, ip_id, &mut datagram);
        (envelope, datagram)
    }

    #[test]
    fn the_ipv4_id_is_recovered_at_every_length() {
        let mut rng = fastrand::Rng::with_seed(1);
        for len in (Bth::LEN..=Packet::MAX_LEN).step_by(4) {
            let ip_id = rng.u16(..);
            let (envelope, datagram) = sealed("10.0.0.1", ip_id, len, &mut rng);
            assert_eq!(verify(&envelope, rng.u16(..), &datagram), Ok((&datagram[..len], ip_id)));
        }
    }

    #[test]
    fn every_flipped_bit_is_caught_except_the_congestion_bits() {
        let mut rng = fastrand::Rng::with_seed(2);
        for address in ["10.0.0.1", "fd00::1"] {
            let (envelope, mut datagram) = sealed(address, 0, 2048, &mut rng);
            for bit in 0..datagram.len() * 8 {
                datagram[bit / 8] ^= 1 << (bit % 8);
                assert_eq!(verify(&envelope, 0, &datagram).is_ok(), bit / 8 == 4, "bit {bit}");
                datagram[bit / 8] ^= 1 << (bit % 8);
            }
        }
    }

    #[test]
    fn impossible_lengths_are_named() {
        for len in [0, 15, 18, Packet::MAX_LEN + 8] {
            assert_eq!(verify(&Envelope::default(), 0, &vec![0; len]), Err(Malformed::Length { len }));
        }
    }
}
