//! The InfiniBand transport and connection manager as state machines.
//!
//! Packets and the time go in; packets, completions and deadlines come out. Nothing here touches a socket, a clock
//! or registered memory, so a test can run whole networks on a fake clock.

#![forbid(unsafe_code)]

pub mod cm;
pub mod qp;
mod time;

pub use time::Time;
