//! The RoCEv2 frames of an Ethernet capture.

use std::fs::File;
use std::net::IpAddr;
use std::path::Path;

use pcap_file::pcap::PcapReader;
use softverbs_wire::{Envelope, Gid, UDP_PORT};

/// Each frame's envelope, IPv4 ID and UDP payload.
pub fn read(file: &Path) -> Vec<(Envelope, u16, Vec<u8>)> {
    let mut reader = PcapReader::new(File::open(file).unwrap()).unwrap();
    let mut frames = Vec::new();
    while let Some(frame) = reader.next_raw_packet() {
        let frame = frame.unwrap();
        frames.extend(unwrap_ethernet(&frame.data).map(|(envelope, id, datagram)| (envelope, id, datagram.to_vec())));
    }
    frames
}

/// The facts that the ICRC covers and the UDP payload, if this is a RoCEv2 frame.
fn unwrap_ethernet(frame: &[u8]) -> Option<(Envelope, u16, &[u8])> {
    let word = |bytes: &[u8], at: usize| u16::from_be_bytes([bytes[at], bytes[at + 1]]);
    let tagged = if word(frame, 12) == 0x8100 { &frame[4..] } else { frame };
    let ip = &tagged[14..];
    let ipv4 = |at: usize| Gid::from(IpAddr::from(*ip[at..].first_chunk::<4>().unwrap()));
    let ipv6 = |at: usize| Gid(*ip[at..].first_chunk().unwrap());
    let (source, destination, ip_id, udp) = match word(tagged, 12) {
        0x0800 if ip[9] == 17 => (ipv4(12), ipv4(16), word(ip, 4), &ip[20..]),
        0x86dd if ip[6] == 17 => (ipv6(8), ipv6(24), 0, &ip[40..]),
        _ => return None,
    };
    let envelope = Envelope { source, destination, source_port: word(udp, 0), ..Envelope::default() };
    (word(udp, 2) == UDP_PORT).then(|| (envelope, ip_id, &udp[8..word(udp, 4).into()]))
}
