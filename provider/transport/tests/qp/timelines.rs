//! The rules of the protocol, one story each. The MTU is 256 and PSNs start at 0.

use std::net::IpAddr;
use std::time::Duration;

use softverbs_transport::qp::LinkState::*;
use softverbs_transport::qp::Status::*;
use softverbs_transport::qp::*;
use softverbs_wire::*;

use crate::node::*;

const TIMEOUT: Duration = Duration::from_nanos(4096 << 14);
const ADD_ONE: Work = Work::Atomic { at: Remote { address: 0, rkey: KEY }, operation: Atomic::FetchAdd(1) };

fn read(address: usize) -> Work {
    Work::Read { from: remote(address) }
}

#[test]
fn a_transition_names_what_is_missing_and_what_is_forbidden() {
    let mut node = Node::in_reset(Service::Rc, false);
    let to = |state| Attributes { state, ..attributes() };
    assert_eq!(
        node.modify(Mask::STATE, to(State::Rts)),
        Err(Refusal::Transition { from: State::Reset, to: State::Rts })
    );
    assert_eq!(
        node.modify(Mask::STATE | Mask::PORT | Mask::QKEY, to(State::Init)).unwrap_err().to_string(),
        "RESET to INIT on this RC QP also needs IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX in attr_mask, and does not allow \
         IBV_QP_QKEY"
    );
    assert_eq!(node.qp.state(), State::Reset);
}

#[test]
fn a_gap_gets_one_nak_and_the_requester_goes_back() {
    let (mut a, mut b) = (Node::rc(), Node::rc());
    b.post_receive(0, &[sge(0, 4 * MTU)]);
    a.post(SEND, &[sge(0, 4 * MTU)]);
    let sent = a.output();
    let nak = b.exchange(&[sent[0].clone(), sent[2].clone()]);
    assert_eq!(names(&nak), ["RC_ACK 1 Nak(PsnSequence)"]);
    assert!(b.exchange(&sent[3..]).is_empty());
    let again = a.exchange(&nak);
    assert_eq!(again, sent[1..]);
    a.exchange(&b.exchange(&again));
    assert_eq!((a.completed(), b.completed()), (vec![(0, Success)], vec![(0, Success)]));
}

#[test]
fn silence_uses_the_retries_and_then_flushes() {
    let mut a = Node::new(Service::Rc, Attributes { retry_count: 2, ..attributes() });
    a.post_receive(9, &[]);
    a.post_with(SEND, SendFlags::empty(), &[], QKEY).unwrap();
    a.post(SEND, &[]);
    let sent = a.output();
    assert_eq!([a.wait(Lossless), a.wait(Lossless)], [(TIMEOUT, sent.clone()), (TIMEOUT, sent)]);
    assert_eq!(a.wait(Lossless), (TIMEOUT, vec![]));
    assert_eq!(a.completed(), [(0, RetryExceeded), (1, Flushed), (9, Flushed)]);
    assert_eq!(a.qp.state(), State::Error);
}

#[test]
fn an_unread_packet_uses_no_retry() {
    let mut a = Node::new(Service::Rc, Attributes { retry_count: 0, ..attributes() });
    a.post(SEND, &[]);
    a.output();
    for _ in 0..1000 {
        a.now = a.tick(Unread).unwrap();
    }
    assert_eq!((a.output().len(), a.qp.state()), (0, State::Rts));
}

#[test]
fn probes_repair_a_lost_tail_early_and_use_no_retry() {
    let (mut a, mut b) = (Node::new(Service::Rc, Attributes { retry_count: 1, ..attributes() }), Node::rc());
    a.post(Work::Write { to: remote(0), immediate: None }, &[sge(0, 4 * MTU)]);
    a.output();
    let mut probes = Vec::new();
    for _ in 0..4 {
        probes = a.wait(Lossy).1;
        assert_eq!(names(&probes), ["RC_WRITE_FIRST 0", "RC_WRITE_LAST 3"]);
    }
    assert!(a.now.0 < 5_000_000);
    let rest = a.exchange(&b.exchange(&probes));
    a.exchange(&b.exchange(&rest));
    assert_eq!(a.completed(), [(0, Success)]);
}

#[test]
fn probes_that_are_answered_at_once_do_not_back_off() {
    let (mut a, mut b) = (Node::rc(), Node::rc());
    for _ in 0..5 {
        a.post(read(0), &[]);
        a.output();
        let (waited, probe) = a.wait(Lossy);
        assert_eq!(waited, Duration::from_micros(300));
        a.exchange(&b.exchange(&probe));
    }
}

#[test]
fn a_probe_never_asks_for_a_read_from_beyond_its_first_missing_packet() {
    let (mut a, mut b) = (Node::rc(), Node::rc());
    a.post(read(0), &[sge(0, 4 * MTU)]);
    let answers = b.exchange(&a.output());
    a.exchange(&answers[..1]);
    assert_eq!(names(&a.wait(Lossy).1), ["RC_READ 1"]);
}

#[test]
fn rnr_naks_pause_for_the_responders_timer_until_the_count_runs_out() {
    let (mut a, mut b) = (Node::new(Service::Rc, Attributes { rnr_retry: 1, ..attributes() }), Node::rc());
    a.post(SEND, &[sge(0, 2 * MTU)]);
    let sent = a.output();
    let nak = b.exchange(&sent);
    assert_eq!(names(&nak), ["RC_ACK 0 Rnr(RnrTimer(12))"]);
    assert!(a.exchange(&nak).is_empty());
    assert_eq!(a.wait(Lossy), (Duration::from_micros(640), sent.clone()));
    a.exchange(&b.exchange(&sent));
    assert_eq!((a.completed(), b.qp.state()), (vec![(0, RnrRetryExceeded)], State::Rts));
}

#[test]
fn a_repeated_atomic_gets_its_first_answer_and_does_not_run_again() {
    let (mut a, mut b) = (Node::rc(), Node::rc());
    b.device.memory[..8].fill(0);
    a.post(ADD_ONE, &[sge(0, 8)]);
    let sent = a.output();
    assert_eq!(b.exchange(&sent), b.exchange(&sent));
    assert_eq!(b.device.memory[..8], 1u64.to_ne_bytes());
}

#[test]
fn a_repeated_read_whose_key_is_withdrawn_before_its_answer_leaves_is_no_error() {
    let (mut a, mut b) = (Node::rc(), Node::rc());
    a.post(read(0), &[sge(0, 8)]);
    let sent = a.output();
    a.exchange(&b.exchange(&sent));
    assert!(matches!(b.input(&sent[0]), Err(Discard::Duplicate { .. })));
    b.device.key = !KEY;
    assert_eq!((b.output().len(), b.qp.state()), (0, State::Rts));
}

#[test]
fn an_ack_past_an_unanswered_read_asks_for_it_again() {
    let (mut a, mut b) = (Node::rc(), Node::rc());
    a.post(read(0), &[sge(0, 8)]);
    a.post(Work::Write { to: remote(0), immediate: None }, &[]);
    let sent = a.output();
    let answers = b.exchange(&sent);
    assert_eq!(names(&answers), ["RC_READ_RESPONSE_ONLY 0", "RC_ACK 1"]);
    assert_eq!((a.exchange(&answers[1..]), a.completed()), (sent, vec![]));
}

#[test]
fn depth_and_fences_hold_requests_back() {
    let (mut a, mut b) = (Node::new(Service::Rc, Attributes { max_rd_atomic: 2, ..attributes() }), Node::rc());
    (0..3).for_each(|_| a.post(read(0), &[]));
    a.post_with(Work::Write { to: remote(0), immediate: None }, SendFlags::FENCE, &[], QKEY).unwrap();
    let first = a.output();
    assert_eq!(names(&first), ["RC_READ 0", "RC_READ 1"]);
    let second = a.exchange(&b.exchange(&first));
    assert_eq!(names(&second), ["RC_READ 2"]);
    assert_eq!(names(&a.exchange(&b.exchange(&second))), ["RC_WRITE_ONLY 3"]);
}

#[test]
fn a_long_read_is_asked_for_in_pieces_where_the_link_has_no_back_pressure() {
    let (mut a, mut b) = (Node::rc(), Node::rc());
    a.limit = Some(300);
    (a.device.memory, b.device.memory) = (vec![0; 150_000], (0..150_000).map(|index| (index % 253) as u8).collect());
    a.post(read(0), &[sge(0, 150_000)]);
    let mut requests = a.output();
    for expected in [&["RC_READ 0", "RC_READ 128"][..], &["RC_READ 256", "RC_READ 384"], &["RC_READ 512"]] {
        assert_eq!(names(&requests), expected);
        requests = a.exchange(&b.exchange(&requests));
    }
    assert_eq!(a.completed(), [(0, Success)]);
    assert!(a.device.memory == b.device.memory);
}

#[test]
fn each_remote_error_reaches_both_ends_in_its_class() {
    let write = |to| Work::Write { to, immediate: Some(1) };
    let bad_key = Remote { rkey: 1, ..remote(0) };
    let misaligned = Work::Atomic { at: remote(4), operation: Atomic::FetchAdd(1) };
    for (work, len, receive, requester, responder, event) in [
        (write(bad_key), 8, sge(0, 8), RemoteAccess, LocalAccess, None),
        (write(remote(65_000)), 600, sge(0, 8), RemoteAccess, Flushed, Some(QpEvent::AccessViolation)),
        (read(65_535), 8, sge(0, 8), RemoteAccess, Flushed, Some(QpEvent::AccessViolation)),
        (misaligned, 8, sge(0, 8), RemoteInvalidRequest, Flushed, Some(QpEvent::InvalidRequest)),
        (SEND, 9, sge(0, 8), RemoteInvalidRequest, LocalLength, None),
        (SEND, 8, Sge { key: 1, ..sge(0, 8) }, RemoteOperation, LocalProtection, None),
    ] {
        let (mut a, mut b) = (Node::rc(), Node::rc());
        let before = b.device.memory.clone();
        b.post_receive(9, &[receive]);
        a.post(read(0), &[sge(0, 8)]);
        a.post(work, &[sge(100, len)]);
        a.post(SEND, &[]);
        let sent = a.output();
        a.exchange(&b.exchange(&sent));
        assert_eq!(a.completed(), [(0, Success), (1, requester), (2, Flushed)], "{work:?}");
        assert_eq!((b.completed(), b.device.events.pop()), (vec![(9, responder)], event), "{work:?}");
        assert!(b.device.memory == before, "{work:?}");
    }
}

#[test]
fn a_local_error_waits_its_turn_and_sends_nothing() {
    let (mut a, mut b) = (Node::rc(), Node::rc());
    a.post(read(0), &[]);
    a.post(SEND, &[sge(0, MTU), Sge { key: 1, ..sge(0, 8) }]);
    a.post(SEND, &[]);
    let sent = a.output();
    assert_eq!((names(&sent), a.completed()), (vec!["RC_READ 0".into()], vec![]));
    a.exchange(&b.exchange(&sent));
    assert_eq!(a.completed(), [(0, Success), (1, LocalProtection), (2, Flushed)]);
}

#[test]
fn a_failed_check_uses_no_receive() {
    let (mut a, mut b) = (Node::rc(), Node::rc());
    b.post_receive(0, &[sge(0, 8)]);
    a.post(SEND, &[sge(0, 8)]);
    let sent = a.output().remove(0);
    assert_eq!(b.input(&edited(&sent, |header| header.bth.pkey = PKey(0x8001))), Err(Discard::PKey(PKey(0x8001))));
    let uc = Opcode::from_code(0x24).unwrap();
    assert!(matches!(b.input(&edited(&sent, |header| header.bth.opcode = uc)), Err(Discard::Service { .. })));
    let stranger = Envelope { source: IpAddr::from([10, 0, 0, 9]).into(), ..attributes().address.envelope };
    assert!(matches!(b.input_from(&stranger, &Packet::parse(&sent).unwrap()), Err(Discard::Source { .. })));
    assert_eq!((b.output().len(), b.completed().len()), (0, 0));
    assert_eq!(b.input(&edited(&sent, |header| header.bth.pkey = PKey(0x7fff))), Ok(()));
}

#[test]
fn a_controlled_qkey_in_a_request_means_the_qps_own() {
    let (mut a, mut b) = (Node::new(Service::Ud, attributes()), Node::new(Service::Ud, attributes()));
    b.post_receive(0, &[sge(0, 40)]);
    for qkey in [QKey(0x22), QKey(0x8000_0022)] {
        a.post_with(SEND, SendFlags::empty(), &[], qkey).unwrap();
    }
    let sent = a.output();
    assert_eq!(b.input(&sent[0]), Err(Discard::QKey { got: QKey(0x22), expected: QKEY }));
    assert_eq!((b.input(&sent[1]), b.completed()), (Ok(()), vec![(0, Success)]));
}

#[test]
fn a_send_error_stops_only_the_send_queue_of_a_datagram_qp() {
    let mut a = Node::new(Service::Ud, attributes());
    a.post_receive(9, &[sge(0, 40)]);
    a.post(SEND, &[sge(0, MTU + 1)]);
    a.post(SEND, &[]);
    assert_eq!((a.output().len(), a.completed(), a.qp.state()), (0, vec![(0, LocalLength), (1, Flushed)], State::Sqe));
    a.modify(Mask::STATE, Attributes { state: State::Rts, ..attributes() }).unwrap();
    a.post(SEND, &[]);
    let sent = a.output();
    a.exchange(&sent);
    assert_eq!(a.completed(), [(2, Success), (9, Success)]);
}

#[test]
fn a_datagram_is_not_cut_short_when_the_ports_mtu_shrinks_under_it() {
    let mut a = Node::new(Service::Ud, Attributes { mtu: Mtu::Bytes512, ..attributes() });
    a.post(SEND, &[sge(0, 2 * MTU)]);
    a.modify(Mask::STATE, Attributes { state: State::Rts, ..attributes() }).unwrap();
    assert_eq!(Packet::parse(&a.output()[0]).unwrap().payload.len(), 2 * MTU);
}

#[test]
fn a_drain_finishes_what_has_begun_and_begins_nothing() {
    let (mut a, mut b) = (Node::rc(), Node::rc());
    a.post(read(0), &[]);
    let sent = a.output();
    let drain = Attributes { state: State::Sqd, notify_when_drained: true, ..attributes() };
    a.modify(Mask::STATE | Mask::EN_SQD_ASYNC_NOTIFY, drain).unwrap();
    a.post(read(0), &[]);
    assert!(a.output().is_empty() && a.device.events.is_empty());
    assert!(a.exchange(&b.exchange(&sent)).is_empty());
    assert_eq!(a.device.events, [QpEvent::SendQueueDrained]);
    a.modify(Mask::STATE, Attributes { state: State::Rts, ..attributes() }).unwrap();
    assert_eq!(names(&a.output()), ["RC_READ 1"]);
}

#[test]
fn the_first_packet_in_rtr_announces_the_connection() {
    let (mut a, mut b) = (Node::rc(), Node::in_reset(Service::Rc, false));
    b.bring_up(attributes(), State::Rtr);
    (0..2).for_each(|_| a.post(read(0), &[]));
    assert_eq!(b.exchange(&a.output()).len(), 2);
    assert_eq!(b.device.events, [QpEvent::CommunicationEstablished]);
}
