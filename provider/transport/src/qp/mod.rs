//! A queue pair: its states, and the requester, completer and responder that work for it.

mod adapter;
mod attributes;
mod completer;
mod inbound;
mod pacing;
mod queue;
mod reasons;
mod requester;
mod responder;
mod responses;
mod send_queue;
mod work;

pub use adapter::{Access, Adapter, Atomic, Denial, Grant, Link, LinkState, MemoryFault, Purpose, QpEvent, Traffic};
pub use attributes::{AddressVector, Attributes, Mask, State};
pub use queue::ReceiveQueue;
pub use reasons::{Discard, Failure, Refusal, SendError, Violation};
pub use requester::Pause;
use softverbs_wire::{Bth, Envelope, Header, Mtu, Opcode, PKey, Packet, Psn, Qpn, Service};
pub use work::{
    Bind, Completion, DatagramSource, Destination, MAX_MESSAGE_LEN, Remote, SendFlags, SendRequest, Sge, Status,
    Trailer, WindowType, Work, WorkKind,
};

use self::pacing::Throttle;
use self::requester::Requester;
use self::responder::Responder;
use crate::Time;

const CONGESTION_NOTICE_LEN: usize = 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SendCaps {
    pub depth: u32,
    pub max_sges: u32,
    pub max_inline: u32,
}

/// How a packet came.
#[derive(Clone, Copy, Debug)]
pub struct Arrival<'a> {
    pub envelope: &'a Envelope,
    pub ip_id: u16,
}

/// What the parts of a QP read and only [`Qp`] changes.
#[derive(Debug)]
struct Config {
    number: Qpn,
    service: Service,
    send_caps: SendCaps,
    signal_all: bool,
    shares_receives: bool,
    attributes: Attributes,
    /// From `attributes`, in the form that a link takes.
    peer: Destination,
}

impl Config {
    #[inline]
    fn require(&self, rights: Access) -> Result<(), Violation> {
        if self.attributes.access.contains(rights) { Ok(()) } else { Err(Violation::NotEnabled(rights)) }
    }
}

/// At most one congestion notice leaves between two ticks.
#[derive(Debug, Default, PartialEq)]
enum Notice {
    #[default]
    None,
    Due(Box<Destination>),
    Sent,
}

/// One queue pair.
///
/// Inputs are [`Qp::modify`], [`Qp::post_send`], [`Qp::receive`] and [`Qp::tick`]. After any of them, call
/// [`Qp::send_responses`] if [`Qp::has_responses`] and [`Qp::send_requests`] if [`Qp::has_requests`]. After any call
/// that leaves [`Qp::needs_tick`] true, tick soon, since that is when timers start, and again at the time it returns.
#[derive(Debug)]
pub struct Qp {
    config: Config,
    requester: Requester,
    responder: Responder,
    failure: Option<Box<Failure>>,
    /// Whether a packet has arrived in RTR.
    established: bool,
    notice: Notice,
}

impl Qp {
    pub fn new(number: Qpn, service: Service, send_caps: SendCaps, signal_all: bool, shares_receives: bool) -> Qp {
        let (attributes, peer) = Default::default();
        Qp {
            config: Config { number, service, send_caps, signal_all, shares_receives, attributes, peer },
            requester: Requester::default(),
            responder: Responder::default(),
            failure: None,
            established: false,
            notice: Notice::None,
        }
    }

    /// The state that [`Qp::modify`] would lead to, or why it would refuse.
    pub fn check_transition(&self, mask: Mask, new: &Attributes) -> Result<State, Refusal> {
        Ok(self.config.attributes.changed(self.config.service, mask, new)?.state)
    }

    /// `port_mtu` is what a UD QP may send.
    pub fn modify(
        &mut self,
        adapter: &mut impl Adapter,
        mask: Mask,
        new: &Attributes,
        port_mtu: Mtu,
    ) -> Result<(), Refusal> {
        let Config { number, service, send_caps, signal_all, shares_receives, .. } = self.config;
        let mut attributes = self.config.attributes.changed(service, mask, new)?;
        if service == Service::Ud {
            attributes.mtu = port_mtu;
        }
        match attributes.state {
            State::Reset => {
                *self = Qp::new(number, service, send_caps, signal_all, shares_receives);
                if !shares_receives {
                    adapter.receives().posted = Default::default();
                }
            }
            State::Error => self.enter_error(adapter),
            State::Sqd if self.is_draining() => return Err(Refusal::Draining),
            _ => {
                self.config.attributes = attributes;
                self.config.peer.envelope = attributes.address.envelope;
                self.config.peer.qpn = attributes.destination;
                if mask.contains(Mask::RQ_PSN) {
                    self.responder.expected = attributes.receive_psn;
                }
                if attributes.state == State::Rts {
                    self.failure = None;
                }
                self.report_drain(adapter);
            }
        }
        Ok(())
    }

    /// Queues a request. `datagram` says where it goes if the QP is UD.
    #[inline(always)]
    pub fn post_send(
        &mut self,
        adapter: &mut impl Adapter,
        request: &SendRequest,
        sges: &[Sge],
        datagram: Option<&Destination>,
    ) -> Result<(), Refusal> {
        match self.state() {
            state @ (State::Reset | State::Init | State::Rtr) => Err(Refusal::NotReady { state, needed: State::Rts }),
            _ => self.requester.queue.post(&self.config, adapter, request, sges, datagram),
        }
    }

    /// Takes back the newest request, before [`Qp::send_requests`] has seen it.
    pub fn retract_send(&mut self) {
        self.requester.queue.retract();
    }

    /// Frees the send queue slots of a completion that the program has polled.
    #[inline]
    pub fn release_slots(&mut self, slots: u32) {
        self.requester.queue.taken -= slots;
    }

    /// Posts to the QP's own receive queue.
    #[inline]
    pub fn post_receive(&mut self, adapter: &mut impl Adapter, id: u64, sges: &[Sge]) -> Result<(), Refusal> {
        if self.state() == State::Reset {
            return Err(Refusal::NotReady { state: State::Reset, needed: State::Init });
        }
        adapter.receives().post(id, sges)?;
        if self.state() == State::Error {
            self.responder.inbound.flush(&self.config, adapter);
        }
        Ok(())
    }

    #[inline(always)]
    pub fn receive(&mut self, adapter: &mut impl Adapter, packet: &Packet, arrival: &Arrival) -> Result<(), Discard> {
        let Header { bth, deth, .. } = &packet.header;
        let service = self.config.service;
        if !bth.pkey.matches(PKey::DEFAULT) {
            return Err(Discard::PKey(bth.pkey));
        }
        if bth.opcode.service().is_some_and(|of_opcode| of_opcode != service) {
            return Err(Discard::Service { opcode: bth.opcode, service });
        }
        if !self.state().receives() {
            return Err(Discard::State(self.state()));
        }
        let (got, expected) = (arrival.envelope.source, self.config.peer.envelope.destination);
        if service != Service::Ud && got != expected {
            return Err(Discard::Source { got, expected });
        }
        if bth.opcode == Opcode::CONGESTION_NOTICE {
            Throttle::notice(&mut self.requester.throttle);
            return Ok(());
        }
        if arrival.envelope.met_congestion() {
            self.note_congestion(arrival.envelope, deth.source);
        }
        if bth.opcode.operation().is_response() {
            let outcome = self.requester.handle_response(&self.config, adapter, packet)?;
            self.conclude(adapter, outcome);
            return Ok(());
        }

        if self.state() == State::Rtr && service != Service::Ud && !std::mem::replace(&mut self.established, true) {
            adapter.raise(QpEvent::CommunicationEstablished);
        }
        let result = match service {
            Service::Rc => self.responder.handle_reliable(&self.config, adapter, packet),
            Service::Uc => self.responder.handle_unreliable(&self.config, adapter, packet),
            Service::Ud => self.responder.inbound.place_datagram(&self.config, adapter, packet, arrival),
        };
        // Without a reliable connection a peer's mistake only loses its message. Our own mistake is always fatal.
        if let Err(Discard::Violation(violation)) = &result
            && (service == Service::Rc || matches!(violation, Violation::ReceiveBuffer(_)))
        {
            self.fail_responder(adapter, bth.psn, *violation);
        }
        result
    }

    #[cold]
    fn note_congestion(&mut self, marked: &Envelope, datagram_source: Qpn) {
        if self.notice != Notice::None || marked.destination.is_multicast() {
            return;
        }
        let mut to = self.config.peer;
        if self.config.service == Service::Ud {
            let (source, destination) = (marked.destination, marked.source);
            to.envelope = Envelope { source, destination, hop_limit: 64, ..Envelope::default() };
            to.qpn = datagram_source;
        }
        self.notice = Notice::Due(Box::new(to));
    }

    /// Sends acknowledgements, READ and atomic responses and congestion notices until the link is full.
    #[inline(always)]
    pub fn send_responses(&mut self, adapter: &mut impl Adapter, link: &mut impl Link) {
        if let Notice::Due(to) = &self.notice {
            let mut header = Header::new(Opcode::CONGESTION_NOTICE, to.qpn, Psn::default());
            (header.bth.congestion, header.bth.migrated) = (Bth::BECN, false);
            if let Some(packet) = link.reserve(to, header.packet_len(CONGESTION_NOTICE_LEN), Traffic::Control) {
                header.emit(CONGESTION_NOTICE_LEN, packet).fill(0);
                link.commit();
            }
            self.notice = Notice::Sent;
        }
        while let Err((psn, fault)) = self.responder.responses.send(&self.config, adapter, link) {
            self.responder.responses.abandon();
            self.fail_responder(adapter, psn, Violation::Access(fault));
        }
    }

    /// Sends requests. `limit` bounds the packets in flight on a link that has no back-pressure of its own.
    #[inline(always)]
    pub fn send_requests(&mut self, adapter: &mut impl Adapter, link: &mut impl Link, limit: Option<u32>) -> Pause {
        if matches!(self.state(), State::Sqe | State::Error) {
            self.requester.flush(&self.config, adapter);
            return Pause::Done;
        }
        let outcome = self.requester.send(&self.config, adapter, link, limit);
        self.conclude(adapter, outcome).unwrap_or(Pause::Done)
    }

    /// Starts and fires timers. Returns the next deadline.
    pub fn tick(&mut self, adapter: &mut impl Adapter, now: Time, link: LinkState) -> Option<Time> {
        if self.notice == Notice::Sent {
            self.notice = Notice::None;
        }
        let next_period = self.requester.throttle.as_mut().and_then(|throttle| throttle.tick(now));
        if next_period.is_none() {
            self.requester.throttle = None;
        }
        let outcome = self.requester.tick(&self.config, adapter, now, link);
        next_period.into_iter().chain(self.conclude(adapter, outcome).flatten()).min()
    }

    /// Stops the QP for a fault of the device, such as an overrun CQ.
    pub fn fail(&mut self, adapter: &mut impl Adapter, reason: &'static str, event: Option<QpEvent>) {
        if !matches!(self.state(), State::Reset | State::Error) {
            self.failure = Some(Box::new(Failure::Device(reason)));
            event.into_iter().for_each(|event| adapter.raise(event));
            self.enter_error(adapter);
        }
    }

    /// Acts on what the requester did.
    #[inline(always)]
    fn conclude<T>(&mut self, adapter: &mut impl Adapter, outcome: Result<T, Box<Failure>>) -> Option<T> {
        self.report_drain(adapter);
        outcome.map_err(|failure| self.fail_requester(adapter, failure)).ok()
    }

    #[inline]
    fn report_drain(&mut self, adapter: &mut impl Adapter) {
        if self.config.attributes.notify_when_drained && !self.is_draining() {
            self.config.attributes.notify_when_drained = false;
            adapter.raise(QpEvent::SendQueueDrained);
        }
    }

    #[cold]
    fn fail_requester(&mut self, adapter: &mut impl Adapter, failure: Box<Failure>) {
        self.failure = Some(failure);
        if self.config.service == Service::Rc {
            self.enter_error(adapter);
        } else {
            self.config.attributes.state = State::Sqe;
            self.requester.flush(&self.config, adapter);
        }
    }

    #[cold]
    fn fail_responder(&mut self, adapter: &mut impl Adapter, psn: Psn, violation: Violation) {
        let (nak, status, event) = violation.class();
        if self.state() != State::Error {
            self.failure = Some(Box::new(Failure::Receive(violation)));
            if !self.responder.inbound.fail_receive(&self.config, adapter, status) {
                adapter.raise(event);
            }
        }
        // The READs before the bad request are still answered, or the peer would blame the wrong one.
        let responses = std::mem::take(&mut self.responder.responses);
        self.enter_error(adapter);
        if self.config.service == Service::Rc {
            self.responder.responses = responses;
            nak.into_iter().for_each(|nak| self.responder.refuse(psn, nak));
        }
    }

    fn enter_error(&mut self, adapter: &mut impl Adapter) {
        let before = std::mem::replace(&mut self.config.attributes.state, State::Error);
        self.config.attributes.notify_when_drained = false;
        self.requester.flush(&self.config, adapter);
        self.responder.inbound.flush(&self.config, adapter);
        self.responder.responses.abandon();
        if self.config.shares_receives && before != State::Error {
            adapter.raise(QpEvent::LastWqeReached);
        }
    }
}

/// What the device may ask.
impl Qp {
    #[inline]
    pub fn number(&self) -> Qpn {
        self.config.number
    }

    #[inline]
    pub fn service(&self) -> Service {
        self.config.service
    }

    #[inline]
    pub fn state(&self) -> State {
        self.config.attributes.state
    }

    /// The peer of a connected QP.
    #[inline]
    pub fn peer(&self) -> &Destination {
        &self.config.peer
    }

    #[inline]
    pub fn mtu(&self) -> Mtu {
        self.config.attributes.mtu
    }

    /// With the PSNs as they stand now.
    pub fn attributes(&self) -> Attributes {
        let send_psn = Requester::psn(&self.config, self.requester.sent);
        let receive_psn = self.responder.expected;
        Attributes { current_state: self.state(), send_psn, receive_psn, ..self.config.attributes }
    }

    /// The PSNs that the requester and the responder began with.
    pub fn first_psns(&self) -> (Psn, Psn) {
        (self.config.attributes.send_psn, self.config.attributes.receive_psn)
    }

    pub fn send_caps(&self) -> SendCaps {
        self.config.send_caps
    }

    pub fn signals_all(&self) -> bool {
        self.config.signal_all
    }

    pub fn failure(&self) -> Option<&Failure> {
        self.failure.as_deref()
    }

    #[inline]
    pub fn is_draining(&self) -> bool {
        self.state() == State::Sqd && self.requester.queue.posted.head() < self.requester.begun
    }

    /// Send requests that have not completed.
    #[inline]
    pub fn pending_sends(&self) -> usize {
        self.requester.queue.posted.len()
    }

    /// Whether it has a receive of its own in hand, for a message that is arriving or was dropped.
    #[inline]
    pub fn holds_receive(&self) -> bool {
        self.responder.inbound.holds_receive()
    }

    #[inline]
    pub fn has_requests(&self) -> bool {
        self.requester.has_output()
    }

    #[inline]
    pub fn has_responses(&self) -> bool {
        !self.responder.responses.is_empty() || matches!(self.notice, Notice::Due(_))
    }

    /// The ACK, if it is the only response due.
    #[inline]
    pub fn lone_ack(&self) -> Option<Header> {
        self.responder.responses.lone_ack(&self.config).filter(|_| !matches!(self.notice, Notice::Due(_)))
    }

    #[inline]
    pub fn needs_tick(&self) -> bool {
        let requester = &self.requester;
        requester.in_flight() != 0
            || requester.recovery.is_waiting_for_receiver()
            || requester.throttle.is_some()
            || self.notice != Notice::None
    }

    /// The packets that may still be in the network or in a socket's buffer.
    #[inline]
    pub fn in_flight(&self) -> u32 {
        if self.requester.recovery.is_forsaken() { 0 } else { self.requester.in_flight() }
    }

    /// Whether the last tick has made a probe due.
    pub fn is_probing(&self) -> bool {
        self.requester.recovery.probe_due
    }

    /// Since when the peer has answered with nothing but RNR NAKs.
    pub fn receiver_not_ready_since(&self) -> Option<Time> {
        self.requester.recovery.not_ready_since()
    }
}
