//! What is said on stderr when a program makes a mistake.

use softverbs_tests::{Layout, Signal, Testbed, on_every_layout};

use crate::puppet::status::*;
use crate::puppet::{IMPATIENT, Puppet, field};
use crate::{assert_mentions, assert_says, assert_silent, on_both_links, stat};

#[test]
fn a_refused_create_names_the_field_its_value_and_the_limit() {
    let bed = Testbed::new(Layout::Ring);
    for (command, parts) in [
        ("qp max_send_wr=2000000", ["ibv_create_qp", "cap.max_send_wr is 2000000", "max_qp_wr is 1048576"]),
        ("qp max_send_sge=33", ["ibv_create_qp", "cap.max_send_sge is 33", "max_sge is 32"]),
        ("cq cqe=301", ["ibv_create_cq", "cqe is 301", "max_cqe is 300"]),
        ("srq max_wr=11", ["ibv_create_srq", "max_wr is 11", "max_srq_wr is 10"]),
    ] {
        let mut puppet = Puppet::start(&bed.client, "--limit max_cqe=300,max_srq_wr=10");
        puppet.fail(command, "EINVAL");
        assert_says(&puppet.finish(), &parts);
    }
}

#[test]
fn a_held_explanation_comes_while_the_program_waits_and_only_once() {
    let mut puppet = Puppet::start(&Testbed::new(Layout::Ring).client, "");
    puppet.fail("qp max_send_sge=40", "EINVAL");
    puppet.program.await_output("cap.max_send_sge is 40");
    puppet.fail("qp max_send_sge=50", "EINVAL");
    assert_says(&puppet.finish(), &["cap.max_send_sge is 40"]);
}

#[test]
fn probing_for_a_limit_is_not_explained() {
    let bed = Testbed::new(Layout::Ring);
    let mut puppet = Puppet::start(&bed.client, "");
    let replies = puppet.replies("qp max_inline_data=4096; qp max_inline_data=512; qp max_inline_data=1024");
    assert_eq!(replies.iter().map(|reply| reply == "EINVAL").collect::<Vec<_>>(), [true, false, true]);
    let finished = puppet.finish();
    assert_silent(&finished);
    assert_eq!(finished.counters()["refused_verbs"], 2);
}

#[test]
fn tearing_down_in_the_wrong_order_is_explained_only_under_check() {
    let bed = Testbed::new(Layout::Ring);
    let [plain, checked] = ["", "--check"].map(|options| {
        let mut puppet = Puppet::start(&bed.client, options).with_qp("");
        puppet.fail("destroy_cq", "EBUSY");
        puppet.finish()
    });
    assert_silent(&plain);
    assert_mentions(&checked.stderr, &["ibv_destroy_cq failed", "still used"]);
}

#[test]
fn quiet_says_nothing() {
    let bed = Testbed::new(Layout::Ring);
    let [mut client, server] = Puppet::connected(&bed, "--quiet", "rc");
    client.fail("srq max_wr=0", "EINVAL");
    client.complete("write rkey=1", &[REM_ACCESS_ERR]);
    assert_silent(&client.finish());
    assert_silent(&server.finish());
}

#[test]
fn a_refused_modify_names_the_transition_and_the_bits_or_the_value() {
    const IBV_QP_QKEY: u32 = 1 << 6;
    const IBV_QP_RQ_PSN: u32 = 1 << 12;
    let bed = Testbed::new(Layout::Ring);
    for (command, parts) in [
        (format!("rtr toggle={IBV_QP_RQ_PSN}"), &["INIT to RTR", "needs IBV_QP_RQ_PSN"][..]),
        (format!("rtr toggle={IBV_QP_QKEY}"), &["INIT to RTR", "RC", "not allow IBV_QP_QKEY"]),
        ("rts".into(), &["from INIT to RTS"]),
        ("init port_num=2".into(), &["port_num is 2", "only port is 1"]),
        ("rtr is_global=0".into(), &["is_global is 0", "dgid"]),
        ("rtr sgid_index=60".into(), &["sgid_index is 60", "only 0 to"]),
    ] {
        let mut puppet = Puppet::start(&bed.client, "").with_qp("");
        let command = format!("{command} {}", puppet.name());
        puppet.fail(&command, "EINVAL");
        puppet.fail(&command, "EINVAL");
        assert_says(&puppet.finish(), &[&["ibv_modify_qp"], parts].concat());
    }
}

/// Sends to a peer that will not answer, and checks what is said of it.
#[track_caller]
fn assert_retries_run_out(mut client: Puppet, peer: &str, cause: &[&str]) {
    client.complete("send", &[RETRY_EXC_ERR]);
    let peer = format!("QP {} at {}", field(peer, "qpn"), field(peer, "gid"));
    assert_says(&client.finish(), &[&["IBV_WC_RETRY_EXC_ERR", &peer], cause].concat());
}

fn no_such_qp(layout: Layout) {
    let bed = Testbed::new(layout);
    let [mut client, mut server] = Puppet::pair(&bed, "", "rc");
    client.connect(&server, IMPATIENT);
    server.run("destroy_qp");
    assert_retries_run_out(client, &server.name(), &["no such QP"]);

    let mut client = Puppet::start(&bed.client, "").with_qp("");
    server.qpn = "0x000011".into();
    client.connect(&server, IMPATIENT);
    assert_retries_run_out(client, &server.name(), &["no such QP"]);
}

fn peer_not_yet_in_rtr(layout: Layout) {
    let [mut client, server] = Puppet::pair(&Testbed::new(layout), "", "rc");
    client.connect(&server, IMPATIENT);
    // Only a peer on this host can be asked.
    let cause = if layout == Layout::Veth { "Check that its QP is in RTR" } else { "it is in INIT and not yet in RTR" };
    assert_retries_run_out(client, &server.name(), &[cause]);
}

fn psn_mismatch(layout: Layout) {
    let bed = Testbed::new(layout);
    for (sq_psn, rq_psn) in [("0x000500", "0x000100"), ("0x000100", "0x000500")] {
        let [mut client, mut server] = Puppet::pair(&bed, "", "rc");
        // Long enough for one answer to come on a busy machine.
        client.connect(&server, &format!("sq_psn={sq_psn} timeout=14"));
        server.connect(&client, &format!("rq_psn={rq_psn}"));
        server.run("recv");
        let (theirs, ours) = (format!("rq_psn is {rq_psn}"), format!("sq_psn is {sq_psn}"));
        assert_retries_run_out(client, &server.name(), &["PSN mismatch", &theirs, &ours]);
    }
}

/// The first message looks like a repeat, so it is acknowledged and never delivered.
fn psn_mismatch_that_loses_a_message_silently(layout: Layout) {
    let [mut client, mut server] = Puppet::pair(&Testbed::new(layout), "", "rc");
    client.connect(&server, "sq_psn=7");
    server.connect(&client, "rq_psn=8");
    server.run("recv");
    client.complete("send", &[SUCCESS]);
    assert_says(&server.finish(), &["PSN mismatch", "PSN 0x000007", "rq_psn is 0x000008"]);
}

fn peer_connected_to_another_qp(layout: Layout) {
    let [mut client, mut server] = Puppet::pair(&Testbed::new(layout), "", "rc");
    client.connect(&server, IMPATIENT);
    server.connect(&client, "qpn=0x11");
    server.run("recv");
    assert_retries_run_out(client, &server.name(), &["dest_qp_num is 0x000011"]);
}

fn peer_process_gone(layout: Layout) {
    let [mut client, mut server] = Puppet::pair(&Testbed::new(layout), "", "rc");
    client.connect(&server, IMPATIENT);
    server.connect(&client, "");
    let name = server.name();
    server.program.signal(Signal::KILL);
    server.program.finish();
    assert_retries_run_out(client, &name, &["process", "has gone"]);
}

#[test]
fn netdev_missing() {
    let bed = Testbed::new(Layout::Veth);
    let server = Puppet::start(&bed.server, "").with_qp("");
    let mut client = Puppet::start(&bed.client.without_link_options(), "").with_qp("");
    client.connect(&server, IMPATIENT);
    assert_retries_run_out(client, &server.name(), &["not an address of this host", "--netdev"]);
}

#[test]
fn unusable_gid_index() {
    let bed = Testbed::new(Layout::Veth);
    for source in ["127.0.0.1".into(), bed.client.address6()] {
        let [mut client, server] = Puppet::pair(&bed, "", "rc");
        let index = client.run(&format!("find_gid gid={source}"));
        client.connect(&server, &format!("{index} {IMPATIENT}"));
        assert_retries_run_out(client, &server.name(), &["sgid_index", "cannot reach"]);
    }
}

/// As from a program that prefers any other GID to a private IPv4 address.
#[test]
fn a_peer_on_another_host_gave_its_loopback_gid() {
    let [mut client, mut server] = Puppet::pair(&Testbed::new(Layout::Veth), "", "rc");
    // Both hosts may have given out the same number.
    (server.address, server.qpn) = ("127.0.0.1".into(), "0x000011".into());
    client.connect(&server, IMPATIENT);
    assert_retries_run_out(client, &server.name(), &["no such QP", "loopback GID leads to this host", "index 0"]);
}

fn rnr_retry_exceeded(layout: Layout) {
    let [mut client, mut server] = Puppet::pair(&Testbed::new(layout), "", "rc");
    client.connect(&server, "rnr_retry=1");
    server.connect(&client, "");
    client.complete("send", &[RNR_RETRY_EXC_ERR]);
    assert_says(&client.finish(), &[&format!("to QP {} at {}", server.qpn, server.address), "no receive posted"]);
}

fn endless_rnr_wait(layout: Layout) {
    let [mut client, mut server] = Puppet::connected(&Testbed::new(layout), "", "rc");
    client.run("send");
    client.program.await_output("keeps waiting");
    server.complete("recv", &[SUCCESS]);
    client.expect(&[SUCCESS]);
    assert_says(&client.finish(), &[&format!("QP {} at {} has no receive posted", server.qpn, server.address)]);
}

fn remote_access_errors(layout: Layout) {
    let bed = Testbed::new(layout);
    for (registration, request, reason) in [
        ("len=4096", "write len=200 remote_offset=4000", "outside the registered 4096 bytes at ADDRESS with LOCAL"),
        ("access=3", "read len=200", "needs REMOTE_READ, but the key is for 65536 bytes at ADDRESS with LOCAL_WRITE"),
    ] {
        let [mut client, mut server] = Puppet::connected(&bed, "", "rc");
        let region = server.run(&format!("reg {registration}"));
        client.complete(&format!("{request} {region}"), &[REM_ACCESS_ERR]);
        let (key, reason) = (field(&region, "rkey"), &reason.replace("ADDRESS", field(&region, "address")));
        // Another host's registrations are told only there.
        let known_here = if layout == Layout::Veth { "Check the rkey" } else { reason };
        assert_says(&client.finish(), &["IBV_WC_REM_ACCESS_ERR", "200 bytes", key, known_here]);
        assert_says(&server.finish(), &["200 bytes at", key, reason]);
    }
}

fn local_protection_errors(layout: Layout) {
    let bed = Testbed::new(layout);
    let [mut client, _server] = Puppet::connected(&bed, "", "rc");
    let region = client.run("reg len=64");
    client.complete("send len=65", &[LOC_PROT_ERR]);
    let (key, registered) = (field(&region, "rkey"), format!("64 bytes at {}", field(&region, "address")));
    assert_says(&client.finish(), &["IBV_WC_LOC_PROT_ERR", "65 bytes at", key, &registered]);

    let [mut client, mut server] = Puppet::connected(&bed, "", "rc");
    let region = server.run("reg access=0; recv");
    client.complete("send", &[REM_OP_ERR]);
    server.expect(&[LOC_PROT_ERR]);
    assert_says(&client.finish(), &["IBV_WC_REM_OP_ERR", "receive"]);
    assert_says(&server.finish(), &[field(&region, "rkey"), "needs LOCAL_WRITE"]);
}

fn mtus_differ(layout: Layout) {
    let bed = Testbed::new(layout);
    for (ours, theirs) in [(4096, 1024), (512, 2048)] {
        let [mut client, mut server] = Puppet::pair(&bed, "", "rc");
        client.connect(&server, &format!("mtu={ours}"));
        server.connect(&client, &format!("mtu={theirs}"));
        client.complete(&format!("write len=10000 {}", server.region), &[REM_INV_REQ_ERR]);
        let known_here = match layout {
            Layout::Veth => format!("its path_mtu is {ours} too"),
            _ => format!("path_mtu is {ours} here and {theirs} there"),
        };
        assert_says(&client.finish(), &["IBV_WC_REM_INV_REQ_ERR", &known_here]);
        assert_says(&server.finish(), &[&format!("{ours} bytes"), &format!("path_mtu of {theirs}")]);
    }
}

fn lost_datagrams(layout: Layout) {
    let bed = Testbed::new(layout);
    for (preparation, arguments, parts) in [
        ("rtr gid=::1; recv", "qkey=0x2222", ["Q_Key 0x00002222", "0x00001111"]),
        ("rtr gid=::1", "", ["no receive is posted", "post receives"]),
        ("rtr gid=::1; recv len=100", "len=100", ["receive of 100", "40 more bytes"]),
        ("recv", "", ["in INIT", "move it to RTR"]),
    ] {
        let [mut client, mut server] = Puppet::pair(&bed, "", "ud");
        client.connect(&server, "");
        server.run(preparation);
        client.complete(&format!("ah {0}; send {arguments} {0} count=2", server.name()), &[SUCCESS; 2]);
        stat::await_counter(&bed.server, &mut server, "received_packets", 2);
        let qp = format!("UD QP {}", server.qpn);
        assert_says(&server.finish(), &[&qp, parts[0], parts[1]]);
    }
}

fn a_flood_of_flushes_is_traced_to_its_first_error(layout: Layout) {
    let [mut client, server] = Puppet::connected(&Testbed::new(layout), "", "rc");
    let (good, bad) = (format!("write {}", server.region), "write rkey=0x1234");
    let statuses = [&[SUCCESS, SUCCESS, REM_ACCESS_ERR][..], &[WR_FLUSH_ERR; 50]].concat();
    client.complete(&format!("{good} count=2; {bad}; {good} count=50"), &statuses);
    assert_says(&client.finish(), &["wr_id 3", "0x00001234", "first error", "IBV_WC_WR_FLUSH_ERR"]);
}

#[test]
fn flushes_that_the_program_asked_for_are_not_explained() {
    let mut puppet = Puppet::start(&Testbed::new(Layout::Ring).client, "").with_qp("");
    puppet.complete("recv count=3; error", &[WR_FLUSH_ERR; 3]);
    assert_silent(&puppet.finish());
}

#[test]
fn one_cause_on_many_qps_is_said_once_and_another_cause_again() {
    let mut puppet = Puppet::start(&Testbed::new(Layout::Ring).client, "");
    let too_long = ("send len=70000", LOC_PROT_ERR);
    let qpns = [too_long, too_long, ("send", RNR_RETRY_EXC_ERR)].map(|(request, status)| {
        puppet.create_qp("");
        puppet.complete(&format!("rtr {}; rts rnr_retry=0; {request}", puppet.name()), &[status]);
        puppet.qpn.clone()
    });
    let said = puppet.finish().explanations().join("\n");
    assert_mentions(&said, &[&qpns[0], &qpns[2]]);
    assert!(!said.contains(&qpns[1]), "{said}");
}

fn a_real_overrun_is_explained(layout: Layout) {
    let bed = Testbed::new(layout);
    let [mut client, mut server] = Puppet::pair(&bed, "", "rc");
    server.run("cq cqe=3");
    server.create_qp("");
    client.connect(&server, "");
    server.connect(&client, "");
    server.run("recv count=8");
    client.run("send count=8");
    assert_eq!(server.run("event"), "CQ error");
    assert_says(&server.finish(), &["CQ of 3 entries overran"]);
}

on_both_links!(no_such_qp, peer_connected_to_another_qp, peer_process_gone, endless_rnr_wait);
on_both_links!(local_protection_errors, lost_datagrams, a_real_overrun_is_explained);
on_both_links!(psn_mismatch_that_loses_a_message_silently, a_flood_of_flushes_is_traced_to_its_first_error);
on_every_layout!(peer_not_yet_in_rtr, psn_mismatch, rnr_retry_exceeded, remote_access_errors, mtus_differ);
