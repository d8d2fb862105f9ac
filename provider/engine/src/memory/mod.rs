//! Registered memory: who may touch it, and how it is touched without risk to the process.

mod apart;
pub mod guarded;
mod keys;

pub use apart::mapping_hint;
pub use keys::{Accessor, Key, Keys, Kind};
