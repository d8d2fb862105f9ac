//! An interface that goes down, changes its address, is made anew or has a small MTU.

use softverbs_tests::{Host, Layout, NETDEV};
use softverbs_wire::Mtu;

use crate::node::{Node, PORT, connected, testbed};

const RETRIES_RAN_OUT: &str = "transport retry counter exceeded";

fn ip(host: &Host, commands: &str) {
    host.admin("sh -ec")
        .arg(commands.split("; ").map(|command| format!("ip {command};")).collect::<String>())
        .succeed();
}

#[test]
fn a_connection_outlasts_a_short_outage() {
    let bed = testbed(Layout::Veth);
    let (mut server, mut client) = (Node::listening(&bed.server, PORT), Node::start(&bed.client));
    // Its retries outlast any delay in this test.
    client.run("timeout 19");
    client.connect(&bed.server.address());
    server.assert_flowing(1);
    for (change, event) in [("down", "port error"), ("up", "port active")] {
        ip(&bed.client, &format!("link set {NETDEV} {change}"));
        [&mut server, &mut client].into_iter().for_each(|node| node.program.await_output(event));
    }
    client.assert_undisturbed();
}

#[test]
fn a_long_outage_is_explained_and_new_connections_follow_it() {
    let (bed, mut server, mut client) = connected(Layout::Veth);
    server.assert_flowing(1);
    ip(&bed.client, &format!("link set {NETDEV} down"));
    for node in [&mut server, &mut client] {
        node.program.await_output(RETRIES_RAN_OUT);
        node.await_explanation(&[&format!("this host's interface {NETDEV} is down")]);
    }
    server.run(&format!("dial {} {PORT}", bed.client.address()));
    server.program.await_output(&format!("ADDR_ERROR -{}", libc::ENETDOWN));
    server.await_explanation(&["rdma_resolve_addr", "is down or has no carrier"]);

    ip(&bed.client, &format!("link set {NETDEV} up"));
    [&mut server, &mut client].into_iter().for_each(|node| node.program.await_output("port active"));
    client.connect(&bed.server.address());
}

#[test]
fn a_new_address_ends_connections_with_a_reason_and_serves_new_ones() {
    let (bed, mut server, mut client) = connected(Layout::Veth);
    server.assert_flowing(1);
    let old = bed.server.address();
    ip(&bed.server, &format!("address del {old}/24 dev {NETDEV}; address add 10.77.0.9/24 dev {NETDEV}"));
    server.program.await_output("GID table change");
    server.await_explanation(&[&format!("packets from {old}"), "cannot be sent"]);
    // Each end fails by itself, or is disconnected by the other.
    for node in [&mut server, &mut client] {
        node.await_status(|status| status.open == 0);
    }
    client.connect("10.77.0.9");
}

#[test]
fn connections_within_a_host_need_no_interface() {
    let (bed, mut server, mut client) = connected(Layout::Ring);
    server.assert_flowing(1);
    ip(&bed.server, &format!("address flush dev {NETDEV}; link set {NETDEV} down; link set lo down"));
    for node in [&mut server, &mut client] {
        node.program.await_output("GID table change");
        node.assert_undisturbed();
    }
    client.connect("127.0.0.1");
}

#[test]
fn a_listener_follows_an_interface_that_is_made_anew() {
    let (bed, mut server, mut client) = connected(Layout::Veth);
    server.assert_flowing(1);
    // It is idle from here on, and so tells its service nothing.
    let mut idle = Node::listening(&bed.server, PORT + 1);
    ip(&bed.server, &format!("link del {NETDEV}"));
    [&mut server, &mut client].into_iter().for_each(|node| node.program.await_output("port error"));

    let client_pid = bed.client.proc().file_name().unwrap().display().to_string();
    ip(&bed.server, &format!("link add {NETDEV} index 12 type veth peer index 13 name {NETDEV} netns {client_pid}"));
    for host in [&bed.server, &bed.client] {
        ip(host, &format!("address add {}/24 dev {NETDEV}; link set {NETDEV} up", host.address()));
    }
    [&mut server, &mut client].into_iter().for_each(|node| node.program.await_output("port active"));
    client.run(&format!("dial {} {}", bed.server.address(), PORT + 1));
    assert_eq!(client.await_status(|status| status.established + status.refused == 2).refused, 0);
    idle.assert_flowing(1);
}

#[test]
fn a_small_mtu_gives_small_packets_and_a_tiny_one_an_error() {
    let bed = testbed(Layout::Veth);
    let set_mtu = |mtu: u32| [&bed.server, &bed.client].map(|host| ip(host, &format!("link set {NETDEV} mtu {mtu}")));
    // The least that holds 256 bytes with the longest headers.
    set_mtu(256 + Mtu::IP_OVERHEAD);
    let _server = Node::listening(&bed.server, PORT);
    Node::connected(&bed.client, &bed.server.address());
    assert_eq!(bed.server.run("ibv_devinfo").succeed().stdout.matches("256 (1)").count(), 1);

    set_mtu(300);
    let mut client = Node::start(&bed.client);
    client.run(&format!("dial {} {PORT}", bed.server.address()));
    client.program.await_output(&format!("ADDR_ERROR -{}", libc::EMSGSIZE));
    client.await_explanation(&["MTU of 300 is too small"]);
}

#[test]
fn an_mtu_that_shrinks_under_a_connection_is_explained_and_new_ones_fit() {
    let (bed, mut server, mut client) = connected(Layout::Veth);
    for host in [&bed.client, &bed.server] {
        ip(host, &format!("link set {NETDEV} mtu 1500"));
    }
    client.await_explanation(&["is too large for the route", "MTU"]);
    for node in [&mut server, &mut client] {
        node.await_status(|status| status.open == 0);
    }
    client.connect(&bed.server.address());
}

/// librdmacm then uses its older commands for good.
#[test]
fn a_program_that_starts_before_its_interface_has_an_address_recovers() {
    let bed = testbed(Layout::Veth);
    let (host, address) = (&bed.server, bed.server.address());
    ip(host, &format!("link set {NETDEV} addrgenmode none; address flush dev {NETDEV}"));
    let roles =
        ["parameters", "rejection", "own_qp", "datagrams", "multicast"].map(|check| format!("{check} {address}"));
    let start = |role: &str| {
        // As an option, it would stop `softverbs run` itself.
        let mut program =
            host.without_link_options().run(&format!("env SOFTVERBS_NETDEV={NETDEV} cm late {role}")).spawn();
        program.await_output("failed\n");
        program
    };
    let (checks, mut node) = (roles.map(|role| start(&role)), start("node"));
    node.await_output("the interface has no IP address");

    ip(host, &format!("address add {}/64 dev {NETDEV} nodad; address add {address}/24 dev {NETDEV}", host.address6()));
    node.write(&format!("\nlisten {PORT}\n"));
    node.await_cm_listener();
    Node::connected(&bed.client, &address);
    drop(node);
    checks.into_iter().for_each(|check| drop(check.succeed()));
}
