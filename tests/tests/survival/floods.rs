//! Floods on port 4791, from an address that never answers.

use std::time::Duration;

use fastrand::Rng;
use softverbs_tests::{Layout, NETDEV, Testbed, footprint, is_full_size, test_with};
use softverbs_wire::cm::{CommId, Dreq, Rep, Rtu};
use softverbs_wire::{Header, Opcode, Psn, Qpn};

use crate::node::{Node, PORT, connected, testbed};
use crate::packets::Batch;

/// The most half-open requests, and the most finished connections, that the service holds.
const HALF_OPEN_LIMIT: u64 = 4096;
const LINGER_LIMIT: u64 = 2048;
/// The datagrams in one round of a flood.
const ROUND: u16 = 10_000;
const MOST_ROUNDS: u32 = 2000;

test_with!(
    [local_udp = super::Layout::LocalUdp, veth = super::Layout::Veth]
    for junk_starves_nobody_and_is_not_kept,
    half_open_requests_starve_nobody_and_are_bounded,
    requests_that_overflow_a_backlog_starve_nobody,
);

fn from_a_deaf_address(bed: &Testbed) -> Batch {
    let address = if bed.layout == Layout::Veth { "10.77.0.3" } else { "127.0.0.3" };
    if bed.layout == Layout::Veth {
        bed.client.admin(&format!("ip address add {address}/24 dev {NETDEV}")).succeed();
    }
    let deaf =
        format!("table ip deaf {{ chain input {{ type filter hook input priority 0; ip daddr {address} drop; }}; }}");
    bed.client.admin("nft").arg(deaf).succeed();
    Batch::new(address, &bed.server.address())
}

/// Floods until the server has `open` connections, and then for some more rounds, in which the client's connection
/// must go on carrying messages. Returns by how many kibibytes the memory of the server and of its service grew.
fn flood(bed: &Testbed, batch: &Batch, server: &mut Node, open: u64, client: &mut Node) -> [u64; 2] {
    const CHECKS: u32 = 4;
    let rounds_per_check = if is_full_size() { 25 } else { 1 };
    let service = bed.server.service_figure("pid");
    let pids = [server.program.pid(), service as u32];
    let memory = || pids.map(|pid| footprint(pid).1);
    let before = memory();
    let mut sender = batch.sender(&bed.client, MOST_ROUNDS).timeout(Duration::from_secs(600)).spawn();
    server.await_status(|status| u64::from(status.open) >= open);
    for _ in 0..CHECKS {
        let round = sender.output().lines().count() + rounds_per_check;
        sender.await_output(&format!("round {round} is over"));
        client.assert_flowing(1);
    }
    assert!(!sender.has_ended(), "messages had to wait for the end of the flood");
    let (after, rounds) = (memory(), sender.output().lines().count());
    drop(sender);
    client.assert_undisturbed();
    assert_eq!(bed.server.service_figure("pid"), service);
    let growth = [0, 1].map(|index| after[index].saturating_sub(before[index]));
    println!(
        "{:?}: after {rounds} rounds of {ROUND}, the server and the service had grown by {growth:?} KiB",
        bed.layout
    );
    growth
}

fn junk_starves_nobody_and_is_not_kept(layout: Layout) {
    let (bed, mut server, mut client) = connected(layout);
    let processes = bed.server.stat()["processes"].take();
    let process = processes.as_array().unwrap().iter().find(|process| process["pid"] == server.program.pid()).unwrap();
    let live = Qpn::new(process["qps"][0]["qpn"].as_u64().unwrap() as u32);

    let (mut batch, mut random) = (from_a_deaf_address(&bed), Rng::with_seed(4791));
    for number in 0..ROUND {
        let qpn = [Qpn::GSI, live, Qpn::new(live.get() ^ 1), Qpn::new(random.u32(..))][random.usize(..4)];
        let mut bytes = vec![0; random.usize(12..300)];
        random.fill(&mut bytes);
        bytes[4..8].copy_from_slice(&qpn.get().to_be_bytes());
        let (local_id, remote_id) = (CommId(random.u32(..)), CommId(random.u32(..)));
        match number % 8 {
            0 => batch.add_raw(&bytes),
            1 => batch.add_raw(&bytes[..random.usize(..12)]),
            2 => batch.add_sealed(&bytes[..bytes.len() / 4 * 4]),
            3 => batch.add_packet(Header::new(Opcode::UD_SEND, qpn, Psn::new(random.u32(..))), &bytes),
            4 => batch.add_message(Rep { local_id, remote_id, ..Rep::default() }),
            5 => batch.add_message(Rtu { local_id, remote_id, ..Rtu::default() }),
            6 => batch.add_message(Dreq { local_id, remote_id, remote_qpn: live, ..Dreq::default() }),
            _ => batch.add_request(PORT + 1, number),
        }
    }
    let growth = flood(&bed, &batch, &mut server, 1, &mut client);
    assert!(growth.iter().all(|&kibibytes| kibibytes < 4096), "{growth:?}");
    assert!(bed.server.service_figure("cm_connections") <= 2);
    for counter in ["qp1_dropped", "discarded_packets"] {
        assert!(bed.server.service_figure(counter) > 0, "no junk was counted in {counter}");
    }
    Node::connected(&bed.client, &bed.server.address());
    assert!(server.program.succeed().counters()["bad_icrc"] > 0);
}

fn half_open_requests_starve_nobody_and_are_bounded(layout: Layout) {
    let (bed, mut server, mut client) = connected(layout);
    let mut batch = from_a_deaf_address(&bed);
    (0..ROUND).for_each(|number| batch.add_request(PORT, number));
    let [servers_growth, services_growth] = flood(&bed, &batch, &mut server, HALF_OPEN_LIMIT, &mut client);
    // Most of the server's is the QP and CQ that it makes for each request.
    assert!(servers_growth < 64 << 10 && services_growth < 32 << 10, "{servers_growth} and {services_growth} KiB");
    assert!(bed.server.service_figure("cm_connections") <= HALF_OPEN_LIMIT + LINGER_LIMIT + 2);
    let accepted = server.run("status").open;
    assert!(u64::from(accepted) <= HALF_OPEN_LIMIT + 1, "{accepted}");
    // This host's own requests have a limit of their own.
    Node::connected(&bed.server, &bed.server.address());
}

/// Each is turned away by the thread on which a program that sleeps also depends for its messages.
fn requests_that_overflow_a_backlog_starve_nobody(layout: Layout) {
    let bed = testbed(layout);
    let mut server = bed.server.run(&format!("cm serve :: {PORT} {}", PORT + 1)).spawn();
    server.await_output(&format!("listening on [::]:{PORT}"));
    let mut client = bed.client.run(&format!("cm dial {} {PORT}", bed.server.address())).spawn();
    client.await_output("ESTABLISHED");
    let mut batch = from_a_deaf_address(&bed);
    (0..ROUND).for_each(|number| batch.add_request(PORT + 1, number));
    let mut sender = batch.sender(&bed.client, MOST_ROUNDS).spawn();
    sender.await_output("round 2 is over");
    client.write(&"ping\n".repeat(20));
    client.await_output("pong 20");
    assert!(!sender.has_ended(), "messages had to wait for the end of the flood");
}
