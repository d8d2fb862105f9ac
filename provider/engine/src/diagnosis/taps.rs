//! `--pcap` and `--fault`. They sit between the QPs and the links, so they treat rings and UDP alike.

use std::collections::VecDeque;
use std::sync::OnceLock;
use std::time::Duration;

use softverbs_host::Block;
use softverbs_transport::Time;
use softverbs_transport::qp::Destination;
use softverbs_wire::{Envelope, Packet, Psn, Qpn, Service};

use super::capture::Capture;
use super::counters::{Counter, Counters};
use super::faults::{Fault, Faults};
use crate::link::{Gate, Incoming, Via};
use crate::objects::QueuePair;
use crate::{Result, Settings, clock, stderr};

/// How far a reordered packet falls behind.
const REORDER_DELAY: Duration = Duration::from_micros(200);
/// Senders wait when this many packets are being delayed.
const MOST_DELAYED: usize = 8192;

/// What the taps need to know of a QP.
#[derive(Clone, Copy)]
pub struct Stream {
    pub qpn: Qpn,
    pub service: Service,
    pub ordinal: u64,
    pub peer: Qpn,
    /// Of its requester and of its responder.
    pub first_psns: (Psn, Psn),
    pub received_packets: u64,
}

impl Stream {
    #[inline(always)]
    pub fn of(qp: &QueuePair) -> Stream {
        Stream {
            qpn: qp.home.qpn,
            service: qp.transport.service(),
            ordinal: qp.ordinal,
            peer: qp.transport.peer().qpn,
            first_psns: qp.transport.first_psns(),
            received_packets: qp.counters.received_packets,
        }
    }
}

pub enum Direction {
    Out { to: Destination, corrupted: bool },
    In { qpn: Qpn, envelope: Envelope, ip_id: u16, via: Via },
}

pub struct Delayed {
    due: Time,
    pub direction: Direction,
    pub bytes: Vec<u8>,
}

/// What goes on to the link now.
pub struct Passage {
    pub copies: u8,
    pub corrupted: bool,
}

impl Default for Passage {
    fn default() -> Self {
        Passage { copies: 1, corrupted: false }
    }
}

pub struct Taps {
    capture: Option<Capture>,
    faults: Option<Faults>,
    delay: Duration,
    /// In the order of their deadlines.
    delayed: VecDeque<Delayed>,
    pub has_news: bool,
}

impl Taps {
    pub fn new(settings: &Settings, block: Block, drawn_seed: u64) -> Result<Option<Box<Taps>>> {
        let capture = settings.pcap.as_deref().map(|path| Capture::open(path, block)).transpose()?;
        let faults = settings.faults.map(|rates| {
            // One seed has to repeat the whole run, however often it opens the device.
            static DRAWN: OnceLock<u64> = OnceLock::new();
            let announce = || {
                stderr::print(&format_args!("faults are drawn with --seed {drawn_seed}; give that to repeat them"));
                drawn_seed
            };
            Faults::new(rates, settings.seed.unwrap_or_else(|| *DRAWN.get_or_init(announce)))
        });
        let delay = settings.faults.map_or(Duration::ZERO, |rates| rates.delay);
        let is_needed = capture.is_some() || faults.is_some();
        Ok(is_needed.then(|| Box::new(Taps { capture, faults, delay, delayed: VecDeque::new(), has_news: false })))
    }

    pub fn room(&self) -> Result<(), Gate> {
        if self.delayed.len() < MOST_DELAYED { Ok(()) } else { Err(Gate::Retry) }
    }

    pub fn record(&mut self, envelope: &Envelope, packet: &[u8]) {
        self.capture.iter_mut().for_each(|capture| capture.record(envelope, 0, packet));
    }

    /// The capture shows what the QP sent, even if a fault then takes it.
    pub fn outbound(&mut self, stream: Stream, to: &Destination, packet: &[u8], counters: &mut Counters) -> Passage {
        self.capture.iter_mut().for_each(|capture| capture.record_sent(&to.envelope, stream.qpn, packet));
        let judged = self.faults.as_mut().zip(Packet::parse(packet).ok());
        let fault = judged.and_then(|(faults, packet)| faults.judge(stream, true, &packet.header.bth));
        let (copies, lag) = effect(fault, counters);
        let (corrupted, delay) = (fault == Some(Fault::Corrupt), self.delay + lag);
        if delay.is_zero() {
            return Passage { copies, corrupted };
        }
        (0..copies).for_each(|_| self.postpone(delay, Direction::Out { to: *to, corrupted }, packet.to_vec()));
        Passage { copies: 0, corrupted }
    }

    /// Returns how many copies the QP gets now. The capture shows what survives the faults.
    pub fn inbound(&mut self, stream: Stream, incoming: &Incoming, counters: &mut Counters) -> u8 {
        let Incoming { packet, arrival, via } = incoming;
        let fault = self.faults.as_mut().and_then(|faults| faults.judge(stream, false, &packet.header.bth));
        let (copies, lag) = effect(fault, counters);
        if fault == Some(Fault::Corrupt) {
            counters.add(Counter::BadIcrc, 1);
            return 0;
        }
        let bytes = || {
            let mut bytes = vec![0; packet.wire_len()];
            packet.emit(&mut bytes);
            bytes
        };
        if let Some(capture) = self.capture.as_mut().filter(|_| copies != 0) {
            let sender = if stream.service == Service::Ud { packet.header.deth.source } else { stream.peer };
            capture.record_received(arrival, sender, &bytes());
        }
        if lag.is_zero() || self.room().is_err() {
            return copies;
        }
        let direction = Direction::In { qpn: stream.qpn, envelope: *arrival.envelope, ip_id: arrival.ip_id, via: *via };
        self.postpone(lag, direction, bytes());
        0
    }

    fn postpone(&mut self, delay: Duration, direction: Direction, bytes: Vec<u8>) {
        let due = clock::now() + delay;
        let at = self.delayed.partition_point(|other| other.due <= due);
        self.delayed.insert(at, Delayed { due, direction, bytes });
        self.has_news = true;
    }

    pub fn next_due(&self) -> Option<Time> {
        self.delayed.front().map(|delayed| delayed.due)
    }

    pub fn take_due(&mut self, now: Time) -> Option<Delayed> {
        self.delayed.pop_front_if(|delayed| delayed.due <= now)
    }

    pub fn put_back(&mut self, delayed: Delayed) {
        self.delayed.push_front(delayed);
    }
}

/// How many copies go on, and how much later.
fn effect(fault: Option<Fault>, counters: &mut Counters) -> (u8, Duration) {
    counters.add(Counter::InjectedFaults, fault.is_some().into());
    match fault {
        None | Some(Fault::Corrupt) => (1, Duration::ZERO),
        Some(Fault::Lose) => (0, Duration::ZERO),
        Some(Fault::Duplicate) => (2, Duration::ZERO),
        Some(Fault::Reorder) => (1, REORDER_DELAY),
    }
}
