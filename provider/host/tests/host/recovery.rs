//! The service dies, and nobody has to help.

use std::time::{Duration, Instant};

use rustix::process::{Signal, pidfd_send_signal};
use softverbs_host::client::{Client, Introduction, Notice};
use softverbs_host::{Block, Profile, inspect};
use softverbs_wire::Envelope;

use crate::support::*;

#[test]
fn traffic_flows_without_a_service_and_members_get_everything_back() {
    isolated(|| {
        let group = gid("ff0e::77");
        let mut members: Vec<_> = (0..12).map(|_| join_on_loopback()).collect();
        let plain = join();
        plain.join_group(group).unwrap();
        for _ in 0..3 {
            kill_service();
            // With no service to keep it open, this one's socket would give its index to another.
            members.remove(1);
            members.iter().for_each(|(client, receiver)| assert_steered(client.block(), receiver));
            assert!(inspect::status().unwrap().is_none());

            for client in members.iter().map(|(client, _)| client).chain([&plain]) {
                assert!(matches!(notice(client), Notice::Rejoined));
                assert!(!is_readable(client.notice_fd()));
            }
            members.push(join_on_loopback());
            members.iter().for_each(|(client, receiver)| assert_steered(client.block(), receiver));
            assert_eq!(status().processes.len(), members.len() + 1);
            assert_eq!(plain.group_members(group).unwrap(), [plain.block()]);
            send("::1", &packet(1, 0));
            eventually("QP1 is served again", || status().counters.qp1_packets == 1);
        }
        let envelope = Envelope { source: gid("::1"), destination: gid("::1"), ..Envelope::default() };
        members.remove(0).0.held_acks().hold(0, &envelope, &[0; 16]);
        eventually("the successor sends held ACKs", || status().counters.held_acks_sent == 1);
    });
}

#[test]
fn a_member_that_has_not_rejoined_keeps_its_packets() {
    isolated(|| {
        let ((slow, slow_receiver), (quick, _receiver)) = (join_on_loopback(), join_on_loopback());
        kill_service();
        notice(&quick);
        let newcomers: Vec<_> = (0..10).map(|_| join_on_loopback()).collect();
        assert_steered(slow.block(), &slow_receiver);
        newcomers.iter().for_each(|(client, receiver)| assert_steered(client.block(), receiver));
        assert!(matches!(notice(&slow), Notice::Rejoined));
        assert_steered(slow.block(), &slow_receiver);
    });
}

#[test]
fn a_member_that_has_not_rejoined_keeps_its_block() {
    isolated(|| {
        let slow = join();
        kill_service();
        let quick = join();
        let given: Vec<_> = (0..Block::COUNT).map(|_| join().block()).chain([quick.block()]).collect();
        assert!(!given.contains(&slow.block()));
        assert!(matches!(notice(&slow), Notice::Rejoined));
    });
}

#[test]
fn a_newcomer_waits_for_the_vault() {
    isolated(|| {
        let (veteran, veterans_receiver) = join_on_loopback();
        kill_service();
        let (started, newcomer) = (Instant::now(), std::thread::spawn(|| Client::join(&on("lo"))));
        eventually("a successor", || inspect::status().unwrap().is_some());
        std::thread::sleep(Duration::from_millis(100));
        // It waits for two seconds, which a stalled machine may use up.
        let has_given_up = || started.elapsed() >= Duration::from_secs(2);
        assert!(!newcomer.is_finished() || has_given_up());
        notice(&veteran);
        let (newcomer, receiver) = match newcomer.join().unwrap() {
            Err(_) if has_given_up() => join_on_loopback(),
            joined => joined.map(|(client, receiver)| (client, receiver.unwrap())).unwrap(),
        };
        assert_steered(newcomer.block(), &receiver);
        assert_steered(veteran.block(), &veterans_receiver);
    });
}

#[test]
fn a_request_rejoins_by_itself_and_unread_notices_are_kept() {
    isolated(|| {
        let (a, b) = (join(), join());
        introduce(&b, a.block()).unwrap();
        kill_service();
        notice(&b);
        assert_eq!(introduce(&a, b.block()).unwrap(), Introduction::Ring);
        assert!(matches!(notice(&a), Notice::Ring { from, .. } if from == b.block()));
        assert!(matches!(notice(&a), Notice::Rejoined));
    });
}

#[test]
fn a_request_in_flight_is_repeated_to_the_successor() {
    isolated(|| {
        let (client, service) = (join(), service());
        pidfd_send_signal(&service, Signal::STOP).unwrap();
        std::thread::scope(|scope| {
            let request = scope.spawn(|| introduce(&client, client.block()));
            std::thread::sleep(Duration::from_millis(50));
            assert!(client.next_notice().is_none(), "notices do not wait for requests");
            pidfd_send_signal(&service, Signal::KILL).unwrap();
            assert!(matches!(notice(&client), Notice::Rejoined));
            assert_eq!(request.join().unwrap().unwrap(), Introduction::Ring);
        });
        assert!(matches!(notice(&client), Notice::Ring { .. }));
        assert!(client.next_notice().is_none());
    });
}

#[test]
fn a_member_that_cannot_start_a_successor_rests_and_tries_again() {
    isolated(|| {
        let (_starter, _) = Child::member(&Profile::default());
        set_env("SOFTVERBS_EXE", "/no/such/softverbs");
        let client = join();
        kill_service();
        let started = Instant::now();
        assert!(matches!(notice(&client), Notice::Trouble(error) if error.to_string().contains("/no/such/softverbs")));
        assert!(
            !is_readable(client.notice_fd()) || started.elapsed() >= Duration::from_secs(1),
            "a progress thread would spin"
        );
        set_env("SOFTVERBS_EXE", std::env::current_exe().unwrap());
        let _helper = join_on_loopback();
        assert!(matches!(notice(&client), Notice::Rejoined));
    });
}
