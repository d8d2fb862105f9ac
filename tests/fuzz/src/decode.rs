//! `softverbs decode`. An input is a capture.

/// The command is no library, so its files are compiled here again.
#[path = "../../../provider/cli/src/decode"]
pub mod command {
    pub mod capture;
    pub mod datagram;
    pub mod describe;
    pub mod listing;
    pub mod verdict;
}

use command::capture::{Frame, Reader};
use command::datagram::Datagram;
use command::listing::Listing;
use command::verdict::{Verdict, judge};
use softverbs_wire::{Bth, Packet, icrc};

pub fn seeds(capture: &[u8]) -> Vec<Vec<u8>> {
    vec![capture.to_vec()]
}

/// The UDP payloads in a capture.
pub(crate) fn datagrams(capture: &[u8]) -> Vec<Vec<u8>> {
    frames(capture).filter_map(|frame| Some(Datagram::in_frame(frame.link, &frame.bytes)?.bytes.to_vec())).collect()
}

/// Up to the first error.
fn frames(capture: &[u8]) -> impl Iterator<Item = Frame> {
    let mut reader = Reader::new(capture).ok();
    std::iter::from_fn(move || reader.as_mut()?.next_frame().ok()?)
}

pub fn run(capture: &[u8]) {
    let (mut listing, mut text) = (Listing::default(), Vec::new());
    for frame in frames(capture) {
        listing.add(&frame, &mut text).unwrap();
        if let Some(datagram) = Datagram::in_frame(frame.link, &frame.bytes) {
            check_verdicts(&datagram);
        }
    }
    let text = String::from_utf8(text).unwrap();
    assert_eq!(text.lines().count() as u64, listing.packets);
    assert_eq!(text.matches("ICRC BAD").count() as u64, listing.bad);
    assert!(text.lines().all(|line| !line.contains(char::is_control)), "a capture must not drive the terminal");
}

/// A mutation all but never has a good ICRC, so the datagram is also judged with one: alone, and twice in a train.
fn check_verdicts(datagram: &Datagram) {
    let &Datagram { envelope, ip_id, irregular, len, bytes } = datagram;
    let is_possible = (Bth::LEN + icrc::LEN..=Packet::MAX_LEN + icrc::LEN).contains(&len) && len.is_multiple_of(4);
    if irregular || bytes.len() < len || !is_possible {
        return;
    }
    let mut train = Vec::new();
    for index in 0..2 {
        train.extend(bytes);
        icrc::seal(&envelope, ip_id.wrapping_add(index), &mut train[usize::from(index) * len..]);
        let judged = judge(&Datagram { len: train.len(), bytes: &train, ..*datagram });
        assert_eq!(judged[0].1, Verdict::Good);
        assert_eq!(judged.iter().map(|(packet, _)| *packet).collect::<Vec<_>>().concat(), train);
    }
}
