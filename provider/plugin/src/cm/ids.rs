//! Ids, their multicast joins, and the channels that carry their events.

use std::collections::HashMap;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, RawFd};

use rustix::io::Errno;
use softverbs_engine::{Error, Event, EventQueue, Result};
use softverbs_wire::cm::{CommId, PortSpace};
use softverbs_wire::{Psn, Service};

use super::abi::{EventType, Plain};
use super::address::Address;
use super::path::Path;
use crate::sys::*;

/// librdmacm keeps its ids in a table of this size.
const HANDLES: u32 = 1 << 16;

/// Where channels go if there is room. The `select` of older librspreloads reports the wrong descriptor for a socket
/// whose channel has a lower number than the socket itself, and any `select` needs numbers below 1024.
const CHANNEL_NUMBERS: Range<RawFd> = 512..1024;

/// librdmacm's name for an id or a join.
pub type Handle = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Idle,
    Bound,
    /// `waiting` counts the requests whose events are still unread.
    Listening {
        backlog: u32,
        waiting: u32,
    },
    AddressResolved,
    RouteResolved,
    Connection(CommId),
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    pub traffic_class: Option<u8>,
    pub ack_timeout: Option<u8>,
    pub reuse_address: bool,
    pub family_only: Option<bool>,
}

#[derive(Debug)]
pub struct Id {
    /// What the library finds the id by. A passive id has none until it accepts, and so gets no events.
    pub uid: Option<u64>,
    pub channel: RawFd,
    pub space: PortSpace,
    pub service: Service,
    pub stage: Stage,
    pub options: Options,
    pub source: Option<Address>,
    pub destination: Option<Address>,
    pub path: Option<Path>,
    /// The first PSN that its QP receives.
    pub psn: Psn,
    /// The library waits for exactly this many acknowledgements before it frees the id.
    pub events_read: u32,
}

impl Id {
    pub fn new(uid: Option<u64>, channel: RawFd, space: PortSpace, service: Service) -> Id {
        let mut random = [0; 4];
        // Should it fail, any PSN works.
        let _ = rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::INSECURE);
        Id {
            uid,
            channel,
            space,
            service,
            stage: Stage::Idle,
            options: Options::default(),
            source: None,
            destination: None,
            path: None,
            psn: Psn::new(u32::from_ne_bytes(random)),
            events_read: 0,
        }
    }

    pub fn connection(&self) -> Result<CommId> {
        match self.stage {
            Stage::Connection(connection) => Ok(connection),
            _ => Err(self.out_of_order("rdma_connect, or a connection request")),
        }
    }

    /// The error for a call that had to come after `needed`.
    pub fn out_of_order(&self, needed: &str) -> Error {
        let stage = match self.stage {
            Stage::Idle => "is new",
            Stage::Bound => "is bound",
            Stage::Listening { .. } => "is listening",
            Stage::AddressResolved => "has resolved its address",
            Stage::RouteResolved => "has resolved its route",
            Stage::Connection(_) => "already has its connection",
        };
        Error::invalid(format_args!("this call follows {needed}, but the id {stage}"))
    }

    /// `path` with this id's options in force.
    pub fn tune(&self, path: Path) -> Path {
        let traffic_class = self.options.traffic_class.unwrap_or(path.traffic_class);
        Path { traffic_class, ack_timeout: self.options.ack_timeout.unwrap_or(path.ack_timeout), ..path }
    }
}

struct Join {
    id: Handle,
    events_read: u32,
}

/// What an event brings with it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cargo {
    None,
    /// A connection request's new id, which the library does not know yet.
    Id(Handle),
    Join(Handle),
}

struct Queued {
    /// The id that it counts against.
    id: Handle,
    cargo: Cargo,
    event: Box<rdma_ucm_event_resp>,
}

impl Event for Queued {
    fn subject(&self) -> u64 {
        self.id.into()
    }
}

#[derive(Default)]
pub struct Ids {
    channels: HashMap<RawFd, EventQueue<Queued>>,
    ids: HashMap<Handle, Id>,
    joins: HashMap<Handle, Join>,
    last_handle: Handle,
}

pub fn event(kind: EventType, status: i32) -> rdma_ucm_event_resp {
    rdma_ucm_event_resp { event: kind as u32, status: status as u32, ..Plain::zeroed() }
}

fn no_such(what: &str) -> Error {
    Error::new(Errno::NOENT, format_args!("there is no such {what}"))
}

impl Ids {
    pub fn open_channel(&mut self) -> Result<RawFd> {
        let mut queue = EventQueue::new()?;
        queue.renumber(CHANNEL_NUMBERS);
        let fd = queue.as_fd().as_raw_fd();
        // If the number is listed, the program closed that channel itself, and the descriptor is the new one's now.
        std::mem::forget(self.channels.insert(fd, queue));
        Ok(fd)
    }

    pub fn has_channel(&self, channel: RawFd) -> bool {
        self.channels.contains_key(&channel)
    }

    /// Its ids must have been removed.
    pub fn close_channel(&mut self, channel: RawFd) -> bool {
        self.channels.remove(&channel).is_some()
    }

    pub fn on_channel(&self, channel: RawFd) -> Vec<Handle> {
        self.ids.iter().filter(|(_, id)| id.channel == channel).map(|(&handle, _)| handle).collect()
    }

    pub fn insert(&mut self, id: Id) -> Result<Handle> {
        let handle = self.fresh_handle()?;
        self.ids.insert(handle, id);
        Ok(handle)
    }

    pub fn get(&mut self, handle: Handle) -> Result<&mut Id> {
        self.ids.get_mut(&handle).ok_or_else(|| no_such("id"))
    }

    /// Also drops its joins and unread events. Returns it with the new ids of those events, which nobody else knows.
    pub fn remove(&mut self, handle: Handle) -> Result<(Id, Vec<Handle>)> {
        let id = self.ids.remove(&handle).ok_or_else(|| no_such("id"))?;
        self.joins.retain(|_, join| join.id != handle);
        let unread = self.purge(id.channel, handle, |_| true);
        let new_id = |queued: Queued| if let Cargo::Id(new) = queued.cargo { Some(new) } else { None };
        Ok((id, unread.into_iter().filter_map(new_id).collect()))
    }

    /// Moves an id and its unread events.
    pub fn migrate(&mut self, handle: Handle, channel: RawFd) -> Result<()> {
        let former = std::mem::replace(&mut self.get(handle)?.channel, channel);
        for queued in self.purge(former, handle, |_| true) {
            if let Cargo::Id(new) = queued.cargo {
                self.get(new)?.channel = channel;
            }
            self.enqueue(channel, queued);
        }
        Ok(())
    }

    pub fn join(&mut self, id: Handle) -> Result<Handle> {
        let handle = self.fresh_handle()?;
        self.joins.insert(handle, Join { id, events_read: 0 });
        Ok(handle)
    }

    /// Returns how many of the join's events were read.
    pub fn leave(&mut self, handle: Handle) -> Result<u32> {
        let join = self.joins.remove(&handle).ok_or_else(|| no_such("multicast join"))?;
        let channel = self.get(join.id)?.channel;
        self.purge(channel, join.id, |queued| queued.cargo == Cargo::Join(handle));
        Ok(join.events_read)
    }

    /// Queues an event for an id. A join's event brings its own uid.
    pub fn report(&mut self, handle: Handle, mut event: rdma_ucm_event_resp, cargo: Cargo) {
        let Some(&Id { uid: Some(uid), channel, .. }) = self.ids.get(&handle) else { return };
        (event.uid, event.id) = match cargo {
            Cargo::None => (uid, handle),
            Cargo::Id(new) => (uid, new),
            Cargo::Join(_) => (event.uid, handle),
        };
        self.enqueue(channel, Queued { id: handle, cargo, event: Box::new(event) });
    }

    pub fn read_event(&mut self, channel: RawFd) -> Option<rdma_ucm_event_resp> {
        let Queued { id, cargo, event } = self.channels.get_mut(&channel)?.pop()?;
        let id = self.ids.get_mut(&id)?;
        id.events_read += 1;
        match (cargo, &mut id.stage) {
            (Cargo::Id(_), Stage::Listening { waiting, .. }) => *waiting -= 1,
            (Cargo::Join(join), _) => self.joins.get_mut(&join)?.events_read += 1,
            _ => {}
        }
        Some(*event)
    }

    fn enqueue(&mut self, channel: RawFd, queued: Queued) {
        if let Some(queue) = self.channels.get_mut(&channel) {
            queue.push(queued);
        }
    }

    fn purge(&mut self, channel: RawFd, id: Handle, matches: impl Fn(&Queued) -> bool) -> Vec<Queued> {
        self.channels.get_mut(&channel).map(|queue| queue.purge_matching(id.into(), matches)).unwrap_or_default()
    }

    /// Cyclic, so that a late notice about an old id does not meet a new one.
    fn fresh_handle(&mut self) -> Result<Handle> {
        if self.ids.len() + self.joins.len() >= HANDLES as usize {
            return Err(Error::new(Errno::NOMEM, format_args!("a process can have {HANDLES} ids and multicast joins")));
        }
        loop {
            self.last_handle = (self.last_handle + 1) % HANDLES;
            if !self.ids.contains_key(&self.last_handle) && !self.joins.contains_key(&self.last_handle) {
                return Ok(self.last_handle);
            }
        }
    }
}
