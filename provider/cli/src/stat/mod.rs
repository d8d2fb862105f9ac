//! `softverbs stat`: what the running processes' devices are doing.

mod snapshot;
mod table;

use std::io::{self, Write};
use std::thread;
use std::time::Duration;

use anyhow::Result;

use self::snapshot::Snapshot;
use crate::selection::Selection;

/// The time over which the first rates are measured.
const GLANCE: Duration = Duration::from_millis(200);
const WATCH_INTERVAL: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON, with every counter
    #[arg(long)]
    json: bool,
    /// Print again every second; with --json, one line each time
    #[arg(long)]
    watch: bool,
    #[command(flatten)]
    selection: Selection,
}

pub fn run(args: Args) -> Result<()> {
    let mut earlier = Snapshot::take(&args.selection)?;
    let mut pause = if earlier.processes.is_empty() { Duration::ZERO } else { GLANCE };
    loop {
        thread::sleep(pause);
        let mut snapshot = Snapshot::take(&args.selection)?;
        snapshot.measure_rates_since(&earlier);
        let text = match (args.json, args.watch) {
            (true, true) => serde_json::to_string(&snapshot)? + "\n",
            (true, false) => serde_json::to_string_pretty(&snapshot)? + "\n",
            (false, true) => as_frame(&table::render(&snapshot, &args.selection)),
            (false, false) => table::render(&snapshot, &args.selection),
        };
        io::stdout().write_all(text.as_bytes())?;
        io::stdout().flush()?;
        if !args.watch {
            return Ok(());
        }
        (earlier, pause) = (snapshot, WATCH_INTERVAL);
    }
}

/// On a terminal, each table replaces the last and is cut to fit.
fn as_frame(table: &str) -> String {
    let Ok(size) = rustix::termios::tcgetwinsize(io::stdout()) else { return format!("{table}\n") };
    // A terminal that does not know its size says 0.
    let room = usize::from(size.ws_row).checked_sub(2).unwrap_or(usize::MAX);
    let shown: String = table.split_inclusive('\n').take(room).collect();
    match table.lines().count().saturating_sub(room) {
        0 => format!("{CLEAR_SCREEN}{shown}"),
        hidden => format!("{CLEAR_SCREEN}{shown}({hidden} more lines; narrow with --pid)\n"),
    }
}
