//! Why a QP failed, in words. For a peer on this host that includes its side of the story.

use std::fmt::Write;

use softverbs_host::Block;
use softverbs_transport::qp::{Failure, SendError, State};
use softverbs_wire::{Nak, Psn, Service};

use super::explainer::Explainer;
use super::inspect::{self, QpReport};
use crate::Device;
use crate::link::{Route, Unreachable};
use crate::objects::QueuePair;
use crate::progress::Attachment;

/// What a QP's own process knows of its failure.
pub fn summary(qp: &QueuePair) -> Option<String> {
    let peer = qp.transport.peer();
    Some(match qp.transport.failure()? {
        Failure::Send { id, kind, len, remote, error, .. } => {
            let mut text = format!("{kind} of {len} bytes (wr_id {id})");
            if let Some(remote) = remote {
                let _ = write!(text, " at {:#x} with rkey {:#010x}", remote.address, remote.rkey);
            }
            if qp.transport.service() != Service::Ud {
                let _ = write!(text, " to QP {} at {}", peer.qpn, peer.envelope.destination);
            }
            format!("{text} failed with {}: {error}", error.status())
        }
        Failure::Receive(violation) if qp.transport.service() == Service::Ud => {
            format!("refused a message: {violation}")
        }
        Failure::Receive(violation) => {
            format!("refused a request from QP {} at {}: {violation}", peer.qpn, peer.envelope.destination)
        }
        Failure::Device(reason) => format!("stopped because {reason}"),
    })
}

fn sentence(qp: &QpReport, summary: &str, cause: &str) -> String {
    let QpReport { service, qpn, state, .. } = qp;
    let flushed = if *state == State::Sqe { "sends" } else { "requests" };
    format!(
        "{service} QP {qpn}: {summary}{cause}. After this first error, its other {flushed} end in IBV_WC_WR_FLUSH_ERR"
    )
}

/// For a failure that needs no word from the peer.
pub fn explain_own(qp: &mut QueuePair, explainer: &mut Explainer) {
    if let Some(summary) = summary(qp).filter(|_| !std::mem::replace(&mut qp.failure_explained, true)) {
        explainer.say(sentence(&QpReport::of(qp, 0), &summary, ""));
    }
}

/// A failure whose completion the program is about to see. It is told outside the lock, because asking the peer
/// can take a second.
pub struct Story {
    own: QpReport,
    failure: Failure,
    /// What this process knows of why packets did not arrive.
    obstacle: Option<String>,
    peers_psn: Option<Psn>,
    peer_is_here: bool,
    /// A loopback GID for the peer, in a process that was started to reach other hosts.
    may_be_misled: bool,
    is_over_udp: bool,
}

enum Cause {
    Known(String),
    /// Completes "Check ...".
    Suspected(String),
}

impl Story {
    pub fn gather(qp: &mut QueuePair, attachment: &mut Attachment) -> Option<Box<Story>> {
        let failure = *qp.transport.failure()?;
        if std::mem::replace(&mut qp.failure_explained, true) {
            return None;
        }
        let (outlets, peer) = (&mut attachment.outlets, qp.transport.peer());
        let route =
            matches!(failure, Failure::Send { error: SendError::RetryExceeded, .. }).then(|| outlets.route(peer));
        let obstacle = match route {
            Some(Route::Nowhere(Unreachable::NoRing)) => outlets.neighbours.trouble.as_ref().map(ToString::to_string),
            Some(Route::Nowhere(why)) => Some(why.to_string()),
            Some(Route::Udp) if !attachment.link_is_up => {
                outlets.port.netdev.as_ref().map(|netdev| format!("this host's interface {} is down", netdev.name))
            }
            Some(Route::Udp) => {
                let error = outlets.trains.as_ref().and_then(|trains| trains.last_error);
                error.map(|errno| format!("the kernel would not send some packets: {errno}"))
            }
            _ => None,
        };
        let (port, destination) = (&outlets.port, peer.envelope.destination);
        let peer_is_here = port.is_local(destination);
        let may_be_misled = destination.ip().is_loopback() && port.faces_network();
        Some(Box::new(Story {
            own: QpReport::of(qp, 0),
            failure,
            obstacle,
            // One good answer shows that the stray ones were only late.
            peers_psn: qp.peers_psn.filter(|_| qp.counters.received_packets == qp.counters.dropped),
            peer_is_here,
            may_be_misled,
            is_over_udp: route == Some(Route::Udp),
        }))
    }

    #[cold]
    pub fn tell(self: Box<Self>, device: &'static Device) {
        if device.settings().quiet {
            return;
        }
        let cause = match self.failure {
            Failure::Send { error, .. } => self.cause(device, error),
            _ => None,
        };
        let cause = match cause {
            Some(Cause::Known(cause)) => format!(". Cause: {cause}"),
            Some(Cause::Suspected(checks)) => format!(". Check {checks}"),
            None => String::new(),
        };
        device.explain(sentence(&self.own, self.own.failure.as_deref().unwrap_or_default(), &cause));
    }

    fn cause(&self, device: &'static Device, error: SendError) -> Option<Cause> {
        let own = &self.own;
        let peer = || self.ask_peer(device).flatten();
        let mtus = |peer: &QpReport| {
            Cause::Known(format!("path_mtu is {} here and {} there, but must be equal", own.mtu, peer.mtu))
        };
        let suspect = |checks: &str| Cause::Suspected(checks.into());
        Some(match error {
            SendError::RetryExceeded => match self.cause_of_silence(device) {
                Cause::Known(cause) if self.may_be_misled => Cause::Known(format!(
                    "{cause}. A loopback GID leads to this host: a peer on another must give its GID at index 0"
                )),
                cause => cause,
            },
            SendError::RnrRetryExceeded => {
                suspect("that it posts receives before this QP sends, or raise rnr_retry (7 waits for ever)")
            }
            SendError::Refused(nak) => match peer() {
                Some(peer) if nak == Nak::InvalidRequest && peer.mtu != own.mtu => mtus(&peer),
                Some(QpReport { violation: Some(violation), .. }) => Cause::Known(violation),
                _ if nak == Nak::RemoteAccess => suspect("the rkey, and the range and rights it was registered with"),
                _ if nak == Nak::RemoteOperation => suspect("the lkey and range of the receive that it posted"),
                _ => Cause::Suspected(format!(
                    "that its path_mtu is {} too, that its receive is large enough, and its qp_access_flags and \
                     max_dest_rd_atomic",
                    own.mtu
                )),
            },
            SendError::BadResponse { .. } => match peer().filter(|peer| peer.mtu != own.mtu) {
                Some(peer) => mtus(&peer),
                None => Cause::Suspected(format!("that its path_mtu is {} too", own.mtu)),
            },
            _ => return None,
        })
    }

    fn cause_of_silence(&self, device: &'static Device) -> Cause {
        if let Some(obstacle) = &self.obstacle {
            return Cause::Known(obstacle.clone());
        }
        Cause::Known(match (self.ask_peer(device), self.peers_psn) {
            (Some(Some(peer)), _) => self.why_silent(&peer),
            (Some(None), _) => "no such QP exists in the process that owns that number".into(),
            (None, Some(expected)) => psn_mismatch(&self.own, expected),
            (None, None) if self.peer_is_here => "its process has gone or is stopped".into(),
            (None, None) => {
                let checks = "that its QP is in RTR with an rq_psn equal to this sq_psn, that it has `--netdev` if it \
                              is softverbs, and that UDP port 4791 is open both ways";
                return Cause::Suspected(checks.into());
            }
        })
    }

    /// `None` if the peer's process cannot be asked, and `Some(None)` if it has no such QP.
    fn ask_peer(&self, device: &'static Device) -> Option<Option<QpReport>> {
        let qpn = self.own.peer.filter(|_| self.peer_is_here)?.qpn;
        let client = device.host().ok()?;
        if Block::of(qpn) == client.block() {
            let mut state = device.lock();
            let (core, attachment) = state.parts();
            return Some(inspect::describe(attachment?, core, qpn));
        }
        inspect::ask_about(&client, qpn)
    }

    fn why_silent(&self, peer: &QpReport) -> String {
        let own = &self.own;
        match peer.peer {
            _ if peer.port_is_down => "its port was taken down with `softverbs inject`".into(),
            _ if peer.service != own.service => format!("that is a {} QP", peer.service),
            _ if matches!(peer.state, State::Reset | State::Init) => {
                format!("it is in {} and not yet in RTR; send only once the peer says that it is ready", peer.state)
            }
            _ if peer.state == State::Error && peer.qpn != own.qpn => match &peer.failure {
                Some(failure) => format!("it is in ERROR: {failure}"),
                None => "its program moved it to ERROR".into(),
            },
            Some(theirs) if theirs.qpn != own.qpn => format!("its dest_qp_num is {}, not this QP", theirs.qpn),
            Some(theirs) if Some(theirs.address) != own.address => format!(
                "it expects packets from {}, but this QP's sgid_index gives {}; tell the peer the GID at that index",
                theirs.address,
                own.address.unwrap_or_default()
            ),
            _ if peer.first_receive_psn != own.first_send_psn => psn_mismatch(own, peer.first_receive_psn),
            _ if peer.address != own.peer.map(|ours| ours.address) => format!(
                "it answers from {}, the GID at its sgid_index, which is not the dgid given here",
                peer.address.unwrap_or_default()
            ),
            _ if peer.counters.dropped != 0 => {
                "it was not yet in RTR, or packets were lost, until the retries had run out".into()
            }
            _ if self.is_over_udp && peer.counters.received_packets == 0 => {
                "no packet has reached it; see whether a firewall drops UDP port 4791".into()
            }
            _ => "it is connected to this QP, so packets were lost; raise retry_cnt or timeout".into(),
        }
    }
}

fn psn_mismatch(own: &QpReport, expected: Psn) -> String {
    format!(
        "PSN mismatch: its rq_psn is {expected}, but this QP's sq_psn is {}; they must be equal",
        own.first_send_psn
    )
}
