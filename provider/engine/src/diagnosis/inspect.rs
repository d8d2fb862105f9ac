//! Questions that other processes put to this one through the host service: `softverbs stat`, `softverbs inject`,
//! and a peer that wants to know why it got no answer.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use softverbs_host::Block;
use softverbs_host::client::Client;
use softverbs_transport::qp::{Failure, QpEvent, State};
use softverbs_wire::{Gid, Psn, QKey, Qpn, Service};

pub use super::counters::QpCounters;
use super::failure;
use crate::device::Core;
use crate::memory::Kind;
use crate::objects::{ContextId, QueuePair};
use crate::progress::Attachment;
use crate::{AsyncEvent, Device, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Injection {
    PortDown,
    PortUp,
    /// This QP, or all.
    QpError(Option<Qpn>),
    /// The CQs of this QP, or all.
    CqOverrun(Option<Qpn>),
    DeviceFatal,
}

#[derive(Serialize, Deserialize)]
enum Question {
    Report,
    Describe(Qpn),
    Inject(Injection),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProcessReport {
    pub port_is_active: bool,
    /// How many objects of each kind are alive.
    pub objects: BTreeMap<String, usize>,
    pub counters: BTreeMap<String, u64>,
    pub qps: Vec<QpReport>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Peer {
    pub address: Gid,
    pub qpn: Qpn,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QpReport {
    pub qpn: Qpn,
    pub service: Service,
    pub state: State,
    /// The source address and the peer of a connected QP.
    pub address: Option<Gid>,
    pub peer: Option<Peer>,
    pub mtu: u32,
    pub qkey: QKey,
    pub first_send_psn: Psn,
    pub first_receive_psn: Psn,
    pub pending_sends: usize,
    pub posted_receives: usize,
    pub counters: QpCounters,
    /// The first error, if one stopped it.
    pub failure: Option<String>,
    /// What was wrong with the peer's request, if that was the error.
    pub(crate) violation: Option<String>,
    pub(crate) port_is_down: bool,
}

impl QpReport {
    pub(crate) fn of(qp: &QueuePair, posted_receives: usize) -> QpReport {
        let (transport, peer) = (&qp.transport, qp.transport.peer());
        let is_connected = peer.envelope.source != Gid::ZERO;
        let (first_send_psn, first_receive_psn) = transport.first_psns();
        QpReport {
            qpn: transport.number(),
            service: transport.service(),
            state: transport.state(),
            address: is_connected.then_some(peer.envelope.source),
            peer: is_connected.then_some(Peer { address: peer.envelope.destination, qpn: peer.qpn }),
            mtu: transport.mtu().bytes(),
            qkey: transport.attributes().qkey,
            first_send_psn,
            first_receive_psn,
            pending_sends: transport.pending_sends(),
            posted_receives,
            counters: qp.counters,
            failure: failure::summary(qp),
            violation: match transport.failure() {
                Some(Failure::Receive(violation)) => Some(violation.to_string()),
                _ => None,
            },
            port_is_down: false,
        }
    }
}

/// `None` if the owner of `block` has gone or does not answer within a second.
pub fn report(block: Block) -> Result<Option<ProcessReport>> {
    Ok(decode(softverbs_host::inspect::ask(block, &encode(&Question::Report))?))
}

/// Returns how many ports, QPs, CQs or devices it hit, or `None` as [`report`] does.
pub fn inject(block: Block, injection: Injection) -> Result<Option<usize>> {
    Ok(decode(softverbs_host::inspect::ask(block, &encode(&Question::Inject(injection)))?))
}

pub(crate) fn ask_about(client: &Client, qpn: Qpn) -> Option<Option<QpReport>> {
    decode(client.ask(Block::of(qpn), &encode(&Question::Describe(qpn))).ok()?)
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("plain data")
}

fn decode<T: DeserializeOwned>(bytes: Option<Vec<u8>>) -> Option<T> {
    postcard::from_bytes(&bytes?).ok()
}

pub(crate) fn answer(attachment: &mut Attachment, core: &mut Core, question: &[u8]) -> Vec<u8> {
    match postcard::from_bytes(question) {
        Ok(Question::Describe(qpn)) => encode(&describe(attachment, core, qpn)),
        Ok(Question::Inject(injection)) => encode(&suffer(attachment, core, injection)),
        Ok(Question::Report) => encode(&ProcessReport {
            port_is_active: attachment.port_is_active(),
            objects: census(core, None).into_iter().map(|(kind, count)| (kind.into(), count)).collect(),
            counters: core.observer.counters.iter().map(|(name, value)| (name.into(), value)).collect(),
            qps: core
                .qps
                .select(|qp| !qp.is_inherited)
                .into_iter()
                .filter_map(|qpn| describe(attachment, core, qpn))
                .collect(),
        }),
        Err(_) => Vec::new(),
    }
}

pub(crate) fn describe(attachment: &Attachment, core: &mut Core, qpn: Qpn) -> Option<QpReport> {
    let qp = core.qps.find(qpn)?;
    Some(QpReport { port_is_down: attachment.outlets.is_down, ..QpReport::of(qp, qp.posted_receives(&core.resources)) })
}

/// The objects of one context, or of all.
pub(crate) fn census(core: &Core, context: Option<ContextId>) -> [(&'static str, usize); 9] {
    let is_counted = |owner| context.is_none_or(|context| context == owner);
    let resources = &core.resources;
    let keys = || resources.keys.iter().filter(|key| is_counted(key.context));
    let regions = keys().filter(|key| matches!(key.kind, Kind::Region { .. })).count();
    [
        ("pd", resources.domains.count(context)),
        ("mr", regions),
        ("mw", keys().count() - regions),
        ("dm", resources.device_memory.count(context)),
        ("comp_channel", resources.channels.count(context)),
        ("cq", resources.cqs.count(context)),
        ("srq", resources.srqs.count(context)),
        ("qp", core.qps.select(|qp| is_counted(qp.home.context)).len()),
        ("ah", resources.addresses.count(context)),
    ]
}

fn suffer(attachment: &mut Attachment, core: &mut Core, injection: Injection) -> usize {
    let hit = match injection {
        Injection::PortDown | Injection::PortUp => {
            attachment.change_port(core, |attachment| attachment.outlets.is_down = injection == Injection::PortDown);
            1
        }
        Injection::QpError(only) => {
            stop_qps(core, only, "`softverbs inject` asked for a QP error", Some(QpEvent::Fatal))
        }
        Injection::CqOverrun(only) => {
            let of_qp = only.map(|qpn| core.qps.find(qpn).map(|qp| [qp.home.send_cq, qp.home.receive_cq]));
            let cqs = core.resources.cqs.iter_mut().map(|(cq, _)| cq);
            let cqs: Vec<_> =
                cqs.filter(|cq| of_qp.is_none_or(|own| own.is_some_and(|own| own.contains(cq)))).collect();
            cqs.into_iter().filter_map(|cq| core.break_cq(cq, "`softverbs inject` asked for its CQ to overrun")).count()
        }
        Injection::DeviceFatal => {
            core.is_dead = true;
            Device::existing().into_iter().for_each(|device| device.review_watchfulness(core));
            core.resources.raise_everywhere(AsyncEvent::DeviceFatal);
            stop_qps(core, None, "`softverbs inject` asked for a fatal error of the device", None);
            1
        }
    };
    attachment.transmit(core);
    hit
}

fn stop_qps(core: &mut Core, only: Option<Qpn>, reason: &'static str, event: Option<QpEvent>) -> usize {
    core.stop_qps(|qp| only.is_none_or(|qpn| qpn == qp.home.qpn), reason, event)
}
