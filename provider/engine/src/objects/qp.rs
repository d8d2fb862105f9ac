//! A queue pair: the transport's state machine, and its ties to the rest of the device.

use softverbs_host::Block;
use softverbs_transport::qp::{Adapter, Atomic, Bind, Completion, Denial, Purpose, Qp, QpEvent, ReceiveQueue, Sge};
use softverbs_wire::{Psn, Qpn};

use super::{AsyncEvent, ContextId, Cq, EventCounts, Pd, Resources, Srq, no_such};
use crate::Result;
use crate::diagnosis::check::Ledger;
use crate::diagnosis::counters::QpCounters;
use crate::memory::Accessor;
use crate::memory::guarded::{self, Stores};
use crate::progress::Standing;

#[derive(Debug)]
pub enum Receives {
    Own(ReceiveQueue),
    Shared { srq: Srq, domain: Pd },
}

/// What a QP was created with.
#[derive(Debug)]
pub struct Home {
    pub qpn: Qpn,
    pub context: ContextId,
    pub pd: Pd,
    pub domain: Pd,
    pub send_cq: Cq,
    pub receive_cq: Cq,
    pub receives: Receives,
    pub tag: u64,
}

#[derive(Debug)]
pub struct QueuePair {
    pub transport: Qp,
    pub home: Home,
    pub standing: Standing,
    pub counters: QpCounters,
    pub events: EventCounts,
    /// How many QPs this process created before it. Unlike the QPN, that is the same in every run.
    pub ordinal: u64,
    /// Created before a fork, so the parent's. It moves no data here.
    pub is_inherited: bool,
    pub failure_explained: bool,
    /// The PSN that the peer expects, if it has only answered packets that this QP never sent.
    pub peers_psn: Option<Psn>,
    pub ledger: Option<Box<Ledger>>,
}

impl QueuePair {
    #[inline(always)]
    pub fn with<'a>(&'a mut self, resources: &'a mut Resources) -> (&'a mut Qp, QpAdapter<'a>) {
        (&mut self.transport, QpAdapter { home: &mut self.home, resources, stores: Stores::Cached })
    }

    /// The receives that wait for a message.
    #[inline]
    pub fn posted_receives(&self, resources: &Resources) -> usize {
        let queued = match &self.home.receives {
            Receives::Own(queue) => queue.len(),
            Receives::Shared { srq, .. } => resources.srqs[*srq].queue.len(),
        };
        queued + usize::from(self.transport.holds_receive())
    }
}

pub struct QpAdapter<'a> {
    pub home: &'a mut Home,
    pub resources: &'a mut Resources,
    pub stores: Stores,
}

impl QpAdapter<'_> {
    #[inline(always)]
    fn accessor(&self, purpose: Purpose) -> Accessor {
        match self.home.receives {
            Receives::Shared { domain, .. } if purpose == Purpose::Receive => Accessor { domain, qpn: self.home.qpn },
            _ => self.home.accessor(),
        }
    }
}

impl Home {
    #[inline(always)]
    pub fn accessor(&self) -> Accessor {
        Accessor { domain: self.domain, qpn: self.qpn }
    }

    pub fn srq(&self) -> Option<Srq> {
        match self.receives {
            Receives::Own(_) => None,
            Receives::Shared { srq, .. } => Some(srq),
        }
    }
}

impl Adapter for QpAdapter<'_> {
    #[inline]
    fn check(&mut self, range: Sge, purpose: Purpose) -> Result<(), Denial> {
        self.resources.keys.locate(self.accessor(purpose), range, purpose).map(drop)
    }

    #[inline(always)]
    fn read(&mut self, key: u32, address: u64, purpose: Purpose, into: &mut [u8]) -> Result<(), Denial> {
        let range = Sge { address, len: into.len() as u32, key };
        self.stores.read(self.resources.keys.locate(self.accessor(purpose), range, purpose)?, into)
    }

    #[inline(always)]
    fn write(&mut self, key: u32, address: u64, purpose: Purpose, from: &[u8]) -> Result<(), Denial> {
        self.resources.keys.write(self.accessor(purpose), key, address, purpose, from)
    }

    #[inline]
    fn read_inline(&mut self, address: u64, into: &mut [u8]) -> Result<(), Denial> {
        guarded::read(address, into)
    }

    fn atomic(&mut self, rkey: u32, address: u64, operation: Atomic) -> Result<u64, Denial> {
        self.resources.keys.atomic(self.home.accessor(), rkey, address, operation)
    }

    fn bind(&mut self, bind: &Bind) -> Result<(), Denial> {
        self.resources.keys.bind(self.home.accessor(), bind)
    }

    fn invalidate(&mut self, rkey: u32) -> Result<(), Denial> {
        self.resources.keys.invalidate(self.home.accessor(), rkey)
    }

    #[inline(always)]
    fn receives(&mut self) -> &mut ReceiveQueue {
        match &mut self.home.receives {
            Receives::Own(queue) => queue,
            Receives::Shared { srq, .. } => &mut self.resources.srqs[*srq].queue,
        }
    }

    #[inline(always)]
    fn complete(&mut self, completion: Completion) {
        let cq = if completion.kind.is_receive() { self.home.receive_cq } else { self.home.send_cq };
        self.resources.complete(cq, completion);
        if let Some(srq) = self.home.srq().filter(|_| completion.kind.is_receive()) {
            self.resources.check_limit(srq);
        }
    }

    fn raise(&mut self, event: QpEvent) {
        let Home { qpn, context, tag, .. } = *self.home;
        self.resources.contexts[context].push(AsyncEvent::Qp { qpn, tag, event });
    }
}

/// The QPs of this process, by the low bits of their numbers.
#[derive(Debug, Default)]
pub struct QpTable {
    slots: Vec<Option<Box<QueuePair>>>,
    len: usize,
    /// Numbers are given out in a cycle, so that a stale packet finds no new QP.
    next: u32,
    pub created: u64,
}

impl QpTable {
    #[inline]
    fn slot(qpn: Qpn) -> usize {
        (qpn.get() % Block::QPNS) as usize
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn start_at(&mut self, random: u32) {
        self.next = random % Block::QPNS;
    }

    /// There must be one.
    pub fn free_number(&mut self, block: Block) -> Qpn {
        self.slots.resize_with(Block::QPNS as usize, || None);
        let mut offsets = (self.next..).map(|offset| offset % Block::QPNS);
        let offset = offsets.find(|&offset| self.slots[offset as usize].is_none()).expect("max_qp leaves one free");
        self.next = offset + 1;
        Qpn::new(block.first_qpn().get() + offset)
    }

    pub fn insert(&mut self, qp: QueuePair) {
        let slot = Self::slot(qp.home.qpn);
        self.slots[slot] = Some(Box::new(qp));
        self.len += 1;
        self.created += 1;
    }

    #[inline(always)]
    pub fn find(&mut self, qpn: Qpn) -> Option<&mut QueuePair> {
        self.slots.get_mut(Self::slot(qpn))?.as_deref_mut().filter(|qp| qp.home.qpn == qpn)
    }

    /// A QP's handle is its number.
    #[inline(always)]
    pub fn get(&mut self, context: ContextId, handle: u32) -> Result<&mut QueuePair> {
        let qp = self.find(Qpn::new(handle)).filter(|qp| qp.home.context == context && qp.home.qpn.get() == handle);
        qp.ok_or_else(|| no_such("QP", handle))
    }

    pub fn remove(&mut self, qpn: Qpn) -> Box<QueuePair> {
        self.len -= 1;
        self.slots[Self::slot(qpn)].take().expect("the caller found it")
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut QueuePair> {
        self.slots.iter_mut().flatten().map(|qp| &mut **qp)
    }

    /// The numbers of those that match.
    pub fn select(&self, matches: impl Fn(&QueuePair) -> bool) -> Vec<Qpn> {
        self.slots.iter().flatten().filter(|qp| matches(qp)).map(|qp| qp.home.qpn).collect()
    }
}
