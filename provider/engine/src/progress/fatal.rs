//! Errors of the device that stop QPs from outside.

use softverbs_transport::qp::{QpEvent, State};

use crate::device::Core;
use crate::objects::QueuePair;
use crate::{AsyncEvent, Cq};

impl Core {
    /// Breaks the CQs that have overrun. Flushing their QPs may overrun others.
    #[cold]
    pub fn handle_overruns(&mut self) {
        while let Some(cq) = self.resources.overrun.pop() {
            if let Some(capacity) = self.break_cq(cq, "its CQ overran") {
                self.observer.overrun(capacity);
            }
        }
    }

    /// Stops a CQ for good, and the QPs that use it. Returns its size, unless it was broken before.
    pub fn break_cq(&mut self, cq: Cq, reason: &'static str) -> Option<u32> {
        let (context, queue) = self.resources.cqs.find(cq)?;
        let (tag, capacity) = (queue.tag, queue.capacity);
        let is_news = !std::mem::replace(&mut queue.is_broken, true);
        if is_news {
            self.resources.contexts[context].push(AsyncEvent::CqError { cq, tag });
        }
        self.stop_qps(|qp| qp.home.send_cq == cq || qp.home.receive_cq == cq, reason, Some(QpEvent::Fatal));
        self.resources.overrun.retain(|other| *other != cq);
        is_news.then_some(capacity)
    }

    /// Moves the running QPs that match to ERROR, and returns how many that was.
    pub fn stop_qps(
        &mut self,
        matches: impl Fn(&QueuePair) -> bool,
        reason: &'static str,
        event: Option<QpEvent>,
    ) -> usize {
        let runs = |qp: &QueuePair| !qp.is_inherited && !matches!(qp.transport.state(), State::Reset | State::Error);
        let mut stopped = 0;
        for qp in self.qps.iter_mut().filter(|qp| runs(qp) && matches(qp)) {
            let (transport, mut adapter) = qp.with(&mut self.resources);
            transport.fail(&mut adapter, reason, event);
            self.schedule.make_ready(qp);
            self.schedule.wants_thread = true;
            stopped += 1;
        }
        stopped
    }
}
