//! Diagnostics on stderr, filtered by `SOFTVERBS_LOG`.

use std::fmt::{self, Display, Write};
use std::sync::Once;

use rustix::time::{ClockId, clock_gettime};
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Metadata, Subscriber, span};
use tracing_subscriber::Layer;
use tracing_subscriber::filter::Targets;

/// Starts logging if `SOFTVERBS_LOG` asks for it, as in `debug` or `warn,verbs=trace`.
pub fn start() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        let Some(filter) = std::env::var("SOFTVERBS_LOG").ok().filter(|filter| !filter.is_empty()) else { return };
        match filter.replace(' ', "").parse() {
            Ok(targets) => tracing::subscriber::set_global_default(Lines(targets)).expect("this runs once"),
            Err(error) => complain(format_args!("SOFTVERBS_LOG={filter} is ignored: {error}")),
        }
    });
}

/// Says why the device cannot be offered at all, whatever the filter.
pub fn complain(message: impl Display) {
    write_line(format!("softverbs: {message}"));
}

/// Unlike `io::Stderr`, this takes no lock that a fork could strand and is no cancellation point.
fn write_line(mut line: String) {
    line.push('\n');
    // There is nowhere to report a failure.
    let _ = rustix::io::retry_on_intr(|| rustix::io::write(rustix::stdio::stderr(), line.as_bytes()));
}

/// Writes each event as a line. tracing-subscriber's formatter will not do: its thread-local buffer enters libc's
/// allocator on first use, and is gone by the time that exit handlers log.
struct Lines(Targets);

impl Subscriber for Lines {
    fn enabled(&self, metadata: &Metadata) -> bool {
        !metadata.is_span() && self.0.would_enable(metadata.target(), metadata.level())
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Layer::<Self>::max_level_hint(&self.0)
    }

    fn event(&self, event: &Event) {
        let (time, thread) = (clock_gettime(ClockId::Monotonic), rustix::thread::gettid());
        let (level, target) = (event.metadata().level(), event.metadata().target());
        let mut line = format!("{}.{:06} [{thread}] {level} {target}:", time.tv_sec, time.tv_nsec / 1000);
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(line, " {value:?}"),
                name => write!(line, " {name}={value:?}"),
            };
        });
        write_line(line);
    }

    // No span is ever enabled.
    fn new_span(&self, _: &span::Attributes) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}
