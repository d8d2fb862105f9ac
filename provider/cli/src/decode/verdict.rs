//! Judges a datagram's ICRC, telling corruption from what capturing does to good packets.

use std::fmt;

use softverbs_wire::{Bth, Packet, icrc};

use super::datagram::Datagram;

const SHORTEST: usize = Bth::LEN + icrc::LEN;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Good,
    Bad,
    /// A NIC drops this; a receiver on a UDP socket, which cannot see the ID, does not.
    OtherIpId {
        found: u16,
        fitting: u16,
    },
    Truncated {
        captured: usize,
        len: usize,
    },
    Irregular,
}

impl Verdict {
    pub fn is_of_whole_packet(self) -> bool {
        !matches!(self, Self::Truncated { .. } | Self::Irregular)
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Good => write!(f, "ICRC ok"),
            Self::Bad => write!(f, "ICRC BAD"),
            Self::OtherIpId { found, fitting } => write!(f, "ICRC BAD: it fits IP ID {fitting}, not {found}"),
            Self::Truncated { captured, len } => write!(f, "ICRC unchecked: truncated to {captured} of {len} bytes"),
            Self::Irregular => write!(f, "ICRC unchecked: RoCEv2 needs \"don't fragment\" and no IP options"),
        }
    }
}

/// The packets in a datagram: one, or several if it was captured before segmentation or after merging.
pub fn judge<'a>(datagram: &Datagram<'a>) -> Vec<(&'a [u8], Verdict)> {
    let &Datagram { bytes, len, .. } = datagram;
    if datagram.irregular {
        return vec![(bytes, Verdict::Irregular)];
    }
    if bytes.len() < len {
        return vec![(bytes, Verdict::Truncated { captured: bytes.len(), len })];
    }
    let as_one = check(datagram, 0, bytes);
    if as_one == Verdict::Good {
        return vec![(bytes, as_one)];
    }
    // A capture does not record a train's segment length, but only the right one gives its first packet a good ICRC.
    let longest = len.saturating_sub(SHORTEST).min(Packet::MAX_LEN + icrc::LEN);
    match (SHORTEST..=longest).step_by(4).find(|&first| check(datagram, 0, &bytes[..first]) == Verdict::Good) {
        Some(segment_len) => {
            (0..).zip(bytes.chunks(segment_len)).map(|(index, bytes)| (bytes, check(datagram, index, bytes))).collect()
        }
        None => vec![(bytes, as_one)],
    }
}

/// Segmentation numbers a train's packets upward from its ID; merged packets may also all have had the same one.
fn check(datagram: &Datagram, index: u16, packet: &[u8]) -> Verdict {
    let found = datagram.ip_id.wrapping_add(index);
    match icrc::verify(&datagram.envelope, found, packet) {
        Ok((_, fitting)) if fitting == found || fitting == datagram.ip_id => Verdict::Good,
        Ok((_, fitting)) => Verdict::OtherIpId { found, fitting },
        Err(_) => Verdict::Bad,
    }
}
