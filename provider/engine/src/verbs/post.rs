//! Posting work requests. The closures here run under the device's lock, so they must call no other verb.

use softverbs_transport::qp::{Destination, ReceiveQueue, SendRequest, Sge, Work};
use softverbs_wire::{QKey, Qpn, Service};

use super::{Context, queue_pair};
use crate::diagnosis::{Observer, check};
use crate::objects::{QueuePair, Resources};
use crate::{Ah, Error, Result, Srq};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DatagramTarget {
    pub ah: Ah,
    pub qpn: Qpn,
    pub qkey: QKey,
}

pub struct SendPoster<'a> {
    qp: &'a mut QueuePair,
    resources: &'a mut Resources,
    observer: &'a mut Observer,
    requests: u32,
    bytes: u32,
    last_is_write: bool,
}

impl SendPoster<'_> {
    /// Queues one request. A UD QP needs a `target`, and others ignore it.
    #[inline(always)]
    pub fn post(&mut self, request: &SendRequest, sges: &[Sge], target: Option<DatagramTarget>) -> Result<()> {
        let is_datagram = self.qp.transport.service() == Service::Ud && matches!(request.work, Work::Send(_));
        let destination = if is_datagram { Some(self.destination(target)?) } else { None };
        let (transport, mut adapter) = self.qp.with(self.resources);
        transport.post_send(&mut adapter, request, sges, destination.as_ref())?;
        if self.qp.ledger.is_some() {
            check::send_posted(self.qp, self.resources, self.observer, request, sges);
        }
        self.requests += 1;
        if request.work.carries_data() {
            self.bytes = sges.iter().fold(self.bytes, |bytes, sge| bytes.saturating_add(sge.len));
        }
        self.last_is_write = matches!(request.work, Work::Write { .. });
        Ok(())
    }

    #[inline]
    fn destination(&mut self, target: Option<DatagramTarget>) -> Result<Destination> {
        let DatagramTarget { ah, qpn, qkey } =
            target.ok_or_else(|| Error::invalid("a UD request needs an address handle"))?;
        let address = self.resources.addresses.argument(self.qp.home.context, ah)?;
        if address.domain != self.qp.home.domain {
            // A ConnectX never looks, but the specification has the send fail.
            self.observer.misuse("a UD send uses an address handle of another protection domain than its QP");
        }
        Ok(Destination { envelope: address.envelope, qpn, qkey })
    }

    /// Takes back all that this poster has queued, for `ibv_wr_complete`, which posts everything or nothing.
    pub fn retract(&mut self) {
        for _ in 0..std::mem::take(&mut self.requests) {
            self.qp.transport.retract_send();
            check::send_retracted(self.qp, self.resources);
        }
    }
}

pub struct ReceivePoster<'a>(Target<'a>);

enum Target<'a> {
    Qp { qp: &'a mut QueuePair, resources: &'a mut Resources, observer: &'a mut Observer },
    Shared(&'a mut ReceiveQueue),
}

impl ReceivePoster<'_> {
    #[inline(always)]
    pub fn post(&mut self, id: u64, sges: &[Sge]) -> Result<()> {
        match &mut self.0 {
            Target::Shared(queue) => queue.post(id, sges)?,
            Target::Qp { qp, resources, observer } => {
                let (transport, mut adapter) = qp.with(resources);
                transport.post_receive(&mut adapter, id, sges)?;
                if qp.ledger.is_some() {
                    check::receive_posted(qp, resources, observer);
                }
            }
        }
        Ok(())
    }
}

impl Context {
    /// What `fill` has queued is sent, whatever it returns.
    #[inline(always)]
    pub fn post_send(self, handle: u32, fill: impl FnOnce(&mut SendPoster) -> Result<()>) -> Result<()> {
        let mut state = self.device.lock();
        let (core, attachment) = state.parts();
        let qp = core.qps.get(self.id, handle).map_err(Error::invalid)?;
        let Some(attachment) = attachment.filter(|_| !qp.is_inherited) else { return Err(queue_pair::inherited()) };
        let (qpn, resources, observer) = (qp.home.qpn, &mut core.resources, &mut core.observer);
        let mut poster = SendPoster { qp, resources, observer, requests: 0, bytes: 0, last_is_write: false };
        let result = fill(&mut poster);
        let SendPoster { requests, bytes, last_is_write, .. } = poster;
        if requests != 0 {
            attachment.posted(core, &self.device.pulse, qpn, requests, bytes, last_is_write);
        }
        result
    }

    #[inline(always)]
    pub fn post_recv(self, handle: u32, fill: impl FnOnce(&mut ReceivePoster) -> Result<()>) -> Result<()> {
        let core = &mut self.device.lock().core;
        let qp = core.qps.get(self.id, handle).map_err(Error::invalid)?;
        if qp.is_inherited {
            return Err(queue_pair::inherited());
        } else if qp.home.srq().is_some() {
            return Err(Error::invalid("the QP takes its receives from an SRQ; use ibv_post_srq_recv"));
        }
        fill(&mut ReceivePoster(Target::Qp { qp, resources: &mut core.resources, observer: &mut core.observer }))
    }

    #[inline(always)]
    pub fn post_srq_recv(self, srq: Srq, fill: impl FnOnce(&mut ReceivePoster) -> Result<()>) -> Result<()> {
        let resources = &mut self.device.lock().core.resources;
        fill(&mut ReceivePoster(Target::Shared(&mut resources.srqs.argument(self.id, srq)?.queue)))
    }
}
