//! rdma_cm's share of the host: the port spaces, and the connection manager behind QP1.
//!
//! The service runs the [`Exchange`]. A process talks to it through a [`Session`], which also remembers enough to set
//! a successor up if the service dies.

mod exchange;
mod ports;
mod protocol;
mod resumption;
mod session;

pub(crate) use exchange::{Caller, Delivery, Exchange};
pub use ports::{Claim, PortError, Scope, Sharing};
pub use protocol::{Notice, Reply, Request};
pub use session::{Error, News, Session};
