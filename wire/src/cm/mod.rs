//! Connection manager messages.
//!
//! Each [`Message`] is one management datagram (MAD) of [`MAD_LEN`] bytes, sent to QP1. rdma_cm names a port with a
//! [`ServiceId`], and puts an [`IpHeader`] at the start of a request's private data.

mod addressing;
mod layout;
mod mad;
mod messages;

pub use addressing::{IpHeader, PortSpace, ServiceId};
pub use mad::{CARRIER_LEN, MAD_LEN, Mad, NotCm, carried, carrier, refusal};
pub use messages::{
    CommId, Drep, Dreq, Message, Mra, Rej, RejectReason, Rep, Req, Rtu, SidrRep, SidrReq, SidrStatus, Subject,
};
