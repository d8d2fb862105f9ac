//! The ICRC, the packet parser and the CM parser. An input is a UDP payload.

use std::net::IpAddr;

use softverbs_wire::cm::{self, IpHeader, Mad, Message};
use softverbs_wire::{Bth, Envelope, Gid, Header, Packet, icrc};

use crate::decode::datagrams;

pub fn seeds(capture: &[u8]) -> Vec<Vec<u8>> {
    datagrams(capture)
}

pub fn run(datagram: &[u8]) {
    let Some((bytes, &[high, low, guess_high, guess_low])) = datagram.split_last_chunk() else { return };
    // A mutation all but never has a good ICRC, so those four bytes serve as IP IDs too.
    let (ip_id, guess) = (u16::from_be_bytes([high, low]), u16::from_be_bytes([guess_high, guess_low]));
    for address in [IpAddr::from([10, 0, 0, 1]), IpAddr::from([0xfd00, 0, 0, 0, 0, 0, 0, 1])] {
        let envelope = Envelope { source: Gid::from(address), destination: Gid::from(address), ..Envelope::default() };
        check_icrc(&envelope, ip_id, guess, datagram);
    }
    if let Ok(packet) = Packet::parse(bytes) {
        check_packet(&packet, bytes);
    }
}

fn check_icrc(envelope: &Envelope, ip_id: u16, guess: u16, datagram: &[u8]) {
    let mut sealed = datagram.to_vec();
    if let Ok((_, found)) = icrc::verify(envelope, guess, datagram) {
        icrc::seal(envelope, found, &mut sealed);
        assert_eq!(sealed, datagram, "only the right ICRC passes");
    }
    let len = datagram.len() - icrc::LEN;
    if len >= Bth::LEN {
        icrc::seal(envelope, ip_id, &mut sealed);
        let is_possible = len <= Packet::MAX_LEN && len.is_multiple_of(4);
        let expected = is_possible.then_some((&datagram[..len], if envelope.is_ipv4() { ip_id } else { guess }));
        assert_eq!(icrc::verify(envelope, guess, &sealed).ok(), expected);
    }
}

fn check_packet(packet: &Packet, bytes: &[u8]) {
    let head = &bytes[..bytes.len().min(Header::MAX_LEN)];
    assert_eq!(Packet::parse_with_head(head, bytes).as_ref(), Ok(packet));
    let mut written = vec![0xff; bytes.len()];
    assert_eq!(packet.emit(&mut written), bytes.len());
    assert_eq!(Packet::parse(&written).as_ref(), Ok(packet));
    assert_only_clears_bits(bytes, &written);
    if let Ok(mad) = cm::carried(packet) {
        check_mad(mad);
    }
}

fn check_mad(mad: &Mad) {
    if let Some(refusal) = cm::refusal(mad) {
        assert_eq!(cm::refusal(&refusal), None, "two hosts would refuse each other for ever");
    }
    let Ok(message) = Message::parse(mad) else { return };
    assert_eq!(Message::parse(&message.to_bytes()), Ok(message));
    assert_only_clears_bits(mad, &message.to_bytes());
    assert_eq!(postcard::from_bytes(&postcard::to_stdvec(&message).unwrap()), Ok(message));
    if let Some(opening) = softverbs_transport::cm::Opening::of(&message)
        && let Some(header) = IpHeader::parse(opening.private_data())
    {
        assert_eq!(IpHeader::parse(&header.to_bytes()), Some(header));
    }
}

/// Writing what was read may lose reserved bits and padding, and changes nothing else.
fn assert_only_clears_bits(read: &[u8], written: &[u8]) {
    let differing = read.iter().zip(written).fold(0, |bits, (read, written)| bits | written & !read);
    assert_eq!(differing, 0, "{read:02x?} became {written:02x?}");
}
