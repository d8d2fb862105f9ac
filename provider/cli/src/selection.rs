//! Which running processes `stat` and `inject` are about.

use std::{env, fs, thread};

use anyhow::Result;
use softverbs_host::inspect::Process;

/// A stopped process keeps its asker waiting for a second, so several are asked at once.
const ASKED_AT_ONCE: usize = 64;

#[derive(clap::Args)]
pub struct Selection {
    /// Only these processes
    #[arg(long, value_name = "PID", value_delimiter = ',')]
    pub pid: Vec<u32>,
    /// Only the processes of this fabric [default: $SOFTVERBS_FABRIC]
    #[arg(long, value_name = "NAME")]
    fabric: Option<String>,
}

impl Selection {
    pub fn fabric(&self) -> Option<String> {
        let name = self.fabric.clone().or_else(|| env::var("SOFTVERBS_FABRIC").ok())?;
        Some(name.trim().to_owned()).filter(|name| !name.is_empty())
    }

    pub fn includes(&self, process: &Process) -> bool {
        (self.pid.is_empty() || self.pid.contains(&process.pid))
            && self.fabric().is_none_or(|fabric| process.profile.fabric == Some(fabric))
    }
}

/// The name of the process's executable, as `ps` shows it.
pub fn program_of(process: &Process) -> String {
    let name = fs::read(format!("/proc/{}/comm", process.pid)).unwrap_or_default();
    String::from_utf8_lossy(&name).trim_end().to_owned()
}

/// Such as `pid 7 (rping) in fabric "ci"`.
pub fn title(pid: u32, program: &str, fabric: Option<&str>) -> String {
    let fabric = fabric.map_or(String::new(), |name| format!(" in fabric {name:?}"));
    format!("pid {pid} ({}){fabric}", program.escape_debug())
}

/// The answers, in the order of `processes`.
pub fn ask_each<T: Send>(processes: &[Process], ask: impl Fn(&Process) -> Result<T> + Sync) -> Result<Vec<T>> {
    let ask_together = |group: &[Process]| {
        thread::scope(|scope| {
            let askers: Vec<_> = group.iter().map(|process| scope.spawn(|| ask(process))).collect();
            askers.into_iter().map(|asker| asker.join().expect("asking does not panic")).collect::<Vec<_>>()
        })
    };
    processes.chunks(ASKED_AT_ONCE).flat_map(ask_together).collect()
}
