//! What a QP needs from the device around it.

use std::fmt;

use bitflags::bitflags;

use super::{Bind, Completion, Destination, ReceiveQueue, Sge};

bitflags! {
    /// Rights to memory, with the values of `ibv_access_flags`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Access: u32 {
        const LOCAL_WRITE = 1 << 0;
        const REMOTE_WRITE = 1 << 1;
        const REMOTE_READ = 1 << 2;
        const REMOTE_ATOMIC = 1 << 3;
        const MW_BIND = 1 << 4;
        const ZERO_BASED = 1 << 5;
        const ON_DEMAND = 1 << 6;
        const HUGETLB = 1 << 7;
        const FLUSH_GLOBAL = 1 << 8;
        const FLUSH_PERSISTENT = 1 << 9;
    }
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.is_empty() { f.write_str("local read only") } else { bitflags::parser::to_writer(self, f) }
    }
}

/// Why memory is touched, which decides the right and the protection domain that it needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// The data of a SEND or WRITE.
    Source,
    /// Where the answer to a READ or an atomic goes.
    Sink,
    /// A receive buffer, which may belong to a shared queue's domain.
    Receive,
    /// A peer's request that needs these rights.
    Remote(Access),
}

impl Purpose {
    #[inline]
    pub fn rights(self) -> Access {
        match self {
            Self::Source => Access::empty(),
            Self::Sink | Self::Receive => Access::LOCAL_WRITE,
            Self::Remote(rights) => rights,
        }
    }
}

/// What a key was registered or bound for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Grant {
    pub address: u64,
    pub len: u64,
    pub access: Access,
}

impl Grant {
    #[inline]
    pub fn covers(&self, address: u64, len: u64) -> bool {
        address >= self.address && len <= self.len && address - self.address <= self.len - len
    }
}

impl fmt::Display for Grant {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} bytes at {:#x} with {}", self.len, self.address, self.access)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Denial {
    #[error("no region or bound window has that key")]
    UnknownKey,
    #[error("the key belongs to another protection domain than the QP")]
    OtherDomain,
    #[error("the window is bound to another QP")]
    OtherQp,
    #[error("that is outside the registered {0}")]
    OutOfBounds(Grant),
    #[error("that needs {needed}, but the key is for {granted}")]
    Rights { needed: Access, granted: Grant },
    #[error("the memory was unmapped, protected or truncated while registered")]
    Unmapped,
    #[error("{0}")]
    Rule(&'static str),
}

/// An access that was denied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{} bytes at {:#x} with key {:#010x}: {denial}", asked.len, asked.address, asked.key)]
pub struct MemoryFault {
    pub asked: Sge,
    pub denial: Denial,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Atomic {
    CompareSwap { compare: u64, swap: u64 },
    FetchAdd(u64),
}

/// An asynchronous event of a QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpEvent {
    Fatal,
    InvalidRequest,
    AccessViolation,
    CommunicationEstablished,
    SendQueueDrained,
    LastWqeReached,
}

/// The device, as one QP sees it. Except in a flush, a range of no bytes never reaches it, so its key is not checked.
pub trait Adapter {
    fn check(&mut self, range: Sge, purpose: Purpose) -> Result<(), Denial>;
    fn read(&mut self, key: u32, address: u64, purpose: Purpose, into: &mut [u8]) -> Result<(), Denial>;
    /// Stores the last byte last.
    fn write(&mut self, key: u32, address: u64, purpose: Purpose, from: &[u8]) -> Result<(), Denial>;
    /// Reads inline data, which needs no key.
    fn read_inline(&mut self, address: u64, into: &mut [u8]) -> Result<(), Denial>;
    /// Returns the value found.
    fn atomic(&mut self, rkey: u32, address: u64, operation: Atomic) -> Result<u64, Denial>;
    fn bind(&mut self, bind: &Bind) -> Result<(), Denial>;
    fn invalidate(&mut self, rkey: u32) -> Result<(), Denial>;
    /// The QP's own receive queue, or the shared one.
    fn receives(&mut self) -> &mut ReceiveQueue;
    fn complete(&mut self, completion: Completion);
    fn raise(&mut self, event: QpEvent);
}

/// Which part of a QP sends a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Traffic {
    Request,
    Retransmission,
    Response,
    /// An ACK, NAK or CNP: a link keeps room for these.
    Control,
}

/// Where a QP builds its packets.
pub trait Link {
    /// Space for a packet of `len` bytes, or `None` if the link takes no more for now.
    fn reserve(&mut self, to: &Destination, len: usize, traffic: Traffic) -> Option<&mut [u8]>;
    /// Sends the packet last reserved. One that is not committed is forgotten.
    fn commit(&mut self);
}

/// What the link knows of a silent peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkState {
    /// Packets may have been lost, so probing early pays.
    Lossy,
    /// The peer has read all that was not lost, and nothing is late, so even a short silence means a loss.
    LossyAndRead,
    /// The peer got everything.
    Lossless,
    /// The peer lives but has not yet read the QP's packets, so its silence counts for nothing.
    Unread,
}

/// Visits the parts of a scatter/gather list that hold bytes `offset..offset + len` of its message, passing each
/// part and its place within those `len` bytes.
#[inline(always)]
pub(super) fn for_each_part(
    list: &[Sge],
    mut offset: u32,
    len: usize,
    mut visit: impl FnMut(Sge, std::ops::Range<usize>) -> Result<(), Denial>,
) -> Result<(), MemoryFault> {
    let mut done = 0;
    for sge in list {
        if done == len {
            break;
        }
        if offset >= sge.len {
            offset -= sge.len;
            continue;
        }
        let part_len = (len - done).min((sge.len - offset) as usize);
        let part = Sge { address: sge.address.wrapping_add(offset.into()), len: part_len as u32, key: sge.key };
        visit(part, done..done + part_len).map_err(|denial| MemoryFault { asked: *sge, denial })?;
        done += part_len;
        offset = 0;
    }
    Ok(())
}

#[inline(always)]
pub(super) fn scatter(
    adapter: &mut impl Adapter,
    list: &[Sge],
    offset: u32,
    purpose: Purpose,
    bytes: &[u8],
) -> Result<(), MemoryFault> {
    for_each_part(list, offset, bytes.len(), |part, at| adapter.write(part.key, part.address, purpose, &bytes[at]))
}

pub(super) fn check(adapter: &mut impl Adapter, range: Sge, purpose: Purpose) -> Result<(), MemoryFault> {
    if range.len == 0 {
        return Ok(());
    }
    adapter.check(range, purpose).map_err(|denial| MemoryFault { asked: range, denial })
}
