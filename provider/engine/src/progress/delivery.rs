//! Hands each packet that has arrived to its QP.

use std::time::Duration;

use softverbs_transport::qp::{Discard, State};
use softverbs_wire::{Operation, Parts, Qpn, Service};

use crate::clock;
use crate::device::Core;
use crate::diagnosis::counters::Counter;
use crate::diagnosis::taps::Stream;
use crate::link::{Incoming, Via};
use crate::objects::{QueuePair, Resources};

/// UC and UD have no flow control, and a link is far faster than a program. So once a QP has shown this many packets
/// of a stream, and while its program has completions yet to poll, a message with no receive waits in its link.
const STREAM_FROM: u64 = 16;
const STARVED_AT_MOST: Duration = Duration::from_millis(200);

impl Core {
    /// Returns false if the packet should stay in its link and be offered again.
    #[inline(always)]
    pub fn accept(&mut self, incoming: &Incoming, port_is_down: bool) -> bool {
        let qpn = incoming.packet.header.bth.destination;
        if port_is_down {
            self.observer.counters.add(Counter::PortDown, 1);
            return true;
        }
        let Some(qp) = self.qps.find(qpn).filter(|qp| !qp.is_inherited) else { return self.accept_unowned(incoming) };
        if qp.transport.service() != Service::Rc && should_wait(qp, &self.resources, incoming) {
            return false;
        }
        if self.observer.taps.is_none() {
            self.deliver(qpn, incoming);
        } else {
            self.deliver_tapped(qpn, incoming);
        }
        true
    }

    #[cold]
    fn accept_unowned(&mut self, incoming: &Incoming) -> bool {
        let group = incoming.arrival.envelope.destination;
        let is_multicast = incoming.packet.header.bth.destination == Qpn::MULTICAST;
        let Some(members) = self.groups.get_mut(&group).filter(|_| is_multicast).map(std::mem::take) else {
            self.observer.unknown_qpn(incoming);
            return true;
        };
        let mut waits = |qpn: &Qpn| self.qps.find(*qpn).is_some_and(|qp| should_wait(qp, &self.resources, incoming));
        let is_taken = !members.iter().any(&mut waits);
        if is_taken {
            members.iter().for_each(|&qpn| self.deliver_tapped(qpn, incoming));
        }
        self.groups.insert(group, members);
        is_taken
    }

    #[cold]
    fn deliver_tapped(&mut self, qpn: Qpn, incoming: &Incoming) {
        let copies = match (&mut self.observer.taps, self.qps.find(qpn)) {
            (Some(taps), Some(qp)) => taps.inbound(Stream::of(qp), incoming, &mut self.observer.counters),
            _ => 1,
        };
        (0..copies).for_each(|_| self.deliver(qpn, incoming));
    }

    /// Past the taps.
    #[inline(always)]
    pub fn deliver(&mut self, qpn: Qpn, incoming: &Incoming) {
        let Some(qp) = self.qps.find(qpn) else { return };
        let Incoming { packet, arrival, .. } = incoming;
        let opcode = packet.header.bth.opcode;
        let len = packet.wire_len() as u64;
        self.observer.counters.add(Counter::ReceivedPackets, 1);
        self.observer.counters.add(Counter::ReceivedBytes, len);
        qp.counters.received_packets += 1;
        qp.counters.received_bytes += len;

        let (transport, mut adapter) = qp.with(&mut self.resources);
        match transport.receive(&mut adapter, packet, arrival) {
            Ok(()) if opcode.operation().is_response() => {}
            Ok(()) => {
                qp.standing.asked_at = Some(self.habits.pumps);
                if opcode.operation() == Operation::Write && opcode.position().ends() {
                    let is_unannounced = qp.standing.awaits_write && !opcode.parts().contains(Parts::IMMEDIATE);
                    self.unannounced_writes += u64::from(is_unannounced);
                    (qp.standing.awaits_write, self.habits.awaits_write) = (false, false);
                }
                if opcode.service() != Some(Service::Rc) {
                    self.observer.accepted(qp, opcode);
                }
            }
            Err(discard) => self.observer.discarded(qp, incoming, &discard),
        }
        self.schedule.make_ready(qp);
    }
}

#[inline]
fn should_wait(qp: &mut QueuePair, resources: &Resources, incoming: &Incoming) -> bool {
    let opcode = incoming.packet.header.bth.opcode;
    let cq = qp.home.receive_cq;
    let is_caught_up = || resources.cqs[cq].len() == 0;
    if qp.posted_receives(resources) != 0 {
        // A ring only makes its one writer wait. A socket serves all peers, so there a program that stays behind loses.
        if incoming.via == Via::Ring || is_caught_up() {
            qp.standing.starved_since = None;
        }
        return false;
    }
    let needs_receive = opcode.operation() == Operation::Send || opcode.parts().contains(Parts::IMMEDIATE);
    needs_receive
        && qp.counters.received_packets >= STREAM_FROM
        && qp.transport.state() != State::Error
        && !is_caught_up()
        && clock::now() - *qp.standing.starved_since.get_or_insert_with(clock::now) < STARVED_AT_MOST
}

impl From<&Discard> for Counter {
    fn from(discard: &Discard) -> Counter {
        use softverbs_transport::qp::Violation::*;
        match discard {
            Discard::PKey(_) => Counter::BadPkey,
            Discard::Service { .. } => Counter::WrongQpType,
            Discard::State(_) => Counter::WrongQpState,
            Discard::Source { .. } => Counter::WrongSource,
            Discard::QKey { .. } => Counter::QkeyViolation,
            Discard::OutOfSequence { .. } => Counter::OutOfSequence,
            Discard::Duplicate { .. } => Counter::DuplicateRequests,
            Discard::StrayResponse(_) => Counter::StrayResponses,
            Discard::NoReceive => Counter::NoReceive,
            Discard::Violation(PacketLength { .. } | MessageLength(_) | ReceiveTooSmall { .. }) => Counter::BadLength,
            Discard::Violation(Access(_) | NotEnabled(_) | Invalidation { .. }) => Counter::AccessDenied,
            Discard::Violation(ReceiveBuffer(_)) => Counter::BadReceiveBuffer,
            Discard::Violation(OpcodeSequence(_) | TooManyReads(_) | Misaligned(_)) => Counter::InvalidRequests,
        }
    }
}
