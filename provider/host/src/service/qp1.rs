//! QP1: carrying the connection manager's messages to and from the network.

use softverbs_transport::cm::Ignored;
use softverbs_wire::cm::{self, Mad, Message, NotCm};
use softverbs_wire::{Envelope, Malformed, Packet, icrc};

use super::members::Member;
use super::{Service, steering};
use crate::Block;
use crate::cm::{Caller, Delivery, Reply, Request};
use crate::protocol::Event;
use crate::udp::Train;

/// Why a packet for QP1 had no effect.
#[derive(Clone, Debug, thiserror::Error)]
enum Dropped {
    #[error(transparent)]
    Malformed(#[from] Malformed),
    #[error(transparent)]
    NotCm(#[from] NotCm),
    #[error(transparent)]
    Ignored(#[from] Ignored),
    #[error("it was not sent to one of this host's addresses alone")]
    Multicast,
}

impl Service {
    pub(super) fn receive_on_qp1(&mut self) {
        let Some(port) = &self.port else { return };
        let mut arrivals = Vec::new();
        port.receive(steering::QP1, |train, datagram| arrivals.push((*train, unpack(train, datagram))));
        for run in arrivals.chunk_by(|(one, _), (other, _)| one.ifindex == other.ifindex) {
            let is_open = self.find_users_of(run[0].0.ifindex);
            for (train, mad) in run {
                self.counters.qp1_packets += 1;
                if let Err(reason) = mad.clone().and_then(|mad| self.handle_mad(train, &mad, is_open)) {
                    tracing::debug!(source = %train.envelope.source, %reason, "dropped a packet for QP1");
                    self.counters.qp1_dropped += 1;
                }
            }
        }
    }

    /// Tells the exchange who speaks RoCEv2 on an interface, and returns whether anybody does. Members go by its name,
    /// and its index changes if it is deleted and made again.
    fn find_users_of(&mut self, ifindex: u32) -> bool {
        let name = self.port.as_ref().and_then(|port| port.ifname(ifindex).ok());
        let uses = |member: &Member| name.is_some() && member.profile.interface() == name.as_deref();
        self.exchange.assign_interface(ifindex, |block| self.members.get(block).is_some_and(uses));
        self.members.iter().any(uses)
    }

    pub(super) fn serve_cm(&mut self, block: Block, request: Request) -> Option<Reply> {
        let member = self.members.get(block)?;
        let ifindex = member.profile.interface().and_then(|name| self.port.as_ref()?.ifindex(name).ok());
        let caller = Caller { block, pid: member.pid, fabric: member.profile.fabric.as_deref(), ifindex };
        Some(self.exchange.handle_request(&caller, request))
    }

    /// Sends whatever the exchange has to say.
    pub(super) fn deliver_cm(&mut self) {
        for delivery in self.exchange.deliveries() {
            match delivery {
                // Counted if it fails, and there is nobody to tell.
                Delivery::Notice(block, notice) => _ = self.members.notify(block, &Event::Cm(notice), Vec::new()),
                Delivery::Network { ifindex, envelope, message } => {
                    self.send_mad(ifindex, &envelope, &message.to_bytes());
                }
            }
        }
    }

    fn handle_mad(&mut self, train: &Train, mad: &Mad, is_open: bool) -> Result<(), Dropped> {
        let Train { ifindex, envelope, .. } = *train;
        match Message::parse(mad) {
            Ok(message) => Ok(self.exchange.handle_message(ifindex, &envelope, &message, is_open)?),
            Err(reason) => {
                if let Some(refusal) = cm::refusal(mad).filter(|_| is_open) {
                    let back =
                        Envelope { source: envelope.destination, destination: envelope.source, ..Envelope::default() };
                    self.send_mad(ifindex, &back, &refusal);
                }
                Err(reason.into())
            }
        }
    }

    /// A failure is as good as a loss, which retransmission covers.
    fn send_mad(&mut self, ifindex: u32, envelope: &Envelope, mad: &Mad) {
        let Some(port) = &mut self.port else { return };
        let packet = cm::carrier(mad, self.qp1_psn);
        self.qp1_psn += 1;
        if let Err(errno) = port.send(ifindex, envelope, &packet) {
            tracing::debug!(destination = %envelope.destination, %errno, "cannot send from QP1");
        }
    }
}

fn unpack(train: &Train, datagram: &[u8]) -> Result<Mad, Dropped> {
    if train.envelope.destination.is_multicast() {
        return Err(Dropped::Multicast);
    }
    let (packet, _) = icrc::verify(&train.envelope, 0, datagram)?;
    Ok(*cm::carried(&Packet::parse(packet)?)?)
}
