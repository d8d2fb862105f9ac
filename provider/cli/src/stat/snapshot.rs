//! The processes at one moment. These types are the format of `stat --json`, which scripts rely on.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::time::Instant;

use anyhow::Result;
use serde::Serialize;
use softverbs_engine::inspect::{self, ProcessReport, QpCounters, QpReport};
use softverbs_host::inspect::{Counters, Process as Member};
use softverbs_host::{Block, LinkChoice};
use softverbs_wire::Qpn;

use crate::selection::{self, Selection};

#[derive(Default, Serialize)]
pub struct Snapshot {
    pub service: Option<Service>,
    pub processes: Vec<Process>,
}

#[derive(Serialize)]
pub struct Service {
    pub pid: u32,
    pub counters: Counters,
}

#[derive(Serialize)]
pub struct Process {
    pub pid: u32,
    pub program: String,
    pub fabric: Option<String>,
    pub netdev: Option<String>,
    pub link: &'static str,
    responding: bool,
    #[serde(flatten)]
    pub device: Option<Device>,
    #[serde(skip)]
    block: Block,
}

#[derive(Serialize)]
pub struct Device {
    pub port: &'static str,
    pub objects: BTreeMap<String, usize>,
    pub counters: BTreeMap<String, u64>,
    pub rates: Rates,
    pub qps: Vec<Qp>,
    #[serde(skip)]
    seen_at: Instant,
}

#[derive(Serialize)]
pub struct Qp {
    pub qpn: Qpn,
    #[serde(rename = "type")]
    pub service: String,
    pub state: String,
    pub address: Option<IpAddr>,
    pub peer: Option<Peer>,
    pub mtu: u32,
    pub pending_sends: usize,
    pub posted_receives: usize,
    pub counters: QpCounters,
    pub rates: Rates,
    pub failure: Option<String>,
}

#[derive(Serialize)]
pub struct Peer {
    pub address: IpAddr,
    pub qpn: Qpn,
}

/// Per second.
#[derive(Default, Serialize)]
pub struct Rates {
    pub sent_packets: f64,
    pub sent_bytes: f64,
    pub received_packets: f64,
    pub received_bytes: f64,
}

impl Rates {
    /// The totals are in the order of the fields.
    fn between(before: [u64; 4], after: [u64; 4], seconds: f64) -> Rates {
        let [sent_packets, sent_bytes, received_packets, received_bytes] =
            std::array::from_fn(|index| (after[index].saturating_sub(before[index]) as f64 / seconds).round());
        Rates { sent_packets, sent_bytes, received_packets, received_bytes }
    }
}

impl Snapshot {
    pub fn take(selection: &Selection) -> Result<Snapshot> {
        let Some(mut status) = softverbs_host::inspect::status()? else { return Ok(Snapshot::default()) };
        status.processes.retain(|member| selection.includes(member));
        status.processes.sort_by_key(|member| member.pid);
        let processes = selection::ask_each(&status.processes, Process::ask)?;
        Ok(Snapshot { service: Some(Service { pid: status.pid, counters: status.counters }), processes })
    }

    pub fn measure_rates_since(&mut self, earlier: &Snapshot) {
        for process in &mut self.processes {
            let before = earlier.processes.iter().find(|it| (it.pid, it.block) == (process.pid, process.block));
            if let (Some(device), Some(before)) = (&mut process.device, before.and_then(|it| it.device.as_ref())) {
                device.measure_rates_since(before);
            }
        }
    }
}

impl Process {
    fn ask(member: &Member) -> Result<Process> {
        let device = inspect::report(member.block)?.map(Device::from);
        Ok(Process {
            pid: member.pid,
            program: selection::program_of(member),
            fabric: member.profile.fabric.clone(),
            netdev: member.profile.interface().map(String::from),
            link: if member.profile.link == LinkChoice::Udp { "udp" } else { "auto" },
            responding: device.is_some(),
            device,
            block: member.block,
        })
    }
}

impl From<ProcessReport> for Device {
    fn from(report: ProcessReport) -> Device {
        Device {
            port: if report.port_is_active { "ACTIVE" } else { "DOWN" },
            objects: report.objects,
            counters: report.counters,
            rates: Rates::default(),
            qps: report.qps.into_iter().map(Qp::from).collect(),
            seen_at: Instant::now(),
        }
    }
}

impl Device {
    fn totals(&self) -> [u64; 4] {
        ["sent_packets", "sent_bytes", "received_packets", "received_bytes"]
            .map(|name| self.counters.get(name).copied().unwrap_or(0))
    }

    fn measure_rates_since(&mut self, before: &Device) {
        let seconds = (self.seen_at - before.seen_at).as_secs_f64();
        self.rates = Rates::between(before.totals(), self.totals(), seconds);
        let earlier: HashMap<_, _> = before.qps.iter().map(|qp| (qp.qpn, qp.totals())).collect();
        for qp in &mut self.qps {
            qp.rates = Rates::between(earlier.get(&qp.qpn).copied().unwrap_or_default(), qp.totals(), seconds);
        }
    }
}

impl From<QpReport> for Qp {
    fn from(report: QpReport) -> Qp {
        Qp {
            qpn: report.qpn,
            service: report.service.to_string(),
            state: report.state.to_string(),
            address: report.address.map(|gid| gid.ip()),
            peer: report.peer.map(|peer| Peer { address: peer.address.ip(), qpn: peer.qpn }),
            mtu: report.mtu,
            pending_sends: report.pending_sends,
            posted_receives: report.posted_receives,
            counters: report.counters,
            rates: Rates::default(),
            failure: report.failure,
        }
    }
}

impl Qp {
    fn totals(&self) -> [u64; 4] {
        let QpCounters { sent_packets, sent_bytes, received_packets, received_bytes, .. } = self.counters;
        [sent_packets, sent_bytes, received_packets, received_bytes]
    }
}
