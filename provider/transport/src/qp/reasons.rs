//! Why a call was refused, a packet discarded or a QP failed.

use softverbs_wire::{Gid, Nak, Opcode, Operation, PKey, Psn, QKey, Service};

use super::{Access, Denial, Mask, MemoryFault, QpEvent, Remote, State, Status, WorkKind};

/// Why a call changed nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("a QP cannot go from {from} to {to}; the way up is RESET, INIT, RTR, RTS")]
    Transition { from: State, to: State },
    #[error("{from} to {to} on this {service} QP {}", mask_advice(*missing, *forbidden))]
    Mask { service: Service, from: State, to: State, missing: Mask, forbidden: Mask },
    #[error("{field} is {value}, but the most it can be is {most}")]
    Value { field: &'static str, value: u32, most: u32 },
    #[error("cur_qp_state says {claimed}, but the QP is in {actual}")]
    CurrentState { claimed: State, actual: State },
    #[error("the send queue is still draining; wait for IBV_EVENT_SQ_DRAINED")]
    Draining,
    #[error("the QP is in {state}; move it to {needed} first")]
    NotReady { state: State, needed: State },
    #[error("a {service} QP cannot do this {kind}")]
    Unsuited { kind: WorkKind, service: Service },
    #[error("num_sge is {asked}, but the queue was created for {granted}")]
    TooManySges { asked: usize, granted: u32 },
    #[error("{asked} bytes are inline, but the QP's max_inline_data is {granted}")]
    InlineTooLong { asked: u64, granted: u32 },
    #[error("the inline data cannot be read")]
    InlineUnreadable,
    #[error(
        "all {depth} slots of the send queue are taken; they are freed by polling a signalled request's completion"
    )]
    SendQueueFull { depth: u32 },
    #[error("the receive queue already holds its {depth} requests")]
    ReceiveQueueFull { depth: u32 },
}

fn mask_advice(missing: Mask, forbidden: Mask) -> String {
    match (missing.is_empty(), forbidden.is_empty()) {
        (false, true) => format!("also needs {missing} in attr_mask"),
        (true, _) => format!("does not allow {forbidden} in attr_mask"),
        (false, false) => format!("also needs {missing} in attr_mask, and does not allow {forbidden}"),
    }
}

/// What is wrong with a peer's request, or with the receive that it was meant for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Violation {
    #[error("{0} does not follow from the packet before it")]
    OpcodeSequence(Opcode),
    #[error("a packet carries {len} bytes, which does not suit this QP's path_mtu of {mtu}; both ends need the same")]
    PacketLength { len: u32, mtu: u32 },
    #[error("the packets of a {0} do not match the length that it announced")]
    MessageLength(Operation),
    #[error("the QP's qp_access_flags lack {0}")]
    NotEnabled(Access),
    #[error("more READs and atomics are outstanding than the QP's max_dest_rd_atomic of {0}")]
    TooManyReads(u8),
    #[error("address {0:#x} of an atomic is not a multiple of 8")]
    Misaligned(u64),
    #[error("access to {0}")]
    Access(MemoryFault),
    #[error("a message of at least {len} bytes does not fit the posted receive of {capacity}")]
    ReceiveTooSmall { len: u64, capacity: u64 },
    #[error("the posted receive names {0}")]
    ReceiveBuffer(MemoryFault),
    #[error("key {rkey:#010x} cannot be invalidated: {denial}")]
    Invalidation { rkey: u32, denial: Denial },
}

impl Violation {
    /// The specification's error classes in one place: what the requester is told, and how the responder's program
    /// learns of it, which is through the receive in use where there is one.
    pub(super) fn class(&self) -> (Option<Nak>, Status, QpEvent) {
        match self {
            Self::ReceiveTooSmall { .. } => (Some(Nak::InvalidRequest), Status::LocalLength, QpEvent::InvalidRequest),
            Self::ReceiveBuffer(_) => (Some(Nak::RemoteOperation), Status::LocalProtection, QpEvent::Fatal),
            Self::Invalidation { .. } => (None, Status::WindowBind, QpEvent::AccessViolation),
            Self::Access(_) => (Some(Nak::RemoteAccess), Status::LocalAccess, QpEvent::AccessViolation),
            _ => (Some(Nak::InvalidRequest), Status::RemoteInvalidRequest, QpEvent::InvalidRequest),
        }
    }
}

/// Why a well-formed packet had no effect on memory or receives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Discard {
    #[error("P_Key {:#06x} is not of the default partition", .0.0)]
    PKey(PKey),
    #[error("{opcode} is not for a {service} QP")]
    Service { opcode: Opcode, service: Service },
    #[error("the QP is in {0}")]
    State(State),
    #[error("it came from {got}, but the QP is connected to {expected}")]
    Source { got: Gid, expected: Gid },
    #[error("it carries Q_Key {got}, but the QP's is {expected}")]
    QKey { got: QKey, expected: QKey },
    #[error("it has PSN {got}, but the QP expects {expected}")]
    OutOfSequence { got: Psn, expected: Psn },
    #[error("it repeats PSN {got}; the QP expects {expected}")]
    Duplicate { got: Psn, expected: Psn },
    #[error("it answers PSN {0}, which is not waiting for an answer")]
    StrayResponse(Psn),
    #[error("no receive is posted")]
    NoReceive,
    #[error(transparent)]
    Violation(#[from] Violation),
}

/// Why a send request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SendError {
    #[error("it names {0}")]
    Memory(MemoryFault),
    #[error("it is {len} bytes long, but the most this QP can send is {most}")]
    TooLong { len: u64, most: u32 },
    #[error("its list names {0} bytes, but an atomic needs exactly 8")]
    AtomicLength(u64),
    #[error("{0}")]
    Window(Denial),
    #[error("the peer did not answer")]
    RetryExceeded,
    #[error("the peer had no receive posted")]
    RnrRetryExceeded,
    #[error("the peer refused it")]
    Refused(Nak),
    #[error("the peer answered with {opcode} and {len} bytes, which does not fit it")]
    BadResponse { opcode: Opcode, len: usize },
}

impl SendError {
    pub fn status(&self) -> Status {
        match self {
            Self::Memory(_) => Status::LocalProtection,
            Self::TooLong { .. } | Self::AtomicLength(_) => Status::LocalLength,
            Self::Window(_) => Status::WindowBind,
            Self::RetryExceeded => Status::RetryExceeded,
            Self::RnrRetryExceeded => Status::RnrRetryExceeded,
            Self::Refused(Nak::RemoteAccess) => Status::RemoteAccess,
            Self::Refused(Nak::RemoteOperation) => Status::RemoteOperation,
            Self::Refused(_) => Status::RemoteInvalidRequest,
            Self::BadResponse { .. } => Status::BadResponse,
        }
    }
}

/// The first error, which stopped a QP and flushed the rest of its work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    Send {
        id: u64,
        kind: WorkKind,
        len: u32,
        remote: Option<Remote>,
        psn: Psn,
        error: SendError,
    },
    Receive(Violation),
    /// The device stopped it, for this reason.
    Device(&'static str),
}
