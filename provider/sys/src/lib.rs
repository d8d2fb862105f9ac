//! The public C types of rdma-core and the kernel. Types only: the plugin must not link to libibverbs.
//!
//! `bindings.rs` comes from `regenerate-bindings`, run on the newest rdma-core. Its structs can be longer than those
//! of the library or program that we meet, so write only the fields that every supported release has.

#[allow(nonstandard_style)]
#[allow(unsafe_op_in_unsafe_fn, clippy::missing_safety_doc, clippy::undocumented_unsafe_blocks)]
mod bindings;

pub use bindings::*;
