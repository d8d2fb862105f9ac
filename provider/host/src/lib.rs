//! What a kernel would share between the processes that use softverbs.
//!
//! One [`service`] runs for each user and network namespace, started on demand by its first [`client`]. It hands out
//! [`Block`]s of QP numbers, owns the sockets on port 4791, introduces ring peers to each other, tracks multicast
//! membership, runs the connection manager ([`cm`]) and cleans up after processes that end. It carries no data packets.
//!
//! Everything but [`service`] runs inside the user's program, so it makes raw system calls, opens every descriptor
//! close-on-exec and raises no signal.

mod block;
pub mod cancellation;
pub mod channel;
pub mod client;
pub mod cm;
mod election;
mod error;
mod held_acks;
pub mod inspect;
pub mod interfaces;
mod netlink;
pub mod poller;
mod profile;
pub mod protocol;
pub mod service;
mod sys;
pub mod udp;

pub use block::Block;
pub use cancellation::Uncancellable;
pub use error::{Advised, Error, Refusal};
pub use profile::{LinkChoice, Profile};
pub use rustix::io::Errno;
pub use sys::pause;
