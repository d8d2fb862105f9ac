//! `--fault`, `--seed` and `--fail`.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use softverbs_tests::{CProgram, Finished, Layout, Testbed};

use crate::puppet::status::*;
use crate::puppet::{Puppet, field};
use crate::{assert_mentions, assert_says, on_both_links, stat};

/// Sends 100 messages of 4 packets from a client with these options, and returns the client and the server.
fn transfer(bed: &Testbed, options: &str, first_psn: u32) -> [Finished; 2] {
    let program = Puppet::program(&bed.client).options(options).log("faults=debug");
    let mut client = Puppet::spawn(&bed.client, program).with_qp("");
    let mut server = Puppet::start(&bed.server, "").with_qp("");
    client.connect(&server, &format!("sq_psn={first_psn} timeout=16"));
    server.connect(&client, &format!("rq_psn={first_psn}"));
    server.run("recv count=100");
    client.complete("send len=4096 count=100", &[SUCCESS; 100]);
    server.expect(&[SUCCESS; 100]);
    [client.finish(), server.finish()]
}

/// The requests that were hit when first sent, by their place in the QP's traffic.
fn hits(program: &Finished) -> BTreeSet<(u32, String)> {
    let lines = program.stderr.lines().filter(|line| line.contains("sent=true") && line.contains("earlier_hits=0"));
    lines.map(|line| (field(line, "place").parse().unwrap(), field(line, "fault").into())).collect()
}

#[test]
fn a_seed_gives_the_same_hits_on_either_link_and_from_any_psn() {
    const FAULTS: &str = "--fault loss=2%,reorder=2%,duplicate=2%,corrupt=2%";
    let (ring, udp) = (Testbed::new(Layout::Ring), Testbed::new(Layout::LocalUdp));
    let [drawn, _] = transfer(&ring, FAULTS, 0);
    assert_says(&drawn, &["--seed"]);
    let seed = drawn.explanations()[0].split_once("--seed ").unwrap().1.split(';').next().unwrap();

    for (bed, first_psn) in [(&ring, 0xff_ff80), (&udp, 12345)] {
        let [repeated, _] = transfer(bed, &format!("{FAULTS} --seed {seed}"), first_psn);
        assert_eq!(hits(&repeated), hits(&drawn));
    }
    let [other, _] = transfer(&ring, &format!("{FAULTS} --seed 1"), 0);
    assert_ne!(hits(&other), hits(&drawn));
    assert!((20..=44).contains(&hits(&other).len()), "8% of 400 packets is not {}", hits(&other).len());
}

#[test]
fn the_processes_of_one_run_share_the_drawn_seed() {
    let bed = Testbed::new(Layout::Ring);
    let script = bed.client.run("sh -c").arg("ibv_devinfo && ibv_devinfo");
    assert_says(&script.options("--fault loss=1%").succeed(), &["--seed"]);
}

fn each_fault_has_its_effect_and_rc_recovers(layout: Layout) {
    let bed = Testbed::new(layout);
    for (fault, effect) in [
        ("loss", "out_of_sequence"),
        ("reorder", "out_of_sequence"),
        ("duplicate", "duplicate_requests"),
        ("corrupt", "bad_icrc"),
    ] {
        let [client, server] = transfer(&bed, &format!("--fault {fault}=3% --seed 7"), 0);
        bed.assert_link_used(&client);
        assert!(client.counters()["injected_faults"] >= 5, "{fault}");
        assert!(server.counters()[effect] >= 5, "{fault}");
        assert_eq!(server.counters()["bad_icrc"] != 0, fault == "corrupt");
    }
}

fn datagrams_are_lost_for_good(layout: Layout) {
    let bed = Testbed::new(layout);
    let mut client = Puppet::start(&bed.client, "--fault loss=0.3 --seed 5").with_qp("type=ud");
    let mut server = Puppet::start(&bed.server, "").with_qp("type=ud");
    client.connect(&server, "");
    server.connect(&client, "");
    server.run("recv count=100");
    client.complete(&format!("ah {0}; send {0} count=100", server.name()), &[SUCCESS; 100]);
    let lost = client.finish().counters()["injected_faults"];
    assert!((20..=40).contains(&lost), "{lost}");
    stat::await_counter(&bed.server, &mut server, "received_packets", 100 - lost);
    assert_eq!(server.finish().counters()["received_packets"], 100 - lost);
}

fn a_delay_holds_packets_back(layout: Layout) {
    let [mut client, server] = Puppet::connected(&Testbed::new(layout), "--fault delay=100ms --seed 1", "rc");
    let start = Instant::now();
    client.complete(&format!("write {}", server.region), &[SUCCESS]);
    assert!(start.elapsed() >= Duration::from_millis(200), "the request and its ACK are both delayed");
}

fn the_nth_call_fails_and_has_no_effect(layout: Layout) {
    let bed = Testbed::new(layout);
    let [mut client, mut server] = Puppet::connected(&bed, "--fail post_send@3=ENOMEM --fail reg_mr@2=EFAULT", "rc");
    server.run("recv count=4");
    client.run("send count=2");
    client.fail("send", "ENOMEM");
    client.complete("send", &[SUCCESS; 3]);
    assert_eq!(stat::process(&bed.server, &server)["qps"][0]["posted_receives"], 1);
    assert_says(&client.finish(), &["call 3 of ibv_post_send", "--fail"]);
    server.fail("reg", "EFAULT");
    server.run("reg");
}

#[test]
fn every_verb_can_fail() {
    let bed = Testbed::new(Layout::Ring);
    bed.client.compile(&CProgram::new("tests/c/debug/every_verb.c"));
    let refusal = bed.client.run("true").options("--fail nothing@1=EIO").finish().stderr;
    let verbs: BTreeSet<_> = refusal.split_once("one of ").unwrap().1.trim().split(", ").collect();
    assert_mentions(&refusal, &["open_device", "post_send"]);

    let rules: Vec<_> = verbs.iter().map(|verb| format!("{verb}@1=ENOSPC")).collect();
    let output = bed.client.run("every_verb").options(&format!("--fail {}", rules.join(","))).succeed().stdout;
    let mut failures: Vec<_> = output.lines().collect();
    failures.sort();
    assert_eq!(failures, verbs.iter().map(|verb| format!("{verb}=ENOSPC")).collect::<Vec<_>>());
}

on_both_links!(each_fault_has_its_effect_and_rc_recovers, datagrams_are_lost_for_good, a_delay_holds_packets_back);
on_both_links!(the_nth_call_fails_and_has_no_effect);
