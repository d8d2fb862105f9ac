//! The link as one QP sees it during its turn to send.

use softverbs_transport::qp::{Destination, Link, Traffic};
use softverbs_wire::{Packet, Service};

use super::{Gate, Outlets, Route, Unreachable};
use crate::diagnosis::Observer;
use crate::diagnosis::counters::{Counter, QpCounters};
use crate::diagnosis::taps::{Passage, Stream};
use crate::memory::guarded::Stores;

/// Why the QP's turn ended before its work did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    Quota,
    At(Gate),
}

pub struct Outbox<'a> {
    pub outlets: &'a mut Outlets,
    observer: &'a mut Observer,
    counters: &'a mut QpCounters,
    stream: Stream,
    /// Fixed for a connected QP. For a datagram QP, that of its last packet.
    pub route: Option<Route>,
    /// How the QP is to fill its packets.
    pub stores: Stores,
    /// The data packets that it may still send.
    pub quota: u32,
    pub stop: Option<Stop>,
    reserved: (usize, Traffic),
    detour: Option<Detour>,
}

/// A packet that has to pass the taps, or goes to no single link.
#[derive(Clone, Copy)]
struct Detour {
    to: Destination,
    /// Otherwise it is in the scratch buffer.
    is_in_link: bool,
}

impl<'a> Outbox<'a> {
    #[inline(always)]
    pub fn new(
        outlets: &'a mut Outlets,
        observer: &'a mut Observer,
        counters: &'a mut QpCounters,
        stream: Stream,
        route: Option<Route>,
        quota: u32,
    ) -> Outbox<'a> {
        let (stores, reserved) = (outlets.stores(route), (0, Traffic::Request));
        Outbox { outlets, observer, counters, stream, route, stores, quota, stop: None, reserved, detour: None }
    }

    #[cold]
    fn reserve_detour(&mut self, route: Route, to: &Destination, room: Result<(), Gate>) -> Option<&mut [u8]> {
        let (len, is_reliable) = (self.reserved.0, self.stream.service == Service::Rc);
        let room = room.and(self.observer.taps.as_ref().map_or(Ok(()), |taps| taps.room()));
        match (room, route) {
            (Ok(()), Route::Ring(_) | Route::Udp) => {
                self.detour = Some(Detour { to: *to, is_in_link: true });
                return self.outlets.reserve(route, to, len);
            }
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
        self.detour = Some(Detour { to: *to, is_in_link: false });
        self.outlets.scratch.resize(Packet::MAX_LEN, 0);
        Some(&mut self.outlets.scratch[..len])
    }

    #[cold]
    fn commit_detour(&mut self, route: Route, Detour { to, is_in_link }: Detour) {
        let mut scratch = std::mem::take(&mut self.outlets.scratch);
        let len = self.reserved.0;
        let in_link = if is_in_link { self.outlets.reserved(route) } else { None };
        let packet = in_link.unwrap_or_else(|| &scratch[..len]);
        let Passage { mut copies, corrupted } = match &mut self.observer.taps {
            Some(taps) => taps.outbound(self.stream, &to, packet, &mut self.observer.counters),
            None => Passage::default(),
        };
        if let Some(packet) = in_link.filter(|_| copies != 0) {
            copies -= 1;
            if copies != 0 {
                packet.clone_into(&mut scratch);
            }
            self.outlets.commit(route, corrupted, self.stores, self.observer);
        }
        for _ in 0..copies {
            self.outlets.send(route, &to, &scratch[..len], corrupted, self.observer);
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
        let fixed = self.route.filter(|_| self.stream.service != Service::Ud);
        let route = fixed.unwrap_or_else(|| *self.route.insert(self.outlets.route(to)));
        (self.reserved, self.detour) = ((len, traffic), None);
        let room = self.outlets.make_room(route, to, len, is_control, self.observer);
        if room.is_ok() && self.observer.taps.is_none() && matches!(route, Route::Ring(_) | Route::Udp) {
            self.outlets.reserve(route, to, len)
        } else {
            self.reserve_detour(route, to, room)
        }
    }

    #[inline(always)]
    fn commit(&mut self) {
        let Some(route) = self.route else { return };
        match self.detour {
            None => self.outlets.commit(route, false, self.stores, self.observer),
            Some(detour) => self.commit_detour(route, detour),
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
