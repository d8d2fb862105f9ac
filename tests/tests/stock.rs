//! Debian's ibverbs-utils and perftest, unmodified, and the example program.

use softverbs_tests::{CProgram, DEVICE, Finished, Layout, Testbed, on_every_layout};

/// Both packages exchange addresses on this TCP port.
const PORT: u16 = 18515;

on_every_layout!(
    the_device_is_listed_and_described,
    ping_pongs,
    perftest_bandwidth,
    perftest_latency,
    perftest_at_all_sizes,
    the_example_runs,
);

/// Returns the client.
fn pair(bed: &Testbed, command: &str) -> Finished {
    let [client, server] = bed.pair(PORT, |host| host.run(command));
    bed.assert_link_used(&client);
    assert!(server.counters()["received_packets"] > 0, "{command}");
    for end in [&server, &client] {
        assert_eq!(end.explanations(), [""; 0], "{command}");
        // The ping-pongs say this and still succeed.
        assert!(!end.stdout.contains("invalid data"), "{command}");
    }
    client
}

/// The sizes in perftest's table of results, each of which must have a count and a positive figure after it.
fn measured_sizes(bed: &Testbed, command: &str) -> Vec<u32> {
    let client = pair(bed, &format!("{command} -F"));
    // perftest times the CPU's clock, gives up if it is preempted at a bad moment, and then reports rates of zero.
    let has_no_clock = client.stderr.contains("Correlation coefficient");
    let row = |line: &str| {
        let figures: Vec<f64> = line.split_whitespace().map(str::parse).collect::<Result<_, _>>().ok()?;
        (figures.len() >= 5 && figures[1] > 0.0 && (figures[4] > 0.0 || has_no_clock)).then(|| figures[0] as u32)
    };
    client.stdout.lines().filter_map(row).collect()
}

fn the_device_is_listed_and_described(layout: Layout) {
    let bed = Testbed::new(layout);
    assert_eq!(bed.server.run("ibv_devices").succeed().stdout.matches(DEVICE).count(), 1);

    let info = bed.server.run("ibv_devinfo -v").succeed();
    let words = info.stdout.split_whitespace().collect::<Vec<_>>().join(" ");
    let address = bed.server.address();
    for expected in [
        format!("hca_id: {DEVICE}"),
        "state: PORT_ACTIVE".into(),
        "link_layer: Ethernet".into(),
        "active_mtu: 4096".into(),
        format!("GID[ 0]: ::ffff:{address}, RoCE v2"),
        format!("GID[ 1]: ::ffff:{address}, RoCE v2"),
    ] {
        assert!(words.contains(&expected), "no `{expected}`");
    }
    assert_eq!(info.explanations(), [""; 0]);
}

fn ping_pongs(layout: Layout) {
    let bed = Testbed::new(layout);
    let programs = ["rc", "uc", "ud", "srq"].map(|kind| format!("ibv_{kind}_pingpong -g 0 -c -n 200"));
    let with_events = programs.iter().map(|program| format!("{program} -e"));
    for command in with_events.chain(programs.clone()).chain([format!("{} -N", programs[0])]) {
        assert!(pair(&bed, &command).stdout.contains("200 iters in"), "{command}");
    }
}

fn perftest_bandwidth(layout: Layout) {
    let bed = Testbed::new(layout);
    // UC and UD have no flow control over UDP, so their bursts must fit Linux's default receive buffer.
    for (verb, size, variants) in [
        ("send", 65536, &["", "-b", "-q 16", "-e"][..]),
        ("send", 2048, &["-c UC -s 2048", "-c UD -s 2048"]),
        ("write", 65536, &["", "-b", "-q 16"]),
        ("write", 2048, &["-c UC -s 2048"]),
        ("read", 65536, &["", "-b", "-q 16", "-e"]),
        ("atomic", 8, &["", "-b", "-q 16", "-e", "-A CMP_AND_SWAP"]),
    ] {
        for variant in variants {
            let command = format!("ib_{verb}_bw -n 50 {variant}");
            assert_eq!(measured_sizes(&bed, &command), [size], "{command}");
        }
    }
}

fn perftest_latency(layout: Layout) {
    let bed = Testbed::new(layout);
    for (verb, size, variants) in [
        ("send", 2, &["", "-e", "-c UC", "-c UD"][..]),
        ("write", 2, &["", "-c UC"]),
        ("read", 2, &["", "-e"]),
        ("atomic", 8, &["", "-e"]),
    ] {
        for variant in variants {
            let command = format!("ib_{verb}_lat -n 100 {variant}");
            assert_eq!(measured_sizes(&bed, &command), [size], "{command}");
        }
    }
}

fn perftest_at_all_sizes(layout: Layout) {
    let bed = Testbed::new(layout);
    let up_to_8_mib: Vec<u32> = (1..=23).map(|power| 1 << power).collect();
    // perftest measures the CPU's speed anew at each size, which is slow, so the layouts share out the programs.
    let programs = match layout {
        Layout::Ring => ["send_bw", "write_lat"],
        Layout::LocalUdp => ["read_bw", "send_lat"],
        Layout::Veth => ["write_bw", "read_lat"],
    };
    for program in programs {
        assert_eq!(measured_sizes(&bed, &format!("ib_{program} -a -n 5")), up_to_8_mib, "{program}");
    }
}

fn the_example_runs(layout: Layout) {
    let bed = Testbed::new(layout);
    bed.server.compile(&CProgram::new("examples/rdma_write.c"));
    let example = bed.server.run("rdma_write").succeed();
    assert_eq!(example.stdout, "received \"Hello over RDMA\" with immediate 42\n");
    assert_eq!(example.explanations(), [""; 0]);
    assert!(example.counters()["received_packets"] >= 2);
}
