//! Registered memory: who may touch it, and how it is touched without risk to the process.

pub mod guarded;
mod keys;

pub use keys::{Accessor, Key, Keys, Kind};
