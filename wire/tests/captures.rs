//! Other implementations' packets must verify, parse and encode back to the same bytes.

use std::fs::{self, File};
use std::net::IpAddr;
use std::path::Path;

use pcap_file::pcap::PcapReader;
use softverbs_wire::{Envelope, Gid, Packet, UDP_PORT, icrc};

#[test]
fn packets_from_rxe() {
    assert_eq!(check_folder(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/rxe")), 137);
}

/// These belong to other people, so they cannot come with the project. `tests/run` says when they are missing.
#[test]
fn packets_from_real_nics() {
    if let Some(captures) = std::env::var_os("SOFTVERBS_CAPTURES") {
        assert_ne!(check_folder(&Path::new(&captures).join("nic")), 0);
    }
}

/// Returns how many packets it checked.
fn check_folder(folder: &Path) -> usize {
    let files = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    files.filter(|file| file.extension() == Some("pcap".as_ref())).map(|file| check_file(&file)).sum()
}

fn check_file(file: &Path) -> usize {
    let mut reader = PcapReader::new(File::open(file).unwrap()).unwrap();
    let mut checked = 0;
    while let Some(frame) = reader.next_raw_packet() {
        let frame = frame.unwrap();
        let Some((envelope, ip_id, datagram)) = unwrap_ethernet(&frame.data) else { continue };
        checked += 1;
        let place = format!("RoCE packet {checked} of {}", file.display());

        // A socket hides the IPv4 ID, so it must be recovered from a wrong guess too.
        let guess = if envelope.is_ipv4() { !ip_id } else { ip_id };
        let (bytes, recovered_id) = icrc::verify(&envelope, guess, datagram).expect(&place);
        assert_eq!(recovered_id, ip_id, "{place}");

        let mut encoded = vec![0; datagram.len()];
        Packet::parse(bytes).expect(&place).emit(&mut encoded);
        icrc::seal(&envelope, ip_id, &mut encoded);
        assert_eq!(encoded, datagram, "{place}");
    }
    assert_ne!(checked, 0, "{} holds no RoCE packets", file.display());
    checked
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
