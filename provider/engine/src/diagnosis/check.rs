//! `--check`: mistakes that hardware lets pass until the timing changes.

use std::collections::VecDeque;

use softverbs_transport::qp::{
    Completion, Denial, Failure, MemoryFault, Purpose, SendError, SendFlags, SendRequest, Sge, State, Status,
};
use softverbs_wire::Qpn;

use super::{Observer, inspect};
use crate::device::Core;
use crate::memory::Keys;
use crate::objects::{ContextId, Cq, Home, QueuePair, Receives, Resources};

/// A QP's requests, from their posting until the program has polled their completion or a later one. Only then may
/// it know that they are done, however early this device really finished them.
#[derive(Debug, Default)]
pub struct Ledger {
    sends: VecDeque<Outstanding>,
    /// Not those of an SRQ.
    receives: usize,
}

#[derive(Debug)]
struct Outstanding {
    id: u64,
    is_signalled: bool,
    /// Empty for inline data.
    list: Vec<Sge>,
    /// Of the data to be sent, if it could be read.
    checksum: Option<u32>,
}

fn checksum(keys: &Keys, home: &Home, list: &[Sge]) -> Option<u32> {
    let mut hasher = crc32fast::Hasher::new();
    let mut buffer = [0; 4096];
    for sge in list {
        for offset in (0..sge.len).step_by(buffer.len()) {
            let piece = &mut buffer[..4096.min(sge.len - offset) as usize];
            keys.read(home.accessor(), sge.key, sge.address.wrapping_add(offset.into()), Purpose::Source, piece)
                .ok()?;
            hasher.update(piece);
        }
    }
    Some(hasher.finalize())
}

#[cold]
pub fn send_posted(
    qp: &mut QueuePair,
    resources: &mut Resources,
    observer: &mut Observer,
    request: &SendRequest,
    sges: &[Sge],
) {
    let Some(Ledger { sends: outstanding, .. }) = qp.ledger.as_deref_mut() else { return };
    let is_signalled = qp.transport.signals_all() || request.flags.contains(SendFlags::SIGNALED);
    let carries_data = request.work.carries_data();
    let list = if carries_data && request.flags.contains(SendFlags::INLINE) { Vec::new() } else { sges.to_vec() };
    let checksum = (carries_data && !list.is_empty()).then(|| checksum(&resources.keys, &qp.home, &list)).flatten();
    outstanding.push_back(Outstanding { id: request.id, is_signalled, list, checksum });

    let (qpn, depth) = (qp.home.qpn, qp.transport.send_caps().depth);
    if outstanding.len() >= depth as usize && !outstanding.iter().any(|request| request.is_signalled) {
        observer.misuse(format_args!(
            "all {depth} slots of QP {qpn}'s send queue hold unsignalled requests, so none can ever be freed; set \
             IBV_SEND_SIGNALED on at least one request in every {depth}"
        ));
    }
    if is_signalled {
        expect_completion(resources, observer, qp.home.send_cq);
    }
}

#[cold]
pub fn send_retracted(qp: &mut QueuePair, resources: &mut Resources) {
    if qp.ledger.as_mut().and_then(|ledger| ledger.sends.pop_back()).is_some_and(|request| request.is_signalled) {
        forget_completions(resources, qp.home.send_cq, 1);
    }
}

#[cold]
pub fn receive_posted(qp: &mut QueuePair, resources: &mut Resources, observer: &mut Observer) {
    let Some(ledger) = &mut qp.ledger else { return };
    ledger.receives += 1;
    expect_completion(resources, observer, qp.home.receive_cq);
}

fn expect_completion(resources: &mut Resources, observer: &mut Observer, cq: Cq) {
    let queue = &mut resources.cqs[cq];
    queue.expected += 1;
    if queue.expected > queue.asked {
        observer.misuse(format_args!(
            "a CQ that was created for {} entries has {} signalled sends and receives outstanding, so it overruns if \
             they complete before it is polled; create it larger",
            queue.asked, queue.expected
        ));
    }
}

fn forget_completions(resources: &mut Resources, cq: Cq, count: usize) {
    let queue = &mut resources.cqs[cq];
    queue.expected = queue.expected.saturating_sub(count as u32);
}

#[cold]
pub fn polled(qp: &mut QueuePair, resources: &mut Resources, observer: &mut Observer, completion: &Completion) {
    let Some(Ledger { sends: outstanding, receives }) = qp.ledger.as_deref_mut() else { return };
    if completion.kind.is_receive() && qp.home.srq().is_none() {
        *receives -= 1;
        forget_completions(resources, qp.home.receive_cq, 1);
    }
    if let Some(Failure::Send { error: SendError::Memory(fault), .. }) = qp.transport.failure() {
        denied(observer, qp.home.qpn, fault);
    }
    for request in outstanding.drain(..outstanding.len().min(completion.slots as usize)) {
        forget_completions(resources, qp.home.send_cq, request.is_signalled.into());
        // A deregistration has been reported already.
        let is_registered = request.list.iter().all(|sge| resources.keys.get(sge.key >> 8).is_some());
        // What a failed request was given no longer matters.
        let is_comparable = is_registered && completion.status == Status::Success;
        let Some(before) = request.checksum.filter(|_| is_comparable) else { continue };
        let mishap = match checksum(&resources.keys, &qp.home, &request.list) {
            None => "unmapped",
            Some(after) if after != before => "changed",
            Some(_) => continue,
        };
        observer.misuse(format_args!(
            "the send buffer at {:#x} (wr_id {} on QP {}) was {mishap} before its completion was polled; a NIC may read \
             it until then, so wait for the completion or use IBV_SEND_INLINE",
            request.list[0].address, request.id, qp.home.qpn
        ));
    }
}

/// A NIC would have used the pinned pages without a word, though the program no longer sees them.
pub fn denied(observer: &mut Observer, qpn: Qpn, MemoryFault { asked, denial }: &MemoryFault) {
    if *denial == Denial::Unmapped {
        observer.misuse(format_args!(
            "the {} bytes at {:#x} were unmapped while registered and in use by QP {qpn}; deregister a region before \
             freeing its memory",
            asked.len, asked.address
        ));
    }
}

/// For a QP that is reset or destroyed.
pub fn emptied(qp: &mut QueuePair, resources: &mut Resources) {
    let Some(Ledger { sends: outstanding, receives }) = qp.ledger.as_deref_mut() else { return };
    forget_completions(
        resources,
        qp.home.send_cq,
        outstanding.drain(..).filter(|request| request.is_signalled).count(),
    );
    forget_completions(resources, qp.home.receive_cq, std::mem::take(receives));
}

pub fn deregistering(core: &mut Core, key: u32) {
    let is_live =
        |qp: &&mut QueuePair| !qp.is_inherited && !matches!(qp.transport.state(), State::Reset | State::Error);
    for qp in core.qps.iter_mut().filter(is_live) {
        let mut sends = qp.ledger.iter().flat_map(|ledger| &ledger.sends).flat_map(|request| &request.list);
        let receives = match &qp.home.receives {
            Receives::Own(queue) => queue,
            Receives::Shared { srq, .. } => &core.resources.srqs[*srq].queue,
        };
        let user = match sends.any(|sge| sge.key == key) {
            true => "a send request whose completion has not been polled",
            false if receives.uses_key(key) => "a posted receive",
            false => continue,
        };
        core.observer.misuse(format_args!(
            "the region with lkey {key:#010x} was deregistered while QP {} uses it in {user}; wait for the \
             completion, or destroy the QP first",
            qp.home.qpn
        ));
    }
}

/// Lists what a context that is closing, or the exiting process, has not destroyed. That is no finding.
pub fn list_leftovers(core: &mut Core, context: Option<ContextId>) {
    let kinds = inspect::census(core, context).into_iter().filter(|(_, count)| *count != 0);
    let alive: Vec<_> = kinds.map(|(kind, count)| format!("{count} {kind}")).collect();
    if !alive.is_empty() {
        let when = if context.is_some() { "when its context was closed" } else { "at exit" };
        crate::stderr::print(&format_args!("check: still alive {when} (not a failure): {}", alive.join(", ")));
    }
}
