//! How the QP numbers of a host are divided among its processes.

use serde::{Deserialize, Serialize};
use softverbs_wire::Qpn;

/// A run of QP numbers that belongs to one process, named by their top ten bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "u16", into = "u16")]
pub struct Block(u16);

impl Block {
    /// How many QP numbers a block has.
    pub const QPNS: u32 = 1 << 14;
    /// How many blocks there are, with the two that are never given out.
    pub const COUNT: usize = (1 << 24) / Self::QPNS as usize;

    pub const fn of(qpn: Qpn) -> Self {
        Self((qpn.get() / Self::QPNS) as u16)
    }

    pub const fn first_qpn(self) -> Qpn {
        Qpn::new(self.0 as u32 * Self::QPNS)
    }

    /// Less than [`Self::COUNT`].
    pub const fn index(self) -> usize {
        self.0 as usize
    }

    /// The first block holds QP0 and QP1, and the last the multicast QPN.
    pub fn is_assignable(self) -> bool {
        self != Self::of(Qpn::GSI) && self != Self::of(Qpn::MULTICAST)
    }
}

impl From<Block> for u16 {
    fn from(block: Block) -> u16 {
        block.0
    }
}

impl TryFrom<u16> for Block {
    type Error = &'static str;

    fn try_from(index: u16) -> Result<Self, Self::Error> {
        if usize::from(index) < Self::COUNT { Ok(Self(index)) } else { Err("no such block of QP numbers") }
    }
}

impl std::fmt::Display for Block {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(formatter)
    }
}
