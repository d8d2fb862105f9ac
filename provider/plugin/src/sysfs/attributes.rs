//! The files under the device's directory whose contents change.

use softverbs_engine::{Settings, inspect};
use softverbs_host::Profile;
use softverbs_host::interfaces::{GidEntry, PortView};
use softverbs_wire::Gid;

use crate::verbs;

pub enum Value {
    Text(String),
    /// Reading it fails with EINVAL.
    Invalid,
}

/// `None` leaves the file as it is in the tree.
pub fn read(name: &str) -> Option<Value> {
    let text = match name.split('/').collect::<Vec<_>>()[..] {
        ["fw_ver"] => Some(verbs::query::FIRMWARE.into()),
        ["node_guid" | "sys_image_guid"] => Some(in_groups(&PortView::survey(None).ok()?.guid.to_be_bytes())),
        ["ports", "1", "state"] => Some(if is_active() { "4: ACTIVE" } else { "1: DOWN" }.into()),
        ["ports", "1", "phys_state"] => Some(if is_active() { "5: LinkUp" } else { "3: Disabled" }.into()),
        ["ports", "1", "gids", index] => {
            Some(in_groups(&gid(index.parse().ok()?).map_or(Gid::ZERO, |entry| entry.gid).0))
        }
        ["ports", "1", "gid_attrs", "types", index] => gid(index.parse().ok()?).map(|_| "RoCE v2".into()),
        ["ports", "1", "gid_attrs", "ndevs", index] => gid(index.parse().ok()?).map(|entry| entry.ifname),
        ["ports", "1", "counters", name] => Some(port_counter(name)?.to_string()),
        ["ports", "1", "hw_counters", name] => Some(counter(name).to_string()),
        _ => return None,
    };
    Some(text.map_or(Value::Invalid, Value::Text))
}

fn in_groups(bytes: &[u8]) -> String {
    bytes.chunks(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1])).collect::<Vec<_>>().join(":")
}

fn profile() -> Option<Profile> {
    Settings::from_environment().ok().map(|settings| settings.profile)
}

/// Reading the view does not open the device, so this asks the kernel as the engine would.
fn survey() -> Option<PortView> {
    PortView::survey(profile()?.interface()).ok()
}

pub fn gid(index: usize) -> Option<GidEntry> {
    survey()?.gids.into_iter().nth(index)
}

/// `softverbs inject` takes the port down only for processes that have the device open.
fn is_active() -> bool {
    match verbs::any_context() {
        Some(context) => context.port().is_ok_and(|port| port.is_active),
        None => survey().is_some_and(|view| view.netdev.is_none_or(|netdev| netdev.up)),
    }
}

/// The standard counters, where data comes in units of four bytes.
fn port_counter(name: &str) -> Option<u64> {
    match name {
        "port_xmit_packets" => Some(counter("sent_packets")),
        "port_rcv_packets" => Some(counter("received_packets")),
        "port_xmit_data" => Some(counter("sent_bytes") / 4),
        "port_rcv_data" => Some(counter("received_bytes") / 4),
        _ => None,
    }
}

/// The sum over the live processes of our fabric.
fn counter(name: &str) -> u64 {
    let fabric = profile().and_then(|profile| profile.fabric);
    let processes = softverbs_host::inspect::processes().unwrap_or_default();
    let reports = processes
        .iter()
        .filter(|process| process.profile.fabric == fabric)
        .filter_map(|process| inspect::report(process.block).ok().flatten());
    reports.filter_map(|report| report.counters.get(name).copied()).sum()
}
