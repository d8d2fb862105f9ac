//! `softverbs stat`.

use serde_json::{Value, json};
use softverbs_tests::{Host, Layout, Testbed};

use crate::puppet::Puppet;
use crate::puppet::status::*;
use crate::{assert_mentions, on_both_links};

pub fn snapshot(host: &Host, arguments: &str) -> Value {
    serde_json::from_str(&host.softverbs(&format!("stat --json {arguments}")).succeed().stdout).unwrap()
}

pub fn process(host: &Host, puppet: &Puppet) -> Value {
    let processes = snapshot(host, &format!("--pid {}", puppet.program.pid()))["processes"].take();
    let [process] = &processes.as_array().unwrap()[..] else { panic!("{processes}") };
    process.clone()
}

#[track_caller]
pub fn await_counter(host: &Host, puppet: &mut Puppet, name: &str, least: u64) {
    let arguments = format!("--pid {}", puppet.program.pid());
    let value = || snapshot(host, &arguments)["processes"][0]["counters"][name].as_u64();
    puppet.program.await_until(name, |_| value() >= Some(least));
}

fn number(qpn: &str) -> u32 {
    u32::from_str_radix(&qpn[2..], 16).unwrap()
}

#[test]
fn an_idle_host_has_nothing_to_show() {
    let bed = Testbed::new(Layout::Ring);
    assert_eq!(bed.client.softverbs("stat").succeed().stdout, "No process has the device open.\n");
    let narrowed = bed.client.softverbs("stat --pid 7").env("SOFTVERBS_FABRIC", "job").succeed().stdout;
    assert_eq!(narrowed, "No process that --pid names has the device open in fabric \"job\".\n");
    assert_eq!(snapshot(&bed.client, ""), json!({ "service": null, "processes": [] }));
}

fn json_and_table_show_qps_peers_states_and_counters(layout: Layout) {
    let bed = Testbed::new(layout);
    let [mut client, mut server] = Puppet::connected(&bed, "", "rc");
    server.run("recv count=5");
    client.complete("send len=100 count=3", &[SUCCESS; 3]);

    let report = process(&bed.server, &server);
    assert_eq!((&report["program"], &report["port"]), (&json!("puppet"), &json!("ACTIVE")));
    assert_eq!(report["link"], if layout == Layout::Ring { "auto" } else { "udp" });
    assert_eq!(["qp", "cq", "mr", "srq"].map(|kind| report["objects"][kind].as_u64().unwrap()), [1, 1, 1, 0]);
    let qp = &report["qps"][0];
    assert_eq!(qp["peer"], json!({ "address": client.address, "qpn": number(&client.qpn) }));
    assert_eq!(json!([qp["qpn"], qp["type"], qp["state"]]), json!([number(&server.qpn), "RC", "RTS"]));
    assert_eq!(json!([qp["posted_receives"], qp["mtu"], qp["failure"]]), json!([2, 1024, null]));
    // Over UDP a late ACK can bring a probe, which is dropped as a duplicate.
    let count = |name: &str| qp["counters"][name].as_u64().unwrap();
    assert_eq!(count("received_packets") - count("dropped"), 3);
    assert_eq!(count("received_bytes"), count("received_packets") * (12 + 100));
    assert_eq!(report["counters"]["received_bytes"], count("received_bytes"));

    client.complete("write rkey=0x1234", &[REM_ACCESS_ERR]);
    let table = bed.client.softverbs("stat").succeed().stdout;
    println!("{table}");
    assert_mentions(&table, &["IBV_WC_REM_ACCESS_ERR", "access_denied=1", "qp=1"]);
    for (puppet, peer) in [(&client, &server), (&server, &client)] {
        assert_mentions(&table, &[&format!("pid {} (puppet)", puppet.program.pid())]);
        let row = [&puppet.qpn, "RC", "ERROR", &peer.qpn, "at", &peer.address];
        assert!(table.lines().any(|line| line.split_whitespace().take(row.len()).eq(row)), "{table}");
    }
}

fn watch_follows_the_rates(layout: Layout) {
    let bed = Testbed::new(layout);
    let [mut client, server] = Puppet::connected(&bed, "", "rc");
    let mut watch = bed.client.softverbs(&format!("stat --watch --json --pid {}", client.program.pid())).spawn();
    watch.await_output("\n");
    client.run(&format!("write_and_wait count=20 len=1000 {}", server.region));
    let rates = |output: String| -> Vec<[f64; 2]> {
        let lines = output.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        let processes = lines.map(|line| serde_json::from_str::<Value>(line).unwrap()["processes"][0].take());
        processes.map(|it| [&it, &it["qps"][0]].map(|of| of["rates"]["sent_bytes"].as_f64().unwrap())).collect()
    };
    watch.await_until("traffic", |watch| rates(watch.output()).iter().any(|[all, qp]| *all > 0.0 && all == qp));
    assert_eq!(rates(watch.output())[0], [0.0; 2]);
}

#[test]
fn a_stopped_process_is_shown_as_such_and_fabrics_narrow_the_view() {
    let bed = Testbed::new(Layout::Ring);
    let [mut stopped, other] = ["", "--fabric job"].map(|options| Puppet::start(&bed.client, options));
    let of_job = snapshot(&bed.client, "--fabric job")["processes"].take();
    assert_eq!(json!([of_job[0]["pid"], of_job[0]["fabric"], of_job[1]]), json!([other.program.pid(), "job", null]));

    stopped.program.stop();
    let table = bed.client.softverbs("stat").succeed().stdout;
    let silent = format!("pid {} (puppet): this host only, not responding", stopped.program.pid());
    assert_mentions(&table, &[&silent, "in fabric \"job\": this host only, port ACTIVE"]);
}

on_both_links!(json_and_table_show_qps_peers_states_and_counters, watch_follows_the_rates);
