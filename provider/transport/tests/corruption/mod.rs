//! What a damaged packet comes to at the far end of a link.

use std::net::Ipv4Addr;

use softverbs_wire::{Envelope, Gid, icrc};

/// Seals a packet for IPv4 and flips one bit. Returns what a receiver would pass on, if anything.
pub fn survivor(rng: &mut fastrand::Rng, packet: &[u8]) -> Option<Vec<u8>> {
    let address = Gid(Ipv4Addr::LOCALHOST.to_ipv6_mapped().octets());
    let envelope = Envelope { source: address, destination: address, ..Envelope::default() };
    let mut datagram = [packet, &[0; icrc::LEN]].concat();
    icrc::seal(&envelope, 0, &mut datagram);
    let at = rng.usize(..datagram.len());
    datagram[at] ^= 1 << rng.u8(..8);
    icrc::verify(&envelope, 0, &datagram).ok().map(|(packet, _)| packet.to_vec())
}
