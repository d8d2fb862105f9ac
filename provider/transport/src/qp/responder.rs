//! The responder: decides which of a connected peer's packets are executed, and what the peer is told.

use std::collections::VecDeque;

use softverbs_wire::{Aeth, Header, Msn, Nak, Operation, Packet, Psn, Reth, RnrTimer, Syndrome};

use super::adapter::check;
use super::inbound::Inbound;
use super::responses::{Answer, Response, Responses};
use super::{Access, Adapter, Atomic, Config, Discard, MAX_MESSAGE_LEN, MemoryFault, Purpose, Sge, Violation};

const EMPTY_READ: Answer = Answer::Read { rest: Reth { address: 0, rkey: 0, len: 0 }, started: false };
/// The selectivity of a flush that names a whole region.
const FLUSH_REGION: u8 = 1;

#[derive(Debug, Default)]
pub(super) struct Responder {
    pub expected: Psn,
    msn: Msn,
    /// A gap gets one NAK. Until it is filled, later packets are dropped in silence.
    nak_sent: bool,
    pub inbound: Inbound,
    pub responses: Responses,
    /// The latest atomics and what they found, so that a repeat is answered without running again.
    atomics: VecDeque<(Psn, u64)>,
}

impl Responder {
    /// UC: a message that lacks a packet is dropped, and the next one starts afresh at whatever PSN it has.
    #[inline(always)]
    pub fn handle_unreliable(
        &mut self,
        config: &Config,
        adapter: &mut impl Adapter,
        request: &Packet,
    ) -> Result<(), Discard> {
        let (got, expected) = (request.header.bth.psn, self.expected);
        self.expected = got + 1;
        let starts = request.header.bth.opcode.position().starts();
        if starts || got != expected {
            self.inbound.abort();
        }
        if !starts && !self.inbound.is_in_message() {
            return Err(Discard::OutOfSequence { got, expected });
        }
        self.inbound.place(config, adapter, request).inspect_err(|_| self.inbound.abort())
    }

    /// RC. After a [`Discard::Violation`] the caller must call [`Responder::refuse`].
    #[inline(always)]
    pub fn handle_reliable(
        &mut self,
        config: &Config,
        adapter: &mut impl Adapter,
        request: &Packet,
    ) -> Result<(), Discard> {
        let bth = &request.header.bth;
        if bth.psn != self.expected {
            return Err(self.handle_unexpected(config, adapter, &request.header));
        }
        if matches!(bth.opcode.operation(), Operation::Send | Operation::Write) {
            if let Err(discard) = self.inbound.place(config, adapter, request) {
                if discard == Discard::NoReceive {
                    self.reply(bth.psn, Syndrome::Rnr(RnrTimer(config.attributes.min_rnr_timer)));
                    self.nak_sent = true;
                }
                return Err(discard);
            }
            if bth.opcode.position().ends() {
                self.msn = self.msn.next();
            }
            // A NAK that has not left yet is out of date now.
            if bth.ack_request || self.nak_sent {
                self.reply(bth.psn, Syndrome::ACK);
            }
            self.expected += 1;
        } else {
            let answer = self.execute(config, adapter, request)?;
            self.msn = self.msn.next();
            let response = self.response(config, bth.psn, answer, false);
            self.expected = response.end;
            self.responses.push(response);
        }
        self.nak_sent = false;
        Ok(())
    }

    pub fn refuse(&mut self, psn: Psn, nak: Nak) {
        self.reply(psn, Syndrome::Nak(nak));
    }

    #[inline]
    fn reply(&mut self, psn: Psn, syndrome: Syndrome) {
        self.responses.acknowledgement = Some((psn, Aeth { syndrome, msn: self.msn }));
    }

    #[inline]
    fn response(&self, config: &Config, psn: Psn, answer: Answer, is_repeat: bool) -> Response {
        let packets = match answer {
            Answer::Read { rest, .. } => config.attributes.mtu.packets(rest.len),
            Answer::Atomic { .. } => 1,
        };
        Response { psn, end: psn + packets, msn: self.msn, answer, is_repeat }
    }

    /// Runs a request that has an answer of its own.
    #[inline(always)]
    fn execute(&mut self, config: &Config, adapter: &mut impl Adapter, request: &Packet) -> Result<Answer, Violation> {
        let Header { bth, reth, atomic, feth, .. } = &request.header;
        let operation = bth.opcode.operation();
        if self.inbound.is_in_message() {
            return Err(Violation::OpcodeSequence(bth.opcode));
        }
        let depth = config.attributes.max_dest_rd_atomic;
        if self.responses.holds(depth.into()) {
            return Err(Violation::TooManyReads(depth));
        }
        match operation {
            Operation::Read => accept_read(config, adapter, reth),
            Operation::Flush => {
                // Stores are visible as soon as they are made, so only the rights remain to check.
                let rights = Access::from_bits_truncate(u32::from(feth.placement) * Access::FLUSH_GLOBAL.bits());
                config.require(rights)?;
                let len = if feth.selectivity == FLUSH_REGION { 0 } else { reth.len };
                let asked = Sge { address: reth.address, len, key: reth.rkey };
                let denied = |denial| Violation::Access(MemoryFault { asked, denial });
                adapter.check(asked, Purpose::Remote(rights)).map_err(denied)?;
                Ok(EMPTY_READ)
            }
            Operation::AtomicWrite => {
                if request.payload.len() != 8 || reth.len != 8 {
                    return Err(Violation::MessageLength(operation));
                }
                let denied = accept_word(config, reth.rkey, reth.address, Access::REMOTE_WRITE)?;
                let purpose = Purpose::Remote(Access::REMOTE_WRITE);
                adapter.write(reth.rkey, reth.address, purpose, request.payload).map_err(denied)?;
                Ok(EMPTY_READ)
            }
            _ => {
                let denied = accept_word(config, atomic.rkey, atomic.address, Access::REMOTE_ATOMIC)?;
                let change = match operation {
                    Operation::FetchAdd => Atomic::FetchAdd(atomic.swap_or_add),
                    _ => Atomic::CompareSwap { compare: atomic.compare, swap: atomic.swap_or_add },
                };
                let original = adapter.atomic(atomic.rkey, atomic.address, change).map_err(denied)?;
                // More than the depth asked for, because a requester that exceeds it often goes unnoticed.
                if self.atomics.len() > u8::MAX.into() {
                    self.atomics.pop_front();
                }
                self.atomics.push_back((bth.psn, original));
                Ok(Answer::Atomic { original })
            }
        }
    }

    #[cold]
    fn handle_unexpected(&mut self, config: &Config, adapter: &mut impl Adapter, header: &Header) -> Discard {
        let (got, expected) = (header.bth.psn, self.expected);
        if !got.is_before(expected) {
            if !std::mem::replace(&mut self.nak_sent, true) {
                self.refuse(expected, Nak::PsnSequence);
            }
            return Discard::OutOfSequence { got, expected };
        }
        let answer = match header.bth.opcode.operation() {
            Operation::Send | Operation::Write => {
                // A NAK that is waiting to leave says more.
                if self.responses.acknowledgement.is_none() {
                    self.reply(expected - 1, Syndrome::ACK);
                }
                None
            }
            // A late copy may name memory that has since been deregistered. That is no error.
            Operation::Read => accept_read(config, adapter, &header.reth).ok(),
            Operation::Flush | Operation::AtomicWrite => Some(EMPTY_READ),
            _ => self.atomics.iter().rfind(|(psn, _)| *psn == got).map(|&(_, original)| Answer::Atomic { original }),
        };
        let response = answer.map(|answer| self.response(config, got, answer, true));
        if let Some(response) = response.filter(|response| response.end.since(got) <= expected.since(got)) {
            self.responses.repeat(response);
        }
        Discard::Duplicate { got, expected }
    }
}

#[inline]
fn accept_read(config: &Config, adapter: &mut impl Adapter, reth: &Reth) -> Result<Answer, Violation> {
    config.require(Access::REMOTE_READ)?;
    if reth.len > MAX_MESSAGE_LEN {
        return Err(Violation::MessageLength(Operation::Read));
    }
    let range = Sge { address: reth.address, len: reth.len, key: reth.rkey };
    check(adapter, range, Purpose::Remote(Access::REMOTE_READ)).map_err(Violation::Access)?;
    Ok(Answer::Read { rest: *reth, started: false })
}

/// Checks an operation on one 8-byte word, and returns how to report a denial of it.
fn accept_word(
    config: &Config,
    key: u32,
    address: u64,
    right: Access,
) -> Result<impl Fn(super::Denial) -> Violation + use<>, Violation> {
    config.require(right)?;
    if !address.is_multiple_of(8) {
        return Err(Violation::Misaligned(address));
    }
    Ok(move |denial| Violation::Access(MemoryFault { asked: Sge { address, len: 8, key }, denial }))
}
