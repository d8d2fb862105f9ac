//! A snapshot for people to read.

use super::snapshot::{Device, Process, Qp, Snapshot};
use crate::selection::{self, Selection};

const HEADINGS: [&str; 12] =
    ["QPN", "TYPE", "STATE", "PEER", "SENDS", "RECVS", "TX", "RX", "TX PKTS", "RX PKTS", "RESENT", "DROPPED"];
/// The columns after these hold numbers, and are aligned right.
const TEXT_COLUMNS: usize = 4;
const LINE_WIDTH: usize = 100;

pub fn render(snapshot: &Snapshot, selection: &Selection) -> String {
    let mut sections: Vec<_> = snapshot.processes.iter().map(process).collect();
    if sections.is_empty() {
        let among = if selection.pid.is_empty() { "" } else { " that --pid names" };
        let place = selection.fabric().map_or(String::new(), |name| format!(" in fabric {name:?}"));
        sections.push(format!("No process{among} has the device open{place}.\n"));
    } else if let Some(service) = &snapshot.service {
        let counters = serde_json::to_value(&service.counters).expect("plain data");
        let counters = counters.as_object().into_iter().flatten().filter(|(_, value)| **value != 0);
        let counters = list("counters:", counters.map(|(name, value)| format!("{name}={value}")));
        sections.extend((!counters.is_empty()).then(|| format!("host service, pid {}\n{counters}", service.pid)));
    }
    sections.join("\n")
}

fn process(process: &Process) -> String {
    let title = selection::title(process.pid, &process.program, process.fabric.as_deref());
    let reach = match &process.netdev {
        Some(netdev) => format!("netdev {netdev}, link {}", process.link),
        None => "this host only".into(),
    };
    let Some(Device { port, objects, counters, rates, qps, .. }) = &process.device else {
        return format!("{title}: {reach}, not responding (stopped, or at a breakpoint?)\n");
    };
    let (sent, received) = (byte_rate(rates.sent_bytes), byte_rate(rates.received_bytes));
    let objects = objects.iter().filter(|(_, count)| **count != 0).map(|(kind, count)| format!("{kind}={count}"));
    let counters = counters.iter().filter(|(_, value)| **value != 0).map(|(name, value)| format!("{name}={value}"));
    [
        format!("{title}: {reach}, port {port}, TX {sent}, RX {received}\n"),
        qp_table(qps),
        qps.iter().filter_map(|qp| Some(format!("  QP {}: {}\n", qp.qpn, qp.failure.as_ref()?))).collect(),
        list("objects: ", objects),
        list("counters:", counters),
    ]
    .concat()
}

fn qp_table(qps: &[Qp]) -> String {
    if qps.is_empty() {
        return String::new();
    }
    let rows: Vec<_> = [HEADINGS.map(String::from)].into_iter().chain(qps.iter().map(qp_row)).collect();
    let widths: [usize; HEADINGS.len()] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0));
    let cell = |(column, (text, width)): (usize, (&String, usize))| match column {
        ..TEXT_COLUMNS => format!("  {text:<width$}"),
        _ => format!("  {text:>width$}"),
    };
    rows.iter().map(|row| row.iter().zip(widths).enumerate().map(cell).collect::<String>() + "\n").collect()
}

fn qp_row(qp: &Qp) -> [String; HEADINGS.len()] {
    [
        qp.qpn.to_string(),
        qp.service.clone(),
        qp.state.clone(),
        qp.peer.as_ref().map_or("-".into(), |peer| format!("{} at {}", peer.qpn, peer.address)),
        qp.pending_sends.to_string(),
        qp.posted_receives.to_string(),
        byte_rate(qp.rates.sent_bytes),
        byte_rate(qp.rates.received_bytes),
        qp.counters.sent_packets.to_string(),
        qp.counters.received_packets.to_string(),
        qp.counters.retransmits.to_string(),
        qp.counters.dropped.to_string(),
    ]
}

/// Lines of `items` under a label, or nothing if there are none.
fn list(label: &str, items: impl Iterator<Item = String>) -> String {
    let mut lines: Vec<String> = Vec::new();
    for item in items {
        match lines.last_mut() {
            Some(line) if line.len() + item.len() < LINE_WIDTH => *line += &format!(" {item}"),
            Some(_) => lines.push(format!("  {:1$} {item}", "", label.len())),
            None => lines.push(format!("  {label} {item}")),
        }
    }
    lines.into_iter().map(|line| line + "\n").collect()
}

fn byte_rate(bytes: f64) -> String {
    let units = [(1e9, "GB/s"), (1e6, "MB/s"), (1e3, "kB/s")];
    let fitting = units.into_iter().find(|(scale, _)| bytes >= *scale);
    fitting.map_or(format!("{bytes} B/s"), |(scale, unit)| format!("{:.1} {unit}", bytes / scale))
}
