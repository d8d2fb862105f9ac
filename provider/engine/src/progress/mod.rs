//! What moves the device: the program's own calls while it polls, and the progress thread when it does not.
//!
//! A *pump* takes a batch of packets from each link, gives each QP that has work a turn to send, and flushes the
//! links. While the program polls it holds a *lease*: no peer rings a bell, and the thread only looks every
//! millisecond whether the polling goes on.

mod attachment;
mod delivery;
mod fatal;
mod habits;
mod program;
mod pump;
mod schedule;
mod shift;
pub mod thread;
mod timers;
mod turn;
mod waiting;

pub use attachment::Attachment;
pub use habits::Habits;
pub use pump::Pumper;
pub use schedule::{Schedule, Standing};
