//! Looking at a host's processes and its service from outside.

use std::fs;
use std::os::fd::OwnedFd;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde_json::Value;

use crate::Host;

/// A host service, which is no child of ours.
pub struct Service(OwnedFd);

impl Service {
    pub fn signal(&self, signal: Signal) {
        pidfd_send_signal(&self.0, signal).expect("the service is alive");
    }
}

/// One that a failing test left stopped would never end.
impl Drop for Service {
    fn drop(&mut self) {
        let _ = pidfd_send_signal(&self.0, Signal::CONT);
    }
}

impl Host {
    /// What `softverbs stat --json` says.
    #[track_caller]
    pub fn stat(&self) -> Value {
        serde_json::from_str(&self.softverbs("stat --json").succeed().stdout).expect("it prints JSON")
    }

    /// The running service's `pid`, or one of its counters.
    #[track_caller]
    pub fn service_figure(&self, name: &str) -> u64 {
        let service = &self.stat()["service"];
        let figure = service[name].as_u64().or(service["counters"][name].as_u64());
        let Some(figure) = figure else { panic!("the service has no {name}: {service}") };
        figure
    }

    #[track_caller]
    pub fn service(&self) -> Service {
        let pid = Pid::from_raw(self.service_figure("pid") as i32).expect("a pid is not 0");
        Service(pidfd_open(pid, PidfdFlags::empty()).expect("the service is alive"))
    }

    /// Returns once it is dead.
    #[track_caller]
    pub fn kill_service(&self) {
        let service = self.service();
        service.signal(Signal::KILL);
        rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&service.0, PollFlags::IN)], None)).expect("a pidfd polls");
    }
}

/// A process's open descriptors, and its kibibytes of private memory.
pub fn footprint(pid: u32) -> (usize, u64) {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).expect("the process is alive");
    let memory =
        status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.trim().strip_suffix(" kB")?.parse().ok());
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).expect("the process is alive").count();
    (descriptors, memory.expect("the process is alive"))
}
