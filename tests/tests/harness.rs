//! The promises of the harness that other tests rely on.

use std::time::Duration;

use softverbs_tests::{Counters, Layout, Testbed, attempt, on_every_layout};

on_every_layout!(programs_are_unprivileged_and_isolated, the_client_reaches_the_server);

fn programs_are_unprivileged_and_isolated(layout: Layout) {
    let bed = Testbed::new(layout);
    for host in [&bed.server, &bed.client] {
        assert_ne!(host.plain("id -u").succeed().stdout, "0\n");
        assert_eq!(host.plain("grep CapEff /proc/self/status").succeed().stdout, "CapEff:\t0000000000000000\n");
        assert_eq!(host.plain("ip route show default").succeed().stdout, "");
        let interfaces = if layout == Layout::Veth { "lo\nveth0\n" } else { "lo\nstub\nveth0\n" };
        assert_eq!(host.plain("ls /sys/class/net").succeed().stdout, interfaces);
    }
}

fn the_client_reaches_the_server(layout: Layout) {
    let bed = Testbed::new(layout);
    for (port, address) in [(4000, bed.server.address()), (4001, bed.server.address6())] {
        let mut server = bed.server.plain(&format!("busybox nc -l -p {port} -e echo hello")).spawn();
        server.await_tcp_port(port);
        let mut client = bed.client.plain(&format!("busybox nc {address} {port}")).spawn();
        client.await_output("hello");
        server.succeed();
    }
}

#[test]
fn a_program_that_hangs_fails_and_is_killed() {
    let bed = Testbed::new(Layout::Ring);
    let sleeper = bed.server.plain("sleep 1000").timeout(Duration::from_millis(50)).spawn();
    let pid = sleeper.pid();
    assert!(attempt(|| sleeper.finish()).unwrap_err().contains("timed out"));
    assert!(!std::fs::exists(format!("/proc/{pid}")).unwrap());
}

#[test]
fn counters_are_summed_over_reports() {
    let counters = Counters::parse("softverbs: counters a=1 b=2\nother\n50% softverbs: counters a=3\n").unwrap();
    assert_eq!((counters["a"], counters["b"]), (4, 2));
    assert_eq!(Counters::parse("no report\n"), None);
}
