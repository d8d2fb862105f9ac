//! The link as one QP sees it during its turn to send.

use softverbs_transport::qp::{Destination, Link, Traffic};
use softverbs_wire::{Packet, Service};

use super::{Gate, Outlets, Route, Unreachable};
use crate::diagnosis::Observer;
use crate::diagnosis::counters::{Counter, QpCounters};
use crate::diagnosis::taps::Stream;

/// Why the QP's turn ended before its work did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    Quota,
    At(Gate),
    /// Its ACK waits for an answer to travel with.
    Held,
}

pub struct Outbox<'a> {
    pub outlets: &'a mut Outlets,
    observer: &'a mut Observer,
    counters: &'a mut QpCounters,
    stream: Stream,
    /// Fixed for a connected QP, and found for each datagram.
    pub route: Route,
    /// The data packets that it may still send.
    pub quota: u32,
    pub stop: Option<Stop>,
    reserved: (usize, Traffic),
    /// Set while the packet is in the scratch buffer, on its way through the taps or to no single link.
    detour: Option<Destination>,
}

impl<'a> Outbox<'a> {
    #[inline(always)]
    pub fn new(
        outlets: &'a mut Outlets,
        observer: &'a mut Observer,
        counters: &'a mut QpCounters,
        stream: Stream,
        route: Route,
        quota: u32,
    ) -> Outbox<'a> {
        let reserved = (0, Traffic::Request);
        Outbox { outlets, observer, counters, stream, route, quota, stop: None, reserved, detour: None }
    }

    #[cold]
    fn reserve_detour(&mut self, to: &Destination, len: usize, room: Result<(), Gate>) -> Option<&mut [u8]> {
        let is_reliable = self.stream.service == Service::Rc;
        let room = room.and(self.observer.taps.as_ref().map_or(Ok(()), |taps| taps.room()));
        match (room, self.route) {
            (Err(gate), _) if is_reliable || !self.outlets.has_stalled(gate) => {
                self.stop = Some(Stop::At(gate));
                return None;
            }
            // An RC QP's failure says this. Nothing else ever would for the others.
            (_, Route::Nowhere(why @ (Unreachable::NoNetdev | Unreachable::UnusableGid))) if !is_reliable => {
                let (service, address) = (self.stream.service, to.envelope.destination);
                self.observer.explainer.say(format_args!("{service} messages to {address} are lost: {why}"));
            }
            _ => {}
        }
        self.detour = Some(*to);
        self.outlets.scratch.resize(Packet::MAX_LEN, 0);
        Some(&mut self.outlets.scratch[..len])
    }

    #[cold]
    fn commit_detour(&mut self, to: &Destination) {
        let scratch = std::mem::take(&mut self.outlets.scratch);
        let packet = &scratch[..self.reserved.0];
        let passage = match &mut self.observer.taps {
            Some(taps) => taps.outbound(self.stream, to, packet, &mut self.observer.counters),
            None => Default::default(),
        };
        for _ in 0..passage.copies {
            self.outlets.send(self.route, to, packet, passage.corrupted, self.observer);
        }
        self.outlets.scratch = scratch;
    }
}

impl Link for Outbox<'_> {
    #[inline(always)]
    fn reserve(&mut self, to: &Destination, len: usize, traffic: Traffic) -> Option<&mut [u8]> {
        let is_control = traffic == Traffic::Control;
        if self.quota == 0 && !is_control {
            self.stop = Some(Stop::Quota);
            return None;
        }
        if self.stream.service == Service::Ud {
            self.route = self.outlets.route(to);
        }
        (self.reserved, self.detour) = ((len, traffic), None);
        let room = self.outlets.make_room(self.route, to, len, is_control, self.observer);
        if room.is_ok() && self.observer.taps.is_none() && matches!(self.route, Route::Ring(_) | Route::Udp) {
            self.outlets.reserve(self.route, to, len)
        } else {
            self.reserve_detour(to, len, room)
        }
    }

    #[inline(always)]
    fn commit(&mut self) {
        match self.detour {
            None => self.outlets.commit(self.route, false, self.observer),
            Some(to) => self.commit_detour(&to),
        }
        let (len, traffic) = self.reserved;
        self.quota = self.quota.saturating_sub(1);
        self.counters.sent_packets += 1;
        self.counters.sent_bytes += len as u64;
        self.observer.counters.add(Counter::SentPackets, 1);
        self.observer.counters.add(Counter::SentBytes, len as u64);
        if traffic == Traffic::Retransmission {
            self.counters.retransmits += 1;
            self.observer.counters.add(Counter::Retransmits, 1);
        }
    }
}
