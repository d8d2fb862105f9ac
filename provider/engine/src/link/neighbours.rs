//! The rings that this process writes: one for each process of this host that it sends to.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use softverbs_host::client::{Client, Introduction};
use softverbs_host::{Block, LinkChoice};
use softverbs_transport::Time;

use super::ring::{Impairment, Writer};
use super::store_trial::StoreTrial;
use super::{Poller, Route, Source, Unreachable};
use crate::memory::guarded::Stores;
use crate::{Error, Result, Settings, clock};

/// The first few peers get rings that keep two cores busy. The rest are small, so that 64 processes talking
/// all-to-all need less than 1 GiB.
const LARGE_RINGS: usize = 4;
const LARGE_RING_SIZE: usize = 1024 * 1024;
const SMALL_RING_SIZE: usize = 128 * 1024;
/// How long the service's word that nobody owns a block is believed.
const ABSENCE_LASTS: Duration = Duration::from_millis(20);
/// A reader that frees nothing for this long has stalled, and unreliable packets stop waiting for it.
const STALLED_AFTER: Duration = Duration::from_secs(1);

/// One end of a socket pair beside a ring: a byte wakes the other end, and its closing says that this one has gone.
#[derive(Debug)]
pub struct Bell(pub OwnedFd);

impl Bell {
    pub fn ring(&self) {
        // A full socket has woken the other end already, and a closed one is noticed by the progress thread.
        let _ = net::send(&self.0, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    }

    /// Returns false if the other end has gone.
    pub fn silence(&self) -> bool {
        matches!(net::recv(&self.0, &mut [0; 256], RecvFlags::DONTWAIT), Ok((1.., _)) | Err(Errno::AGAIN))
    }
}

#[derive(Debug)]
pub struct Outbound {
    pub writer: Writer,
    bell: Bell,
    trial: StoreTrial,
    /// Written since the bell was last considered.
    is_dirty: bool,
    /// The reader's position when the ring was found full, and when that was.
    full_since: Option<(u64, Time)>,
}

impl Outbound {
    #[inline(always)]
    pub fn stores(&mut self) -> Stores {
        self.trial.choose(self.writer.position(), clock::now)
    }

    /// For a full ring.
    #[cold]
    pub fn has_stalled(&mut self) -> bool {
        let (consumed, now) = (self.writer.consumed(), clock::now());
        self.full_since.take_if(|(then, _)| *then != consumed);
        now - self.full_since.get_or_insert((consumed, now)).1 >= STALLED_AFTER
    }
}

#[derive(Debug, Default)]
enum Neighbour {
    #[default]
    Unknown,
    Ring(Box<Outbound>),
    Udp,
    Absent {
        why: Unreachable,
        until: Time,
    },
}

pub struct Neighbours {
    by_block: Vec<Neighbour>,
    rings: usize,
    dirty: Vec<Block>,
    has_lossy_ring: bool,
    client: Arc<Client>,
    poller: Arc<Poller>,
    settings: &'static Settings,
    /// The reading end of this process's ring to itself, on its way to the inbox.
    pub loopback: Option<(OwnedFd, OwnedFd)>,
    /// Why the last ring could not be made.
    pub trouble: Option<Error>,
}

impl Neighbours {
    pub fn new(client: Arc<Client>, poller: Arc<Poller>, settings: &'static Settings) -> Neighbours {
        let by_block = std::iter::repeat_with(Neighbour::default).take(Block::COUNT).collect();
        Neighbours {
            by_block,
            rings: 0,
            dirty: Vec::new(),
            has_lossy_ring: false,
            client,
            poller,
            settings,
            loopback: None,
            trouble: None,
        }
    }

    #[inline(always)]
    pub fn route(&mut self, block: Block) -> Route {
        match self.by_block[block.index()] {
            Neighbour::Ring(_) => Route::Ring(block),
            Neighbour::Udp => Route::Udp,
            Neighbour::Absent { why, until } if clock::now() < until => Route::Nowhere(why),
            _ => self.discover(block),
        }
    }

    #[cold]
    fn discover(&mut self, block: Block) -> Route {
        let _shield = crate::Uncancellable::begin();
        let absent = |why| Neighbour::Absent { why, until: clock::now() + ABSENCE_LASTS };
        let neighbour = self.introduce(block).unwrap_or_else(|error| {
            self.trouble = Some(error);
            Some(absent(Unreachable::NoRing))
        });
        let known = &mut self.by_block[block.index()];
        *known = neighbour.unwrap_or_else(|| match known {
            Neighbour::Absent { why: Unreachable::ProcessGone, .. } => absent(Unreachable::ProcessGone),
            _ => absent(Unreachable::NoProcess),
        });
        match *known {
            Neighbour::Absent { why, .. } => Route::Nowhere(why),
            _ => self.route(block),
        }
    }

    fn introduce(&mut self, block: Block) -> Result<Option<Neighbour>> {
        let is_own = block == self.client.block();
        if !block.is_assignable() {
            return Ok(None);
        } else if is_own && self.settings.profile.link == LinkChoice::Udp {
            return Ok(Some(Neighbour::Udp));
        }
        let failed = Error::system("make a ring to another process");
        let size = if self.rings < LARGE_RINGS { LARGE_RING_SIZE } else { SMALL_RING_SIZE };
        let (writer, file) = Writer::create(size, Impairment::of(self.settings.faults)).map_err(failed)?;
        let (ours, theirs) =
            net::socketpair(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None).map_err(failed)?;
        if !is_own {
            match self.client.introduce(block, file.as_fd(), theirs.as_fd())? {
                Introduction::Ring => {}
                Introduction::Udp => return Ok(Some(Neighbour::Udp)),
                Introduction::Nobody => return Ok(None),
            }
        }
        self.poller.watch(&ours, Source::Outbound(block.index() as u32)).map_err(failed)?;
        if is_own {
            self.loopback = Some((file, theirs));
            self.poller.kick();
        }
        self.rings += 1;
        let (bell, trial) = (Bell(ours), StoreTrial::default());
        Ok(Some(Neighbour::Ring(Box::new(Outbound { writer, bell, trial, is_dirty: false, full_since: None }))))
    }

    /// Drops what may be out of date about a block, since its owner may be new.
    pub fn reconsider(&mut self, block: Block) {
        if self.ring(block).is_none() {
            self.by_block[block.index()] = Neighbour::Unknown;
        }
    }

    #[inline(always)]
    pub fn ring(&mut self, block: Block) -> Option<&mut Outbound> {
        match &mut self.by_block[block.index()] {
            Neighbour::Ring(outbound) => Some(outbound),
            _ => None,
        }
    }

    /// What `--fault`, at either end, does to the ring to `block`.
    pub fn impairment(&mut self, block: Block) -> Impairment {
        let impairment = self.ring(block).map_or(Impairment::None, |ring| ring.writer.impairment());
        self.has_lossy_ring |= impairment != Impairment::None;
        impairment
    }

    /// Whether [`Neighbours::impairment`] has found any since a ring last closed.
    #[inline]
    pub fn has_lossy_ring(&self) -> bool {
        self.has_lossy_ring
    }

    #[inline(always)]
    pub fn commit(&mut self, block: Block, corrupted: bool, stores: Stores) {
        if let Neighbour::Ring(outbound) = &mut self.by_block[block.index()] {
            outbound.writer.commit(corrupted, stores);
            if !std::mem::replace(&mut outbound.is_dirty, true) {
                self.dirty.push(block);
            }
        }
    }

    /// Shows the readers all that has been committed, and returns whether there was anything.
    #[inline]
    pub fn release(&mut self) -> bool {
        for block in &self.dirty {
            if let Neighbour::Ring(outbound) = &mut self.by_block[block.index()] {
                outbound.writer.release();
            }
        }
        !self.dirty.is_empty()
    }

    /// Needs a full fence after [`Neighbours::release`].
    #[inline]
    pub fn wake_readers(&mut self) {
        while let Some(block) = self.dirty.pop() {
            if let Some(outbound) = self.ring(block) {
                outbound.is_dirty = false;
                if outbound.writer.take_sleeping_reader() {
                    outbound.bell.ring();
                }
            }
        }
    }

    pub fn hear_bell(&mut self, index: u32) {
        let neighbour = &mut self.by_block[index as usize];
        if let Neighbour::Ring(outbound) = neighbour
            && !outbound.bell.silence()
        {
            self.poller.unwatch(&outbound.bell.0);
            self.rings -= 1;
            self.has_lossy_ring = false;
            *neighbour = Neighbour::Absent { why: Unreachable::ProcessGone, until: Time(0) };
        }
    }
}
