//! Where packets come from: the rings that other processes write to this one, and the sockets on port 4791.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use rustix::io::Errno;
use softverbs_host::LinkChoice;
use softverbs_host::interfaces::{LOOPBACK_IFINDEX, PortView};
use softverbs_host::udp::{MAX_TRAIN_LEN, Receiver, Train};
use softverbs_transport::qp::Arrival;
use softverbs_wire::{Gid, Header, Malformed, Packet, icrc};

use super::neighbours::Bell;
use super::ring::{Broken, Impairment, Reader};
use super::{Outlets, Poller, Source};
use crate::Settings;
use crate::device::Core;
use crate::diagnosis::counters::Counter;

/// The packets taken from one source before the ACKs go out and the program gets its completions.
const BATCH: u32 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Via {
    Ring,
    Udp,
}

/// A packet that its link has checked.
pub struct Incoming<'a> {
    pub packet: Packet<'a>,
    pub arrival: Arrival<'a>,
    pub via: Via,
}

struct InboundRing {
    serial: u32,
    reader: Reader,
    bell: Bell,
    /// The writer has gone, but what it wrote still counts.
    is_closed: bool,
    has_freed: bool,
}

struct Socket {
    group: Option<Gid>,
    receiver: Receiver,
    buffer: Box<[u8]>,
    /// The train in `buffer`, and how many of its packets have been taken.
    train: Option<(Train, usize)>,
    overflowed: u32,
    /// Whether the last look found something. If so this one goes on until it finds nothing, so that one ACK covers
    /// much. If not it stops at the first train, which saves a waiting program a system call.
    is_busy: bool,
}

pub struct Inbox {
    rings: Vec<InboundRing>,
    sockets: Vec<Socket>,
    next_serial: u32,
    has_freed: bool,
    is_listening: bool,
    /// A packet was left where it is, for a QP whose program is about to post more receives.
    pub is_deferring: bool,
    poller: Arc<Poller>,
    settings: &'static Settings,
}

impl Inbox {
    pub fn new(poller: Arc<Poller>, settings: &'static Settings) -> Inbox {
        let (rings, sockets) = Default::default();
        Inbox {
            rings,
            sockets,
            next_serial: 0,
            has_freed: false,
            is_listening: false,
            is_deferring: false,
            poller,
            settings,
        }
    }

    pub fn add_ring(&mut self, file: OwnedFd, bell: OwnedFd) -> Result<(), Errno> {
        let reader = Reader::open(file.as_fd(), Impairment::of(self.settings.faults))?;
        self.next_serial = self.next_serial.wrapping_add(1);
        let serial = self.next_serial;
        self.poller.watch(&bell, Source::Inbound(serial))?;
        self.rings.push(InboundRing { serial, reader, bell: Bell(bell), is_closed: false, has_freed: false });
        Ok(())
    }

    pub fn add_socket(&mut self, group: Option<Gid>, receiver: Receiver) -> Result<(), Errno> {
        if self.is_listening {
            self.poller.watch(&receiver, Source::Socket)?;
        }
        let buffer = vec![0; MAX_TRAIN_LEN].into();
        self.sockets.push(Socket { group, receiver, buffer, train: None, overflowed: 0, is_busy: false });
        Ok(())
    }

    pub fn remove_group(&mut self, group: Gid) {
        for socket in self.sockets.extract_if(.., |socket| socket.group == Some(group)) {
            self.poller.unwatch(&socket.receiver);
        }
    }

    /// What the kernel queues for us. It is also our guess for a peer.
    pub fn buffer_size(&self) -> usize {
        self.sockets.first().map_or(0, |socket| socket.receiver.buffer_size())
    }

    pub fn hear_bell(&mut self, serial: u32) {
        if let Some(ring) = self.rings.iter_mut().find(|ring| ring.serial == serial)
            && !ring.bell.silence()
        {
            self.poller.unwatch(&ring.bell.0);
            ring.is_closed = true;
        }
    }

    /// Hands a batch from each source to the QPs, and returns how many packets that was.
    #[inline(always)]
    pub fn receive(&mut self, core: &mut Core, outlets: &Outlets) -> u32 {
        self.is_deferring = false;
        let mut taken = 0;
        let mut index = 0;
        while let Some(ring) = self.rings.get_mut(index) {
            let outcome =
                if ring.reader.is_empty() { Ok(0) } else { ring.receive(core, outlets, &mut self.is_deferring) };
            self.has_freed |= ring.has_freed;
            taken += outcome.unwrap_or(0);
            if outcome.is_err() || ring.is_closed && ring.reader.is_empty() {
                let _shield = crate::Uncancellable::begin();
                core.observer.counters.add(Counter::BrokenRings, outcome.is_err().into());
                self.poller.unwatch(&self.rings.swap_remove(index).bell.0);
            } else {
                index += 1;
            }
        }
        for socket in &mut self.sockets {
            taken += socket.receive(core, outlets, self.settings, &mut self.is_deferring);
        }
        taken
    }

    #[inline]
    pub fn has_freed(&self) -> bool {
        self.has_freed
    }

    /// Needs a full fence after [`Inbox::receive`].
    #[inline]
    pub fn wake_writers(&mut self) {
        if std::mem::take(&mut self.has_freed) {
            for ring in &mut self.rings {
                if std::mem::take(&mut ring.has_freed) && ring.reader.take_waiting_writer() {
                    ring.bell.ring();
                }
            }
        }
    }

    /// Has the next packet wake the progress thread. Returns false if one is here already.
    pub fn listen(&mut self) -> bool {
        if !std::mem::replace(&mut self.is_listening, true) {
            for socket in &self.sockets {
                if let Err(errno) = self.poller.watch(&socket.receiver, Source::Socket) {
                    tracing::warn!(%errno, "packets will wait for the next poll or timer");
                }
            }
        }
        self.rings.iter().for_each(|ring| ring.reader.set_asleep(true));
        fence(Ordering::SeqCst);
        self.rings.iter().all(|ring| ring.reader.is_empty()) && self.sockets.iter().all(|socket| socket.train.is_none())
    }

    /// For as long as somebody polls, senders need not pay for waking us.
    pub fn stop_listening(&mut self) {
        if std::mem::take(&mut self.is_listening) {
            self.sockets.iter().for_each(|socket| self.poller.unwatch(&socket.receiver));
            self.rings.iter().for_each(|ring| ring.reader.set_asleep(false));
        }
    }
}

impl InboundRing {
    fn receive(&mut self, core: &mut Core, outlets: &Outlets, is_deferring: &mut bool) -> Result<u32, Broken> {
        let mut taken = 0;
        while taken < BATCH {
            let Some(record) = self.reader.peek()? else { break };
            let mut copy = [0; Header::MAX_LEN];
            let head = match record.bytes.first_chunk() {
                Some(first) => {
                    copy = *first;
                    &copy[..]
                }
                None => {
                    copy[..record.bytes.len()].copy_from_slice(record.bytes);
                    &copy[..record.bytes.len()]
                }
            };
            // Keeps the compiler from reading the ring again in place of the copy.
            let parsed = Packet::parse_with_head(std::hint::black_box(head), record.bytes);
            match parsed {
                Ok(packet) if !record.corrupted => {
                    let arrival = Arrival { envelope: record.envelope, ip_id: 0 };
                    if !core.accept(&Incoming { packet, arrival, via: Via::Ring }, outlets.is_down) {
                        *is_deferring = true;
                        break;
                    }
                }
                _ => core.observer.malformed(parsed.err().unwrap_or(Malformed::Icrc), record.envelope),
            }
            self.reader.advance();
            taken += 1;
        }
        self.reader.publish();
        self.has_freed = true;
        Ok(taken)
    }
}

impl Socket {
    fn receive(&mut self, core: &mut Core, outlets: &Outlets, settings: &Settings, is_deferring: &mut bool) -> u32 {
        // A sender whose window is all in this socket must get an ACK while we still have some of it to work on.
        let most_bytes = self.receiver.buffer_size() / 12;
        let (mut taken, mut bytes) = (0, 0);
        while let Some((train, first)) = self.train.take().or_else(|| Some((self.next_train(core)?, 0))) {
            let envelope = &train.envelope;
            let is_admitted = self.admits(&train, &outlets.port, settings);
            for (index, datagram) in train.datagrams(&self.buffer).enumerate().skip(first) {
                let checked = icrc::verify(envelope, index as u16, datagram);
                match checked.and_then(|(bytes, ip_id)| Ok((Packet::parse(bytes)?, ip_id))) {
                    _ if !is_admitted => core.observer.counters.add(Counter::WrongInterface, 1),
                    Ok((packet, ip_id)) => {
                        let arrival = Arrival { envelope, ip_id };
                        if !core.accept(&Incoming { packet, arrival, via: Via::Udp }, outlets.is_down) {
                            (self.train, *is_deferring) = (Some((train, index)), true);
                            return taken;
                        }
                    }
                    Err(malformed) => core.observer.malformed(malformed, envelope),
                }
                taken += 1;
            }
            bytes += train.len;
            if taken >= BATCH || bytes >= most_bytes || !self.is_busy {
                break;
            }
        }
        self.is_busy = taken != 0;
        taken
    }

    fn next_train(&mut self, core: &mut Core) -> Option<Train> {
        let train = self.receiver.receive(&mut self.buffer).ok()??;
        let overflowed = train.overflowed.wrapping_sub(std::mem::replace(&mut self.overflowed, train.overflowed));
        core.observer.counters.add(Counter::SocketOverflows, overflowed.into());
        Some(train)
    }

    /// Only what arrives on the chosen interface counts, and what this host sends itself under `--link udp`.
    fn admits(&self, train: &Train, port: &PortView, settings: &Settings) -> bool {
        let on_netdev = port.netdev.as_ref().is_some_and(|netdev| netdev.ifindex == train.ifindex);
        let takes_local = settings.profile.link == LinkChoice::Udp;
        match self.group {
            // Otherwise a ring has brought it already.
            Some(_) => on_netdev && (takes_local || !port.is_local(train.envelope.source)),
            // A packet to one of this host's addresses shows that address's interface. The kernel lets none in from
            // outside with a local IPv4 source, but does for IPv6.
            None => {
                let is_from_here = train.ifindex == LOOPBACK_IFINDEX || train.envelope.is_ipv4();
                on_netdev || takes_local && is_from_here && port.is_local(train.envelope.source)
            }
        }
    }
}
