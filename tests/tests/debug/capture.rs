//! `--pcap`.

use std::fs;

use softverbs_tests::{Host, Layout, Signal, Testbed, on_every_layout, repository};

use crate::puppet::Puppet;
use crate::puppet::status::*;
use crate::{assert_mentions, on_both_links};

/// Each packet's opcode and PSN as tshark reads them.
fn dissect(host: &Host, file: &str) -> Vec<(u8, u32)> {
    let fields = "-T fields -e infiniband.bth.opcode -e infiniband.bth.psn";
    let output = host.plain(&format!("tshark -n -r {file} {fields}")).succeed().stdout;
    let packets = output.lines().map(|line| line.split_once('\t').expect("tshark sees a BTH"));
    packets.map(|(opcode, psn)| (opcode.parse().unwrap(), psn.parse().unwrap())).collect()
}

/// How many packets there are. `decode` fails on a bad ICRC or a cut record.
fn count_valid(host: &Host, file: &str) -> u64 {
    host.softverbs(&format!("decode {file}")).succeed().stdout.lines().filter(|line| line.contains("psn")).count()
        as u64
}

fn it_is_complete_after_a_crash(layout: Layout) {
    let bed = Testbed::new(layout);
    let mut client = Puppet::start(&bed.client, "--pcap crash.pcap").with_qp("");
    let mut server = Puppet::start(&bed.server, "").with_qp("");
    client.connect(&server, "sq_psn=100");
    server.connect(&client, "rq_psn=100");
    client.complete(&format!("write len=3000 {0}; read {0}", server.region), &[SUCCESS; 2]);
    client.program.signal(Signal::KILL);
    client.program.finish();

    // WRITE first, middle and last, the READ request and its response.
    let packets = dissect(&bed.client, "crash.pcap");
    for packet in [(6, 100), (7, 101), (8, 102), (12, 103), (16, 103)] {
        assert!(packets.contains(&packet), "{packet:?} is not in {packets:?}");
    }
    assert_eq!(count_valid(&bed.client, "crash.pcap"), packets.len() as u64);
    let scapy = bed.client.install(repository().join("tests/python/check_icrc.py"));
    bed.client.plain("").arg(scapy).arg("crash.pcap").succeed();
}

fn processes_share_a_file_in_which_each_packet_appears_once(layout: Layout) {
    let bed = Testbed::new(layout);
    let mut pairs = [(); 2].map(|()| Puppet::connected(&bed, "--pcap shared.pcap", "rc"));
    for [client, server] in &mut pairs {
        client.run(&format!("write len=5000 count=100 {}", server.region));
        server.run(&format!("read len=5000 count=100 {}", client.region));
    }
    pairs.iter_mut().flatten().for_each(|puppet| puppet.expect(&[SUCCESS; 100]));
    let sent: u64 = pairs.into_iter().flatten().map(|puppet| puppet.finish().counters()["sent_packets"]).sum();
    assert!(sent >= 2 * (500 + 600));
    assert_eq!(count_valid(&bed.client, "shared.pcap"), sent);
}

fn it_shows_how_rdma_cm_connects(layout: Layout) {
    let bed = Testbed::new(layout);
    let rping =
        |role| bed.server.run(&format!("rping {role} -a {} -C 1", bed.server.address())).options("--pcap cm.pcap");
    let mut server = rping("-s").spawn();
    server.await_cm_listener();
    rping("-c").succeed();
    server.finish();
    let packets = bed.client.softverbs("decode cm.pcap").succeed().stdout;
    assert_mentions(&packets, &["CM REQ", "CM REP", "CM RTU", "RC_READ_RESPONSE_ONLY"]);
}

#[test]
fn a_file_that_cannot_be_a_capture_is_refused_and_left_alone() {
    let bed = Testbed::new(Layout::Ring);
    bed.client.plain("sh -c").arg("echo precious >notes").succeed();
    for (file, reason) in [("notes", "not a capture"), ("missing/x.pcap", "No such file")] {
        let finished = bed.client.run("ibv_devinfo").options(&format!("--pcap {file}")).finish();
        assert!(!finished.status.success());
        assert_mentions(&finished.stderr, &["--pcap", file, reason]);
    }
    assert_eq!(fs::read_to_string(bed.client.home().join("notes")).unwrap(), "precious\n");
}

on_both_links!(it_is_complete_after_a_crash, it_shows_how_rdma_cm_connects);
on_every_layout!(processes_share_a_file_in_which_each_packet_appears_once);
