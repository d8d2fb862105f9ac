//! The harness for end-to-end tests: real programs, run by an unprivileged user in private network namespaces.
//!
//! ```no_run
//! use softverbs_tests::{Layout, Testbed};
//!
//! let bed = Testbed::new(Layout::Veth);
//! let mut server = bed.server.run("ibv_rc_pingpong -g 0").spawn();
//! server.await_tcp_port(18515);
//! let client = bed.client.run("ibv_rc_pingpong -g 0").arg(bed.server.address()).succeed();
//! bed.assert_link_used(&client);
//! assert!(server.succeed().stdout.contains("1000 iters"));
//! ```
//!
//! Everything here panics on failure, and a testbed that is dropped by a panic prints what each of its programs wrote.

mod build;
mod counters;
pub mod driver;
mod host;
pub mod middleware;
mod namespace;
mod observe;
mod program;
mod scratch;
mod testbed;
pub mod workload;

use std::panic::{self, AssertUnwindSafe};

pub use build::{CProgram, is_full_size, newer_rdma_core, optional_input, repository};
pub use counters::Counters;
pub use host::Host;
pub use observe::{Service, footprint};
pub use program::{Finished, Program, Running, is_rpings_race_at_exit};
pub use rustix::process::Signal;
pub use testbed::{Layout, NETDEV, Testbed};

/// The name that programs see.
pub const DEVICE: &str = "softverbs0";

/// Turns a failure of the harness into its message, for a program that goes on to its next case.
pub fn attempt<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    panic::catch_unwind(AssertUnwindSafe(work)).map_err(|panic| match panic.downcast::<String>() {
        Ok(message) => *message,
        Err(other) => other.downcast_ref::<&str>().unwrap_or(&"a panic").to_string(),
    })
}
