//! The requester: decides which request packet goes next.

use std::collections::VecDeque;

use softverbs_wire::{Psn, Service};

use super::adapter::check;
use super::completer::Recovery;
use super::pacing::{Throttle, Window};
use super::send_queue::{Piece, Posted, SendQueue};
use super::{Adapter, Config, Failure, Link, Purpose, SendError, SendFlags, State, Status, Traffic, Work};

/// READ responses are not acknowledged, so only asking for little at a time keeps them from overrunning a socket.
const READ_PIECE_BYTES: u32 = 64 * 1024;
/// A long message asks for an ACK this often, to keep the window moving.
const ACK_EVERY: u64 = 16;

/// Why [`super::Qp::send_requests`] returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pause {
    /// Nothing can go until a request is posted, a packet arrives or a timer fires.
    Done,
    /// The link refused a packet.
    LinkFull,
    /// The caller's limit on packets in flight was reached.
    Limit,
}

/// Packet numbers keep `acknowledged <= next <= sent`.
#[derive(Debug, Default)]
pub(super) struct Requester {
    pub queue: SendQueue,
    /// The request that holds packet `next`.
    pub cursor: u64,
    /// Requests before this one have begun: their local effects are done, and a drain waits for them.
    pub begun: u64,
    /// The oldest packet without an answer.
    pub acknowledged: u64,
    pub next: u64,
    /// The first packet that has never been sent.
    pub sent: u64,
    /// Where each READ or atomic on the wire ends.
    pub awaited: VecDeque<u64>,
    pub window: Window,
    pub throttle: Option<Throttle>,
    pub recovery: Recovery,
}

impl Requester {
    #[inline]
    pub fn psn(config: &Config, packet: u64) -> Psn {
        config.attributes.send_psn + packet as u32
    }

    #[inline]
    pub fn in_flight(&self) -> u32 {
        (self.next - self.acknowledged) as u32
    }

    #[inline]
    pub fn has_output(&self) -> bool {
        self.cursor < self.queue.posted.tail() || self.recovery.probe_due
    }

    /// `limit` bounds the packets in flight on a link that has no back-pressure.
    #[inline(always)]
    pub fn send(
        &mut self,
        config: &Config,
        adapter: &mut impl Adapter,
        link: &mut impl Link,
        limit: Option<u32>,
    ) -> Result<Pause, Box<Failure>> {
        if self.recovery.is_waiting_for_receiver() {
            return Ok(Pause::Done);
        }
        if std::mem::take(&mut self.recovery.probe_due) {
            self.probe(config, adapter, link);
        }
        let pause = loop {
            if self.cursor == self.queue.posted.tail() || self.cursor == self.begun && !self.begin(config, adapter) {
                break Pause::Done;
            }
            let posted = &self.queue.posted[self.cursor];
            if posted.error.is_some() {
                break Pause::Done;
            }
            if let Some(pause) = self.send_rest_of_request(config, adapter, link, limit) {
                break pause;
            }
            self.cursor += 1;
        };
        self.retire(config, adapter)?;
        Ok(pause)
    }

    /// Does what a request needs once, before its first packet. Returns false if it has to wait.
    #[inline(always)]
    fn begin(&mut self, config: &Config, adapter: &mut impl Adapter) -> bool {
        let posted = &mut self.queue.posted[self.cursor];
        let fenced = posted.request.flags.contains(SendFlags::FENCE) && !self.awaited.is_empty();
        if fenced || config.attributes.state != State::Rts {
            return false;
        }
        let result = match &posted.request.work {
            Work::Bind(bind) => adapter.bind(bind).map_err(SendError::Window),
            Work::Invalidate { rkey } => adapter.invalidate(*rkey).map_err(SendError::Window),
            // No part of a message leaves unless all of it can. A single packet is checked as it is built.
            _ if posted.packets > 1 && posted.gathers() => {
                posted.list.iter().try_for_each(|sge| check(adapter, *sge, Purpose::Source)).map_err(SendError::Memory)
            }
            _ => Ok(()),
        };
        if let Err(error) = result {
            posted.error = Some(Box::new(error));
        }
        self.begun += 1;
        true
    }

    #[inline(always)]
    fn send_rest_of_request(
        &mut self,
        config: &Config,
        adapter: &mut impl Adapter,
        link: &mut impl Link,
        limit: Option<u32>,
    ) -> Option<Pause> {
        let reliable = config.service == Service::Rc;
        let posted = &self.queue.posted[self.cursor];
        let needs_response = posted.request.work.needs_response();
        while self.next < posted.end_packet() {
            let is_new = self.next == self.sent;
            let span = if needs_response { self.span(posted, config, self.next, limit) } else { 1 };
            let (in_flight, own_limit) = (self.in_flight(), self.window.packets());
            let exceeds = |most: u32| in_flight + span > most && (in_flight != 0 || most == 0);
            // Like a ConnectX, take a depth of 0 as 1.
            let too_deep = || self.awaited.len() >= config.attributes.max_rd_atomic.max(1).into();
            if exceeds(own_limit)
                || needs_response && is_new && too_deep()
                || self.throttle.as_ref().is_some_and(Throttle::is_spent)
            {
                return Some(Pause::Done);
            }
            if limit.is_some_and(exceeds) {
                return Some(Pause::Limit);
            }

            let end = self.next + u64::from(span);
            let fills_window = in_flight + span >= own_limit.min(limit.unwrap_or(u32::MAX));
            let wants_ack = needs_response || end == posted.end_packet() || end.is_multiple_of(ACK_EVERY);
            let piece = Piece {
                index: (self.next - posted.first_packet) as u32,
                span,
                psn: Self::psn(config, self.next),
                ack_request: reliable && (wants_ack || fills_window),
                traffic: if is_new { Traffic::Request } else { Traffic::Retransmission },
            };
            match posted.emit(config, adapter, link, piece) {
                Ok(true) => {}
                Ok(false) => return Some(Pause::LinkFull),
                Err(fault) => {
                    self.queue.posted[self.cursor].error = Some(Box::new(SendError::Memory(fault)));
                    return Some(Pause::Done);
                }
            }
            if needs_response && is_new {
                self.awaited.push_back(end);
            }
            if let Some(throttle) = &mut self.throttle {
                throttle.spend(span);
            }
            self.next = end;
            self.sent = self.sent.max(end);
            if !reliable {
                self.acknowledged = end;
            }
        }
        None
    }

    /// How many response packets to ask for from `packet` on. A repeat ends where the original did, since that is
    /// what the responder remembers.
    fn span(&self, posted: &Posted, config: &Config, packet: u64, limit: Option<u32>) -> u32 {
        let rest = (posted.end_packet() - packet) as u32;
        if packet < self.sent {
            return self.awaited.iter().find(|&&end| end > packet).map_or(rest, |end| (end - packet) as u32);
        }
        let Some(limit) = limit else { return rest };
        // The next piece should be asked for while this one arrives.
        let share = if config.attributes.max_rd_atomic > 1 { 1 << (limit / 2).max(8).ilog2() } else { rest };
        rest.min(share).min(config.attributes.mtu.packets(READ_PIECE_BYTES)).min(self.window.packets())
    }

    /// Repeats the oldest and the newest packet in flight. Whatever was lost, the answers set things going again,
    /// and a peer that was only slow gets two duplicates instead of a window of them.
    #[cold]
    fn probe(&self, config: &Config, adapter: &mut impl Adapter, link: &mut impl Link) {
        let ends = [self.acknowledged, self.next.saturating_sub(1)];
        for &packet in &ends[..self.in_flight().min(2) as usize] {
            let Some(posted) = self.queue.posted.iter().find(|posted| packet < posted.end_packet()) else { continue };
            let needs_response = posted.request.work.needs_response();
            // Once rxe has been asked for the end of a READ, it ignores requests for the part before.
            if needs_response && packet != self.acknowledged && posted.packets > 1 {
                continue;
            }
            let piece = Piece {
                index: (packet - posted.first_packet) as u32,
                span: if needs_response { self.span(posted, config, packet, None) } else { 1 },
                psn: Self::psn(config, packet),
                ack_request: true,
                traffic: Traffic::Retransmission,
            };
            // A probe is optional. A real retransmission meets the same trouble and reports it.
            let _ = posted.emit(config, adapter, link, piece);
        }
    }

    /// Completes, in order, the requests that are finished or have failed locally.
    #[inline(always)]
    pub fn retire(&mut self, config: &Config, adapter: &mut impl Adapter) -> Result<(), Box<Failure>> {
        while self.queue.posted.head() < self.begun {
            let oldest = &self.queue.posted[self.queue.posted.head()];
            if let Some(error) = &oldest.error {
                return Err(self.fail(config, adapter, **error));
            }
            if oldest.end_packet() > self.acknowledged {
                break;
            }
            self.queue.complete(config, adapter, Status::Success);
        }
        self.cursor = self.cursor.max(self.queue.posted.head());
        Ok(())
    }

    /// Completes the oldest request with an error.
    #[cold]
    pub fn fail(&mut self, config: &Config, adapter: &mut impl Adapter, error: SendError) -> Box<Failure> {
        let Posted { request, len, .. } = self.queue.posted[self.queue.posted.head()];
        self.queue.complete(config, adapter, error.status());
        let len = if let Work::Flush { len, .. } = request.work { len } else { len };
        let (kind, remote, psn) = (request.work.kind(), request.work.remote(), Self::psn(config, self.acknowledged));
        Box::new(Failure::Send { id: request.id, kind, len, remote, psn, error })
    }

    pub fn flush(&mut self, config: &Config, adapter: &mut impl Adapter) {
        while self.queue.posted.len() != 0 {
            self.queue.complete(config, adapter, Status::Flushed);
        }
        self.queue.next_packet = self.sent;
        (self.cursor, self.begun) = (self.queue.posted.tail(), self.queue.posted.tail());
        (self.acknowledged, self.next) = (self.sent, self.sent);
        self.awaited.clear();
        self.recovery = Recovery::default();
    }
}
