//! `softverbs inject`.

use softverbs_tests::{Host, Layout, Testbed};

use crate::puppet::status::*;
use crate::puppet::{IMPATIENT, Puppet};
use crate::{assert_mentions, assert_says, on_both_links, stat};

const QP_FATAL: &str = "local work queue catastrophic error";

fn inject(host: &Host, event: &str, puppet: &Puppet) -> String {
    host.softverbs(&format!("inject {event} --pid {}", puppet.program.pid())).succeed().stdout
}

fn traffic_resumes_when_the_port_comes_back(layout: Layout) {
    let bed = Testbed::new(layout);
    let [mut client, mut server] = Puppet::connected(&bed, "", "rc");
    assert_mentions(&inject(&bed.server, "port-down", &server), &["(puppet): the port is down"]);
    assert_eq!(server.run("recv; event; port"), "port error down");
    client.run("send");
    stat::await_counter(&bed.server, &mut server, "port_down", 1);

    inject(&bed.server, "PORT_UP", &server);
    assert_eq!(server.run("event; port"), "port active active");
    client.expect(&[SUCCESS]);
    server.expect(&[SUCCESS]);
}

fn a_port_that_stays_down_ends_the_connection(layout: Layout) {
    let bed = Testbed::new(layout);
    for (side, whose) in [(0, "the port was taken down"), (1, "its port was taken down")] {
        let [mut client, mut server] = Puppet::pair(&bed, "", "rc");
        client.connect(&server, IMPATIENT);
        server.connect(&client, "");
        inject(&bed.client, "port-down", [&client, &server][side]);
        client.complete(&format!("write {}", server.region), &[RETRY_EXC_ERR]);
        assert_says(&client.finish(), &[whose, "softverbs inject"]);
    }
}

fn a_qp_error_flushes_that_qp_alone(layout: Layout) {
    let bed = Testbed::new(layout);
    let [mut client, mut server] = Puppet::connected(&bed, "", "rc");
    server.create_qp("");
    server.run("recv count=2");
    let said = bed.server.softverbs(&format!("inject qp-error --qpn {}", server.qpn)).succeed().stdout;
    assert_eq!(said, format!("pid {} (puppet): 1 QP moved to ERROR\n", server.program.pid()));
    assert_eq!(server.run("event"), QP_FATAL);
    server.expect(&[WR_FLUSH_ERR; 2]);
    client.complete(&format!("write {}", server.region), &[SUCCESS]);
    assert_says(&server.finish(), &["softverbs inject", "QP error"]);
}

fn a_cq_overrun_takes_its_qps_along(layout: Layout) {
    let bed = Testbed::new(layout);
    let [_client, mut server] = Puppet::connected(&bed, "", "rc");
    assert_mentions(&inject(&bed.server, "cq-overrun", &server), &["1 CQ overran"]);
    assert_eq!([server.run("event"), server.run("event")], ["CQ error", QP_FATAL]);
    assert_eq!(stat::process(&bed.server, &server)["qps"][0]["state"], "ERROR");
    server.run("destroy_qp; destroy_cq");
}

fn after_a_fatal_error_a_program_can_only_clean_up(layout: Layout) {
    let bed = Testbed::new(layout);
    let [mut client, mut server] = Puppet::pair(&bed, "", "rc");
    client.connect(&server, IMPATIENT);
    server.connect(&client, "");
    server.run("recv");
    inject(&bed.server, "device-fatal", &server);
    assert_eq!(server.run("event"), "local catastrophic error");
    server.expect(&[WR_FLUSH_ERR]);
    server.fail("reg", "EIO");
    client.complete("send", &[RETRY_EXC_ERR]);
    assert_says(&client.finish(), &["it is in ERROR", "fatal error of the device"]);
    server.run("destroy_qp; destroy_cq; close");
}

#[test]
fn it_hits_one_fabric() {
    let bed = Testbed::new(Layout::Ring);
    let mut puppets = ["", "", "--fabric a", "--fabric b"].map(|options| Puppet::start(&bed.client, options));
    let mut ports = || puppets.each_mut().map(|puppet| puppet.run("port"));
    bed.client.softverbs("inject port-down").succeed();
    assert_eq!(ports(), ["down", "down", "active", "active"]);
    bed.client.softverbs("inject port-down --fabric a").succeed();
    assert_eq!(ports(), ["down", "down", "down", "active"]);
    bed.client.softverbs("inject port-up").env("SOFTVERBS_FABRIC", "a").succeed();
    assert_eq!(ports(), ["down", "down", "active", "active"]);
}

#[test]
fn nothing_to_hit_is_an_error() {
    let bed = Testbed::new(Layout::Ring);
    let refused = |arguments: &str, parts: &[&str]| {
        let finished = bed.client.softverbs(&format!("inject {arguments}")).finish();
        assert!(!finished.status.success(), "{arguments}");
        assert_mentions(&(finished.stdout + &finished.stderr), parts);
    };
    refused("port-down", &["no process has the device open"]);
    let mut puppet = Puppet::start(&bed.client, "--fabric job");
    let pid = puppet.program.pid();
    refused("port-down", &["in the default fabric", &format!("pid {pid} (puppet) in fabric \"job\"")]);
    refused("port-down --fabric other", &["no process has the device open in fabric \"other\""]);
    refused(&format!("port-down --pid {pid},1"), &["no process with pid 1"]);
    refused("qp-error --fabric job", &["no QP to stop"]);
    puppet.create_qp("");
    puppet.run("destroy_qp");
    refused(&format!("port-down --qpn {}", puppet.qpn), &[&format!("there is no QP {}", puppet.qpn)]);
    refused("qp-error --qpn 0x1000000", &["24 bits"]);
    refused("link-down", &["port-down, port-up, qp-error, cq-overrun, device-fatal"]);
    assert_eq!(puppet.run("port"), "active");
}

on_both_links!(traffic_resumes_when_the_port_comes_back, a_port_that_stays_down_ends_the_connection);
on_both_links!(a_qp_error_flushes_that_qp_alone, a_cq_overrun_takes_its_qps_along);
on_both_links!(after_a_fatal_error_a_program_can_only_clean_up);
