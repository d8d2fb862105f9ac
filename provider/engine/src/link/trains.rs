//! Sending over UDP. A trip through the kernel's stack costs microseconds, so packets leave in trains: one system
//! call for a run of equal packets and at most one shorter one, which the kernel or the NIC cuts apart.

use std::time::Duration;

use rustix::io::Errno;
use softverbs_host::udp::{Sender, Senders};
use softverbs_host::{Advised, Block, LinkChoice};
use softverbs_transport::Time;
use softverbs_wire::{Envelope, icrc};

use crate::diagnosis::Observer;
use crate::diagnosis::counters::Counter;
use crate::{Settings, clock};

/// The largest UDP payload that fits an IPv4 packet.
const MOST_BYTES: usize = 65_507;
/// Older kernels take no more.
const MOST_PACKETS: usize = 64;
/// A send buffer that stays full for this long is waiting on a dead neighbour, and must not hold up the living.
const STUCK_AT_MOST: Duration = Duration::from_millis(20);

pub struct Trains {
    pub ifindex: u32,
    senders: Senders,
    most_packets: usize,
    buffer: Box<[u8]>,
    train: Train,
    reserved: usize,
    stuck_since: Option<Time>,
    pub last_error: Option<Errno>,
}

#[derive(Default)]
struct Train {
    /// As the caller gave it, with no source port.
    envelope: Envelope,
    block: Option<Block>,
    source_port: u16,
    /// Its socket stays the same while it waits, even if the interface is made anew.
    ifindex: u32,
    len: usize,
    packets: usize,
    segment_len: usize,
}

impl Train {
    #[inline]
    fn sealed_envelope(&self) -> Envelope {
        Envelope { source_port: self.source_port, ..self.envelope }
    }

    /// A receiver merges packets from one source port and steers them by the first, so each destination process gets
    /// a lane of its own.
    #[inline]
    fn sender<'a>(&self, senders: &'a mut Senders) -> Result<&'a Sender, Errno> {
        senders.get(self.ifindex, self.block.map_or(0, Block::index), &self.envelope)
    }
}

impl Trains {
    pub fn new(ifindex: u32, settings: &Settings) -> Trains {
        Trains {
            ifindex,
            senders: Senders::new(settings.profile.link == LinkChoice::Udp),
            most_packets: if settings.gso { MOST_PACKETS } else { 1 },
            buffer: vec![0; MOST_BYTES].into(),
            train: Train::default(),
            reserved: 0,
            stuck_since: None,
            last_error: None,
        }
    }

    /// Makes sure that a packet can be added next, by sending the train if need be.
    #[inline(always)]
    pub fn make_room(&mut self, envelope: &Envelope, block: Block, len: usize, observer: &mut Observer) -> bool {
        let (train, len) = (&self.train, len + icrc::LEN);
        let joins = len <= train.segment_len
            && train.len == train.packets * train.segment_len
            && train.packets < self.most_packets
            && train.len + len <= MOST_BYTES
            && train.block == Some(block)
            && train.envelope == *envelope;
        joins || self.start_train(envelope, block, len, observer)
    }

    fn start_train(&mut self, envelope: &Envelope, block: Block, segment_len: usize, observer: &mut Observer) -> bool {
        self.send(observer);
        if self.is_stuck() {
            return false;
        }
        let (envelope, block, ifindex) = (*envelope, Some(block), self.ifindex);
        self.train = Train { envelope, block, ifindex, segment_len, ..Train::default() };
        // Without a socket the train is built all the same, and counted as lost.
        self.train.source_port = self.train.sender(&mut self.senders).map_or(0, Sender::port);
        true
    }

    /// After [`Trains::make_room`].
    #[inline(always)]
    pub fn reserve(&mut self, len: usize) -> &mut [u8] {
        self.reserved = len + icrc::LEN;
        &mut self.buffer[self.train.len..][..len]
    }

    pub fn reserved(&self) -> &[u8] {
        &self.buffer[self.train.len..][..self.reserved - icrc::LEN]
    }

    #[inline(always)]
    pub fn commit(&mut self, corrupted: bool) {
        let datagram = &mut self.buffer[self.train.len..][..self.reserved];
        // The kernel numbers a train's packets from 0, and the ICRC covers that number.
        icrc::seal(&self.train.sealed_envelope(), self.train.packets as u16, datagram);
        if corrupted {
            datagram[self.reserved - icrc::LEN - 1] ^= 1;
        }
        self.train.len += self.reserved;
        self.train.packets += 1;
    }

    /// Whether a train is waiting for room in its socket.
    #[inline]
    pub fn is_stuck(&self) -> bool {
        self.train.len != 0 && self.stuck_since.is_some()
    }

    #[inline]
    pub fn send(&mut self, observer: &mut Observer) {
        let Train { envelope, len, packets, segment_len, .. } = &self.train;
        if *len == 0 {
            return;
        }
        let sender = self.train.sender(&mut self.senders);
        let mut result = sender.and_then(|sender| sender.send(envelope, &self.buffer[..*len], *segment_len));
        if *packets > 1 && matches!(result, Err(Errno::IO | Errno::INVAL)) {
            result = self.send_singly();
        }
        match result {
            Ok(()) => self.stuck_since = None,
            Err(Errno::AGAIN) if clock::now() - *self.stuck_since.get_or_insert_with(clock::now) < STUCK_AT_MOST => {
                return;
            }
            Err(errno) => self.lose(errno, observer),
        }
        self.train = Train::default();
    }

    /// For an interface that cannot cut trains apart. If single packets pass, no more trains are made.
    #[cold]
    fn send_singly(&mut self) -> Result<(), Errno> {
        let (sender, envelope) = (self.train.sender(&mut self.senders)?, &self.train.sealed_envelope());
        for datagram in self.buffer[..self.train.len].chunks_mut(self.train.segment_len) {
            icrc::seal(envelope, 0, datagram);
            // Not AGAIN, which would have the packets already sent repeated.
            let no_retry = |errno| if errno == Errno::AGAIN { Errno::NOBUFS } else { errno };
            sender.send(envelope, datagram, datagram.len()).map_err(no_retry)?;
        }
        tracing::info!("the interface refuses segmentation offload, so packets now leave one by one");
        self.most_packets = 1;
        Ok(())
    }

    #[cold]
    fn lose(&mut self, errno: Errno, observer: &mut Observer) {
        let Train { envelope: Envelope { source, destination, .. }, packets, segment_len, .. } = self.train;
        observer.counters.add(Counter::SendFailed, packets as u64);
        self.last_error = Some(errno);
        match errno {
            // A full queue, or a local firewall: ordinary loss.
            Errno::AGAIN | Errno::NOBUFS | Errno::PERM => {}
            Errno::MSGSIZE => observer.explainer.say(format_args!(
                "a packet of {segment_len} bytes is too large for the route to {destination}; set path_mtu to at most \
                 the port's active_mtu, or raise the interface's MTU"
            )),
            _ => observer
                .explainer
                .say(format_args!("packets from {source} to {destination} cannot be sent: {}", Advised(errno))),
        }
    }
}
