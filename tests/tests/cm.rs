//! librdmacm's interface, ports and the lives of processes, through the program in `tests/c/cm` and the examples.

use std::time::Duration;

use softverbs_tests::{CProgram, Host, Layout, Running, Signal, Testbed, footprint, newer_rdma_core, on_every_layout};

const PORT: u16 = 7000;
const LONG: Duration = Duration::from_secs(180);

on_every_layout!(
    the_examples_talk,
    a_port_with_no_listener_is_rejected_and_explained,
    a_killed_process_is_disconnected_and_frees_its_port,
    connections_and_listeners_outlive_the_host_service,
    a_thousand_connections_are_open_at_once,
);

fn testbed(layout: Layout) -> Testbed {
    let bed = Testbed::new(layout);
    bed.server.compile(&CProgram::new("tests/c/cm"));
    bed
}

fn serve(host: &Host, options: &str) -> Running {
    let mut server = host.run(&format!("cm serve :: {PORT}")).options(options).timeout(LONG).spawn();
    server.await_cm_listener();
    server
}

fn dial(bed: &Testbed) -> Running {
    let mut client = bed.client.run(&format!("cm dial {} {PORT}", bed.server.address())).spawn();
    client.await_output("ESTABLISHED");
    ping(&mut client);
    client
}

fn ping(client: &mut Running) {
    let pongs = client.output().matches("pong").count();
    client.write("ping\n");
    client.await_output(&format!("pong {}", pongs + 1));
}

fn await_count(program: &mut Running, text: &str, count: usize) {
    program.await_until(&format!("{count} of {text:?}"), |program| program.output().matches(text).count() >= count);
}

macro_rules! checks {
    ($($name:ident),+) => {
        const CHECKS: &[&str] = &[$(stringify!($name)),+];

        mod check {$(
            #[test]
            fn $name() {
                let bed = super::testbed(super::Layout::Ring);
                bed.server.run("cm").args([stringify!($name), &bed.server.address()]).succeed();
            }
        )+}
    };
}

checks!(
    ports,
    addresses,
    ib_addresses,
    backlog,
    parameters,
    rejection,
    last_message,
    own_qp,
    datagrams,
    multicast,
    channels,
    interruption,
    fork
);

#[test]
fn of_the_calls_on_a_withdrawn_request_only_the_accept_is_explained() {
    let bed = testbed(Layout::Ring);
    let server = bed.server.run("cm withdrawal").arg(bed.server.address()).succeed();
    let over = "the connection is over: it was rejected, abandoned or disconnected";
    assert_eq!(server.explanations(), [format!("softverbs: rdma_accept failed: {over}")]);
}

#[test]
fn the_checks_pass_with_a_newer_librdmacm() {
    let Some(prefix) = newer_rdma_core() else { return };
    let bed = Testbed::new(Layout::Ring);
    bed.server.compile(&CProgram::new("tests/c/cm").rdma_core(&prefix).flag("-DHAVE_USER_EVENTS"));
    for check in CHECKS.iter().chain(&["user_events"]) {
        bed.server.run("cm").args([check, bed.server.address().as_str()]).succeed();
    }
}

fn the_examples_talk(layout: Layout) {
    let bed = Testbed::new(layout);
    for example in ["examples/cm_server.c", "examples/cm_client.c"] {
        bed.server.compile(&CProgram::new(example));
    }
    let mut server = bed.server.run("cm_server 7471").spawn();
    server.await_cm_listener();
    for address in [bed.server.address(), bed.server.address6()] {
        let client = bed.client.run(&format!("cm_client {address} 7471 hello")).succeed();
        assert_eq!((client.stdout.as_str(), client.explanations()), ("HELLO\n", vec![]));
        bed.assert_link_used(&client);
    }
    await_count(&mut server, "received \"hello\"", 2);
}

fn a_port_with_no_listener_is_rejected_and_explained(layout: Layout) {
    let bed = testbed(layout);
    let _on_another_port = serve(&bed.server, "");
    let client = bed.client.run(&format!("cm dial {} 9", bed.server.address())).succeed();
    assert_eq!(client.stdout, "REJECTED 8\n");
    assert!(client.explanations().concat().contains(&format!("nothing listens on {}:9", bed.server.address())));
}

fn a_killed_process_is_disconnected_and_frees_its_port(layout: Layout) {
    let bed = testbed(layout);
    let mut server = serve(&bed.server, "");
    let rival = bed.server.run(&format!("cm serve 0.0.0.0 {PORT}")).finish();
    assert!(rival.stderr.contains(&format!("(errno {})", libc::EADDRINUSE)));
    assert!(rival.explanations().concat().contains(&format!("port {PORT} is in use by process {}", server.pid())));

    let (victim, mut bystander) = (dial(&bed), dial(&bed));
    victim.signal(Signal::KILL);
    server.await_output("DISCONNECTED 0");
    ping(&mut bystander);

    server.signal(Signal::KILL);
    server.finish();
    assert!(bystander.succeed().stdout.ends_with("DISCONNECTED 0\n"));
    let _successor = serve(&bed.server, "");
    dial(&bed).succeed();
}

fn connections_and_listeners_outlive_the_host_service(layout: Layout) {
    let bed = testbed(layout);
    let mut server = serve(&bed.server, "");
    let (mut polite, mut victim) = (dial(&bed), dial(&bed));
    let hosts = if layout == Layout::Veth { &[&bed.server, &bed.client][..] } else { &[&bed.server] };
    for host in hosts {
        host.kill_service();
    }
    ping(&mut polite);
    ping(&mut victim);
    assert!(polite.succeed().stdout.ends_with("DISCONNECTED 0\n"));
    dial(&bed).succeed();
    victim.signal(Signal::KILL);
    await_count(&mut server, "DISCONNECTED 0", 3);
}

fn a_thousand_connections_are_open_at_once(layout: Layout) {
    let bed = testbed(layout);
    let server = serve(&bed.server, "");
    bed.client.run(&format!("cm crowd {} {PORT} 1000", bed.server.address())).timeout(LONG).succeed();
    assert_eq!(server.succeed().stdout.matches("ESTABLISHED 0").count(), 1000);
}

#[test]
fn ten_thousand_connections_leak_nothing() {
    const CYCLES: usize = 10_000;
    let bed = testbed(Layout::Ring);
    let mut server = serve(&bed.server, "");
    // With so few QP numbers, a leaked one soon fails a cycle.
    let cycle = bed.client.run(&format!("cm cycle {} {PORT} {CYCLES}", bed.server.address()));
    let mut client = cycle.options("--limit max_qp=4").timeout(LONG).spawn();
    let pids = [client.pid(), server.pid(), bed.server.service_figure("pid") as u32];
    let [warm, done] = [("warm", CYCLES / 4), ("done", CYCLES)].map(|(stage, cycles)| {
        client.await_output(stage);
        await_count(&mut server, "DISCONNECTED 0", cycles);
        server.await_until("only its own port to be bound", |_| bed.server.service_figure("cm_ports") == 1);
        let footprints = pids.map(footprint);
        client.write("\n");
        footprints
    });
    for ((fds_before, memory_before), (fds, memory)) in warm.into_iter().zip(done) {
        // Less than 70 bytes a cycle. The service may still hold the socket of `stat`.
        assert!(fds <= fds_before + 1 && memory < memory_before + 512, "{warm:?} grew to {done:?}");
    }
    assert!(bed.server.service_figure("cm_connections") <= 2048 + 2);
    client.succeed();
}

#[test]
fn a_listener_without_netdev_is_absent_from_the_network() {
    let bed = testbed(Layout::Veth);
    let closed = bed.server.without_link_options();
    let server = serve(&closed, "");
    let mut open_neighbour = bed.server.run("cm serve :: 9").spawn();
    open_neighbour.await_cm_listener();

    let dial = format!("cm dial {} {PORT}", bed.server.address());
    assert_eq!(bed.client.run(&dial).succeed().stdout, "REJECTED 8\n");
    assert!(bed.server.run(&dial).succeed().stdout.starts_with("ESTABLISHED"), "it is there for its own host");
    assert_eq!(server.succeed().stdout.matches("CONNECT_REQUEST").count(), 1);
}

#[test]
fn an_address_on_another_host_needs_netdev() {
    let bed = testbed(Layout::Veth);
    let client = bed.client.without_link_options().run(&format!("cm dial {} {PORT}", bed.server.address())).finish();
    assert!(client.stderr.contains(&format!("RDMA_CM_EVENT_ADDR_ERROR with status -{}", libc::ENETUNREACH)));
    assert!(client.explanations().concat().contains("--netdev"));
}

#[test]
fn each_fabric_has_its_own_ports() {
    let bed = testbed(Layout::Ring);
    let servers = ["--fabric a", "--fabric b"].map(|fabric| serve(&bed.server, fabric));
    let dial = |options| bed.client.run(&format!("cm dial ::1 {PORT}")).options(options).succeed().stdout;
    assert!(dial("--fabric a").starts_with("ESTABLISHED"));
    assert_eq!([dial(""), dial("--fabric c")], ["REJECTED 8\n"; 2]);
    assert_eq!(servers.map(|server| server.succeed().stdout.matches("CONNECT_REQUEST").count()), [1, 0]);
}

#[test]
fn lost_messages_are_sent_again() {
    let bed = testbed(Layout::Veth);
    // The first of each of REQ, REP, RTU, DREQ and DREP, known by the MAD's attribute. A quota counts whole packets.
    let drop_first =
        |attribute| format!("udp dport 4791 @th,112,16 1 @th,352,16 {attribute} quota until 400 bytes drop;");
    for (host, attributes) in [(&bed.server, &[0x10, 0x14, 0x15][..]), (&bed.client, &[0x13, 0x16])] {
        let rules: String = attributes.iter().map(drop_first).collect();
        let table = format!("table ip lossy {{ chain input {{ type filter hook input priority 0; {rules} }}; }}");
        host.admin("nft").arg(table).succeed();
    }
    let mut server = serve(&bed.server, "");
    let client = dial(&bed);
    server.await_output("ESTABLISHED 0");
    assert!(client.succeed().stdout.ends_with("DISCONNECTED 0\n"));
    assert_eq!(server.succeed().stdout.matches("CONNECT_REQUEST").count(), 1);
    for (host, drops) in [(&bed.server, 3), (&bed.client, 2)] {
        assert_eq!(host.admin("nft list ruleset").succeed().stdout.matches(" used ").count(), drops);
    }
}

#[test]
fn a_request_for_too_large_an_mtu_is_rejected_and_explained() {
    let bed = testbed(Layout::Veth);
    bed.server.admin("ip link set veth0 mtu 1500").succeed();
    let mut server = serve(&bed.server, "");
    let client = bed.client.run(&format!("cm dial {} {PORT}", bed.server.address())).succeed();
    assert_eq!(client.stdout, "REJECTED 26\n");
    server.await_output("asked for a path MTU of 4096, and ours is 1024");
}

#[test]
fn a_capture_holds_the_handshake() {
    let bed = testbed(Layout::Ring);
    let _server = serve(&bed.server, "");
    bed.client.run(&format!("cm dial ::1 {PORT}")).options("--pcap cm.pcap").succeed();
    let decoded = bed.client.softverbs("decode cm.pcap").succeed().stdout;
    let kinds: Vec<_> = decoded.split(" CM ").skip(1).filter_map(|rest| rest.split([' ', ',']).next()).collect();
    assert_eq!(kinds, ["REQ", "REP", "RTU", "DREQ", "DREP"]);
}
