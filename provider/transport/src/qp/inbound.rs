//! Puts the data of SENDs, WRITEs and datagrams in place, and completes the receives that they use.

use softverbs_wire::{Header, Operation, Packet, Parts, Reth, grh, icrc};

use super::adapter::{check, scatter};
use super::queue::Receive;
use super::{
    Access, Adapter, Arrival, Completion, Config, DatagramSource, Discard, MAX_MESSAGE_LEN, MemoryFault, Purpose, Sge,
    Status, Trailer, Violation, WorkKind,
};

#[derive(Debug, Default)]
pub(super) struct Inbound {
    /// The message whose first packet has come and whose last has not.
    message: Option<Operation>,
    placed: u32,
    /// Where the current WRITE goes.
    target: Reth,
    /// Taken off the queue, since a shared queue moves on while a message is arriving. After a damaged UC message
    /// it waits for the next.
    receive: Receive,
    holds_receive: bool,
}

impl Inbound {
    #[inline]
    pub fn is_in_message(&self) -> bool {
        self.message.is_some()
    }

    #[inline]
    pub fn holds_receive(&self) -> bool {
        self.holds_receive
    }

    #[inline]
    pub fn abort(&mut self) {
        self.message = None;
    }

    /// Takes the next packet of a SEND or WRITE. After [`Discard::NoReceive`] the same packet may come again.
    #[inline(always)]
    pub fn place(&mut self, config: &Config, adapter: &mut impl Adapter, request: &Packet) -> Result<(), Discard> {
        let opcode = request.header.bth.opcode;
        let (operation, position) = (opcode.operation(), opcode.position());
        if self.message != (!position.starts()).then_some(operation) {
            return Err(Violation::OpcodeSequence(opcode).into());
        }
        let (len, mtu) = (request.payload.len() as u32, config.attributes.mtu.bytes());
        if len > mtu || len < mtu && !position.ends() {
            return Err(Violation::PacketLength { len, mtu }.into());
        }
        if position.starts() {
            self.placed = 0;
        }
        let completes = if operation == Operation::Send {
            self.place_send(adapter, request)?;
            Some(WorkKind::Receive)
        } else {
            self.place_write(config, adapter, request)?;
            opcode.parts().contains(Parts::IMMEDIATE).then_some(WorkKind::ReceiveWrite)
        };
        self.placed += len;
        self.message = (!position.ends()).then_some(operation);
        if let Some(kind) = completes.filter(|_| position.ends()) {
            self.deliver(config, adapter, &request.header, kind, None);
        }
        Ok(())
    }

    #[inline(always)]
    fn place_send(&mut self, adapter: &mut impl Adapter, request: &Packet) -> Result<(), Discard> {
        self.take_receive(adapter)?;
        let len = u64::from(self.placed) + request.payload.len() as u64;
        let capacity = self.receive.capacity.min(MAX_MESSAGE_LEN.into());
        if len > capacity {
            return Err(Violation::ReceiveTooSmall { len, capacity }.into());
        }
        if let Trailer::Invalidate(rkey) = trailer(&request.header) {
            adapter.invalidate(rkey).map_err(|denial| Violation::Invalidation { rkey, denial })?;
        }
        scatter(adapter, &self.receive.list, self.placed, Purpose::Receive, request.payload)
            .map_err(|fault| Violation::ReceiveBuffer(fault).into())
    }

    #[inline(always)]
    fn place_write(&mut self, config: &Config, adapter: &mut impl Adapter, request: &Packet) -> Result<(), Discard> {
        const PURPOSE: Purpose = Purpose::Remote(Access::REMOTE_WRITE);
        let opcode = request.header.bth.opcode;
        let position = opcode.position();
        if position.starts() {
            config.require(Access::REMOTE_WRITE)?;
            self.target = request.header.reth;
        }
        let Reth { address, rkey, len } = self.target;
        let end = u64::from(self.placed) + request.payload.len() as u64;
        if end > len.into() || position.ends() && end < len.into() || len > MAX_MESSAGE_LEN {
            return Err(Violation::MessageLength(Operation::Write).into());
        }
        let asked = Sge { address, len, key: rkey };
        if position.starts() && !position.ends() {
            check(adapter, asked, PURPOSE).map_err(Violation::Access)?;
        }
        let uses_receive = opcode.parts().contains(Parts::IMMEDIATE);
        if uses_receive && !config.shares_receives {
            // If the key is bad, this receive reports it, as on a ConnectX. A shared one is left for other QPs.
            self.take_receive(adapter)?;
        } else if uses_receive && !self.holds_receive && adapter.receives().is_empty() {
            return Err(Discard::NoReceive);
        }
        if !request.payload.is_empty() {
            adapter
                .write(rkey, address.wrapping_add(self.placed.into()), PURPOSE, request.payload)
                .map_err(|denial| Violation::Access(MemoryFault { asked, denial }))?;
        }
        if uses_receive { self.take_receive(adapter) } else { Ok(()) }
    }

    #[inline(always)]
    pub fn place_datagram(
        &mut self,
        config: &Config,
        adapter: &mut impl Adapter,
        datagram: &Packet,
        arrival: &Arrival,
    ) -> Result<(), Discard> {
        let deth = datagram.header.deth;
        if deth.qkey != config.attributes.qkey {
            return Err(Discard::QKey { got: deth.qkey, expected: config.attributes.qkey });
        }
        let len = (grh::LEN + datagram.payload.len()) as u64;
        let capacity = adapter.receives().posted.front().ok_or(Discard::NoReceive)?.capacity;
        if len > capacity {
            return Err(Violation::ReceiveTooSmall { len, capacity }.into());
        }
        self.take_receive(adapter)?;
        let grh = grh::of(arrival.envelope, arrival.ip_id, datagram.wire_len() + icrc::LEN);
        scatter(adapter, &self.receive.list, 0, Purpose::Receive, &grh)
            .and_then(|()| scatter(adapter, &self.receive.list, grh::LEN as u32, Purpose::Receive, datagram.payload))
            .map_err(Violation::ReceiveBuffer)?;
        self.placed = len as u32;
        let source = DatagramSource { qpn: deth.source, ipv4: arrival.envelope.is_ipv4() };
        self.deliver(config, adapter, &datagram.header, WorkKind::Receive, Some(source));
        Ok(())
    }

    #[inline(always)]
    fn take_receive(&mut self, adapter: &mut impl Adapter) -> Result<(), Discard> {
        if !self.holds_receive {
            std::mem::swap(&mut self.receive, adapter.receives().posted.pop_front().ok_or(Discard::NoReceive)?);
            self.holds_receive = true;
        }
        Ok(())
    }

    #[inline(always)]
    fn deliver(
        &mut self,
        config: &Config,
        adapter: &mut impl Adapter,
        last: &Header,
        kind: WorkKind,
        source: Option<DatagramSource>,
    ) {
        self.holds_receive = false;
        let completion = Completion::new(self.receive.id, config.number, kind, Status::Success, self.placed);
        adapter.complete(Completion { solicited: last.bth.solicited, trailer: trailer(last), source, ..completion });
    }

    /// Completes the receive in use with an error. Returns false if there is none.
    pub fn fail_receive(&mut self, config: &Config, adapter: &mut impl Adapter, status: Status) -> bool {
        self.abort();
        let held = std::mem::take(&mut self.holds_receive);
        if held {
            adapter.complete(Completion::new(self.receive.id, config.number, WorkKind::Receive, status, 0));
        }
        held
    }

    /// Flushes the receive in use, and those of a queue that the QP has to itself.
    pub fn flush(&mut self, config: &Config, adapter: &mut impl Adapter) {
        self.fail_receive(config, adapter, Status::Flushed);
        while !config.shares_receives && self.take_receive(adapter).is_ok() {
            self.fail_receive(config, adapter, Status::Flushed);
        }
    }
}

#[inline]
fn trailer(header: &Header) -> Trailer {
    match header.bth.opcode.parts() {
        parts if parts.contains(Parts::IMMEDIATE) => Trailer::Immediate(header.immediate),
        parts if parts.contains(Parts::IETH) => Trailer::Invalidate(header.invalidate_rkey),
        _ => Trailer::None,
    }
}
