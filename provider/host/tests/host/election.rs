//! One service for each user and namespace, whoever else is about.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;

use rustix::net::{self, RecvFlags, SendFlags};
use rustix::process::Uid;
use softverbs_host::{Error, Profile, inspect};

use crate::support::*;

fn squat(number: u32) -> OwnedFd {
    let socket = seqpacket();
    net::bind(&socket, &service_name(number)).unwrap();
    socket
}

/// Changes this thread's user, where the namespace has a second one: an ordinary user's maps only one.
fn become_stranger() -> bool {
    rustix::thread::set_thread_uid(Uid::from_raw(4242)).is_ok()
}

#[test]
fn fifty_simultaneous_starts_elect_one_service() {
    isolated(|| {
        let start = |_| {
            Child::fork(|line| {
                hear(line);
                let client = join();
                tell(line, client.block().into());
                client
            })
        };
        let children: Vec<_> = (0..50).map(start).collect();
        children.iter().for_each(|child| child.tell(0));
        let blocks: BTreeSet<_> = children.iter().map(Child::hear).collect();
        assert_eq!(blocks.len(), 50);
        assert_eq!(status().processes.iter().map(|process| process.block.into()).collect::<BTreeSet<u16>>(), blocks);
    });
}

#[test]
fn squatters_neither_block_the_service_nor_split_it_by_leaving() {
    isolated(|| {
        // Bound but deaf; then, if there can be a stranger, one whose backlog is full and one that never accepts.
        let mut squatters: Vec<_> = (2..40).map(squat).collect();
        let strangers = || {
            let [full, idle, filler] = [squat(0), squat(1), seqpacket()];
            net::listen(&full, 0).unwrap();
            net::connect(&filler, &service_name(0)).unwrap();
            net::listen(&idle, 1000).unwrap();
            [full, idle, filler]
        };
        squatters.extend(
            std::thread::spawn(move || become_stranger().then(strangers)).join().unwrap().into_iter().flatten(),
        );

        let first = join();
        squatters.clear();
        let second = join();
        let blocks: BTreeSet<_> = status().processes.iter().map(|process| process.block).collect();
        assert_eq!(blocks, [first.block(), second.block()].into());
    });
}

#[test]
fn only_its_own_user_is_greeted() {
    isolated(|| {
        let _client = join();
        let visit = || {
            let (stranger, socket) = (become_stranger(), seqpacket());
            net::connect(&socket, &service_name(0)).unwrap();
            (stranger, net::recv(&socket, &mut [0; 16], RecvFlags::empty()).unwrap().1 > 0)
        };
        let (stranger, greeted) = std::thread::spawn(visit).join().unwrap();
        assert_eq!(greeted, !stranger);
        assert_eq!(status().counters.strangers_refused, u64::from(stranger));
    });
}

#[test]
fn another_version_is_a_clear_error() {
    isolated(|| {
        let listener = squat(0);
        net::listen(&listener, 1).unwrap();
        // This greeting's encoding is fixed for all versions.
        std::thread::spawn(move || net::send(net::accept(&listener).unwrap(), &[0, 99], SendFlags::empty()));
        let error = join_error(&Profile::default());
        assert!(matches!(error, Error::Incompatible { theirs: 99, .. }), "{error}");
        assert!(error.to_string().contains("another version of softverbs"));
    });
}

#[test]
fn a_joiner_that_meets_a_departing_service_starts_another() {
    isolated(|| {
        let listener = squat(0);
        net::listen(&listener, 1).unwrap();
        let departing = std::thread::spawn(move || await_readable(listener));
        let client = join();
        departing.join().unwrap();
        assert_eq!(status().processes[0].block, client.block());
    });
}

#[test]
fn an_idle_service_leaves_however_often_it_is_inspected() {
    isolated(|| {
        assert!(inspect::status().unwrap().is_none());
        let member = join_on_loopback();
        let service = service();
        std::thread::sleep(std::time::Duration::from_millis(1500));
        assert!(!is_readable(&service), "it left a member behind");
        drop(member);
        eventually("idle exit", || inspect::status().unwrap().is_none());
        await_readable(service);
        let sockets = std::fs::read_to_string("/proc/thread-self/net/unix").unwrap();
        assert!(!sockets.contains('@'), "{sockets}");
        std::net::UdpSocket::bind("[::]:4791").unwrap();
    });
}
