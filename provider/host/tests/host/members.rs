//! What the service does for its members: blocks, introductions, questions and groups.

use std::collections::BTreeSet;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use rustix::net::{self, SendFlags};
use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};
use softverbs_host::client::{Client, Introduction, Notice};
use softverbs_host::{Block, Errno, Error, LinkChoice, Profile, Refusal, inspect};

use crate::support::*;

fn in_fabric(name: &str) -> Client {
    Client::join(&Profile { fabric: Some(name.into()), ..Profile::default() }).unwrap().0
}

#[test]
fn blocks_are_given_out_cyclically_except_the_first_and_last() {
    isolated(|| {
        let keeper = join();
        let blocks: Vec<_> = (0..Block::COUNT - 3).map(|_| join().block().index()).collect();
        let own = keeper.block().index();
        assert_eq!(blocks, (own + 1..Block::COUNT - 1).chain(1..own).collect::<Vec<_>>());
        assert_eq!(join().block().index(), blocks[0]);
        assert_eq!(Block::of(keeper.block().first_qpn()), keeper.block());
    });
}

#[test]
fn an_introduction_delivers_the_ring_and_bell_before_it_returns() {
    isolated(|| {
        let (a, b) = (join(), join());
        let [(ring, ring_end), (bell, bell_end)] = [(); 2].map(|()| UnixStream::pair().unwrap());
        assert!(b.next_notice().is_none() && !is_readable(b.notice_fd()));
        assert_eq!(a.introduce(b.block(), ring.as_fd(), bell.as_fd()).unwrap(), Introduction::Ring);
        assert!(is_readable(b.notice_fd()));
        let Some(Notice::Ring { from, ring, bell }) = b.next_notice() else { panic!("no ring") };
        assert_eq!(from, a.block());
        assert!(rustix::io::fcntl_getfd(&ring).unwrap().contains(rustix::io::FdFlags::CLOEXEC));
        tell(&ring.into(), 1);
        tell(&bell.into(), 2);
        assert_eq!((hear(&ring_end), hear(&bell_end)), (1, 2));
    });
}

#[test]
fn the_link_depends_on_both_profiles() {
    isolated(|| {
        let udp = || Client::join(&Profile { link: LinkChoice::Udp, ..Profile::default() }).unwrap();
        let ((udp, receiver), (other_udp, _)) = (udp(), udp());
        assert!(receiver.is_some(), "--link udp implies an interface");
        let (plain, red, other_red, blue) = (join(), in_fabric("red"), in_fabric("red"), in_fabric("blue"));
        for (from, to, expected) in [
            (&udp, &other_udp, Introduction::Udp),
            (&udp, &plain, Introduction::Ring),
            (&plain, &udp, Introduction::Ring),
            (&red, &other_red, Introduction::Ring),
            (&red, &blue, Introduction::Nobody),
            (&plain, &red, Introduction::Nobody),
        ] {
            assert_eq!(introduce(from, to.block()).unwrap(), expected);
        }
        assert_eq!(introduce(&plain, Block::try_from(0).unwrap()).unwrap(), Introduction::Nobody);
        assert_eq!(plain.ask(red.block(), b"?").unwrap(), None);
        assert!(blue.next_notice().is_none());
        let error = join_error(&Profile { fabric: Some("red".into()), ..on("lo") });
        assert!(matches!(error, Error::Refused(Refusal::FabricOnNetwork)), "{error}");
    });
}

#[test]
fn questions_and_answers_of_any_size_are_relayed() {
    isolated(|| {
        let (asker, oracle) = (join(), join());
        for len in [0, 1, 2030, 2040, 2050, 1 << 20] {
            let question: Vec<u8> = (0..len).map(|index| index as u8).collect();
            let exchange = || {
                std::thread::scope(|scope| {
                    let asking = scope.spawn(|| asker.ask(oracle.block(), &question).unwrap());
                    let Notice::Question { ticket, question: heard } = notice(&oracle) else { panic!("no question") };
                    // Asking holds up no other call, and only the one who was asked can answer.
                    asker.answer(ticket, b"not mine to say");
                    assert_eq!(asker.group_members(gid("239.1.1.1")).unwrap(), []);
                    oracle.answer(ticket, &heard.repeat(2));
                    asking.join().unwrap()
                })
            };
            // The asker waits for a second, which a stalled machine may use up.
            assert!((0..10).find_map(|_| exchange()) == Some(question.repeat(2)));
        }
        assert_eq!(inspect::ask(oracle.block(), b"ignored").unwrap(), None);
    });
}

#[test]
fn group_membership_follows_joins_leaves_deaths_and_fabrics() {
    isolated(|| {
        let group = gid("239.1.1.1");
        let (watcher, a, b, outsider) = (join(), join(), join(), in_fabric("other"));
        let members = || watcher.group_members(group).unwrap().into_iter().collect::<BTreeSet<_>>();
        let changed = || assert!(matches!(notice(&watcher), Notice::GroupChanged(changed) if changed == group));
        assert_eq!(members(), [].into());
        outsider.join_group(group).unwrap();
        a.join_group(gid("239.1.1.2")).unwrap();
        assert!(watcher.next_notice().is_none());
        a.join_group(group).unwrap();
        b.join_group(group).unwrap();
        changed();
        assert!(watcher.next_notice().is_none(), "one notice for each look");
        assert_eq!(members(), [a.block(), b.block()].into());
        a.leave_group(group);
        changed();
        assert_eq!(members(), [b.block()].into());
        drop(b);
        changed();
        assert_eq!(members(), [].into());
    });
}

#[test]
fn a_stopped_member_holds_up_nobody_and_later_gets_its_backlog() {
    isolated(|| {
        let sleeper = Child::fork(|line| {
            let client = join();
            tell(line, client.block().into());
            for _ in 0..hear(line) {
                assert!(matches!(notice(&client), Notice::Ring { .. }));
            }
            tell(line, client.next_notice().is_none().into());
            client
        });
        let block = sleeper.hear().try_into().unwrap();
        rustix::process::kill_process(sleeper.pid, Signal::STOP).unwrap();
        // Descriptors in transit count against the sender's limit.
        let maximum = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
        let client = join();
        let accepted = (0..5000).take_while(|_| introduce(&client, block).is_ok()).count();
        assert!(accepted > 1000, "{accepted}");
        assert!(matches!(introduce(&client, block), Err(Error::Refused(Refusal::Backlogged))));
        assert_eq!(status().counters.notices_dropped, 2);
        rustix::process::kill_process(sleeper.pid, Signal::CONT).unwrap();
        sleeper.tell(accepted as u16);
        assert_eq!(sleeper.hear(), 1);
    });
}

#[test]
fn a_forked_child_neither_disturbs_its_parent_nor_keeps_it_alive() {
    isolated(|| {
        let observer = join();
        let (client, _receiver) = join_on_loopback();
        let block = client.block();
        let child = Child::fork(|line| {
            client.abandon_in_child();
            assert!(matches!(introduce(&client, block), Err(Error::Abandoned)));
            assert!(matches!(client.ask(block, b""), Err(Error::Abandoned)));
            assert!(client.next_notice().is_none());
            let envelope =
                softverbs_wire::Envelope { source: gid("::1"), destination: gid("::1"), ..Default::default() };
            client.held_acks().hold(0, &envelope, &[0; 16]);
            let own = join();
            tell(line, own.block().into());
            own
        });
        assert_ne!(child.hear(), block.into());
        introduce(&observer, block).unwrap();
        assert!(matches!(notice(&client), Notice::Ring { .. }));
        drop(client);
        await_departure(block);
        assert_eq!(status().counters.held_acks_sent, 0);
    });
}

#[test]
fn a_shortage_of_descriptors_is_named_and_passes() {
    isolated(|| {
        let _keeper = join();
        let limit = getrlimit(Resource::Nofile);
        let enough = (3..64).find(|&files| {
            setrlimit(Resource::Nofile, Rlimit { current: Some(files), ..limit }).unwrap();
            Client::join(&on("lo")).inspect_err(|error| assert_eq!(error.errno(), Errno::MFILE, "{error}")).is_ok()
        });
        assert!(enough.is_some());
    });
}

#[test]
fn malformed_requests_end_only_their_own_connection() {
    isolated(|| {
        let client = join();
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let socket = seqpacket();
            net::connect(&socket, &service_name(0)).unwrap();
            // Small bytes are the likeliest to be valid tags and lengths.
            let request: Vec<_> =
                (0..random.usize(1..24)).map(|index| random.u8(..=if index == 0 { 1 } else { 9 })).collect();
            net::send(&socket, &request, SendFlags::empty()).unwrap();
            await_readable(socket);
        }
        assert!(status().counters.protocol_errors > 1000);
        assert_eq!(introduce(&client, client.block()).unwrap(), Introduction::Ring);
        assert!(matches!(notice(&client), Notice::Ring { .. }), "the service was restarted");
    });
}
