//! Work requests and their completions.

use std::fmt;

use bitflags::bitflags;
use softverbs_wire::{Envelope, Feth, Operation, Parts, QKey, Qpn, Service};

use super::{Atomic, Grant};

/// The longest message.
pub const MAX_MESSAGE_LEN: u32 = 1 << 31;

/// A range of registered memory, laid out like `ibv_sge`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Sge {
    pub address: u64,
    pub len: u32,
    pub key: u32,
}

/// A place in the peer's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Remote {
    pub address: u64,
    pub rkey: u32,
}

/// What the last packet of a message carries besides data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Trailer {
    #[default]
    None,
    /// As a number: verbs hold it in network order.
    Immediate(u32),
    Invalidate(u32),
}

impl Trailer {
    #[inline]
    pub(super) fn parts(self) -> Parts {
        match self {
            Self::None => Parts::empty(),
            Self::Immediate(_) => Parts::IMMEDIATE,
            Self::Invalidate(_) => Parts::IETH,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WindowType {
    /// Bound by `ibv_bind_mw`, and usable through any QP of its domain.
    One,
    /// Bound by a work request, and usable through that QP alone until it is invalidated.
    Two,
}

/// Points a memory window at part of a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bind {
    pub window_type: WindowType,
    /// The window's key until now.
    pub window: u32,
    /// Its next key; only the low eight bits count.
    pub rkey: u32,
    /// The region's lkey.
    pub region: u32,
    pub grant: Grant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    Send(Trailer),
    Write { to: Remote, immediate: Option<u32> },
    Read { from: Remote },
    Atomic { at: Remote, operation: Atomic },
    AtomicWrite { to: Remote, value: [u8; 8] },
    Flush { at: Remote, len: u32, how: Feth },
    Bind(Bind),
    Invalidate { rkey: u32 },
}

impl Default for Work {
    fn default() -> Self {
        Self::Send(Trailer::None)
    }
}

impl Work {
    /// `None` for work that sends nothing.
    #[inline]
    pub fn operation(&self) -> Option<Operation> {
        Some(match self {
            Self::Send(_) => Operation::Send,
            Self::Write { .. } => Operation::Write,
            Self::Read { .. } => Operation::Read,
            Self::Atomic { operation: Atomic::CompareSwap { .. }, .. } => Operation::CompareSwap,
            Self::Atomic { operation: Atomic::FetchAdd(_), .. } => Operation::FetchAdd,
            Self::AtomicWrite { .. } => Operation::AtomicWrite,
            Self::Flush { .. } => Operation::Flush,
            Self::Bind(_) | Self::Invalidate { .. } => return None,
        })
    }

    pub fn remote(&self) -> Option<Remote> {
        match *self {
            Self::Write { to, .. } | Self::AtomicWrite { to, .. } => Some(to),
            Self::Read { from: at } | Self::Atomic { at, .. } | Self::Flush { at, .. } => Some(at),
            Self::Send(_) | Self::Bind(_) | Self::Invalidate { .. } => None,
        }
    }

    /// Whether it sends the bytes of its scatter/gather list.
    #[inline]
    pub fn carries_data(&self) -> bool {
        matches!(self, Self::Send(_) | Self::Write { .. })
    }

    /// Whether only a response of its own completes it. Such requests count against the read/atomic depth.
    #[inline]
    pub(super) fn needs_response(&self) -> bool {
        matches!(self, Self::Read { .. } | Self::Atomic { .. } | Self::AtomicWrite { .. } | Self::Flush { .. })
    }

    #[inline]
    pub(super) fn suits(&self, service: Service) -> bool {
        match self {
            Self::Send(Trailer::None | Trailer::Immediate(_)) => true,
            Self::Write { .. } | Self::Bind(_) | Self::Invalidate { .. } => service != Service::Ud,
            _ => service == Service::Rc,
        }
    }

    #[inline]
    pub fn kind(&self) -> WorkKind {
        match self {
            Self::Send(_) => WorkKind::Send,
            Self::Write { .. } => WorkKind::Write,
            Self::Read { .. } => WorkKind::Read,
            Self::Atomic { operation: Atomic::CompareSwap { .. }, .. } => WorkKind::CompareSwap,
            Self::Atomic { operation: Atomic::FetchAdd(_), .. } => WorkKind::FetchAdd,
            Self::AtomicWrite { .. } => WorkKind::AtomicWrite,
            Self::Flush { .. } => WorkKind::Flush,
            Self::Bind(_) => WorkKind::Bind,
            Self::Invalidate { .. } => WorkKind::Invalidate,
        }
    }
}

bitflags! {
    /// With the values of `ibv_send_flags`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct SendFlags: u8 {
        const FENCE = 1 << 0;
        const SIGNALED = 1 << 1;
        const SOLICITED = 1 << 2;
        /// The list's bytes are copied when the request is posted, and its keys are ignored.
        const INLINE = 1 << 3;
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SendRequest {
    pub id: u64,
    pub work: Work,
    pub flags: SendFlags,
}

/// Where packets go.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Destination {
    pub envelope: Envelope,
    pub qpn: Qpn,
    /// UD only.
    pub qkey: QKey,
}

/// With the values of `ibv_wc_opcode`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum WorkKind {
    Send = 0,
    Write = 1,
    Read = 2,
    CompareSwap = 3,
    FetchAdd = 4,
    Bind = 5,
    Invalidate = 6,
    Flush = 8,
    AtomicWrite = 9,
    Receive = 128,
    /// A receive that a WRITE with immediate used up.
    ReceiveWrite = 129,
}

impl WorkKind {
    #[inline]
    pub fn is_receive(self) -> bool {
        matches!(self, Self::Receive | Self::ReceiveWrite)
    }
}

impl fmt::Display for WorkKind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Send => "SEND",
            Self::Write => "RDMA WRITE",
            Self::Read => "RDMA READ",
            Self::CompareSwap => "compare-and-swap",
            Self::FetchAdd => "fetch-and-add",
            Self::Bind => "window bind",
            Self::Invalidate => "local invalidate",
            Self::Flush => "flush",
            Self::AtomicWrite => "atomic write",
            Self::Receive | Self::ReceiveWrite => "receive",
        })
    }
}

/// With the values of `ibv_wc_status`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Status {
    Success = 0,
    LocalLength = 1,
    LocalProtection = 4,
    Flushed = 5,
    WindowBind = 6,
    BadResponse = 7,
    LocalAccess = 8,
    RemoteInvalidRequest = 9,
    RemoteAccess = 10,
    RemoteOperation = 11,
    RetryExceeded = 12,
    RnrRetryExceeded = 13,
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Success => "IBV_WC_SUCCESS",
            Self::LocalLength => "IBV_WC_LOC_LEN_ERR",
            Self::LocalProtection => "IBV_WC_LOC_PROT_ERR",
            Self::Flushed => "IBV_WC_WR_FLUSH_ERR",
            Self::WindowBind => "IBV_WC_MW_BIND_ERR",
            Self::BadResponse => "IBV_WC_BAD_RESP_ERR",
            Self::LocalAccess => "IBV_WC_LOC_ACCESS_ERR",
            Self::RemoteInvalidRequest => "IBV_WC_REM_INV_REQ_ERR",
            Self::RemoteAccess => "IBV_WC_REM_ACCESS_ERR",
            Self::RemoteOperation => "IBV_WC_REM_OP_ERR",
            Self::RetryExceeded => "IBV_WC_RETRY_EXC_ERR",
            Self::RnrRetryExceeded => "IBV_WC_RNR_RETRY_EXC_ERR",
        })
    }
}

/// Who sent a datagram. Its receive buffer starts with a GRH.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DatagramSource {
    pub qpn: Qpn,
    pub ipv4: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Completion {
    pub id: u64,
    pub qpn: Qpn,
    pub len: u32,
    pub status: Status,
    pub kind: WorkKind,
    pub solicited: bool,
    pub trailer: Trailer,
    pub source: Option<DatagramSource>,
    /// For the send queue: how many requests this and the unsignalled ones before it make. Their slots stay taken,
    /// as on hardware, until the program has polled it: see [`super::Qp::release_slots`].
    pub slots: u32,
}

impl Completion {
    #[inline]
    pub(super) fn new(id: u64, qpn: Qpn, kind: WorkKind, status: Status, len: u32) -> Completion {
        Completion { id, qpn, len, status, kind, solicited: false, trailer: Trailer::None, source: None, slots: 0 }
    }
}
