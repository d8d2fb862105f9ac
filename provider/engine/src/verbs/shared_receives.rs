//! Shared receive queues.

use softverbs_transport::qp::ReceiveQueue;

use super::Context;
use crate::objects::{EventSource, SharedReceives};
use crate::{Error, EventCounts, Pd, Result, Srq};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SrqCaps {
    pub max_wr: u32,
    pub max_sge: u32,
    /// 0 when the limit event is not armed. Creation ignores it.
    pub limit: u32,
}

impl SharedReceives {
    fn caps(&self) -> SrqCaps {
        SrqCaps { max_wr: self.queue.depth, max_sge: self.queue.max_sges, limit: self.limit }
    }
}

impl Context {
    fn srq_depth(self, max_wr: u32) -> Result<u32> {
        if max_wr == 0 {
            return Err(Error::invalid("max_wr is 0, but an SRQ holds at least 1"));
        }
        self.depth("max_wr", max_wr, "max_srq_wr", self.limits().max_srq_wr)
    }

    /// Also returns what was granted. `tag` comes back in its events.
    pub fn create_srq(self, pd: Pd, asked: SrqCaps, tag: u64) -> Result<(Srq, SrqCaps)> {
        let max_sges = self.within("max_sge", asked.max_sge, "max_srq_sge", self.limits().max_srq_sge)?.max(1);
        let queue = ReceiveQueue::new(self.srq_depth(asked.max_wr)?, max_sges);
        let resources = &mut self.device.lock().core.resources;
        let domain = resources.domain(self.id, pd)?;
        resources.srqs.ensure_room("max_srq", self.limits().max_srq)?;
        resources.domains.retain(pd);
        let shared = SharedReceives { pd, domain, tag, queue, limit: 0, events: EventCounts::default() };
        let granted = shared.caps();
        Ok((resources.srqs.insert(self.id, shared), granted))
    }

    /// Resizes it, arms its limit, or both. Returns what was granted.
    pub fn modify_srq(self, srq: Srq, max_wr: Option<u32>, limit: Option<u32>) -> Result<SrqCaps> {
        let depth = max_wr.map(|max_wr| self.srq_depth(max_wr)).transpose()?;
        let resources = &mut self.device.lock().core.resources;
        let shared = resources.srqs.get(self.id, srq)?;
        let (depth, limit) = (depth.unwrap_or(shared.queue.depth), limit.unwrap_or(shared.limit));
        if limit > depth {
            return Err(Error::invalid(format_args!("srq_limit is {limit}, but the SRQ would hold only {depth}")));
        } else if shared.queue.len() > depth as usize {
            return Err(Error::invalid(format_args!(
                "max_wr is {depth}, but {} receives are posted",
                shared.queue.len()
            )));
        }
        (shared.queue.depth, shared.limit) = (depth, limit);
        Ok(shared.caps())
    }

    pub fn query_srq(self, srq: Srq) -> Result<SrqCaps> {
        Ok(self.device.lock().core.resources.srqs.get(self.id, srq)?.caps())
    }

    /// Its unread events are dropped.
    pub fn destroy_srq(self, srq: Srq) -> Result<EventCounts> {
        let resources = &mut self.device.lock().core.resources;
        let shared = resources.srqs.remove(self.id, srq)?;
        resources.domains.release(shared.pd);
        resources.contexts[self.id].purge(EventSource::Srq(srq).subject());
        Ok(shared.events)
    }
}
