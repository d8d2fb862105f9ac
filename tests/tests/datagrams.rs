//! Which packets from the network reach a process.

use softverbs_tests::driver::{self, READY};
use softverbs_tests::{CProgram, Finished, Host, Layout, Running, Testbed, repository};

struct Sink {
    program: Running,
    qpn: String,
}

impl Sink {
    fn start(host: &Host) -> Self {
        host.compile(&CProgram::new("tests/c/ud_sink.c"));
        let mut program = host.run("ud_sink").spawn();
        program.await_output("qpn ");
        let qpn = program.output().split_whitespace().nth(1).unwrap().to_owned();
        Self { program, qpn }
    }

    /// See tests/python/send_datagrams.py for the `kinds`.
    fn send_from(&self, sender: &Host, [source, destination]: [&str; 2], kinds: &[&str]) {
        let script = sender.install(repository().join("tests/python/send_datagrams.py"));
        sender.plain("").arg(script).args([source, destination, &self.qpn]).args(kinds).succeed();
    }

    /// Ends it once it has received `messages`, which must be all that it ever got.
    fn finish(mut self, messages: &[&str]) -> Finished {
        let expected: String = messages.iter().map(|message| format!("{message}\n")).collect();
        self.program.await_output(&expected);
        let finished = self.program.succeed();
        assert_eq!(finished.stdout, format!("qpn {}\n{expected}", self.qpn));
        finished
    }
}

fn bad_packets_are_dropped_and_counted(layout: Layout) {
    let bed = Testbed::new(layout);
    let sink = Sink::start(&bed.server);
    let bad = [
        "wrong-qpn",
        "nobodys-qpn",
        "wrong-qkey",
        "wrong-pkey",
        "wrong-version",
        "cut-header",
        "odd-length",
        "corrupt",
    ];
    let kinds: Vec<_> = bad.iter().flat_map(|&kind| [kind, "good"]).chain(["limited-member"]).collect();
    sink.send_from(&bed.client, [&bed.client.address(), &bed.server.address()], &kinds);

    let counters = sink.finish(&[vec!["good"; bad.len()], vec!["limited-member"]].concat()).counters();
    let drops = ["unknown_qpn", "qkey_viol_cntr", "bad_pkey_cntr", "bad_version", "bad_length", "bad_icrc"];
    assert_eq!(drops.map(|name| counters[name]), [1, 1, 1, 1, 2, 1], "{drops:?}");
}

#[test]
fn bad_packets_from_another_host() {
    bad_packets_are_dropped_and_counted(Layout::Veth);
}

#[test]
fn bad_packets_over_loopback() {
    bad_packets_are_dropped_and_counted(Layout::LocalUdp);
}

#[test]
fn nothing_reaches_a_default_process_even_beside_an_open_neighbour() {
    let bed = Testbed::new(Layout::Veth);
    let closed = Sink::start(&bed.server.without_link_options());
    let open = Sink::start(&bed.server);
    let across = [&bed.client.address()[..], &bed.server.address()];
    closed.send_from(&bed.client, across, &["good", "wrong-qkey", "corrupt", "good"]);
    closed.send_from(&bed.server, ["127.0.0.1"; 2], &["good"]);
    // Once this has arrived, the earlier ones have had their chance.
    open.send_from(&bed.client, across, &["limited-member"]);
    assert_eq!(open.finish(&["limited-member"]).counters()["unknown_qpn"], 0);

    let counters = closed.finish(&[]).counters();
    assert_eq!(["received_packets", "qkey_viol_cntr", "bad_icrc"].map(|name| counters[name]), [0; 3]);
}

#[test]
fn only_packets_on_the_chosen_interface_count() {
    let bed = Testbed::new(Layout::Veth);
    let sink = Sink::start(&bed.server);
    sink.send_from(&bed.server, ["127.0.0.1"; 2], &["good"]);
    sink.send_from(&bed.client, [&bed.client.address(), &bed.server.address()], &["limited-member"]);
    sink.finish(&["limited-member"]);
}

#[test]
fn a_default_process_sends_nothing_to_another_host_and_says_why() {
    let bed = Testbed::new(Layout::Veth);
    bed.server.compile(&driver::program(None));
    let mut target = bed.server.run("driver target").spawn();
    target.await_output(READY);
    let initiator = bed.client.without_link_options().run("driver initiator");
    let initiator = initiator.args([&bed.server.address(), "op=send,timeout=10"]).finish();
    assert!(!initiator.status.success());
    assert!(initiator.explanations().iter().any(|line| line.contains("--netdev")));
    assert_eq!(initiator.counters()["udp_sent_packets"], 0);
    assert_eq!(target.finish().counters()["received_packets"], 0);
}
