//! Processes that are killed or stopped, the host service among them.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use softverbs_tests::{Host, Layout, NETDEV, Signal, Testbed, is_full_size, on_every_layout};

use crate::node::{Node, PORT, connected, testbed};

on_every_layout!(
    either_end_is_killed_at_random_points,
    the_service_is_killed_at_random_points,
    a_peer_that_dies_with_the_service_is_disconnected_or_fails,
    fifty_first_starts_elect_one_service_and_leave_nothing,
);

/// From a microsecond to 16 ms, with as many short ones as long.
fn random_micros(random: &mut Rng) -> u64 {
    let magnitude = random.u32(..=14);
    random.u64(1..=1 << magnitude)
}

fn either_end_is_killed_at_random_points(layout: Layout) {
    let kills = if is_full_size() { 1000 } else { 30 };
    let (bed, mut survivor, mut bystander) = connected(layout);
    let mut random = Rng::with_seed(layout as u64);
    for kill in 0..kills {
        let (mut victim, micros) = (Node::start(&bed.client), random_micros(&mut random));
        // A dialler has three events up to being established and a listener two. With none, it dies opening the device.
        if kill % 2 == 0 {
            victim.tell(&format!("die {} {micros}\ndial {} {PORT}", random.u8(0..=3), bed.server.address()));
        } else {
            victim.run(&format!("listen {}\ndie {} {micros}", PORT + 1, random.u8(1..=2)));
            survivor.run(&format!("dial {} {}", bed.client.address(), PORT + 1));
        }
        victim.program.await_until("its death", |victim| victim.has_ended());
        assert_eq!(victim.program.finish().status.signal(), Some(Signal::KILL.as_raw()));
        survivor.await_status(|status| status.open == 1);
    }
    bystander.assert_undisturbed();
    let status = survivor.await_status(|status| status.open == 1);
    println!(
        "{layout:?}: {kills} kills; {} connections ended once established, and {} before",
        status.ended, status.refused
    );
    assert!(status.ended > 0, "no victim lived to be connected");
    assert!(!survivor.program.output().contains(&format!(" -{}\n", libc::ETIMEDOUT)), "it had to wait for a timeout");
    for host in [&bed.server, &bed.client] {
        survivor.program.await_until("the victims' ports to be free", |_| host.service_figure("cm_ports") <= 2);
    }
}

/// As at a breakpoint.
#[test]
fn a_stopped_peer_on_this_host_keeps_its_connection() {
    // The shorter time is four times as long as the retries of the shorter timeout last.
    let (seconds, timeout) = if is_full_size() { (30, 17) } else { (2, 14) };
    let bed = testbed(Layout::Ring);
    let netdev = format!("--netdev {NETDEV}");
    let mut pairs = [("", PORT), (&netdev, PORT + 1)].map(|(options, port)| {
        let [mut server, mut client] = [(); 2].map(|()| Node::spawn(bed.server.run("cm node").options(options)));
        server.run(&format!("listen {port}"));
        client.run(&format!("timeout {timeout}\ndial {} {port}", bed.server.address()));
        client.assert_flowing(1);
        [server, client]
    });
    let [[server, _], [_, client]] = &mut pairs;
    let mut stopped = [server, client];
    stopped.iter_mut().for_each(|node| node.program.stop());
    sleep(Duration::from_secs(seconds));
    stopped.iter().for_each(|node| node.program.signal(Signal::CONT));
    pairs.iter_mut().flatten().for_each(Node::assert_undisturbed);
}

fn the_service_is_killed_at_random_points(layout: Layout) {
    let kills = if is_full_size() { 200 } else { 4 };
    let (bed, mut server, mut bystander) = connected(layout);
    let mut churner = Node::start(&bed.client);
    churner.run(&format!("churn {} {PORT}", bed.server.address()));
    let mut random = Rng::with_seed(layout as u64);
    for kill in 0..kills {
        // Two, since one may have begun before the last kill.
        let before = churner.run("status").established;
        churner.await_status(|status| status.established >= before + 2);
        sleep(Duration::from_micros(random_micros(&mut random)));
        [&bed.server, &bed.client][kill % 2].kill_service();
        bystander.assert_flowing(1);
    }
    churner.run("rest");
    assert_eq!(churner.await_status(|status| status.open == 0).refused, 0);
    server.await_status(|status| status.open == 1);
    bystander.assert_undisturbed();
    Node::connected(&bed.client, &bed.server.address());
}

/// The survivor is an idle one, which only rdma_cm can tell, wherever that is possible.
fn a_peer_that_dies_with_the_service_is_disconnected_or_fails(layout: Layout) {
    if layout == Layout::Veth {
        // Nothing is left on the other host to say so, as if that had crashed.
        let (bed, mut survivor, mut victim) = connected(layout);
        victim.program.stop();
        bed.client.kill_service();
        drop(victim);
        return survivor.program.await_output("transport retry counter exceeded");
    }
    let bed = testbed(layout);
    let mut survivor = bed.server.run(&format!("cm serve :: {PORT}")).spawn();
    survivor.await_cm_listener();
    let [victim, mut sleeper] = [(); 2].map(|()| {
        let mut client = bed.client.run(&format!("cm dial {} {PORT}", bed.server.address())).spawn();
        client.await_output("ESTABLISHED");
        client.stop();
        client
    });
    survivor.await_until("both connections", |survivor| survivor.output().matches("ESTABLISHED").count() == 2);
    bed.server.kill_service();
    drop(victim);
    survivor.await_output("DISCONNECTED 0");

    sleeper.signal(Signal::CONT);
    sleeper.write("ping\n");
    sleeper.await_output("pong 1");
    assert_eq!(survivor.output().matches("DISCONNECTED").count(), 1, "being stopped is not being dead");
}

fn fifty_first_starts_elect_one_service_and_leave_nothing(layout: Layout) {
    let bed = testbed(layout);
    let host = &bed.server;
    // The testbed's own folder is in /tmp, and stays in sight.
    let hide = "cd ..; for folder in /tmp /var/tmp /dev/shm; do mount -t tmpfs none $folder; done
                mkdir \"$PWD\"; mount --no-canonicalize --bind . \"$PWD\"";
    host.admin("sh -ec").arg(hide).succeed();

    // Each opens the device at its first command, and none has had one when all are ready.
    let mut nodes: Vec<_> = (0..50).map(|_| Node::start(host)).collect();
    nodes.iter_mut().for_each(|node| _ = node.run("status"));
    nodes.iter_mut().zip(PORT..).for_each(|(node, port)| node.tell(&format!("listen {port}")));
    nodes.iter_mut().for_each(|node| _ = node.run("status"));
    assert_eq!(host.service_figure("cm_ports"), 50);
    nodes[0].program.await_until("the other candidates to withdraw", |_| processes(host).len() == 50 + 1);
    let mut client = Node::connected(&bed.client, &host.address());

    let polite = nodes.split_off(25);
    drop(nodes);
    polite.into_iter().for_each(|node| drop(node.program.succeed()));
    client.await_status(|status| status.open == 0);
    client.program.succeed();
    assert_nothing_is_left(&bed);
}

/// The live processes in the host's network namespace, apart from the one that holds it open.
fn processes(host: &Host) -> Vec<std::path::PathBuf> {
    let network = |process: &std::path::Path| fs::read_link(process.join("ns/net")).ok();
    let (holder, all) = (host.proc(), fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path()));
    all.filter(|process| *process != holder && network(process) == network(&holder)).collect()
}

fn assert_nothing_is_left(bed: &Testbed) {
    // It only lends its deadline to the wait.
    let mut clock = Host::outside("lo").plain("cat").spawn();
    for host in [&bed.server, &bed.client] {
        clock.await_until("every process and socket to go", |_| {
            let sockets =
                |table| fs::read_to_string(host.proc().join("net").join(table)).unwrap().lines().skip(1).count();
            processes(host).is_empty() && ["unix", "udp", "udp6"].map(sockets) == [0; 3]
        });
    }
    let files = "find /tmp /var/tmp /dev/shm . -mindepth 1 ( -path /tmp/softverbs-test-* -o -path ./.cache/softverbs ) -prune -o -print";
    assert_eq!(bed.server.plain(files).succeed().stdout, "./.cache\n", "only the unpacked plugin stays");
}
