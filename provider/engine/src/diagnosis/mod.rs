//! Nothing fails silently: every refusal, drop and failure comes here, to be counted and explained.

mod capture;
pub mod check;
pub mod counters;
pub mod explainer;
pub mod failure;
mod faults;
pub mod inspect;
pub mod last_words;
pub mod taps;

use std::sync::Once;

use rustix::io::Errno;
use softverbs_transport::qp::{Discard, State, Violation};
use softverbs_wire::{Envelope, Malformed, Nak, Opcode, Service, Syndrome, grh};

use self::counters::{Counter, Counters};
use self::explainer::{Explainer, Subject};
use self::taps::Taps;
use crate::link::Incoming;
use crate::objects::QueuePair;
use crate::{Error, Settings, Verb, settings};

pub struct Observer {
    pub counters: Counters,
    pub explainer: Explainer,
    /// Under `--pcap` or `--fault`.
    pub taps: Option<Box<Taps>>,
    /// What `--check` has found.
    pub findings: u32,
    /// In a forked child, what is left at exit may be the parent's.
    pub is_forked: bool,
    checks: bool,
    calls: [u64; Verb::ALL.len()],
}

impl Observer {
    pub fn new(settings: &Settings) -> Observer {
        // A forked child makes a new observer, and has nothing new to say.
        static SPELLING: Once = Once::new();
        SPELLING.call_once(|| settings::misspellings().for_each(|sentence| crate::stderr::print(&sentence)));
        Observer {
            counters: Counters::default(),
            explainer: Explainer::new(settings.quiet),
            taps: None,
            findings: 0,
            is_forked: false,
            checks: settings.check,
            calls: [0; _],
        }
    }

    /// Whether something now waits for a time that the progress thread has not been told.
    #[inline]
    pub fn has_deadlines(&self) -> bool {
        self.explainer.has_news || self.taps.as_ref().is_some_and(|taps| taps.has_news)
    }

    pub fn deadlines_are_known(&mut self) {
        self.explainer.has_news = false;
        self.taps.iter_mut().for_each(|taps| taps.has_news = false);
    }

    /// Returns which call of this verb it is.
    pub fn count_call(&mut self, verb: Verb) -> u64 {
        self.calls[verb as usize] += 1;
        self.calls[verb as usize]
    }

    pub fn refused(&mut self, verb: Verb, error: &Error) {
        self.counters.add(Counter::RefusedVerbs, 1);
        tracing::debug!(%verb, %error, "refused");
        let text = format_args!("{verb} failed: {error}");
        match (verb, error.errno()) {
            // Asking is how programs find out what a device has.
            (Verb::QueryGid | Verb::QueryPort, _) | (_, Errno::OPNOTSUPP) => {}
            // Many programs, and librdmacm itself, tear down in the wrong order and only leak.
            (Verb::DestroyCq | Verb::DeallocPd, Errno::BUSY) if !self.checks => {}
            (Verb::ModifyQp | Verb::OpenDevice, _) | (Verb::PostSend | Verb::PostRecv, Errno::INVAL) => {
                self.explainer.say(text);
            }
            // The program may be probing for a limit, or about to poll and try again.
            _ => self.explainer.hold(Subject::Verb(verb), text),
        }
    }

    pub fn misuse(&mut self, text: impl std::fmt::Display) {
        if self.checks {
            self.findings += 1;
            self.explainer.insist(format_args!("check: {text}"));
        }
    }

    #[cold]
    pub fn malformed(&mut self, malformed: Malformed, envelope: &Envelope) {
        let counter = match malformed {
            Malformed::Length { .. } => Counter::BadLength,
            Malformed::Version(_) => Counter::BadVersion,
            Malformed::Opcode(_) | Malformed::Syndrome(_) => Counter::BadOpcode,
            Malformed::Icrc => Counter::BadIcrc,
        };
        self.counters.add(counter, 1);
        tracing::debug!(source = %envelope.source, reason = %malformed, "packet dropped");
    }

    #[cold]
    pub fn unknown_qpn(&mut self, incoming: &Incoming) {
        self.counters.add(Counter::UnknownQpn, 1);
        let (source, qpn) = (incoming.arrival.envelope.source, incoming.packet.header.bth.destination);
        tracing::debug!(%source, %qpn, reason = "there is no such QP", "packet dropped");
    }

    /// For a packet that is not of RC.
    #[inline]
    pub fn accepted(&mut self, qp: &mut QueuePair, opcode: Opcode) {
        if opcode == Opcode::CONGESTION_NOTICE {
            self.counters.add(Counter::CongestionNotices, 1);
        } else if std::mem::take(&mut qp.standing.drop_is_explained) {
            self.explainer.withdraw(Subject::Qp(qp.home.qpn));
        }
    }

    #[cold]
    pub fn discarded(&mut self, qp: &mut QueuePair, incoming: &Incoming, discard: &Discard) {
        self.counters.add(discard.into(), 1);
        qp.counters.dropped += 1;
        let (service, qpn, source) = (qp.transport.service(), qp.home.qpn, incoming.arrival.envelope.source);
        tracing::debug!(%source, %qpn, opcode = %incoming.packet.header.bth.opcode, reason = %discard, "packet dropped");

        if let Discard::Violation(Violation::Access(fault) | Violation::ReceiveBuffer(fault)) = discard {
            check::denied(self, qpn, fault);
        }
        if qp.transport.state() == State::Error {
            // No completion may ever tell this side, so it is said now.
            if matches!(discard, Discard::Violation(_)) {
                failure::explain_own(qp, &mut self.explainer);
            }
            return;
        }
        let is_own_multicast =
            incoming.arrival.envelope.destination.is_multicast() && incoming.packet.header.deth.source == qpn;
        // An RC sender learns of its losses. Others never do.
        let advice = match discard {
            _ if service == Service::Rc => return self.look_for_psn_mismatch(qp, incoming, discard),
            Discard::Violation(Violation::ReceiveTooSmall { len, capacity })
                if service == Service::Ud && len - grh::LEN as u64 <= *capacity =>
            {
                "; a UD receive needs 40 more bytes than the message, for the GRH at its start"
            }
            Discard::QKey { .. } => "; the sender's remote_qkey must equal this QP's qkey",
            // A member of a group hears its own messages, whether or not it wants them.
            Discard::NoReceive if is_own_multicast => return,
            Discard::NoReceive => "; post receives before the peer sends",
            Discard::State(State::Init) => "; move it to RTR before the peer sends",
            Discard::Violation(_) => "",
            _ => return,
        };
        // Programs that bear such loss go on to receive again.
        let may_pass = matches!(discard, Discard::NoReceive | Discard::State(_));
        let text = format_args!("{service} QP {qpn} dropped a message from {source}: {discard}{advice}");
        if !may_pass {
            self.explainer.say(text);
        } else if !std::mem::replace(&mut qp.standing.drop_is_explained, true) {
            self.explainer.hold(Subject::Qp(qpn), text);
        }
    }

    /// A QP that has accepted nothing cannot get a repeat, nor an answer to a PSN that it has not used, unless the
    /// two ends began at different PSNs.
    fn look_for_psn_mismatch(&mut self, qp: &mut QueuePair, incoming: &Incoming, discard: &Discard) {
        let (qpn, source) = (qp.home.qpn, incoming.arrival.envelope.source);
        let (first_sent, first_expected) = qp.transport.first_psns();
        match *discard {
            _ if qp.counters.received_packets != qp.counters.dropped => {}
            // The sender may even be told that all is well.
            Discard::Duplicate { got, expected } if expected == first_expected => self.explainer.say(format_args!(
                "RC QP {qpn} ignores the requests from {source} as repeats: PSN mismatch: they have PSN {got}, but its \
                 rq_psn is {expected}; that must equal the peer's sq_psn"
            )),
            Discard::StrayResponse(psn) => {
                let names_the_next = incoming.packet.header.aeth.syndrome == Syndrome::Nak(Nak::PsnSequence);
                let expected = if names_the_next { psn } else { psn + 1 };
                qp.peers_psn = (expected != first_sent).then_some(expected).or(qp.peers_psn);
            }
            _ => {}
        }
    }

    #[cold]
    pub fn endless_rnr_wait(&mut self, qp: &mut QueuePair) {
        if !std::mem::replace(&mut qp.standing.drop_is_explained, true) {
            let (qpn, peer) = (qp.home.qpn, qp.transport.peer());
            self.explainer.say(format_args!(
                "RC QP {qpn} keeps waiting to send: QP {} at {} has no receive posted, and an rnr_retry of {} goes on \
                 trying; post a receive there",
                peer.qpn,
                peer.envelope.destination,
                qp.transport.attributes().rnr_retry,
            ));
        }
    }

    pub fn overrun(&mut self, capacity: u32) {
        self.counters.add(Counter::CqOverruns, 1);
        self.explainer.say(format_args!(
            "a CQ of {capacity} entries overran, so its QPs are now in ERROR; poll it sooner, or make it as large as all \
             the signalled sends and receives that can be outstanding"
        ));
    }
}
