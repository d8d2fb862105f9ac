//! Too few descriptors, and no /dev/shm.

use softverbs_tests::{Layout, Running, on_every_layout};

use crate::node::{Node, PORT, connected, testbed};

/// What a message about a shortage of descriptors advises.
const ADVICE: &str = "raise `ulimit -n`";

on_every_layout!(
    any_number_of_free_descriptors_is_enough_or_is_explained,
    a_process_out_of_descriptors_goes_on_and_recovers
);

fn any_number_of_free_descriptors_is_enough_or_is_explained(layout: Layout) {
    /// With fewer, librdmacm and libibverbs cannot get as far as opening the device.
    const LEAST: u32 = 3;
    let (bed, mut server, mut bystander) = connected(layout);
    let enough = (LEAST..32).find(|free| {
        let mut node = Node::start(&bed.client);
        node.tell(&format!("hoard {free}\ndial {} {PORT}", bed.server.address()));
        let works = |program: &Running| program.output().contains("a connection works");
        node.program.await_until(&format!("messages or a reason, with {free} descriptors free"), |program| {
            works(program) || program.output().contains("Too many open files")
        });
        works(&node.program)
    });
    println!("{layout:?}: a connection takes {enough:?} descriptors");
    assert!(enough.is_some_and(|enough| enough > LEAST));
    bystander.assert_undisturbed();
    server.await_status(|status| status.open == 1);
}

fn a_process_out_of_descriptors_goes_on_and_recovers(layout: Layout) {
    let (bed, mut server, mut client) = connected(layout);
    server.run("hoard 0");
    // It can neither look at the new address nor join a successor.
    bed.server.admin("ip address add 10.79.0.1/32 dev lo").succeed();
    server.await_explanation(&["network interfaces", ADVICE]);
    bed.server.kill_service();
    server.await_explanation(&["the host service has ended", ADVICE]);
    client.assert_flowing(1);

    server.run("release");
    server.program.await_until("it to rejoin", |server| {
        bed.server.stat()["processes"].as_array().unwrap().iter().any(|process| process["pid"] == server.pid())
    });
    // A command waits for the ports to be restored, or restores them itself.
    server.run(&format!("listen {}", PORT + 1));
    Node::connected(&bed.client, &bed.server.address());
    client.assert_undisturbed();
    assert!(!server.program.output().contains("port error"));
}

#[test]
fn a_ring_that_cannot_be_taken_is_explained_and_offered_again() {
    let (bed, mut server, mut bystander) = connected(Layout::Ring);
    server.run("hoard 0");
    let mut client = Node::start(&bed.client);
    // Its retries outlast any delay in this test.
    client.run(&format!("timeout 19\ndial {} {PORT}", bed.server.address()));
    server.await_explanation(&["a peer on this host cannot reach this process", ADVICE]);
    server.run("release");
    client.assert_undisturbed();
    bystander.assert_undisturbed();
}

#[test]
fn a_service_out_of_descriptors_says_so_and_serves_those_it_has() {
    let bed = testbed(Layout::Ring);
    // Another test's descriptors in transit would count against this limit, if it had the same user.
    let Some(host) = bed.server.stranger() else { return };
    let mut server = Node::spawn(host.run("sh -c").arg("ulimit -n 32; exec cm node"));
    server.run(&format!("listen {PORT}"));
    let mut client = Node::start(&host);
    client.run(&format!("listen {}", PORT + 1));

    let mut crowd = Vec::new();
    let refusal = loop {
        assert!(crowd.len() < 32);
        let mut program = host.run(&format!("cm serve :: {}", 8000 + crowd.len())).spawn();
        program.await_until("an outcome", |program| program.has_ended() || program.output().contains("listening on"));
        if program.has_ended() {
            break program.finish();
        }
        crowd.push(program);
    };
    assert!(refusal.explanations().concat().contains("the host service has run out of file descriptors"));
    client.connect(&host.address());

    let (_leaver, ports) = (crowd.pop().unwrap().succeed(), crowd.len() as u64 + 3);
    server.program.await_until("its departure", |_| host.service_figure("cm_ports") == ports);
    Node::connected(&host, &host.address());
}

#[test]
fn dev_shm_is_not_needed() {
    // A new /dev that has only /dev/full, which stands in for the device nodes.
    let remove = "mount -t tmpfs none /dev/shm; touch /dev/shm/full; mount --bind /dev/full /dev/shm/full
                  mount --rbind /dev/shm /dev; test ! -e /dev/shm";
    for (layout, change) in [
        (Layout::Ring, "mount -t tmpfs -o ro,size=4k none /dev/shm"),
        (Layout::Ring, remove),
        (Layout::LocalUdp, remove),
    ] {
        let bed = testbed(layout);
        bed.server.admin("sh -ec").arg(change).succeed();
        let _server = Node::listening(&bed.server, PORT);
        let client = Node::connected(&bed.client, &bed.server.address()).program.succeed();
        bed.assert_link_used(&client);
        assert_eq!(client.explanations(), [""; 0], "{change}");
    }
}
