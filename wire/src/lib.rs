//! RoCEv2 packets: bytes and their meaning.
//!
//! A RoCEv2 packet is a UDP payload made of a [`Header`], a payload padded to four bytes, and the [`icrc`].
//! [`Packet`] reads and writes everything before the ICRC, which also covers the [`Envelope`].

#![forbid(unsafe_code)]

mod address;
pub mod cm;
pub mod grh;
mod header;
pub mod icrc;
mod numbers;
mod opcode;
mod packet;
mod syndrome;

pub use address::{Envelope, Gid, UDP_PORT};
pub use header::{Aeth, AtomicEth, Bth, Deth, Feth, Header, Reth};
pub use numbers::{Msn, Mtu, PKey, Psn, QKey, Qpn};
pub use opcode::{Opcode, Operation, Parts, Position, Service};
pub use packet::{Malformed, Packet};
pub use syndrome::{Nak, RnrTimer, Syndrome};
