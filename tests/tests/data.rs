//! Every operation moves exactly the right bytes, and fails in the right way, on every link.

use softverbs_tests::driver::{self, MTUS, QpType, Session};
use softverbs_tests::{Layout, Testbed, newer_rdma_core, on_every_layout};

const LARGE: u32 = 64 << 20;

on_every_layout!(
    sizes_around_every_mtu,
    sizes_around_the_mtu_over_ipv6,
    large_reliable_messages,
    large_unreliable_messages,
    atomics_windows_and_psn_wrap,
    flush_with_a_newer_rdma_core,
    errors_are_seen_at_both_ends,
);

fn around(mtus: &[u32]) -> Vec<String> {
    let of_type = |qp_type| mtus.iter().flat_map(move |&mtu| driver::around_mtu(qp_type, mtu));
    [QpType::Rc, QpType::Uc, QpType::Ud].into_iter().flat_map(of_type).collect()
}

fn at_every_mtu(qp_type: QpType, size: u32) -> Vec<String> {
    let common = format!("qp={},size={size}", qp_type.name());
    driver::cases(&common, qp_type.operations(), &MTUS.map(|mtu| format!("mtu={mtu}")))
}

fn sizes_around_every_mtu(layout: Layout) {
    Session::new(&Testbed::new(layout)).run(&around(&MTUS));
}

fn sizes_around_the_mtu_over_ipv6(layout: Layout) {
    Session::new(&Testbed::new(layout)).over_ipv6().run(&around(&[256, 4096]));
}

fn large_reliable_messages(layout: Layout) {
    Session::new(&Testbed::new(layout)).run(&at_every_mtu(QpType::Rc, LARGE));
}

/// A ring holds the sender back. UDP cannot, so there a message must fit the receive buffer, overheads included.
fn large_unreliable_messages(layout: Layout) {
    let buffer: u32 = std::fs::read_to_string("/proc/sys/net/core/rmem_max").unwrap().trim().parse().unwrap();
    let size = if layout == Layout::Ring { LARGE } else { buffer.min(4 << 20) / 2 };
    Session::new(&Testbed::new(layout)).run(&at_every_mtu(QpType::Uc, size));
}

fn atomics_windows_and_psn_wrap(layout: Layout) {
    Session::new(&Testbed::new(layout)).run(&[driver::atomics(), driver::windows(), driver::psn_wrap()].concat());
}

fn flush_with_a_newer_rdma_core(layout: Layout) {
    if let Some(prefix) = newer_rdma_core() {
        let cases = [driver::flushes(), driver::atomics(), around(&[1024])].concat();
        Session::of_build(&Testbed::new(layout), &driver::program(Some(&prefix))).run(&cases);
    }
}

fn errors_are_seen_at_both_ends(layout: Layout) {
    let cases: Vec<_> = driver::errors().into_iter().flat_map(|(_, cases)| cases).collect();
    let outcome = Session::new(&Testbed::new(layout)).run(&cases);
    assert_eq!(outcome.target.counters()["qkey_viol_cntr"], 1);
}

#[test]
fn separate_packets_without_trains() {
    let bed = Testbed::new(Layout::Veth);
    Session::new(&bed).with(|end| end.env("SOFTVERBS_GSO", "off")).run(&around(&[1024]));
}

#[test]
fn reliable_streams_survive_a_firewall_that_drops_five_percent() {
    let bed = Testbed::new(Layout::Veth);
    for host in [&bed.server, &bed.client] {
        // Or the firewall would see, and drop, whole trains.
        host.disable_offloads();
        let rule = "udp dport 4791 numgen random mod 100 < 5 counter drop";
        let table = format!("table inet lossy {{ chain input {{ type filter hook input priority 0; {rule}; }}; }}");
        host.admin("nft").arg(table).succeed();
    }
    let outcome = Session::new(&bed).run(&driver::streams(1000));
    assert!(outcome.initiator.counters()["retransmits"] > 0);
    for host in [&bed.server, &bed.client] {
        let rules = host.admin("nft list ruleset").succeed().stdout;
        assert!(rules.contains("counter packets") && !rules.contains("counter packets 0 "), "nothing was dropped");
    }
}
