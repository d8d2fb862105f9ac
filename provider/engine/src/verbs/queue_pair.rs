//! Creating, changing and destroying QPs. A QP's handle is its number.

use rustix::io::Errno;
use rustix::thread::{CapabilitySet, capabilities};
use softverbs_host::Block;
use softverbs_transport::qp::{Access, Attributes, Mask, Qp, ReceiveQueue, SendCaps, State};
use softverbs_wire::{Mtu, Qpn, Service};

use super::{Context, address};
use crate::diagnosis::check;
use crate::diagnosis::explainer::Subject;
use crate::memory::guarded;
use crate::objects::{EventSource, Home, QueuePair, Receives, Resources, ensure_room};
use crate::{Cq, Error, EventCounts, Pd, Result, Srq, device};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QpCaps {
    pub max_send_wr: u32,
    pub max_recv_wr: u32,
    pub max_send_sge: u32,
    pub max_recv_sge: u32,
    pub max_inline_data: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct QpOptions {
    pub service: Service,
    pub pd: Pd,
    pub send_cq: Cq,
    pub receive_cq: Cq,
    /// With one, the receive caps are ignored.
    pub srq: Option<Srq>,
    pub caps: QpCaps,
    pub signal_all: bool,
    /// Comes back in its events.
    pub tag: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct QpStatus {
    pub attributes: Attributes,
    pub caps: QpCaps,
    pub signal_all: bool,
    pub is_draining: bool,
}

impl QueuePair {
    fn caps(&self) -> QpCaps {
        let SendCaps { depth: max_send_wr, max_sges: max_send_sge, max_inline: max_inline_data } =
            self.transport.send_caps();
        let (max_recv_wr, max_recv_sge) = match &self.home.receives {
            Receives::Own(queue) => (queue.depth, queue.max_sges),
            Receives::Shared { .. } => (0, 0),
        };
        QpCaps { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data }
    }

    /// Takes its completions out of its CQs, before a reset or its end.
    fn withdraw_completions(&mut self, resources: &mut Resources) {
        let Home { qpn, send_cq, receive_cq, .. } = self.home;
        resources.cqs[receive_cq].purge(qpn);
        resources.cqs[send_cq].purge(qpn);
        check::emptied(self, resources);
    }
}

impl Context {
    /// Also returns what was granted.
    pub fn create_qp(self, options: &QpOptions) -> Result<(Qpn, QpCaps)> {
        let &QpOptions { service, pd, send_cq, receive_cq, srq, caps, signal_all, tag } = options;
        // Inline data is read without a region.
        guarded::install_handler();
        let limits = self.limits();
        let sges = |field, asked| self.within(field, asked, "max_sge", limits.max_sge).map(|sges| sges.max(1));
        let inline =
            self.within("cap.max_inline_data", caps.max_inline_data, "max_inline_data", limits.max_inline_data)?;
        let send_caps = SendCaps {
            depth: self.depth("cap.max_send_wr", caps.max_send_wr, "max_qp_wr", limits.max_qp_wr)?,
            max_sges: sges("cap.max_send_sge", caps.max_send_sge)?,
            // Hardware can always put inline data where the first SGE would be.
            max_inline: inline.max(1).next_multiple_of(16).min(limits.max_inline_data),
        };

        self.device.attached(|attachment, core| {
            let resources = &mut core.resources;
            let domain = resources.domain(self.id, pd)?;
            resources.cqs.argument(self.id, send_cq)?;
            resources.cqs.argument(self.id, receive_cq)?;
            let receives = match srq {
                Some(srq) => Receives::Shared { srq, domain: resources.srqs.argument(self.id, srq)?.domain },
                None => Receives::Own(ReceiveQueue::new(
                    self.depth("cap.max_recv_wr", caps.max_recv_wr, "max_qp_wr", limits.max_qp_wr)?,
                    sges("cap.max_recv_sge", caps.max_recv_sge)?,
                )),
            };
            ensure_room(core.qps.len(), "max_qp", limits.max_qp)?;

            resources.domains.retain(pd);
            resources.domains[domain].datagram_qps += u32::from(service == Service::Ud);
            resources.cqs.retain(send_cq);
            resources.cqs.retain(receive_cq);
            srq.into_iter().for_each(|srq| resources.srqs.retain(srq));
            let qpn = core.qps.free_number(attachment.client.block());
            let qp = QueuePair {
                transport: Qp::new(qpn, service, send_caps, signal_all, srq.is_some()),
                home: Home { qpn, context: self.id, pd, domain, send_cq, receive_cq, receives, tag },
                standing: Default::default(),
                counters: Default::default(),
                events: EventCounts::default(),
                ordinal: core.qps.created,
                is_inherited: false,
                failure_explained: false,
                peers_psn: None,
                ledger: self.device.settings().check.then(Box::default),
            };
            let granted = qp.caps();
            core.qps.insert(qp);
            Ok((qpn, granted))
        })
    }

    /// Only the fields that `mask` names are read. Either all of them change or none.
    pub fn modify_qp(self, handle: u32, mask: Mask, new: &Attributes) -> Result<()> {
        let mut state = self.device.lock();
        let (core, mut attachment) = state.parts();
        // What is only held back must leave while the QP can still send it.
        if let Some(attachment) = &mut attachment {
            attachment.transmit(core);
            // Hardware would have seen the ACKs that have come, and so would not flush those requests.
            let flushes = mask.contains(Mask::STATE) && new.state == State::Error;
            if flushes && core.qps.get(self.id, handle)?.transport.in_flight() != 0 {
                attachment.settle(core);
            }
        }
        let qp = core.qps.get(self.id, handle)?;
        let target = qp.transport.check_transition(mask, new)?;
        let mut new = *new;
        self.check_values(mask, &mut new)?;
        let port = attachment.as_ref().filter(|_| !qp.is_inherited).map(|attachment| &attachment.outlets.port);
        match port {
            Some(port) if mask.contains(Mask::AV) => new.address.envelope = address::resolve(&new.address, port)?,
            None if !matches!(target, State::Reset | State::Error) => return Err(inherited()),
            _ => {}
        }
        if mask.contains(Mask::AV) && new.address.envelope.destination.is_multicast() {
            return Err(Error::invalid("grh.dgid is a multicast address, which only UD can send to"));
        }

        let port_mtu = port.map_or(Mtu::MAX, |port| port.active_mtu());
        if target == State::Reset {
            qp.withdraw_completions(&mut core.resources);
            qp.peers_psn = None;
        }
        let (transport, mut adapter) = qp.with(&mut core.resources);
        transport.modify(&mut adapter, mask, &new, port_mtu)?;
        qp.failure_explained &= qp.transport.failure().is_some();
        if let Some(attachment) = attachment.filter(|_| !qp.is_inherited) {
            if mask.contains(Mask::DEST_QPN) {
                // The ring is made now, so that the first message does not wait for it.
                attachment.outlets.neighbours.reconsider(Block::of(new.destination));
                attachment.outlets.route(qp.transport.peer());
            }
            core.schedule.make_ready(qp);
            attachment.transmit(core);
        }
        Ok(())
    }

    /// The checks that depend on the device and not on the QP.
    fn check_values(self, mask: Mask, new: &mut Attributes) -> Result<()> {
        let limits = self.limits();
        if mask.contains(Mask::ALT_PATH) {
            return Err(Error::unsupported("an alternate path"));
        }
        if mask.contains(Mask::PORT) {
            address::check_port("port_num", new.port.into())?;
        }
        if mask.contains(Mask::MAX_QP_RD_ATOMIC) {
            let most = limits.max_qp_init_rd_atom;
            new.max_rd_atomic = self.within("max_rd_atomic", new.max_rd_atomic, "max_qp_init_rd_atom", most)? as u8;
        }
        if mask.contains(Mask::MAX_DEST_RD_ATOMIC) {
            let most = limits.max_qp_rd_atom;
            new.max_dest_rd_atomic =
                self.within("max_dest_rd_atomic", new.max_dest_rd_atomic, "max_qp_rd_atom", most)? as u8;
        }
        new.access &= Access::all();
        let is_privileged = || capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::NET_RAW));
        if mask.contains(Mask::QKEY) && new.qkey.is_controlled() && !is_privileged() {
            return Err(Error::new(
                Errno::PERM,
                format_args!("qkey {} has its top bit set, which needs CAP_NET_RAW", new.qkey),
            ));
        }
        Ok(())
    }

    pub fn query_qp(self, handle: u32) -> Result<QpStatus> {
        let mut state = self.device.lock();
        let qp = state.core.qps.get(self.id, handle)?;
        let transport = &qp.transport;
        let (signal_all, is_draining) = (transport.signals_all(), transport.is_draining());
        Ok(QpStatus { attributes: transport.attributes(), caps: qp.caps(), signal_all, is_draining })
    }

    /// Its unpolled completions and unread events are dropped. Once this returns, it touches no memory again.
    pub fn destroy_qp(self, handle: u32) -> Result<EventCounts> {
        let mut state = self.device.lock();
        let qpn = state.core.qps.get(self.id, handle)?.home.qpn;
        if let Some((group, _)) = state.core.groups.iter().find(|(_, members)| members.contains(&qpn)) {
            return Err(Error::new(Errno::BUSY, format_args!("the QP is still attached to multicast group {group}")));
        }
        Ok(state.remove_qp(qpn))
    }
}

pub(super) fn inherited() -> Error {
    Error::new(Errno::PERM, "the QP was created before a fork and belongs to the parent; create another in the child")
}

impl device::State {
    pub(crate) fn remove_qp(&mut self, qpn: Qpn) -> EventCounts {
        let (core, attachment) = self.parts();
        if let Some(attachment) = attachment {
            attachment.transmit(core);
        }
        let mut qp = core.qps.remove(qpn);
        let resources = &mut core.resources;
        qp.withdraw_completions(resources);
        core.schedule.charge(&mut qp.standing, None);
        // Its window may have been all that kept others waiting.
        core.schedule.wants_thread |= !core.schedule.gates.is_empty();
        // A QP that has received well and ends with a few drops has nothing to explain.
        if qp.counters.received_packets > qp.counters.dropped {
            core.observer.explainer.withdraw(Subject::Qp(qpn));
        }

        let Home { context, pd, domain, send_cq, receive_cq, .. } = qp.home;
        resources.contexts[context].purge(EventSource::Qp(qpn).subject());
        resources.domains[domain].datagram_qps -= u32::from(qp.transport.service() == Service::Ud);
        resources.domains.release(pd);
        resources.cqs.release(send_cq);
        resources.cqs.release(receive_cq);
        qp.home.srq().into_iter().for_each(|srq| resources.srqs.release(srq));
        qp.events
    }
}
