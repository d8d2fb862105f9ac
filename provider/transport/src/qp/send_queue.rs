//! The send queue: requests from their posting to their completion, and the packets that each one is made of.

use softverbs_wire::{AtomicEth, Deth, Header, Opcode, Parts, Position, Psn, Reth, Service};

use super::adapter::for_each_part;
use super::queue::{Slots, store_list, total_len};
use super::{
    Adapter, Atomic, Completion, Config, Destination, Link, MAX_MESSAGE_LEN, MemoryFault, Purpose, Refusal, SendError,
    SendFlags, SendRequest, Sge, Status, Traffic, Trailer, Work,
};

/// A posted request. Packets are numbered from 0 for the life of the connection, so these numbers never wrap.
#[derive(Debug, Default)]
pub(super) struct Posted {
    pub request: SendRequest,
    pub len: u32,
    pub first_packet: u64,
    /// How many PSNs it takes. A READ takes those of its response.
    pub packets: u32,
    pub list: Vec<Sge>,
    inline: Vec<u8>,
    datagram: Destination,
    /// Found locally. It completes with this once the requests before it have completed.
    pub error: Option<Box<SendError>>,
}

#[derive(Debug, Default)]
pub(super) struct SendQueue {
    pub posted: Slots<Posted>,
    /// Slots that the program has not got back yet.
    pub taken: u32,
    /// Requests completed since the last completion that the program will see.
    unreported: u32,
    pub next_packet: u64,
}

impl SendQueue {
    #[inline(always)]
    pub fn post(
        &mut self,
        config: &Config,
        adapter: &mut impl Adapter,
        request: &SendRequest,
        sges: &[Sge],
        datagram: Option<&Destination>,
    ) -> Result<(), Refusal> {
        let Config { service, send_caps: caps, .. } = *config;
        let work = &request.work;
        if !work.suits(service) {
            return Err(Refusal::Unsuited { kind: work.kind(), service });
        }
        if self.taken >= caps.depth {
            return Err(Refusal::SendQueueFull { depth: caps.depth });
        }
        let inline = request.flags.contains(SendFlags::INLINE) && work.carries_data();
        if inline && total_len(sges) > caps.max_inline.into() {
            return Err(Refusal::InlineTooLong { asked: total_len(sges), granted: caps.max_inline });
        }
        if !inline && sges.len() > caps.max_sges as usize {
            return Err(Refusal::TooManySges { asked: sges.len(), granted: caps.max_sges });
        }

        let posted = self.posted.push();
        let listed = store_list(&mut posted.list, sges);
        if inline {
            let bytes = &mut posted.inline;
            bytes.resize(listed as usize, 0);
            let read = |part: Sge, at| adapter.read_inline(part.address, &mut bytes[at]);
            if for_each_part(sges, 0, listed as usize, read).is_err() {
                self.posted.pop_back();
                return Err(Refusal::InlineUnreadable);
            }
        }
        posted.request = *request;
        posted.request.flags.set(SendFlags::INLINE, inline);
        if config.signal_all {
            posted.request.flags |= SendFlags::SIGNALED;
        }
        if let Some(datagram) = datagram {
            posted.datagram = *datagram;
        }

        let mtu = config.attributes.mtu;
        let most = if service == Service::Ud { mtu.bytes() } else { MAX_MESSAGE_LEN };
        let size = match work {
            Work::Bind(_) | Work::Invalidate { .. } => Ok((0, 0)),
            Work::Flush { .. } => Ok((0, 1)),
            Work::AtomicWrite { .. } => Ok((8, 1)),
            Work::Atomic { .. } if listed != 8 => Err(SendError::AtomicLength(listed)),
            _ if listed > most.into() => Err(SendError::TooLong { len: listed, most }),
            _ => Ok((listed as u32, mtu.packets(listed as u32))),
        };
        (posted.len, posted.packets) = size.unwrap_or((0, 0));
        posted.error = size.err().map(Box::new);
        posted.first_packet = self.next_packet;
        self.next_packet += u64::from(posted.packets);
        self.taken += 1;
        Ok(())
    }

    /// Takes back the newest request, which must not have begun.
    pub fn retract(&mut self) {
        self.next_packet = self.posted.pop_back().first_packet;
        self.taken -= 1;
    }

    /// Completes the oldest request. One that failed is reported even if it is unsignalled.
    #[inline]
    pub fn complete(&mut self, config: &Config, adapter: &mut impl Adapter, status: Status) {
        let Posted { request, len, .. } = self.posted.pop_front().expect("a request to complete");
        self.unreported += 1;
        if status != Status::Success || request.flags.contains(SendFlags::SIGNALED) {
            let completion = Completion::new(request.id, config.number, request.work.kind(), status, *len);
            adapter.complete(Completion { slots: std::mem::take(&mut self.unreported), ..completion });
        }
    }
}

/// One request packet to build.
pub(super) struct Piece {
    /// Its place among the request's packets.
    pub index: u32,
    /// For a READ, how many response packets it asks for. Otherwise 1.
    pub span: u32,
    pub psn: Psn,
    pub ack_request: bool,
    pub traffic: Traffic,
}

impl Posted {
    #[inline]
    pub fn end_packet(&self) -> u64 {
        self.first_packet + u64::from(self.packets)
    }

    /// Whether its data has to be read from registered memory.
    #[inline]
    pub fn gathers(&self) -> bool {
        self.request.work.carries_data() && !self.request.flags.contains(SendFlags::INLINE)
    }

    /// Builds one packet and sends it. Returns false if the link has no room.
    #[inline(always)]
    pub fn emit(
        &self,
        config: &Config,
        adapter: &mut impl Adapter,
        link: &mut impl Link,
        piece: Piece,
    ) -> Result<bool, MemoryFault> {
        let SendRequest { work, flags, .. } = &self.request;
        let to = if config.service == Service::Ud { &self.datagram } else { &config.peer };
        let mtu = config.attributes.mtu.bytes();
        let offset = piece.index * mtu;
        let ends = piece.index + piece.span == self.packets;
        let piece_len = if ends { self.len - offset } else { piece.span * mtu };

        let (position, payload_len) = match work {
            Work::Send(_) | Work::Write { .. } => (Position::new(piece.index == 0, ends), piece_len as usize),
            Work::AtomicWrite { value, .. } => (Position::Only, value.len()),
            _ => (Position::Only, 0),
        };
        let trailer = match *work {
            Work::Send(trailer) if ends => trailer,
            Work::Write { immediate: Some(value), .. } if ends => Trailer::Immediate(value),
            _ => Trailer::None,
        };
        let operation = work.operation().expect("only work with packets is emitted");
        let opcode = Opcode::find(config.service, operation, position, trailer.parts()).expect("the work suits the QP");

        let mut header = Header::new(opcode, to.qpn, piece.psn);
        header.bth.ack_request = piece.ack_request;
        let uses_a_receive = matches!(work, Work::Send(_) | Work::Write { immediate: Some(_), .. });
        header.bth.solicited = ends && uses_a_receive && flags.contains(SendFlags::SOLICITED);
        match trailer {
            Trailer::Immediate(value) => header.immediate = value,
            Trailer::Invalidate(rkey) => header.invalidate_rkey = rkey,
            Trailer::None => {}
        }
        if opcode.parts().contains(Parts::DETH) {
            let qkey = if to.qkey.is_controlled() { config.attributes.qkey } else { to.qkey };
            header.deth = Deth { qkey, source: config.number };
        }
        match *work {
            Work::Write { to, .. } | Work::AtomicWrite { to, .. } => {
                header.reth = Reth { address: to.address, rkey: to.rkey, len: self.len };
            }
            Work::Read { from } => {
                let address = from.address.wrapping_add(offset.into());
                header.reth = Reth { address, rkey: from.rkey, len: piece_len };
            }
            Work::Flush { at, len, how } => {
                (header.reth, header.feth) = (Reth { address: at.address, rkey: at.rkey, len }, how);
            }
            Work::Atomic { at, operation } => {
                let (swap_or_add, compare) = match operation {
                    Atomic::CompareSwap { compare, swap } => (swap, compare),
                    Atomic::FetchAdd(addend) => (addend, 0),
                };
                header.atomic = AtomicEth { address: at.address, rkey: at.rkey, swap_or_add, compare };
            }
            _ => {}
        }

        let Some(packet) = link.reserve(to, header.packet_len(payload_len), piece.traffic) else { return Ok(false) };
        let payload = header.emit(payload_len, packet);
        if self.gathers() {
            for_each_part(&self.list, offset, payload_len, |part, at| {
                adapter.read(part.key, part.address, Purpose::Source, &mut payload[at])
            })?;
        } else if let Work::AtomicWrite { value, .. } = work {
            payload.copy_from_slice(value);
        } else if payload_len != 0 {
            payload.copy_from_slice(&self.inline[offset as usize..][..payload_len]);
        }
        link.commit();
        Ok(true)
    }
}
