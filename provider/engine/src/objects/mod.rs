//! The device's objects.

mod cq;
mod qp;
mod table;

use std::sync::atomic::AtomicU64;

pub use cq::{Arm, CompletionQueue};
pub use qp::{Home, QpAdapter, QpTable, QueuePair, Receives};
use softverbs_transport::qp::{Completion, QpEvent, ReceiveQueue};
use softverbs_wire::{Envelope, Qpn};
pub use table::{Ah, Channel, ContextId, Cq, Dm, Handle, Mr, Mw, Pd, Srq, Table, ensure_room, no_such};

use crate::memory::Keys;
use crate::{Event, EventQueue};

/// An asynchronous event. `tag` is the value that the object was created with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AsyncEvent {
    Qp { qpn: Qpn, tag: u64, event: QpEvent },
    CqError { cq: Cq, tag: u64 },
    Srq { srq: Srq, tag: u64, event: SrqEvent },
    PortActive,
    PortError,
    GidChange,
    DeviceFatal,
}

/// The objects that have asynchronous events.
pub enum EventSource {
    Qp(Qpn),
    Cq(Cq),
    Srq(Srq),
    Device,
}

impl EventSource {
    pub fn subject(self) -> u64 {
        match self {
            EventSource::Device => 0,
            EventSource::Qp(qpn) => 1 << 32 | u64::from(qpn.get()),
            EventSource::Cq(cq) => 2 << 32 | u64::from(cq.0),
            EventSource::Srq(srq) => 3 << 32 | u64::from(srq.0),
        }
    }
}

impl Event for AsyncEvent {
    fn subject(&self) -> u64 {
        let source = match *self {
            AsyncEvent::Qp { qpn, .. } => EventSource::Qp(qpn),
            AsyncEvent::CqError { cq, .. } => EventSource::Cq(cq),
            AsyncEvent::Srq { srq, .. } => EventSource::Srq(srq),
            _ => EventSource::Device,
        };
        source.subject()
    }
}

/// A completion event is just its CQ.
impl Event for Cq {
    fn subject(&self) -> u64 {
        self.0.into()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SrqEvent {
    LimitReached,
}

/// How many events of a destroyed object the program was given. Destroying waits until it has acknowledged as many.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct EventCounts {
    pub asynchronous: u32,
    pub completion: u32,
}

#[derive(Debug)]
pub struct Domain {
    /// The domain that a parent domain stands for.
    pub stands_for: Option<Pd>,
    pub datagram_qps: u32,
}

#[derive(Debug)]
pub struct SharedReceives {
    pub pd: Pd,
    pub domain: Pd,
    pub tag: u64,
    pub queue: ReceiveQueue,
    /// 0 when not armed.
    pub limit: u32,
    pub events: EventCounts,
}

#[derive(Debug)]
pub struct AddressHandle {
    pub pd: Pd,
    pub domain: Pd,
    pub envelope: Envelope,
}

#[derive(Debug)]
pub struct DeviceMemory {
    /// Atomics, because peers write it through raw addresses.
    pub words: Box<[AtomicU64]>,
    pub len: u64,
}

/// Everything but the QPs, so that a QP can use it while it is borrowed itself.
#[derive(Debug, Default)]
pub struct Resources {
    pub contexts: Table<ContextId, EventQueue<AsyncEvent>>,
    pub domains: Table<Pd, Domain>,
    pub keys: Keys,
    pub device_memory: Table<Dm, DeviceMemory>,
    /// The bytes of all of it.
    pub device_memory_used: u64,
    pub channels: Table<Channel, EventQueue<Cq>>,
    pub cqs: Table<Cq, CompletionQueue>,
    pub srqs: Table<Srq, SharedReceives>,
    pub addresses: Table<Ah, AddressHandle>,
    /// CQs whose program is to be woken, once the ACKs for their completions have left.
    pub to_notify: Vec<Cq>,
    /// CQs that have just overrun, whose QPs are to be stopped.
    pub overrun: Vec<Cq>,
    pub completions: u64,
}

impl Resources {
    /// The domain that `pd` protects for.
    pub fn domain(&mut self, context: ContextId, pd: Pd) -> crate::Result<Pd> {
        Ok(self.domains.argument(context, pd)?.stands_for.unwrap_or(pd))
    }

    #[inline(always)]
    pub fn complete(&mut self, cq: Cq, completion: Completion) {
        self.completions += 1;
        let queue = &mut self.cqs[cq];
        if !queue.push(completion) {
            self.overrun.push(cq);
        } else if queue.disarm_for(&completion) {
            self.to_notify.push(cq);
        }
    }

    pub fn notify(&mut self) {
        for cq in self.to_notify.drain(..) {
            if let Some(channel) = self.cqs.find(cq).and_then(|(_, queue)| queue.channel) {
                self.channels[channel].push(cq);
            }
        }
    }

    pub fn raise_everywhere(&mut self, event: AsyncEvent) {
        self.contexts.iter_mut().for_each(|(_, events)| events.push(event));
    }

    /// Raises the limit event if a shared queue has fallen below its limit.
    #[inline]
    pub fn check_limit(&mut self, srq: Srq) {
        if let Some((context, shared)) = self.srqs.find(srq)
            && shared.queue.len() < shared.limit as usize
        {
            shared.limit = 0;
            self.contexts[context].push(AsyncEvent::Srq { srq, tag: shared.tag, event: SrqEvent::LimitReached });
        }
    }

    pub fn remove_context(&mut self, context: ContextId) {
        self.keys.remove_context(context);
        self.addresses.remove_context(context);
        self.srqs.remove_context(context);
        self.cqs.remove_context(context);
        self.channels.remove_context(context);
        self.device_memory.remove_context(context);
        self.device_memory_used = self.device_memory.iter_mut().map(|(_, memory)| memory.len).sum();
        self.domains.remove_context(context);
        self.contexts.remove_context(context);
    }
}
