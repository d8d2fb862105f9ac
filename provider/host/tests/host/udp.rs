//! Trains and their envelopes, through the kernel.

use std::fs::File;
use std::io::Read;
use std::net::UdpSocket;
use std::os::fd::AsFd;

use rustix::net::{self, AddressFamily, SocketType, ipproto};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};
use softverbs_host::client::Client;
use softverbs_host::interfaces::{LOOPBACK_IFINDEX, PortView};
use softverbs_host::udp::{Receiver, Senders};
use softverbs_host::{Block, Errno};
use softverbs_wire::{Envelope, UDP_PORT};

use crate::support::*;

/// An interface, perhaps in another namespace.
struct Exit {
    namespace: Option<File>,
    ifindex: u32,
}

impl Exit {
    fn here(ifindex: u32) -> Self {
        Self { namespace: None, ifindex }
    }

    /// Returns the envelope that the receiver must see.
    fn send(&self, from: &str, to: &str, train: &[u8], segment_len: usize) -> Result<Envelope, Errno> {
        let (source, destination) = (gid(from), gid(to));
        let flow_label = if destination.is_ipv4() { 0 } else { 0x12345 };
        let envelope = Envelope { source, destination, source_port: 0, traffic_class: 0x6a, hop_limit: 17, flow_label };
        let send = || {
            if let Some(namespace) = &self.namespace {
                move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
            }
            let mut senders = Senders::default();
            let sender = senders.get(self.ifindex, 0, &envelope)?;
            sender.send(&envelope, train, segment_len).map(|()| Envelope { source_port: sender.port(), ..envelope })
        };
        std::thread::scope(|scope| scope.spawn(send).join().unwrap())
    }
}

/// Three packets of 100 bytes and one of 20.
fn train_for(block: Block) -> Vec<u8> {
    let padded = |(tag, len)| packet(block.first_qpn().get(), tag).into_iter().chain(0..).take(len);
    [(1, 100), (2, 100), (3, 100), (4, 20)].into_iter().flat_map(padded).collect()
}

fn ifindex(name: &str) -> u32 {
    PortView::survey(Some(name)).unwrap().netdev.unwrap().ifindex
}

fn raise(name: &str, host: u8) {
    ip(&format!("address add 10.9.0.{host}/24 dev {name}"));
    ip(&format!("address add fd09::{host}/64 dev {name} nodad"));
    ip(&format!("address add fe80::{host}/64 dev {name} nodad"));
    ip(&format!("link set {name} up"));
}

/// Joins this namespace's `near` to `far` in another.
fn far_exit() -> Exit {
    let set_up = || {
        // SAFETY: only the network namespace is unshared.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.unwrap();
        ip(&format!("link add far type veth peer name near netns {}", std::process::id()));
        raise("far", 2);
        Exit { namespace: Some(File::open("/proc/thread-self/ns/net").unwrap()), ifindex: ifindex("far") }
    };
    let far = std::thread::spawn(set_up).join().unwrap();
    raise("near", 1);
    // IPv6 has no route for multicast until the kernel has noticed the carrier.
    for (exit, source) in [(&far, "fd09::2"), (&Exit::here(ifindex("near")), "fd09::1")] {
        eventually("carrier", || exit.send(source, "ff0e::1", &[0], 1).is_ok());
    }
    far
}

fn assert_carried(exit: &Exit, (client, receiver): &(Client, Receiver), from: &str, to: &str, ifindex: u32) {
    let bytes = train_for(client.block());
    for len in [bytes.len(), 100] {
        let envelope =
            exit.send(from, to, &bytes[..len], 100).unwrap_or_else(|errno| panic!("{from} to {to}: {errno}"));
        let (train, received) = receive(receiver);
        assert_eq!((train.envelope, train.segment_len, train.ifindex), (envelope, 100, ifindex));
        assert_eq!(received, bytes[..len]);
    }
}

#[test]
fn a_lane_keeps_its_port_while_idle_ones_are_closed() {
    isolated(|| {
        let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
        let (mut senders, before) = (Senders::default(), descriptors());
        let envelope = Envelope { source: gid("127.0.0.1"), destination: gid("127.0.0.1"), ..Envelope::default() };
        let mut port = |lane| senders.get(0, lane, &envelope).unwrap().port();
        let kept = port(0);
        for lane in 1..300 {
            assert_ne!(port(lane), kept);
            assert_eq!(port(0), kept);
            assert!(descriptors() <= before + 128);
        }
        for lane in [300, 301] {
            std::thread::sleep(std::time::Duration::from_millis(1100));
            port(lane);
            assert_eq!(port(0), kept);
        }
        assert_eq!(descriptors(), before + 3);
    });
}

#[test]
fn trains_cross_a_link_with_their_envelopes() {
    isolated(|| {
        let (exit, member) = (far_exit(), join_on_loopback());
        for (from, to) in [("10.9.0.2", "10.9.0.1"), ("fd09::2", "fd09::1"), ("fe80::2", "fe80::1")] {
            assert_carried(&exit, &member, from, to, ifindex("near"));
            let oversized = exit.send(from, to, &[0; 1500], 1500);
            assert_eq!(oversized, Err(Errno::MSGSIZE), "it must not be fragmented");
        }
        assert_eq!(exit.send("10.9.0.2", "fd09::1", &[0], 1), Err(Errno::AFNOSUPPORT));
    });
}

#[test]
fn every_local_address_is_reached_from_any_interface() {
    isolated(|| {
        let (_far, member, near) = (far_exit(), join_on_loopback(), ifindex("near"));
        for own in [LOOPBACK_IFINDEX, near] {
            let exit = Exit::here(own);
            for address in ["127.0.0.1", "::1"] {
                assert_carried(&exit, &member, address, address, LOOPBACK_IFINDEX);
            }
            assert_carried(&exit, &member, "10.9.0.1", "10.9.0.1", own);
            assert_carried(&exit, &member, "fd09::1", "fd09::1", near);
        }
        assert_carried(&Exit::here(near), &member, "fe80::1", "fe80::1", near);
    });
}

#[test]
fn ipv4_ids_count_from_zero_in_each_train_with_df_set() {
    isolated(|| {
        let raw = net::socket(AddressFamily::INET, SocketType::RAW, Some(ipproto::UDP)).unwrap();
        // Makes the kernel segment before the device, as it does for one that cannot.
        ip("link set lo gso_max_segs 1");
        let exit = Exit::here(LOOPBACK_IFINDEX);
        let mut raw = File::from(raw);
        for packets in [3, 1, 2] {
            exit.send("127.0.0.1", "127.0.0.1", &vec![0; 100 * packets], 100).unwrap();
            for id in 0..packets as u8 {
                let mut header = [0; 20];
                await_readable(&raw);
                raw.read_exact(&mut header).unwrap();
                assert_eq!(header[2..8], [0, 128, 0, id, 0x40, 0]);
            }
        }
    });
}

#[test]
fn ipv6_packets_without_a_checksum_are_accepted() {
    isolated(|| {
        let (client, receiver) = join_on_loopback();
        let raw = net::socket(AddressFamily::INET6, SocketType::RAW, Some(ipproto::UDP)).unwrap();
        let payload = packet(client.block().first_qpn().get(), 1);
        let header = [50_000, UDP_PORT, 8 + payload.len() as u16, 0].map(u16::to_be_bytes);
        UdpSocket::from(raw).send_to(&[header.as_flattened(), &payload].concat(), "[::1]:0").unwrap();
        let (train, bytes) = receive(&receiver);
        assert_eq!((bytes, train.envelope.source_port), (payload, 50_000));
    });
}

#[test]
fn multicast_reaches_only_the_sockets_of_its_group() {
    isolated(|| {
        let (far, member, near) = (far_exit(), join_on_loopback(), ifindex("near"));
        let own_exit = Exit::here(near);
        for (own, from, group, other) in [
            ("10.9.0.1", "10.9.0.2", "239.9.0.1", "239.9.0.2"),
            ("fd09::1", "fd09::2", "ff0e::9:1", "ff0e::9:2"),
            ("fe80::1", "fe80::2", "ff02::9:1", "ff02::9:2"),
        ] {
            let listeners = [(); 2].map(|()| Receiver::join_group(gid(group), near).unwrap());
            let bystanders = [(other, near), (group, LOOPBACK_IFINDEX)];
            let bystanders = bystanders.map(|(group, ifindex)| Receiver::join_group(gid(group), ifindex).unwrap());
            own_exit.send(own, group, &packet(0xff_ffff, 1), 100).unwrap();
            let sent = far.send(from, group, &packet(0xff_ffff, 2), 100).unwrap();
            for listener in &listeners {
                let (train, bytes) = receive(listener);
                assert_eq!((train.envelope, train.ifindex, bytes), (sent, near, packet(0xff_ffff, 2)));
            }
            assert!(!bystanders.iter().any(is_readable), "{group}");
            assert_steered(member.0.block(), &member.1);
        }
        assert_eq!(status().counters, Default::default());
    });
}

/// Makes `socket(AF_INET6, ..)` fail, here and in all descendants, as it does on a kernel without IPv6.
fn remove_ipv6() {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    let step = |code: u32, k: u32, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = [
        step(BPF_LD | BPF_W | BPF_ABS, std::mem::offset_of!(libc::seccomp_data, nr) as u32, 0),
        step(BPF_JMP | BPF_JEQ, libc::SYS_socket as u32, 3),
        step(BPF_LD | BPF_W | BPF_ABS, std::mem::offset_of!(libc::seccomp_data, args) as u32, 0),
        step(BPF_JMP | BPF_JEQ, libc::AF_INET6 as u32, 1),
        step(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EAFNOSUPPORT as u32, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the program outlives the call.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) }, 0);
}

#[test]
fn ipv4_works_on_a_kernel_without_ipv6() {
    isolated(|| {
        remove_ipv6();
        let (member, exit) = (join_on_loopback(), Exit::here(LOOPBACK_IFINDEX));
        assert_eq!(net::sockopt::socket_domain(&member.1), Ok(AddressFamily::INET));
        assert_carried(&exit, &member, "127.0.0.2", "127.0.0.1", LOOPBACK_IFINDEX);
        assert_eq!(exit.send("::1", "::1", &[0], 1), Err(Errno::AFNOSUPPORT));
    });
}
