//! How packets travel: shared-memory rings between the processes of this host, and UDP to everything else.

mod inbox;
mod neighbours;
mod outbox;
mod outlets;
mod poller;
pub mod ring;
mod store_trial;
mod trains;

pub use inbox::{Inbox, Incoming, Via};
pub use outbox::{Outbox, Stop};
pub use outlets::{Gate, Outlets, Route, Unreachable};
pub use poller::{Poller, Source};
pub use ring::Impairment;
