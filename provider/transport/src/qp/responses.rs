//! What an RC responder owes its peer. Answers leave in PSN order, so an ACK waits behind the READs before it.

use std::collections::VecDeque;

use softverbs_wire::{Aeth, Header, Msn, Opcode, Operation, Parts, Position, Psn, Reth, Service, Syndrome};

use super::{Access, Adapter, Config, Denial, Link, MemoryFault, Purpose, Sge, Traffic};

/// Repeats use no read/atomic depth, so they need a bound of their own.
const MOST_QUEUED: usize = 512;

#[derive(Clone, Copy, Debug)]
pub(super) enum Answer {
    /// The part that is still to be sent. A flush and an atomic write are answered like an empty READ.
    Read {
        rest: Reth,
        started: bool,
    },
    Atomic {
        original: u64,
    },
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Response {
    /// Of its next packet.
    pub psn: Psn,
    /// One past its last packet.
    pub end: Psn,
    pub msn: Msn,
    pub answer: Answer,
    pub is_repeat: bool,
}

#[derive(Debug, Default)]
pub(super) struct Responses {
    queue: VecDeque<Response>,
    /// Follows the queue. A newer one replaces it, since they are cumulative.
    pub acknowledgement: Option<(Psn, Aeth)>,
}

impl Responses {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty() && self.acknowledgement.is_none()
    }

    /// Whether `depth` READs and atomics are still unanswered.
    #[inline]
    pub fn holds(&self, depth: usize) -> bool {
        self.queue.len() >= depth && self.queue.iter().filter(|response| !response.is_repeat).count() >= depth
    }

    #[inline]
    pub fn push(&mut self, response: Response) {
        self.acknowledgement = None;
        self.queue.push_back(response);
    }

    /// Queues the answer to a repeated request, in place of what remains of its earlier answer.
    pub fn repeat(&mut self, response: Response) {
        let at = self.queue.partition_point(|queued| queued.end.is_before(response.end));
        let has_room = self.queue.len() < MOST_QUEUED;
        match self.queue.get_mut(at).filter(|queued| queued.end == response.end) {
            // A repeat of the end alone must not cancel the packets before it.
            Some(queued) if queued.psn.is_before(response.psn) => queued.is_repeat = true,
            Some(queued) => *queued = response,
            None if has_room => self.queue.insert(at, response),
            None => {}
        }
    }

    /// Drops the READs and atomics, and with them an acknowledgement that would report them lost.
    pub fn abandon(&mut self) {
        if !self.queue.is_empty() {
            *self = Responses::default();
        }
    }

    /// The ACK, if it is all that is owed.
    #[inline]
    pub fn lone_ack(&self, config: &Config) -> Option<Header> {
        let (psn, aeth) = self.acknowledgement?;
        (self.queue.is_empty() && aeth.syndrome == Syndrome::ACK).then(|| acknowledgement(config, psn, aeth))
    }

    /// Sends until the link is full. An error names the READ packet that could not be filled.
    #[inline(always)]
    pub fn send(
        &mut self,
        config: &Config,
        adapter: &mut impl Adapter,
        link: &mut impl Link,
    ) -> Result<(), (Psn, MemoryFault)> {
        while let Some(response) = self.queue.front_mut() {
            match response.send_packet(config, adapter, link) {
                Ok(false) => return Ok(()),
                Ok(true) if response.psn == response.end => drop(self.queue.pop_front()),
                Ok(true) => {}
                // The first answer may have arrived, and the key have been withdrawn since.
                Err(fault) if response.is_repeat && fault.denial != Denial::Unmapped => drop(self.queue.pop_front()),
                Err(fault) => return Err((response.psn, fault)),
            }
        }
        if let Some((psn, aeth)) = self.acknowledgement {
            let header = acknowledgement(config, psn, aeth);
            if let Some(packet) = link.reserve(&config.peer, header.packet_len(0), Traffic::Control) {
                header.emit(0, packet);
                link.commit();
                self.acknowledgement = None;
            }
        }
        Ok(())
    }
}

#[inline]
fn acknowledgement(config: &Config, psn: Psn, aeth: Aeth) -> Header {
    Header { aeth, ..Header::new(Opcode::ACKNOWLEDGE, config.peer.qpn, psn) }
}

impl Response {
    #[inline(always)]
    fn send_packet(
        &mut self,
        config: &Config,
        adapter: &mut impl Adapter,
        link: &mut impl Link,
    ) -> Result<bool, MemoryFault> {
        let (opcode, len, original) = match self.answer {
            Answer::Atomic { original } => (Opcode::ATOMIC_ACKNOWLEDGE, 0, original),
            Answer::Read { rest, started } => {
                let position = Position::new(!started, self.psn + 1 == self.end);
                let opcode = Opcode::find(Service::Rc, Operation::ReadResponse, position, Parts::empty());
                (opcode.expect("a READ response has every position"), rest.len.min(config.attributes.mtu.bytes()), 0)
            }
        };
        let aeth = Aeth { syndrome: Syndrome::ACK, msn: self.msn };
        let header = Header { aeth, original, ..Header::new(opcode, config.peer.qpn, self.psn) };
        let Some(packet) = link.reserve(&config.peer, header.packet_len(len as usize), Traffic::Response) else {
            return Ok(false);
        };
        let payload = header.emit(len as usize, packet);
        if let Answer::Read { rest, started } = &mut self.answer
            && len != 0
        {
            let asked = Sge { address: rest.address, len: rest.len, key: rest.rkey };
            adapter
                .read(rest.rkey, rest.address, Purpose::Remote(Access::REMOTE_READ), payload)
                .map_err(|denial| MemoryFault { asked, denial })?;
            *rest = Reth { address: rest.address.wrapping_add(len.into()), len: rest.len - len, ..*rest };
            *started = true;
        }
        link.commit();
        self.psn += 1;
        Ok(true)
    }
}
