//! Many processes on one port.

use std::net::UdpSocket;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use softverbs_host::client::Client;
use softverbs_host::{Block, Error, Profile, Refusal};
use softverbs_wire::{Envelope, icrc};

use crate::support::*;

fn port_is_free() -> bool {
    // Binding to find out could get in the service's way.
    !std::fs::read_to_string("/proc/thread-self/net/udp6").unwrap().contains(":12B7 ")
}

#[test]
fn each_block_reaches_its_own_socket_as_members_come_and_go() {
    isolated(|| {
        let mut members: Vec<_> = (0..20).map(|_| join_on_loopback()).collect();
        for round in 0..3 {
            members.iter().for_each(|(client, receiver)| assert_steered(client.block(), receiver));
            members.drain(round..round + 5).for_each(drop);
            members.extend((0..7).map(|_| join_on_loopback()));
        }
        assert!(members.iter().all(|(_, receiver)| !is_readable(receiver)));
        assert_eq!(status().counters.discarded_packets, 0);
    });
}

#[test]
fn every_block_can_be_in_use_at_once_and_survive_the_service() {
    isolated(|| {
        let maximum = getrlimit(Resource::Nofile).maximum;
        assert!(maximum.is_none_or(|files| files >= 8192), "raise the hard limit on open files to 8192");
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
        // Not all with sockets: a small `net.core.optmem_max` limits the length of the steering program.
        let mut members: Vec<_> = (0..500).map(|_| join_on_loopback()).collect();
        let others: Vec<_> = (500..Block::COUNT - 2).map(|_| join()).collect();
        assert!(matches!(join_error(&Profile::default()), Error::Refused(Refusal::NoFreeBlock)));
        drop(others);
        kill_service();
        notice(&members[0].0);
        members.push(join_on_loopback());
        members.iter().for_each(|(client, receiver)| assert_steered(client.block(), receiver));
    });
}

#[test]
fn strays_are_discarded_and_counted() {
    isolated(|| {
        let ((open, receiver), closed) = (join_on_loopback(), join());
        let departed = join_on_loopback().0.block();
        await_departure(departed);
        let for_qpn =
            [0, 2, 0xff_ffff, closed.block().first_qpn().get(), departed.first_qpn().get()].map(|qpn| packet(qpn, 0));
        let runts = [1, 7, 11].map(|len| packet(open.block().first_qpn().get(), 0)[..len].to_vec());
        for address in ["127.0.0.1", "::1"] {
            for_qpn.iter().chain(&runts).for_each(|stray| send(address, stray));
            send(address, &[]);
            // The byte above the QPN holds congestion bits.
            send(address, &packet(0xc000_0001, 0));
        }
        eventually("counting", || (status().counters.discarded_packets, status().counters.qp1_packets) == (18, 2));
        assert_steered(open.block(), &receiver);
    });
}

#[test]
fn a_reused_socket_starts_empty_and_with_no_overflows() {
    isolated(|| {
        let _keeper = join_on_loopback();
        let (first, receiver) = join_on_loopback();
        let inode = rustix::fs::fstat(&receiver).unwrap().st_ino;
        let block = first.block();
        let large = [packet(block.first_qpn().get(), 0), vec![0; 60_000]].concat();
        let flood = || (0..receiver.buffer_size() / large.len() + 10).for_each(|_| send("127.0.0.1", &large));
        flood();
        while receiver.receive(&mut []).unwrap().is_some() {}
        flood();
        assert!(receive(&receiver).0.overflowed > 0);
        drop((first, receiver));
        await_departure(block);

        let (second, receiver) = join_on_loopback();
        assert_eq!(rustix::fs::fstat(&receiver).unwrap().st_ino, inode);
        send("127.0.0.1", &packet(second.block().first_qpn().get(), 7));
        let (train, bytes) = receive(&receiver);
        assert_eq!((train.overflowed, bytes.last()), (0, Some(&7)));
    });
}

#[test]
fn the_port_is_held_only_while_a_member_needs_it() {
    isolated(|| {
        let _default = join();
        assert!(port_is_free());
        let member = join_on_loopback();
        assert!(!port_is_free());
        drop(member);
        eventually("release of the port", port_is_free);
        let (client, receiver) = join_on_loopback();
        assert_steered(client.block(), &receiver);
    });
}

#[test]
fn a_taken_port_stops_only_those_who_need_it() {
    isolated(|| {
        for address in ["0.0.0.0:4791", "[::1]:4791"] {
            let _holder = UdpSocket::bind(address).unwrap();
            let _default = join();
            let error = join_error(&on("lo"));
            assert!(matches!(error, Error::Refused(Refusal::PortTaken)), "{error}");
        }
        join_on_loopback();
    });
}

#[test]
fn another_programs_shared_port_is_not_taken_over() {
    isolated(|| {
        use rustix::net::{AddressFamily, SocketType, bind, socket, sockopt};
        let holder = Child::fork(|line| {
            let holder = socket(AddressFamily::INET6, SocketType::DGRAM, None).unwrap();
            sockopt::set_socket_reuseport(&holder, true).unwrap();
            bind(&holder, &"[::]:4791".parse::<std::net::SocketAddr>().unwrap()).unwrap();
            tell(line, 0);
            holder
        });
        holder.hear();
        assert!(matches!(join_error(&on("lo")), Error::Refused(Refusal::PortTaken)));
    });
}

#[test]
fn held_acks_leave_after_sigkill() {
    isolated(|| {
        let (peer, receiver) = join_on_loopback();
        let ack =
            |tag| <[u8; 16]>::try_from([packet(peer.block().first_qpn().get(), tag), vec![0; 3]].concat()).unwrap();
        let envelope = |source, destination, flow_label| Envelope {
            source: gid(source),
            destination: gid(destination),
            source_port: 0,
            traffic_class: 0x68,
            hop_limit: 9,
            flow_label,
        };
        let (v4, v6) = (envelope("127.0.0.2", "127.0.0.3", 0), envelope("::1", "::1", 0xabcde));
        let victim = Child::fork(|line| {
            let joined = Client::join(&on("lo")).unwrap();
            let held = joined.0.held_acks();
            (1..=3).for_each(|tag| held.hold(0, &v4, &ack(tag)));
            held.hold(7, &v4, &ack(4));
            held.release(7);
            (5..=6).for_each(|tag| held.hold(15, &v6, &ack(tag)));
            tell(line, 0);
            joined
        });
        victim.hear();
        assert!(!is_readable(&receiver));
        drop(victim);
        for (envelope, tag) in [(v4, 3), (v6, 6)] {
            let (train, datagram) = receive(&receiver);
            assert_eq!(Envelope { source_port: 0, ..train.envelope }, envelope);
            assert_eq!(icrc::verify(&train.envelope, 0, &datagram), Ok((&ack(tag)[..], 0)));
        }
        assert_eq!(status().counters.held_acks_sent, 2);
    });
}
