//! How much a requester sends at once, and how soon it probes. The MTU is 256 and PSNs start at 0.

use std::collections::VecDeque;
use std::time::Duration;

use softverbs_transport::Time;
use softverbs_transport::qp::LinkState::*;
use softverbs_transport::qp::*;
use softverbs_wire::Service;

use crate::node::*;

fn write() -> Work {
    Work::Write { to: remote(0), immediate: None }
}

#[test]
fn a_peer_that_has_read_everything_is_probed_at_once() {
    let mut a = Node::rc();
    a.post(write(), &[]);
    a.output();
    let waits = [(); 3].map(|()| a.wait(LossyAndRead).0);
    assert_eq!(waits, [10, 20, 40].map(Duration::from_micros));
}

#[test]
fn probes_stop_backing_off_after_a_timeout() {
    let mut a = Node::new(Service::Rc, Attributes { retry_count: 2, ..attributes() });
    a.post(write(), &[]);
    a.output();
    let mut sent_by_timeout = [0; 3];
    while !a.wait(Lossy).1.is_empty() {
        sent_by_timeout[(a.now.0 / (4096 << 14)) as usize] += 1;
    }
    assert_eq!(sent_by_timeout, [7, 33, 33]);
    assert_eq!(a.completed(), [(0, Status::RetryExceeded)]);
}

/// In each round the senders fill one buffer in a random order, and the rest is lost.
#[test]
fn sixteen_senders_settle_on_what_one_small_buffer_holds() {
    const BUFFER: usize = 36;
    let mut pairs = [(); 16].map(|()| (Node::rc(), Node::rc(), Vec::new()));
    for (sender, _, output) in &mut pairs {
        sender.limit = Some(BUFFER as u32);
        (0..40).for_each(|_| sender.post(write(), &[sge(0, 100 * MTU)]));
        *output = sender.output();
    }
    let (mut rng, mut offered) = (fastrand::Rng::with_seed(1), Vec::new());
    for _ in 0..1000 {
        offered.push(pairs.iter().map(|(.., output)| output.len()).sum::<usize>());
        rng.shuffle(&mut pairs);
        let mut room = BUFFER;
        for (sender, receiver, output) in &mut pairs {
            output.truncate(room);
            room -= output.len();
            *output = sender.exchange(&receiver.exchange(output));
            sender.now = sender.now + Duration::from_micros(200);
            sender.tick(Lossy);
            output.extend(sender.output());
        }
    }
    let settled = offered[500..].iter().sum::<usize>() / 500;
    assert!(settled < 2 * BUFFER, "{settled} packets a round");
    for (sender, ..) in &mut pairs {
        let completed = sender.completed();
        assert!(!completed.is_empty() && completed.iter().all(|(_, status)| *status == Status::Success));
    }
}

/// Runs ten READs of 50 packets, at 1% loss, against a responder like rxe on a slow machine: it answers every request in
/// full and in turn, in bursts, and not at all until `pause` is over. Returns how many responses it was asked for.
fn read_from_a_slow_responder(seed: u64, pause: Duration) -> usize {
    const READS: usize = 10;
    let mut rng = fastrand::Rng::with_seed(seed);
    let (mut a, mut b) = (Node::new(Service::Rc, Attributes { timeout: 15, ..attributes() }), Node::rc());
    (0..READS).for_each(|_| a.post(Work::Read { from: remote(0) }, &[sge(0, 50 * MTU)]));
    let (mut backlog, mut completed, mut asked_for) = (VecDeque::new(), Vec::new(), 0);
    while completed.len() < READS {
        let served = if a.now >= Time(0) + pause && rng.u8(..4) == 0 { backlog.len().min(2) } else { 0 };
        let mut requests = a.exchange(&Vec::from_iter(backlog.drain(..served).filter(|_| rng.u8(..100) != 0)));
        a.now = a.now + Duration::from_micros(100);
        a.tick(Lossy);
        requests.extend(a.output());
        for request in requests {
            let responses = b.exchange(&[request]);
            asked_for += responses.len();
            backlog.extend(responses);
        }
        completed.extend(a.completed());
    }
    assert!(completed.iter().all(|(_, status)| *status == Status::Success), "seed {seed}");
    asked_for
}

#[test]
fn the_responses_after_a_loss_draw_no_flood_of_repeated_reads() {
    for seed in 0..20 {
        let asked_for = read_from_a_slow_responder(seed, Duration::ZERO);
        assert!(asked_for < 6 * 500, "seed {seed}: {asked_for} packets");
    }
}

#[test]
fn the_answers_to_old_probes_use_no_retry() {
    for seed in 0..5 {
        read_from_a_slow_responder(seed, Duration::from_millis(800));
    }
}
