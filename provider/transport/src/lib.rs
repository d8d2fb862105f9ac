//! The InfiniBand transport and connection manager as state machines.

#![forbid(unsafe_code)]

pub mod cm;
mod time;

pub use time::Time;
