//! Other implementations' packets must verify, parse and encode back to the same bytes.

mod frames;

use std::fs;
use std::path::Path;

use softverbs_wire::{Packet, icrc};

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
    let frames = frames::read(file);
    assert!(!frames.is_empty(), "{} holds no RoCE packets", file.display());
    for (index, &(envelope, ip_id, ref datagram)) in frames.iter().enumerate() {
        let place = format!("RoCE packet {index} of {}", file.display());

        // A socket hides the IPv4 ID, so it must be recovered from a wrong guess too.
        let guess = if envelope.is_ipv4() { !ip_id } else { ip_id };
        let (bytes, recovered_id) = icrc::verify(&envelope, guess, datagram).expect(&place);
        assert_eq!(recovered_id, ip_id, "{place}");

        let mut encoded = vec![0; datagram.len()];
        Packet::parse(bytes).expect(&place).emit(&mut encoded);
        icrc::seal(&envelope, ip_id, &mut encoded);
        assert_eq!(encoded, *datagram, "{place}");
    }
    frames.len()
}
