//! Diagnostics on stderr, filtered by `SOFTVERBS_LOG`.

use std::fmt::Display;
use std::io;
use std::sync::Once;

use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// Starts logging if `SOFTVERBS_LOG` asks for it, as in `debug` or `warn,verbs=trace`.
pub fn start() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        let Some(filter) = std::env::var("SOFTVERBS_LOG").ok().filter(|filter| !filter.is_empty()) else { return };
        match filter.parse::<Targets>() {
            Ok(targets) => {
                let lines = tracing_subscriber::fmt::layer().with_writer(|| RawStderr);
                tracing_subscriber::registry().with(targets).with(lines).init();
            }
            Err(error) => complain(format_args!("SOFTVERBS_LOG={filter} is ignored: {error}")),
        }
    });
}

/// Says why the device cannot be offered at all, whatever the filter.
pub fn complain(message: impl Display) {
    // There is nowhere to report a failure to write to stderr.
    let _ = io::Write::write_all(&mut RawStderr, format!("softverbs: {message}\n").as_bytes());
}

/// Unlike `io::Stderr`, this takes no lock that a fork could strand and is no cancellation point.
struct RawStderr;

impl io::Write for RawStderr {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(rustix::io::write(rustix::stdio::stderr(), bytes)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
