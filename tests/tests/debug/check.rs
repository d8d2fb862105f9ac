//! `--check`.

use softverbs_tests::{Finished, Layout, Testbed};

use crate::puppet::status::*;
use crate::puppet::{Puppet, field};
use crate::{assert_mentions, assert_silent, on_both_links};

const CHECK_FAILED: i32 = 3;

pub fn findings(program: &Finished) -> Vec<&str> {
    let is_finding = |line: &&str| line.starts_with("softverbs: check:") && !line.contains("not a failure");
    program.explanations().into_iter().filter(is_finding).collect()
}

#[track_caller]
fn assert_finds(puppet: Puppet, parts: &[&str]) {
    let finished = puppet.program.finish();
    let [finding] = findings(&finished)[..] else { panic!("{:#?}", finished.explanations()) };
    println!("{finding}");
    assert_mentions(finding, parts);
    assert_eq!(finished.status.code(), Some(CHECK_FAILED));
}

/// Has a client do `mistake` to a server with receives, without `--check` and with it.
#[track_caller]
fn assert_found_only_by_check(layout: Layout, setup: &str, mistake: &str, parts: &[&str]) {
    let bed = Testbed::new(layout);
    let [unchecked, checked] = ["", "--check"].map(|options| {
        let mut server = Puppet::start(&bed.server, "").with_qp("");
        let mut client = Puppet::start(&bed.client, options);
        client.run(&format!("cq {setup}"));
        client.create_qp(setup);
        client.connect(&server, "");
        server.connect(&client, "");
        server.run("recv count=16");
        client.run(mistake);
        client
    });
    assert_silent(&unchecked.finish());
    assert_finds(checked, parts);
}

fn send_buffer_changed(layout: Layout) {
    assert_found_only_by_check(layout, "", "send; scribble; poll", &["wr_id 1", "changed before its completion"]);
    assert_found_only_by_check(
        layout,
        "",
        "send signalled=0; scribble; send offset=200; poll",
        &["wr_id 1", "changed"],
    );
}

fn region_deregistered(layout: Layout) {
    assert_found_only_by_check(layout, "", "arm; send; cq_event; dereg", &["deregistered", "send request"]);
    assert_found_only_by_check(layout, "", "recv; dereg", &["deregistered", "posted receive"]);
}

fn region_unmapped(layout: Layout) {
    assert_found_only_by_check(layout, "", "arm; send; cq_event; unmap; poll", &["unmapped before its completion"]);

    let bed = Testbed::new(layout);
    let [mut client, mut server] = Puppet::connected(&bed, "--check", "rc");
    server.run("recv; unmap");
    client.complete("send", &[REM_OP_ERR]);
    assert_finds(server, &["unmapped while registered"]);

    let [mut client, server] = Puppet::connected(&bed, "--check", "rc");
    client.complete(&format!("unmap; read {}", server.region), &[LOC_PROT_ERR]);
    assert_finds(client, &["unmapped while registered"]);
}

fn no_signalled_request(layout: Layout) {
    assert_found_only_by_check(
        layout,
        "max_send_wr=4",
        "send signalled=0 count=4",
        &["all 4 slots", "IBV_SEND_SIGNALED"],
    );
}

fn cq_too_small(layout: Layout) {
    assert_found_only_by_check(layout, "cqe=4", "recv count=3; send count=2; poll count=2", &["for 4 entries has 5"]);
}

fn unacknowledged_completion_event(layout: Layout) {
    assert_found_only_by_check(layout, "", "arm; send; cq_event ack=0; poll", &["ends with 1", "ibv_ack_cq_events"]);

    let bed = Testbed::new(layout);
    let [checked, mut unchecked] = ["--check", ""].map(|options| {
        let mut puppet = Puppet::start(&bed.client, options).with_qp("");
        puppet.run(&format!("rtr {}; rts; arm; write {}; cq_event ack=0; destroy_qp", puppet.name(), puppet.region));
        puppet.program.write("destroy_cq\n");
        puppet
    });
    // Without the option it hangs, as on any device, and says why.
    unchecked.program.await_output("ibv_ack_cq_events");
    assert_finds(checked, &["ibv_destroy_cq", "1 unacknowledged"]);
    assert!(!unchecked.program.has_ended());
}

#[test]
fn unacknowledged_async_event() {
    let bed = Testbed::new(Layout::Ring);
    let mut puppet = Puppet::start(&bed.client, "--check").with_qp("");
    bed.client.softverbs("inject qp-error").succeed();
    puppet.run("event ack=0");
    puppet.program.write("destroy_qp\n");
    assert_finds(puppet, &["ibv_destroy_qp", "ibv_ack_async_event"]);
}

fn address_handle_that_roce_refuses(layout: Layout) {
    let bed = Testbed::new(layout);
    for (arguments, part) in [("gid=::1 is_global=0", "is_global = 0"), ("gid=::1", "mix IPv4 and IPv6")] {
        let mut puppet = Puppet::start(&bed.client, "--check").with_qp("type=ud");
        puppet.run(&format!("ah {arguments}"));
        assert_finds(puppet, &["address handle", part]);
    }
}

fn correct_use_passes_and_leftovers_are_listed(layout: Layout) {
    let [mut client, mut server] = Puppet::connected(&Testbed::new(layout), "--check", "rc");
    // More than the CQs hold, in all.
    for _ in 0..3 {
        server.run("recv count=100");
        client.run(
            "send signalled=0 count=9; send count=90; poll count=90; scribble; send inline=1 len=8; scribble; poll",
        );
        server.expect(&[SUCCESS; 100]);
    }
    client.run("recv; destroy_qp; dereg");
    let finished = client.finish();
    assert_eq!(finished.explanations().len(), 1);
    assert_mentions(&finished.stderr, &["still alive at exit (not a failure): 1 pd, 1 comp_channel, 1 cq\n"]);
    assert_eq!(findings(&server.finish()), [""; 0]);
}

#[test]
fn a_finding_is_not_quiet_and_keeps_the_programs_own_failure() {
    let mut puppet = Puppet::start(&Testbed::new(Layout::Ring).client, "--check --quiet").with_qp("");
    let key = field(&puppet.region, "rkey").to_owned();
    puppet.run("recv; dereg");
    puppet.program.write("exit status=7\n");
    let finished = puppet.program.finish();
    assert_mentions(findings(&finished)[0], &[&key]);
    assert_eq!(finished.status.code(), Some(7));
}

on_both_links!(send_buffer_changed, region_deregistered, region_unmapped, no_signalled_request, cq_too_small);
on_both_links!(unacknowledged_completion_event, address_handle_that_roce_refuses);
on_both_links!(correct_use_passes_and_leftovers_are_listed);
