//! The softverbs device inside a process.
//!
//! There is one [`Device`], behind one lock. A [`Context`] on it offers the verbs, with handles in place of C
//! structs. Posting and polling move packets on the caller's thread; a progress thread takes over when they stop.

mod arch;
mod clock;
mod device;
mod diagnosis;
mod error;
mod event_queue;
mod lifecycle;
mod link;
mod memory;
mod objects;
mod progress;
pub mod settings;
pub mod stderr;
mod verb;
mod verbs;

pub use arch::IMPORT_RELOCATIONS;
pub use clock::now;
pub use device::Device;
pub use diagnosis::counters::COUNTER_NAMES;
pub use diagnosis::inspect;
pub use error::{Error, Result};
pub use event_queue::{Event, EventQueue};
pub use link::ring;
pub use memory::guarded::Stores;
pub use memory::mapping_hint;
pub use objects::{Ah, AsyncEvent, Channel, Cq, Dm, EventCounts, Mr, Mw, Pd, Srq, SrqEvent};
pub use settings::Settings;
pub use softverbs_host::Uncancellable;
pub use softverbs_transport::qp::{
    Access, AddressVector, Atomic, Attributes, Bind, Completion, DatagramSource, Grant, MAX_MESSAGE_LEN, Mask, QpEvent,
    Remote, SendFlags, SendRequest, Sge, State, Status, Trailer, WindowType, Work, WorkKind,
};
pub use verb::Verb;
pub use verbs::{
    Context, CqOptions, CqPoller, DatagramTarget, PORT, Port, QpCaps, QpOptions, QpStatus, ReceivePoster, Registration,
    SendPoster, SrqCaps, Translation, check_port,
};
