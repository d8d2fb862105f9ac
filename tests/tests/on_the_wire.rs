//! Our packets as other people's tools see them in a capture.

use std::collections::BTreeSet;

use softverbs_tests::driver::{self, Outcome, QpType, Session};
use softverbs_tests::{Layout, NETDEV, Signal, Testbed, repository};

const CAPTURE: &str = "wire.pcap";
const CNP: &str = "129";

/// Two hosts whose link carries separate packets, as a cable does.
fn cable() -> Testbed {
    let bed = Testbed::new(Layout::Veth);
    bed.server.disable_offloads();
    bed.client.disable_offloads();
    bed
}

/// Records the client's interface during `traffic`, until it has seen as many packets as both ends sent.
fn capture(bed: &Testbed, traffic: impl FnOnce() -> Vec<Outcome>) -> usize {
    let options = "-Z root -n -q -l -U --immediate-mode --print -s 4300 -B 32768";
    let mut tcpdump = bed.client.admin(&format!("tcpdump {options} -i {NETDEV} -w {CAPTURE} udp port 4791")).spawn();
    tcpdump.await_output("listening on");
    let ends = traffic().into_iter().flat_map(|outcome| [outcome.initiator, outcome.target]);
    let sent = ends.map(|end| end.counters()["udp_sent_packets"] as usize).sum();
    tcpdump.await_until("every packet", |tcpdump| tcpdump.output().matches("UDP, length").count() >= sent);
    tcpdump.signal(Signal::INT);
    tcpdump.succeed();
    sent
}

/// The distinct values that tshark finds in `fields`, joined by spaces, among the packets that pass `filter`.
fn dissect(bed: &Testbed, filter: &str, fields: &[&str]) -> BTreeSet<String> {
    // Its guesses at these protocols call any short payload malformed.
    let guesses = "--disable-protocol rpcordma --disable-protocol infiniband.eoib";
    let tshark = bed.client.plain(&format!("tshark -n {guesses} -r {CAPTURE} -T fields -E separator=/s"));
    let tshark = tshark.args(["-Y", filter]).args(fields.iter().flat_map(|field| ["-e", field]));
    tshark.succeed().stdout.lines().map(|line| line.trim().to_owned()).collect()
}

fn set<const N: usize>(values: [&str; N]) -> BTreeSet<String> {
    values.map(String::from).into()
}

#[test]
fn scapy_verifies_and_tshark_dissects_every_opcode() {
    let bed = cable();
    let mut cases = [QpType::Rc, QpType::Uc, QpType::Ud].map(|qp_type| driver::around_mtu(qp_type, 256)).concat();
    cases.extend(driver::cases("qp=rc", &["compare-swap", "fetch-add"], &["count=2"]));
    let sent = capture(&bed, || vec![Session::new(&bed).run(&cases), Session::new(&bed).over_ipv6().run(&cases)]);

    let script = bed.client.install(repository().join("tests/python/check_icrc.py"));
    assert_eq!(bed.client.plain("").arg(script).arg(CAPTURE).succeed().stdout.trim(), sent.to_string());

    let opcodes = (0x00..=0x14).chain(0x16..=0x17).chain(0x20..=0x2b).chain(0x64..=0x65);
    let expected: BTreeSet<_> = opcodes.flat_map(|code| [4, 6].map(|ip| format!("{ip} {code} 65535 1"))).collect();
    let fields = ["ip.version", "infiniband.bth.opcode", "infiniband.bth.p_key", "infiniband.bth.m"];
    assert_eq!(dissect(&bed, "!_ws.malformed", &fields), expected);
    assert_eq!(dissect(&bed, "_ws.malformed || !infiniband || ip.flags.df == 0", &["frame.number"]), set([]));

    let decoded = bed.client.softverbs("decode").arg(CAPTURE).succeed().stdout;
    assert_eq!(decoded.matches("ICRC ok\n").count(), sent);
}

#[test]
fn packets_carry_the_traffic_class_and_hop_limit_of_their_address() {
    let bed = cable();
    let mut cases = driver::cases("tclass=0x6a,hops=9,size=3000", &["send", "read"], &["qp=rc"]);
    cases.extend(driver::cases("tclass=0x6a,hops=9,size=100", &["send"], &["qp=uc", "qp=ud"]));
    capture(&bed, || vec![Session::new(&bed).run(&cases), Session::new(&bed).over_ipv6().run(&cases)]);
    assert_eq!(
        dissect(&bed, "ip", &["ip.src", "ip.dsfield.dscp", "ip.dsfield.ecn", "ip.ttl"]),
        set(["10.77.0.1 26 2 9", "10.77.0.2 26 2 9"])
    );
    let fields = ["ipv6.src", "ipv6.tclass.dscp", "ipv6.tclass.ecn", "ipv6.hlim"];
    assert_eq!(dissect(&bed, "ipv6", &fields), set(["fd77::1 26 2 9", "fd77::2 26 2 9"]));
}

#[test]
fn packets_marked_as_congested_arrive_and_are_answered_with_cnps() {
    let bed = cable();
    // They set out marked, because Linux does not let an ordinary user's firewall change packets.
    let marked = driver::cases("tclass=3", &["send", "write"], &["size=20000,count=5"]);
    capture(&bed, || {
        let outcomes = vec![Session::new(&bed).run(&marked), Session::new(&bed).over_ipv6().run(&marked)];
        assert!(outcomes.iter().all(|outcome| outcome.initiator.counters()["cnp_received"] > 0));
        outcomes
    });
    let notices = dissect(
        &bed,
        &format!("infiniband.bth.opcode == {CNP} && (ip.src == 10.77.0.1 || ipv6.src == fd77::1)"),
        &["ip.src", "ipv6.src", "udp.length"],
    );
    assert_eq!(notices, set(["10.77.0.1  40", "fd77::1 40"]));
}

/// Short messages follow long ones through the same buffers, so a byte that was not written would hold old data.
#[test]
fn padding_and_reserved_fields_carry_no_stale_bytes() {
    let mut cases = driver::cases("size=4096,count=20", &["send", "read"], &["qp=rc"]);
    cases.extend([QpType::Rc, QpType::Uc, QpType::Ud].map(|qp_type| driver::around_mtu(qp_type, 256)).concat());
    cases.extend(driver::cases("qp=rc", &["compare-swap", "fetch-add"], &["count=2"]));
    let assert_checked = |bed: &Testbed, fields: &str| {
        let script = bed.client.install(repository().join("tests/python/check_unused.py"));
        let checked = bed.client.plain("").arg(script).arg(CAPTURE).succeed().stdout;
        assert!(fields.split(' ').all(|field| checked.contains(field)), "{checked}");
    };
    let data_fields = "BTH AETH DETH compare padding1 padding2 padding3";

    let bed = cable();
    capture(&bed, || {
        let mut server = bed.server.run("rping -s -C 1").spawn();
        server.await_cm_listener();
        let client = |port| bed.client.run(&format!("rping -c -C 1 -p {port} -a")).arg(bed.server.address());
        assert!(!client(1).finish().status.success());
        let ping = Outcome { initiator: client(7174).succeed(), target: server.succeed() };
        vec![ping, Session::new(&bed).run(&cases)]
    });
    assert_checked(&bed, &format!("{data_fields} MAD REQ REJ REP RTU DREQ DREP"));

    let bed = Testbed::new(Layout::Ring);
    Session::new(&bed).with(|program| program.options(&format!("--pcap {CAPTURE}"))).run(&cases);
    assert_checked(&bed, data_fields);
}
