//! The completer: matches an RC peer's answers to requests, and recovers when they do not come.

use std::time::Duration;

use softverbs_wire::{Nak, Operation, Packet, RnrTimer, Syndrome};

use super::adapter::scatter;
use super::pacing::Patience;
use super::requester::Requester;
use super::{Adapter, Config, Discard, Failure, LinkState, Purpose, SendError, Work};
use crate::Time;

/// After this silence a QP's packets are taken to have left the network.
const FORSAKEN_AFTER: Duration = Duration::from_millis(40);
/// Other senders can keep a crowded receiver's buffer full nearly all the time, and the few retries would all miss the
/// moments when it has room. So once they are being used up, probes come at least this often.
const PROBES_PER_RETRY: u32 = 32;
const RNR_RETRY_FOR_EVER: u8 = 7;

/// Everything here starts afresh when the peer acknowledges something new. Timers start at the next tick, so that
/// the packet path needs no clock.
#[derive(Debug, Default)]
pub(super) struct Recovery {
    stall: Stall,
    patience: Patience,
    /// The packet of the last response that came after a gap.
    beyond_gap: u64,
    /// Whether a response of no use has come since the last tick, and the last tick at which one had. The peer is then
    /// working through earlier requests, and a probe would only lengthen its queue.
    peer_is_busy: bool,
    peer_was_busy: Time,
    pub probe_due: bool,
}

#[derive(Debug, Default)]
struct Stall {
    silent_since: Option<Time>,
    last_probe: Option<Time>,
    retries: u8,
    rnr_retries: u8,
    /// An RNR NAK's wait, and its end.
    rnr_wait: Option<(RnrTimer, Option<Time>)>,
    /// The first RNR NAK since the last progress.
    not_ready_since: Option<Time>,
    repair: Repair,
    forsaken: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Repair {
    #[default]
    NotBegun,
    WentBack,
    ProbedSince,
}

impl Recovery {
    #[inline]
    pub fn is_waiting_for_receiver(&self) -> bool {
        self.stall.rnr_wait.is_some()
    }

    #[inline]
    pub fn is_forsaken(&self) -> bool {
        self.stall.forsaken
    }

    pub fn not_ready_since(&self) -> Option<Time> {
        self.stall.not_ready_since
    }

    /// For a response after a gap. They keep coming for a while, and only the first should send us back. After a probe
    /// one may again, unless it only continues their run.
    fn shows_a_new_loss(&mut self, packet: u64) -> bool {
        let continues = packet > std::mem::replace(&mut self.beyond_gap, packet);
        self.peer_is_busy = true;
        self.stall.repair == Repair::NotBegun || self.stall.repair == Repair::ProbedSince && !continues
    }
}

type Outcome = Result<(), Box<Failure>>;

impl Requester {
    /// The outer error says that the packet was ignored, the inner that it ended the connection.
    #[inline(always)]
    pub fn handle_response(
        &mut self,
        config: &Config,
        adapter: &mut impl Adapter,
        response: &Packet,
    ) -> Result<Outcome, Discard> {
        let psn = response.header.bth.psn;
        let packet = self.acknowledged + u64::from(psn.since(Self::psn(config, self.acknowledged)));
        if packet >= self.sent {
            self.recovery.peer_is_busy = true;
            // Each probe of a READ asks for all of it, and the time that the peer spends on those is our own doing.
            if response.header.bth.opcode.operation() == Operation::ReadResponse {
                self.recovery.stall.silent_since = None;
            }
            return Err(Discard::StrayResponse(psn));
        }
        Ok(self.apply_response(config, adapter, response, packet))
    }

    #[inline(always)]
    fn apply_response(
        &mut self,
        config: &Config,
        adapter: &mut impl Adapter,
        response: &Packet,
        packet: u64,
    ) -> Outcome {
        let syndrome = response.header.aeth.syndrome;
        let is_plain = response.header.bth.opcode.operation() == Operation::Acknowledge;
        let probed = self.recovery.stall.last_probe.is_some();
        // Every response acknowledges the packets before its own.
        let covered = packet + u64::from(is_plain && matches!(syndrome, Syndrome::Ack { .. }));
        self.acknowledge(config, adapter, covered)?;
        if self.acknowledged < covered {
            // The answer to an earlier READ or atomic was lost.
            return if self.recovery.shows_a_new_loss(packet) {
                self.repair_loss(config, adapter, probed)
            } else {
                Ok(())
            };
        }
        match syndrome {
            Syndrome::Ack { .. } if is_plain => Ok(()),
            Syndrome::Ack { .. } => self.take_answer(config, adapter, response),
            Syndrome::Nak(Nak::PsnSequence) => self.repair_loss(config, adapter, probed),
            Syndrome::Nak(nak) => Err(self.fail(config, adapter, SendError::Refused(nak))),
            Syndrome::Rnr(timer) => self.wait_for_receiver(config, adapter, timer),
        }
    }

    /// Moves `acknowledged` up to `end`, but not past a packet that needs an answer of its own.
    #[inline(always)]
    fn acknowledge(&mut self, config: &Config, adapter: &mut impl Adapter, end: u64) -> Outcome {
        while self.acknowledged < end {
            let oldest = &self.queue.posted[self.queue.posted.head()];
            if oldest.request.work.needs_response() {
                break;
            }
            self.advance(config, adapter, end.min(oldest.end_packet()))?;
        }
        Ok(())
    }

    #[inline(always)]
    fn advance(&mut self, config: &Config, adapter: &mut impl Adapter, to: u64) -> Outcome {
        self.window.grow((to - self.acknowledged) as u32);
        self.acknowledged = to;
        self.next = self.next.max(to);
        self.recovery.stall = Stall::default();
        self.retire(config, adapter)
    }

    /// Takes the response to packet `acknowledged`. Whether it is marked first, middle or last does not matter:
    /// after a repeated READ some responders start afresh and others continue.
    #[inline(always)]
    fn take_answer(&mut self, config: &Config, adapter: &mut impl Adapter, response: &Packet) -> Outcome {
        let oldest = &self.queue.posted[self.queue.posted.head()];
        let mtu = config.attributes.mtu.bytes();
        let offset = (self.acknowledged - oldest.first_packet) as u32 * mtu;
        let (opcode, len) = (response.header.bth.opcode, response.payload.len());
        let original = response.header.original.to_ne_bytes();
        let bytes = match (&oldest.request.work, opcode.operation()) {
            (Work::Read { .. }, Operation::ReadResponse) if len as u32 == mtu.min(oldest.len - offset) => {
                response.payload
            }
            (Work::Atomic { .. }, Operation::AtomicAcknowledge) => &original,
            (Work::AtomicWrite { .. } | Work::Flush { .. }, Operation::ReadResponse) if len == 0 => &[],
            _ => return Err(self.fail(config, adapter, SendError::BadResponse { opcode, len })),
        };
        if let Err(fault) = scatter(adapter, &oldest.list, offset, Purpose::Sink, bytes) {
            return Err(self.fail(config, adapter, SendError::Memory(fault)));
        }
        let end = self.acknowledged + 1;
        self.awaited.pop_front_if(|awaited| *awaited == end);
        self.advance(config, adapter, end)
    }

    /// A loss that a probe brought to light costs no retry: without the probe, a timeout would have.
    #[cold]
    fn repair_loss(&mut self, config: &Config, adapter: &mut impl Adapter, probed: bool) -> Outcome {
        if self.recovery.is_waiting_for_receiver() {
            return Ok(());
        }
        self.recovery.patience.vindicated();
        if !probed {
            self.use_retry(config, adapter)?;
        }
        self.window.shrink(self.in_flight());
        self.go_back();
        Ok(())
    }

    fn use_retry(&mut self, config: &Config, adapter: &mut impl Adapter) -> Outcome {
        if self.recovery.stall.retries >= config.attributes.retry_count {
            return Err(self.fail(config, adapter, SendError::RetryExceeded));
        }
        self.recovery.stall.retries += 1;
        Ok(())
    }

    fn go_back(&mut self) {
        self.next = self.acknowledged;
        self.cursor = self.queue.posted.head();
        self.recovery.stall.repair = Repair::WentBack;
        self.recovery.probe_due = false;
    }

    #[cold]
    fn wait_for_receiver(&mut self, config: &Config, adapter: &mut impl Adapter, timer: RnrTimer) -> Outcome {
        let Stall { rnr_retries, not_ready_since, rnr_wait, .. } = self.recovery.stall;
        if rnr_wait.is_some() {
            return Ok(());
        }
        let most = config.attributes.rnr_retry;
        if most != RNR_RETRY_FOR_EVER && rnr_retries >= most {
            return Err(self.fail(config, adapter, SendError::RnrRetryExceeded));
        }
        // The peer is alive, so earlier timeouts are forgiven.
        let (rnr_retries, rnr_wait) = (rnr_retries.saturating_add(1), Some((timer, None)));
        self.recovery.stall = Stall { rnr_retries, not_ready_since, rnr_wait, ..Stall::default() };
        // All that follows the refused packet is thrown away each time.
        self.window.shrink(self.in_flight());
        self.go_back();
        Ok(())
    }

    /// Starts and fires timers, and returns the next deadline.
    pub fn tick(
        &mut self,
        config: &Config,
        adapter: &mut impl Adapter,
        now: Time,
        link: LinkState,
    ) -> Result<Option<Time>, Box<Failure>> {
        let in_flight = self.in_flight();
        let Recovery { stall, patience, peer_is_busy, peer_was_busy, probe_due, .. } = &mut self.recovery;
        if std::mem::take(peer_is_busy) {
            *peer_was_busy = now;
        }
        if let Some((timer, end)) = &mut stall.rnr_wait {
            stall.not_ready_since.get_or_insert(now);
            let end = *end.get_or_insert(now + timer.duration());
            if now < end {
                return Ok(Some(end));
            }
            stall.rnr_wait = None;
        }
        patience.observe(now, self.acknowledged, self.next);
        if in_flight == 0 || link == LinkState::Unread {
            stall.silent_since = None;
        }
        if in_flight == 0 {
            return Ok(None);
        }

        let since = *stall.silent_since.get_or_insert(now);
        stall.forsaken |= now - since >= FORSAKEN_AFTER;
        let forsaken_at = (!stall.forsaken).then_some(since + FORSAKEN_AFTER);
        let Some(timeout) = config.attributes.ack_timeout() else { return Ok(forsaken_at) };
        if now - since >= timeout {
            stall.silent_since = Some(now);
            self.use_retry(config, adapter)?;
            self.window.shrink(0);
            self.go_back();
            return Ok(Some(now + timeout));
        }

        // A QP that asks for no retries gets no probes either.
        let is_lossy = matches!(link, LinkState::Lossy | LinkState::LossyAndRead);
        let probe_at = (is_lossy && config.attributes.retry_count != 0).then(|| {
            let longest = if stall.retries == 0 { timeout } else { timeout / PROBES_PER_RETRY };
            let due = |last: Option<Time>, patience: &Patience| {
                last.unwrap_or(since).max(*peer_was_busy) + patience.duration(link).min(longest)
            };
            if now >= due(stall.last_probe, patience) {
                (*probe_due, stall.last_probe) = (true, Some(now));
                if stall.repair == Repair::WentBack {
                    stall.repair = Repair::ProbedSince;
                }
                patience.probed(now, self.acknowledged);
            }
            due(stall.last_probe, patience)
        });
        Ok([Some(since + timeout), probe_at, forsaken_at].into_iter().flatten().min())
    }
}
