//! Who can reach a process, and what another user can do to it.

use std::collections::BTreeSet;
use std::time::Duration;

use softverbs_tests::{CProgram, Host, Layout, NETDEV, Program, Running, Signal, repository};
use softverbs_wire::{Header, Opcode, Psn, QKey, Qpn};

use crate::node::{Node, PORT, connected, testbed};
use crate::packets::Batch;

/// The one that tests/c/ud_sink.c has.
const SINKS_QKEY: QKey = QKey(0x1122_3344);

fn intruder(stranger: &Host, act: &str) -> Program {
    stranger.plain("").arg(stranger.install(repository().join("tests/python/intruder.py"))).arg(act)
}

/// A listener and a UD QP, which have the same options.
struct Target {
    port: u16,
    listener: Running,
    sink: Running,
    qpn: Qpn,
}

impl Target {
    fn start(host: &Host, options: &str, port: u16) -> Target {
        let [mut listener, mut sink] =
            [&format!("cm serve :: {port}"), "ud_sink"].map(|command| host.run(command).options(options).spawn());
        listener.await_cm_listener();
        sink.await_output("qpn ");
        let qpn = Qpn::new(sink.output().split_whitespace().nth(1).unwrap().parse().unwrap());
        Target { port, listener, sink, qpn }
    }

    /// The numbers of the senders whose requests, and whose datagrams, have arrived.
    fn senders(&self) -> [BTreeSet<u16>; 2] {
        let number = |line: &str| line.rsplit(' ').next()?.parse().ok().filter(|&number| number < 10);
        let numbers = |program: &Running| {
            program.output().lines().filter(|line| line.starts_with("from ")).filter_map(number).collect()
        };
        [numbers(&self.listener), numbers(&self.sink)]
    }
}

/// The table in docs/reliability.md, a row for each set of options.
#[test]
fn who_can_reach_a_process() {
    const VIA_LOOPBACK: u16 = 0;
    const VIA_OWN_ADDRESS: u16 = 1;
    const FROM_NETDEV: u16 = 2;
    const FROM_ELSEWHERE: u16 = 3;
    let netdev = format!("--netdev {NETDEV}");
    // The senders whose requests arrive, and those whose other packets do.
    let rows: [(&str, [&[u16]; 2]); 5] = [
        ("", [&[], &[]]),
        ("--fabric private", [&[], &[]]),
        ("--link udp", [&[VIA_LOOPBACK], &[VIA_LOOPBACK, VIA_OWN_ADDRESS]]),
        (&netdev, [&[VIA_OWN_ADDRESS, FROM_NETDEV]; 2]),
        (
            &format!("{netdev} --link udp"),
            [&[VIA_OWN_ADDRESS, FROM_NETDEV], &[VIA_LOOPBACK, VIA_OWN_ADDRESS, FROM_NETDEV]],
        ),
    ];

    let bed = testbed(Layout::Veth);
    let (host, remote) = (bed.server.without_link_options(), &bed.client);
    let Some(stranger) = host.stranger() else { return };
    host.compile(&CProgram::new("tests/c/ud_sink.c"));
    let remote_pid = remote.proc().file_name().unwrap().display().to_string();
    host.admin(&format!("ip link add veth1 type veth peer name veth1 netns {remote_pid}")).succeed();
    for (end, number) in [(&host, 1), (remote, 2)] {
        end.admin("sh -ec")
            .arg(format!("ip address add 10.78.0.{number}/24 dev veth1; ip link set veth1 up"))
            .succeed();
    }
    let mut targets: Vec<_> =
        rows.iter().zip(PORT..).map(|((options, _), port)| Target::start(&host, options, port)).collect();

    // Anybody's UDP packets.
    for (number, sender, source, destination) in [
        (FROM_ELSEWHERE, remote, "10.78.0.2", "10.78.0.1"),
        (VIA_LOOPBACK, &stranger, "127.0.0.1", "127.0.0.1"),
        (VIA_OWN_ADDRESS, &stranger, "10.77.0.1", "10.77.0.1"),
        (FROM_NETDEV, remote, "10.77.0.2", "10.77.0.1"),
    ] {
        let mut batch = Batch::new(source, destination);
        for target in &targets {
            let mut header = Header::new(Opcode::UD_SEND, target.qpn, Psn::default());
            header.deth.qkey = SINKS_QKEY;
            batch.add_packet(header, format!("from {number}").as_bytes());
            batch.add_request(target.port, number);
        }
        let before = host.service_figure("qp1_packets");
        batch.sender(sender, 1).succeed();
        let has_arrived = || host.service_figure("qp1_packets") >= before + rows.len() as u64;
        targets[0].listener.await_until("the requests", |_| has_arrived());
    }

    // Programs under softverbs on this host. A listener sees their requests after the ones above.
    for (target, (options, _)) in targets.iter().zip(rows) {
        let connects = |user: &Host, options| {
            let dial = user.run(&format!("cm dial {} {}", host.address(), target.port)).options(options);
            dial.succeed().stdout.starts_with("ESTABLISHED")
        };
        let fabrics = ["", "--fabric private", "--fabric other"];
        let own_fabric = if options.contains("--fabric") { options } else { "" };
        assert_eq!(
            fabrics.map(|fabric| connects(&host, fabric)),
            fabrics.map(|fabric| fabric == own_fabric),
            "{options}"
        );
        assert!(!connects(&stranger, own_fabric), "{options}");
    }

    for (mut target, (options, senders)) in targets.into_iter().zip(rows) {
        target.sink.await_until("its datagrams", |sink| sink.output().matches("from ").count() >= senders[1].len());
        assert_eq!(target.senders(), senders.map(|numbers| numbers.iter().copied().collect()), "{options}");
    }
}

#[test]
fn another_user_cannot_send_to_a_qp_or_see_it_or_make_it_fail() {
    let bed = testbed(Layout::Ring);
    let Some(stranger) = bed.server.stranger() else { return };
    // The two exchange their QP numbers over TCP, so the stranger knows all that a peer would.
    let mut server = bed.server.run("ibv_rc_pingpong -g 0 -e").spawn();
    server.await_tcp_port(18515);
    let client = stranger.run("ibv_rc_pingpong -g 0 -e 127.0.0.1").finish();
    assert!(client.explanations().concat().contains("no process of this user"), "{}", client.stderr);
    assert_eq!(bed.server.stat()["processes"][0]["counters"]["received_packets"], 0);

    assert_eq!(stranger.stat()["processes"], serde_json::json!([]));
    assert!(!stranger.softverbs(&format!("inject port-down --pid {}", server.pid())).finish().status.success());
    assert_eq!(intruder(&stranger, "visit").succeed().stdout, "0\n");
    assert_eq!(bed.server.stat()["processes"][0]["port"], "ACTIVE");
}

#[test]
fn another_user_cannot_pose_as_the_service_or_take_its_names() {
    let bed = testbed(Layout::Ring);
    let Some(stranger) = bed.server.stranger() else { return };
    let mut impostor = intruder(&stranger, "pose").spawn();
    impostor.await_output("holding");
    let _server = Node::listening(&bed.server, PORT);
    let mut client = Node::connected(&bed.client, &bed.server.address());
    bed.server.kill_service();
    client.connect(&bed.server.address());
    assert_eq!(impostor.succeed().stdout.lines().count(), 1, "it was told something");
    // The service is still found now that lower names are free.
    Node::connected(&bed.client, &bed.server.address());
}

#[test]
fn another_user_cannot_hide_the_service_behind_a_full_backlog() {
    let (bed, _server, _client) = connected(Layout::Ring);
    let Some(stranger) = bed.server.stranger() else { return };
    let service = bed.server.service();
    service.signal(Signal::STOP);
    intruder(&stranger, "crowd").succeed();
    let mut newcomer = Node::start(&bed.client);
    newcomer.run("status");
    newcomer.tell(&format!("dial {} {PORT}", bed.server.address()));
    // Time enough to start a second service, in which nobody listens.
    std::thread::sleep(Duration::from_millis(300));
    service.signal(Signal::CONT);
    newcomer.assert_undisturbed();
}

#[test]
fn port_4791_is_one_users_and_the_others_do_without() {
    let (bed, _server, mut client) = connected(Layout::LocalUdp);
    let Some(stranger) = bed.server.stranger() else { return };
    assert_eq!(intruder(&stranger, "share").succeed().stdout, "0\n");
    let refused = stranger.run("ibv_devinfo").finish();
    assert!(refused.explanations().concat().contains("UDP port 4791"), "{}", refused.stderr);

    let stranger = stranger.without_link_options();
    let _on_the_same_port = Node::listening(&stranger, PORT);
    Node::connected(&stranger, "127.0.0.1");
    client.assert_undisturbed();
}
