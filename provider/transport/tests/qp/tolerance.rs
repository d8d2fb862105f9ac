//! What real NICs are known to do, which rxe and softverbs themselves do not.

use std::time::Duration;

use softverbs_transport::qp::Status::Success;
use softverbs_transport::qp::*;
use softverbs_wire::*;

use crate::node::*;

const WRITE: Work = Work::Write { to: Remote { address: 0, rkey: KEY }, immediate: None };
const READ: Work = Work::Read { from: Remote { address: 1000, rkey: KEY } };

fn ack(psn: u32, syndrome: Syndrome) -> Vec<u8> {
    let mut bytes = vec![0; 16];
    let aeth = Aeth { syndrome, msn: Msn::new(0) };
    Header { aeth, ..Header::new(Opcode::ACKNOWLEDGE, attributes().destination, Psn::new(psn)) }.emit(0, &mut bytes);
    bytes
}

#[test]
fn migreq_is_sent_and_neither_it_nor_reserved_bits_are_checked() {
    let (mut a, mut b) = (Node::rc(), Node::rc());
    a.post(WRITE, &[sge(0, 8)]);
    let mut sent = a.output().remove(0);
    assert_eq!(sent[1] & 0x40, 0x40);
    (sent[1], sent[4], sent[8]) = (sent[1] & !0x40, 0x3f, 0xff);
    assert_eq!(names(&b.exchange(&[sent])), ["RC_ACK 0"]);
}

#[test]
fn a_credit_code_of_zero_stalls_nothing() {
    let mut a = Node::rc();
    a.post(SEND, &[]);
    a.output();
    a.input(&ack(0, Syndrome::Ack { credits: 0 })).unwrap();
    (0..3).for_each(|_| a.post(SEND, &[]));
    assert_eq!((a.output().len(), a.completed()), (3, vec![(0, Success)]));
}

#[test]
fn acks_are_cumulative_and_may_come_mid_message() {
    let mut a = Node::rc();
    (0..3).for_each(|_| a.post(WRITE, &[sge(0, 3 * MTU)]));
    a.output();
    a.input(&ack(1, Syndrome::ACK)).unwrap();
    assert_eq!(a.completed(), []);
    a.input(&ack(6, Syndrome::ACK)).unwrap();
    assert_eq!(a.completed(), [(0, Success), (1, Success)]);
    assert_eq!(names(&a.exchange(&[ack(8, Syndrome::Nak(Nak::PsnSequence))])), ["RC_WRITE_LAST 8"]);
}

#[test]
fn a_request_for_an_ack_mid_message_is_answered() {
    let (mut a, mut b) = (Node::rc(), Node::rc());
    a.post(WRITE, &[sge(0, 3 * MTU)]);
    assert_eq!(names(&b.exchange(&[edited(&a.output()[0], |header| header.bth.ack_request = true)])), ["RC_ACK 0"]);
}

#[test]
fn reissued_reads_use_no_read_slots() {
    let (mut a, mut b) = (Node::rc(), Node::new(Service::Rc, Attributes { max_dest_rd_atomic: 2, ..attributes() }));
    (0..3).for_each(|_| a.post(READ, &[sge(0, 3 * MTU)]));
    let reads = a.output();
    let answers = b.exchange(&reads[..2]);
    // The second response is lost, so the rest of that READ and all later ones come again, and then a new one.
    let again = a.exchange(&[answers[0].clone(), answers[2].clone()]);
    assert_eq!(names(&again), ["RC_READ 1", "RC_READ 3", "RC_READ 6"]);
    a.exchange(&b.exchange(&again));
    assert_eq!(a.completed(), [(0, Success), (1, Success), (2, Success)]);
}

#[test]
fn a_reissued_read_may_be_answered_afresh_or_continued() {
    for continues in [false, true] {
        let (mut a, mut b) = (Node::rc(), Node::rc());
        a.post(READ, &[sge(0, 3 * MTU)]);
        let answers = b.exchange(&a.output());
        let afresh = b.exchange(&a.exchange(&[answers[0].clone(), answers[2].clone()]));
        assert_eq!(names(&afresh), ["RC_READ_RESPONSE_FIRST 1", "RC_READ_RESPONSE_LAST 2"]);
        a.exchange(if continues { &answers[1..] } else { &afresh });
        assert_eq!(a.completed(), [(0, Success)]);
        assert_eq!(a.device.memory[..3 * MTU], b.device.memory[1000..1000 + 3 * MTU]);
    }
}

#[test]
fn early_duplicates_are_acknowledged_and_change_nothing() {
    let (mut a, mut b) = (Node::rc(), Node::rc());
    (0..2).for_each(|id| b.post_receive(id, &[sge(0, 2 * MTU)]));
    a.post(SEND, &[sge(0, 2 * MTU)]);
    let sent = a.output();
    let stutter = [0, 0, 1, 0, 1].map(|index| sent[index].clone());
    assert_eq!((names(&b.exchange(&stutter)), b.completed()), (vec!["RC_ACK 1".into()], vec![(0, Success)]));
}

#[test]
fn the_rnr_nak_for_a_long_write_with_immediate_names_its_last_packet() {
    let (mut a, mut b) = (Node::rc(), Node::rc());
    a.post(Work::Write { to: remote(0), immediate: Some(5) }, &[sge(0, 3 * MTU)]);
    let nak = b.exchange(&a.output());
    assert_eq!(names(&nak), ["RC_ACK 2 Rnr(RnrTimer(12))"]);
    a.exchange(&nak);
    b.post_receive(0, &[]);
    let again = a.wait(LinkState::Lossless).1;
    assert_eq!(names(&again), ["RC_WRITE_LAST_IMM 2"]);
    a.exchange(&b.exchange(&again));
    assert_eq!((a.completed(), b.device.completions[0].len), (vec![(0, Success)], 3 * MTU as u32));
}

#[test]
fn marked_packets_are_answered_with_one_congestion_notice_a_tick() {
    let (mut a, mut b) = (Node::rc(), Node::rc());
    (0..3).for_each(|_| a.post(WRITE, &[]));
    let marked = Envelope { traffic_class: 0b11, ..attributes().address.envelope };
    let answers = a.output().into_iter().enumerate().map(|(index, packet)| {
        b.input_from(&marked, &Packet::parse(&packet).unwrap()).unwrap();
        let output = b.output();
        if index == 1 {
            b.tick(LinkState::Lossy);
        }
        output
    });
    let answers: Vec<_> = answers.flatten().collect();
    assert_eq!(names(&answers), ["CNP 0", "RC_ACK 0", "RC_ACK 1", "CNP 0", "RC_ACK 2"]);
    assert_eq!(answers[0], [&[0x81, 0, 0xff, 0xff, 0x40, 0, 0x40, 0][..], &[0; 20]].concat());
}

#[test]
fn congestion_notices_slow_a_qp_down_until_it_recovers() {
    let mut a = Node::new(Service::Uc, attributes());
    let notice =
        Packet { header: Header::new(Opcode::CONGESTION_NOTICE, a.qp.number(), Psn::new(0)), payload: &[0; 16] };
    let mut sent_in_a_millisecond = |is_congested: bool| {
        if is_congested {
            // With no ECN mark before it, as NICs send them.
            a.input_from(&attributes().address.envelope, &notice).unwrap();
        }
        while a.qp.pending_sends() < 20 {
            a.post(WRITE, &[sge(0, 256 * MTU)]);
        }
        a.tick(LinkState::Lossy);
        let sent = a.output().len();
        a.now = a.now + Duration::from_millis(1);
        a.tick(LinkState::Lossy);
        sent
    };
    let unlimited = sent_in_a_millisecond(false);
    assert_eq!([(); 4].map(|()| sent_in_a_millisecond(true)), [256, 128, 64, 32]);
    let recovery: Vec<_> = (0..50).map(|_| sent_in_a_millisecond(false)).collect();
    assert!(recovery.is_sorted() && recovery[0] < 64 && recovery[49] == unlimited, "{recovery:?}");
}
