//! The protocol's numbers, each with its own width and comparison rules.

use std::fmt;
use std::ops::{Add, AddAssign, Sub};

use serde::{Deserialize, Serialize};

const MASK_24: u32 = 0x00ff_ffff;

macro_rules! number_24 {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[serde(from = "u32")]
        pub struct $name(u32);

        impl $name {
            /// Keeps the low 24 bits, as hardware does.
            pub const fn new(value: u32) -> Self {
                Self(value & MASK_24)
            }

            pub const fn get(self) -> u32 {
                self.0
            }
        }

        impl From<u32> for $name {
            fn from(value: u32) -> Self {
                Self::new(value)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                write!(f, "{:#08x}", self.0)
            }
        }
    };
}

number_24! {
    /// A packet sequence number. It wraps, so it has distances but no total order.
    Psn
}
number_24! {
    /// A message sequence number: how many requests a responder has completed.
    Msn
}
number_24! {
    /// A queue pair number.
    #[derive(PartialOrd, Ord)]
    Qpn
}

impl Psn {
    /// The most PSNs that may be outstanding: the other half of the space marks duplicates.
    pub const WINDOW: u32 = 1 << 23;

    /// How many steps forward lead from `earlier` to `self`.
    pub const fn since(self, earlier: Psn) -> u32 {
        self.0.wrapping_sub(earlier.0) & MASK_24
    }

    /// Whether `self` lies in the half of the space behind `other`.
    pub const fn is_before(self, other: Psn) -> bool {
        self.since(other) >= Self::WINDOW
    }
}

impl Add<u32> for Psn {
    type Output = Psn;
    fn add(self, steps: u32) -> Psn {
        Psn::new(self.0.wrapping_add(steps))
    }
}

impl AddAssign<u32> for Psn {
    fn add_assign(&mut self, steps: u32) {
        *self = *self + steps;
    }
}

impl Sub<u32> for Psn {
    type Output = Psn;
    fn sub(self, steps: u32) -> Psn {
        Psn::new(self.0.wrapping_sub(steps))
    }
}

impl Msn {
    #[must_use]
    pub const fn next(self) -> Msn {
        Msn::new(self.0 + 1)
    }
}

impl Qpn {
    /// The general services QP, which carries connection manager messages.
    pub const GSI: Qpn = Qpn(1);
    /// The destination of a multicast datagram.
    pub const MULTICAST: Qpn = Qpn(MASK_24);
}

/// The key that a datagram must carry to be accepted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct QKey(pub u32);

impl QKey {
    pub const GSI: QKey = QKey(0x8001_0000);

    /// In a work request the high bit means "use the QP's own key"; only privileged users may give a QP such a key.
    pub const fn is_controlled(self) -> bool {
        self.0 >> 31 == 1
    }
}

impl fmt::Display for QKey {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:#010x}", self.0)
    }
}

/// A partition key: 15 bits of partition, under a bit that marks full membership.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PKey(pub u16);

impl PKey {
    pub const DEFAULT: PKey = PKey(0xffff);

    /// Two keys match when they name the same valid partition and at least one is a full member.
    pub const fn matches(self, other: PKey) -> bool {
        let partition = self.0 & 0x7fff;
        partition != 0 && partition == other.0 & 0x7fff && (self.0 | other.0) & 0x8000 != 0
    }
}

impl Default for PKey {
    fn default() -> Self {
        Self::DEFAULT
    }
}

/// A path MTU: the most payload that one packet carries. The values are the codes of verbs and of CM messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Mtu {
    Bytes256 = 1,
    Bytes512,
    Bytes1024,
    Bytes2048,
    Bytes4096,
}

impl Mtu {
    pub const ALL: [Mtu; 5] = [Mtu::Bytes256, Mtu::Bytes512, Mtu::Bytes1024, Mtu::Bytes2048, Mtu::Bytes4096];
    pub const MAX: Mtu = Mtu::Bytes4096;
    /// What an IP packet adds at most: IPv6, UDP, the headers of a WRITE with immediate, and the ICRC.
    pub const IP_OVERHEAD: u32 = 40 + 8 + 32 + 4;

    pub fn from_code(code: u32) -> Option<Mtu> {
        Self::ALL.into_iter().find(|mtu| u32::from(mtu.code()) == code)
    }

    /// The largest path MTU whose packets fit a link with this IP MTU.
    pub fn fitting(link_mtu: u32) -> Option<Mtu> {
        Self::ALL.into_iter().rfind(|mtu| mtu.bytes() + Self::IP_OVERHEAD <= link_mtu)
    }

    pub const fn code(self) -> u8 {
        self as u8
    }

    pub const fn bytes(self) -> u32 {
        128 << self.code()
    }

    /// How many packets carry a message of `len` bytes. An empty message takes one.
    pub const fn packets(self, len: u32) -> u32 {
        (len.saturating_sub(1) >> (7 + self.code())) + 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn psns_order_across_the_wrap() {
        let last = Psn::new(0xff_ffff);
        assert_eq!(last + 2, Psn::new(1));
        assert_eq!(Psn::new(1).since(last), 2);
        assert!(last.is_before(Psn::new(0)));
        assert!(!Psn::new(0).is_before(last));
        assert!(!last.is_before(last));
        assert!((last - Psn::WINDOW).is_before(last), "all of a 2 GiB message at MTU 256 can be repeated");
    }

    #[test]
    fn partition_keys_need_one_full_member() {
        assert!(PKey::DEFAULT.matches(PKey(0x7fff)));
        assert!(!PKey(0x7fff).matches(PKey(0x7fff)));
        assert!(!PKey::DEFAULT.matches(PKey(0x8001)));
        assert!(!PKey(0x8000).matches(PKey(0x8000)));
    }

    #[test]
    fn mtus_fit_links_and_count_packets() {
        assert_eq!([339, 1500, 4200].map(Mtu::fitting), [None, Some(Mtu::Bytes1024), Some(Mtu::Bytes4096)]);
        assert_eq!([0, 1, 256, 257, 1 << 31].map(|len| Mtu::Bytes256.packets(len)), [1, 1, 1, 2, 1 << 23]);
    }
}
