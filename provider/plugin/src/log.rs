//! Diagnostics on stderr, filtered by `SOFTVERBS_LOG`.

use std::fmt::{self, Write};
use std::sync::Once;

use rustix::time::{ClockId, clock_gettime};
use softverbs_engine::stderr;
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
        match parse(&filter) {
            Ok(targets) => tracing::subscriber::set_global_default(Lines(targets)).expect("this runs once"),
            Err(error) => stderr::print(&format_args!("SOFTVERBS_LOG={filter} is ignored: {error}")),
        }
    });
}

/// Any word but a level is taken for a target, so a misspelt level would otherwise log nothing and say nothing.
fn parse(filter: &str) -> Result<Targets, String> {
    const TARGETS: [&str; 5] = ["verbs", "cm", "faults", "counters", "listen"];
    let targets: Targets = filter.replace(' ', "").parse().map_err(|error| format!("{error}"))?;
    let is_ours = |target: &str| TARGETS.contains(&target) || target.starts_with("softverbs");
    match targets.iter().find(|(target, _)| !is_ours(target)) {
        Some((word, _)) => Err(format!(
            "{word:?} is neither a level (warn, info, debug, trace) nor a target ({}, softverbs_engine)",
            TARGETS.join(", ")
        )),
        None => Ok(targets),
    }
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
        stderr::write_line("", &line);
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_filter_that_could_match_nothing_is_refused() {
        for filter in ["debug", "verbs", "warn, verbs=trace", "softverbs_engine=debug"] {
            assert!(parse(filter).is_ok(), "{filter}");
        }
        for filter in ["debgu", "on", "verb=debug"] {
            assert!(parse(filter).unwrap_err().contains("is neither a level"), "{filter}");
        }
    }
}
