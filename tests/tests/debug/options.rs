//! `--fabric`, `SOFTVERBS_LOG`, and options as people type them.

use softverbs_tests::{Layout, Testbed};

use crate::puppet::status::*;
use crate::puppet::{IMPATIENT, Puppet, field};
use crate::{assert_mentions, assert_says, assert_silent, on_both_links};

#[test]
fn a_qp_is_reached_only_from_its_own_fabric() {
    let bed = Testbed::new(Layout::Ring);
    for (options, status) in [("--fabric a", SUCCESS), ("--fabric b", RETRY_EXC_ERR), ("", RETRY_EXC_ERR)] {
        let mut server = Puppet::start(&bed.server, "--fabric a").with_qp("");
        let mut client = Puppet::start(&bed.client, options).with_qp("");
        client.connect(&server, if status == SUCCESS { "" } else { IMPATIENT });
        server.connect(&client, "");
        client.complete(&format!("write {}", server.region), &[status]);
        if status != SUCCESS {
            assert_says(&client.finish(), &["fabric"]);
            assert_eq!(server.finish().counters()["received_packets"], 0);
        }
    }
}

#[test]
fn each_fabric_has_its_own_rdma_cm_ports() {
    let bed = Testbed::new(Layout::Ring);
    let rping = |role, fabric| {
        let arguments = format!("rping {role} -a {} -p 7174 -C 2 -V", bed.server.address());
        bed.server.run(&arguments).options(&format!("--fabric {fabric}"))
    };
    let [mut a, mut b] = ["a", "b"].map(|fabric| rping("-s", fabric).spawn());
    a.await_cm_listener();
    b.await_cm_listener();
    assert!(!rping("-s", "a").finish().status.success());
    assert!(!rping("-c", "c").finish().status.success());
    for (server, fabric) in [(a, "a"), (b, "b")] {
        bed.assert_link_used(&rping("-c", fabric).succeed());
        bed.assert_link_used(&server.finish());
    }
}

fn the_log_traces_verbs_with_their_arguments(layout: Layout) {
    let bed = Testbed::new(layout);
    let program = Puppet::program(&bed.client).env("SOFTVERBS_LOG", "verbs=trace");
    let mut puppet = Puppet::spawn(&bed.client, program).with_qp("max_send_wr=77");
    puppet.complete(&format!("rtr {}; rts; write len=4321 {}", puppet.name(), puppet.region), &[SUCCESS]);
    let (address, qpn) = (field(&puppet.region, "address").to_owned(), puppet.qpn.clone());
    let log = puppet.finish().stderr;
    let calls = [["reg_mr", &address], ["create_cq", "256"], ["create_qp", "77"], ["post_send", &qpn]];
    for parts in calls.into_iter().chain([["RDMA WRITE", &address], ["IBV_WC_SUCCESS", "4321"]]) {
        assert!(log.lines().any(|line| parts.iter().all(|part| line.contains(part))), "{parts:?} in {log}");
    }
    assert_eq!(log.lines().filter(|line| line.contains("modify_qp")).count(), 3);
}

#[test]
fn values_work_in_the_forms_that_people_type() {
    let bed = Testbed::new(Layout::Ring);
    for value in ["loss=1%", "loss=0.01", "LOSS=1 %", "delay=2ms", "Delay=2 MS", "loss=1%, delay=2 ms"] {
        let arguments = ["--fault", value, "--caps", "Clamp", "--fail", "IBV_REG_MR@3=enomem", "--", "ibv_devinfo"];
        assert_silent(&bed.client.softverbs("run --seed 0x2A").args(arguments).succeed());
    }
}

#[test]
fn a_mistyped_option_gets_the_accepted_forms_and_the_program_does_not_start() {
    let bed = Testbed::new(Layout::Ring);
    for (options, parts) in [
        ("--falt loss=1%", &["--falt", "--fault"][..]),
        ("--fault los=1%", &["\"los\"", "loss, reorder, duplicate, corrupt, delay"]),
        ("--fault loss", &["loss=0.5%"]),
        ("--fault loss=5", &["5%"]),
        ("--fault loss=101%", &["0% to 100%"]),
        ("--fault delay=2", &["2ms"]),
        ("--seed x", &["whole number"]),
        ("--fail reg_mr=ENOMEM", &["reg_mr@3=ENOMEM"]),
        ("--fail reg_mr@1=NOMEM", &["\"NOMEM\"", "ENOMEM"]),
        ("--limit max_wr=1", &["max_qp_wr"]),
        ("--link tcp", &["auto, udp"]),
        ("--netdev absent0", &["absent0", "veth0"]),
        ("--pcap -", &["named pipe"]),
        ("--caps lax", &["strict, clamp"]),
        ("--fabric a --link udp", &["--fabric", "--link udp"]),
    ] {
        let finished = bed.client.run("echo started").options(options).finish();
        assert!(!finished.status.success() && finished.stdout.is_empty(), "{options}");
        assert_mentions(&finished.stderr, parts);
    }
}

#[test]
fn mistyped_variables_are_pointed_out() {
    let bed = Testbed::new(Layout::Ring);
    let bad_value = bed.client.run("env SOFTVERBS_FAULT=loss=lots ibv_devinfo").finish();
    assert!(!bad_value.status.success());
    assert_says(&bad_value, &["SOFTVERBS_FAULT", "1% or 0.01"]);
    let bad_name = bed.client.run("env SOFTVERBS_FAULTS=loss=1% SOFTVERBS_VERSION=1 ibv_devinfo").succeed();
    assert_says(&bad_name, &["SOFTVERBS_FAULTS is ignored", "mean SOFTVERBS_FAULT?"]);
}

on_both_links!(the_log_traces_verbs_with_their_arguments);
