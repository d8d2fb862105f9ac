//! Stock programs that connect through librdmacm, unmodified.

use std::fs;

use softverbs_tests::{CProgram, DEVICE, Finished, Host, Layout, Program, Running, Testbed, on_one_host_and_two};

on_one_host_and_two!(
    rping,
    ucmatose,
    udaddy,
    rdma_server,
    cmtime,
    mckey,
    rstream,
    rcopy,
    udpong,
    perftest,
    qperf,
    iperf3,
    ucx,
);

fn listening(server: Program) -> Running {
    let mut server = server.spawn();
    server.await_cm_listener();
    server
}

/// Runs a client, which must succeed, print `evidence`, and draw no explanation.
fn client(program: Program, evidence: &str) -> Finished {
    let client = program.succeed();
    assert!(client.stdout.contains(evidence), "`{}` did not print {evidence:?}", client.title);
    assert_eq!(client.explanations(), [""; 0]);
    client
}

/// Runs a server that ends by itself, and its client. IP stands for the server's address.
fn pair(bed: &Testbed, server: &str, client_line: &str, evidence: &str) -> Finished {
    let server = listening(bed.server.run(&server.replace("IP", &bed.server.address())));
    let client = client(bed.client.run(&client_line.replace("IP", &bed.server.address())), evidence);
    assert_eq!(server.succeed().explanations(), [""; 0]);
    bed.assert_link_used(&client);
    client
}

fn rping(bed: &Testbed) {
    let mut addresses = vec![bed.server.address(), bed.server.address6()];
    if bed.layout == Layout::Ring {
        addresses.extend(["127.0.0.1", "::1"].map(String::from));
    }
    for address in addresses {
        let options = format!("-a {address} -C 10 -V -v");
        pair(bed, &format!("rping -s {options}"), &format!("rping -c {options}"), "rdma-ping-9:");
    }
}

fn ucmatose(bed: &Testbed) {
    for options in ["", "-c 8 -m -t 32", "-P ib"] {
        pair(bed, &format!("ucmatose {options}"), &format!("ucmatose {options} -s IP"), "return status 0");
    }
}

fn udaddy(bed: &Testbed) {
    pair(bed, "udaddy", "udaddy -s IP", "return status 0");
}

fn rdma_server(bed: &Testbed) {
    pair(bed, "rdma_server", "rdma_client -s IP", "rdma_client: end 0");
    pair(bed, "rdma_xserver", "rdma_xclient -s IP", "end 0");
}

fn cmtime(bed: &Testbed) {
    let _server = listening(bed.server.run("cmtime -c 20"));
    let output = client(bed.client.run("cmtime -c 20 -s").arg(bed.server.address()), "disconnect").stdout;
    assert!(!output.contains("error"), "{output}");
}

fn mckey(bed: &Testbed) {
    for sender_options in ["-s", "-s -o"] {
        let mut receiver = bed.server.run("stdbuf -oL mckey -m 239.77.0.1 -b").arg(bed.server.address()).spawn();
        receiver.await_output("joined dgid");
        let sender = bed.client.run(&format!("mckey -m 239.77.0.1 {sender_options} -b {}", bed.client.address()));
        client(sender, "return status 0");
        assert_eq!(receiver.succeed().counters()["received_packets"], 10);
    }
}

fn rstream(bed: &Testbed) {
    for program in ["rstream", "riostream", "rstream -T b"] {
        let command = format!("{program} -T v -S 70000 -C 10 -I 2");
        let client = pair(bed, &command, &format!("{command} -s IP"), "custom");
        assert!(!client.stdout.contains("verification failed"));
    }
}

fn rcopy(bed: &Testbed) {
    let contents: Vec<u8> = (0..3_000_017u32).map(|index| (index % 251) as u8).collect();
    fs::write(bed.client.home().join("original"), &contents).unwrap();
    let _server = listening(bed.server.run("rcopy"));
    let client = client(bed.client.run(&format!("rcopy original {}:copy", bed.server.address())), "3000017 bytes");
    bed.assert_link_used(&client);
    assert!(fs::read(bed.server.home().join("copy")).unwrap() == contents);
}

fn udpong(bed: &Testbed) {
    let mut server = bed.server.run("udpong -b").arg(bed.server.address()).spawn();
    // Its port 7174, as the kernel lists it.
    let is_bound =
        |server: &Running| fs::read_to_string(format!("/proc/{}/net/udp", server.pid())).unwrap().contains(":1C06");
    server.await_until("its UDP port", is_bound);
    let client = client(bed.client.run("udpong -S 64 -C 100 -T b -s").arg(bed.server.address()), "custom");
    bed.assert_link_used(&client);
}

fn perftest(bed: &Testbed) {
    for test in ["ib_send_bw", "ib_write_bw -q 4", "ib_read_lat", "ib_send_bw -c UD"] {
        let command = format!("{test} -R -F -n 50");
        pair(bed, &command, &format!("{command} IP"), "#iterations");
    }
}

/// Its server forks for each test.
fn qperf(bed: &Testbed) {
    let mut server = bed.server.run("qperf").spawn();
    server.await_tcp_port(19765);
    let tests = "-cm1 -t 1 rc_lat rc_bw rc_rdma_write_bw rc_rdma_read_lat";
    let client = client(bed.client.run(&format!("qperf {} {tests}", bed.server.address())), "rc_rdma_read_lat:");
    assert_eq!((client.stdout.matches("latency  =").count(), client.stdout.matches("bw  =").count()), (2, 2));
    bed.assert_link_used(&client);
}

/// Over librspreload, which comes before our own preload at one end and after it at the other.
fn iperf3(bed: &Testbed) {
    let library = format!("/usr/lib/{}-linux-gnu/rsocket/librspreload.so", std::env::consts::ARCH);
    let address = bed.server.address();
    let preloaded = |preload: &str, command: &str| format!("LD_PRELOAD=\"{preload}\" exec iperf3 {command}");
    let server = preloaded(&format!("{library} $LD_PRELOAD"), &format!("-s -1 -B {address}"));
    let server = listening(bed.server.run("sh -c").arg(server));
    let sender = preloaded(&format!("$LD_PRELOAD {library}"), &format!("-c {address} -n 64M"));
    let sender = client(bed.client.run("sh -c").arg(sender), "receiver");
    assert!(server.succeed().counters()["received_packets"] >= 16_000);
    bed.assert_link_used(&sender);
}

/// UCX's own example. It connects with no QP on its ids, and is allowed no other way to connect.
fn ucx(bed: &Testbed) {
    let source = "/usr/share/doc/libucx-dev/examples/ucp_client_server.c";
    bed.server.compile(&CProgram::new(source).flag("-w").flag("-lucp").flag("-lucs"));
    let example = |host: &Host| {
        let program = host.run("ucp_client_server -c tag").env("UCX_SOCKADDR_TLS_PRIORITY", "rdmacm");
        program.env("UCX_TLS", "rc_verbs,ud_verbs").env("UCX_NET_DEVICES", format!("{DEVICE}:1"))
    };
    let _server = listening(example(&bed.server));
    bed.assert_link_used(&client(example(&bed.client).args(["-a", &bed.server.address()]), "Client: iteration #1"));
}
