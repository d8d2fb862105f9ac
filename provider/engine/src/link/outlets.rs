//! Which way a packet goes, and its handing to that link.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use softverbs_host::client::Client;
use softverbs_host::interfaces::{LOOPBACK_IFINDEX, PortView};
use softverbs_host::{Block, LinkChoice};
use softverbs_transport::qp::Destination;
use softverbs_wire::{Envelope, Gid};

use super::Poller;
use super::neighbours::Neighbours;
use super::trains::Trains;
use crate::Settings;
use crate::diagnosis::Observer;
use crate::diagnosis::counters::Counter;
use crate::memory::guarded::Stores;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Ring(Block),
    Udp,
    Multicast,
    Nowhere(Unreachable),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unreachable {
    #[error("that is not an address of this host, and without `--netdev INTERFACE` nothing is sent to the network")]
    NoNetdev,
    #[error(
        "the source GID that sgid_index picks cannot reach it; pick one of the same IP version that is no loopback \
         address (`ibv_devinfo -v` lists them)"
    )]
    UnusableGid,
    #[error("no such QP exists: no process of this user and fabric on this host owns that number")]
    NoProcess,
    #[error("the process that owned it has gone")]
    ProcessGone,
    #[error("no ring to its process could be made")]
    NoRing,
    #[error("the port was taken down with `softverbs inject`")]
    PortDown,
}

/// What a QP that cannot send waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Gate {
    /// Space in the ring to this block.
    Ring(Block),
    /// ACKs from this process over UDP, whose buffer all our QPs share.
    Window(Gid, Block),
    /// Something that only trying again shows: a socket's send buffer, or room among the delayed packets.
    Retry,
}

pub struct Outlets {
    pub port: Arc<PortView>,
    pub neighbours: Neighbours,
    pub trains: Option<Trains>,
    /// By `softverbs inject`.
    pub is_down: bool,
    /// The processes of this host in each multicast group that was sent to.
    pub members: FxHashMap<Gid, Vec<Block>>,
    /// Where packets are built that do not go straight to one link.
    pub scratch: Vec<u8>,
    client: Arc<Client>,
    link: LinkChoice,
}

impl Outlets {
    pub fn new(port: Arc<PortView>, client: Arc<Client>, poller: Arc<Poller>, settings: &'static Settings) -> Outlets {
        Outlets {
            neighbours: Neighbours::new(client.clone(), poller, settings),
            trains: port.netdev.as_ref().map(|netdev| Trains::new(netdev.ifindex, settings)),
            port,
            is_down: false,
            members: FxHashMap::default(),
            scratch: Vec::new(),
            client,
            link: settings.profile.link,
        }
    }

    #[inline(always)]
    pub fn route(&mut self, to: &Destination) -> Route {
        let Envelope { source, destination, .. } = to.envelope;
        let route = if self.is_down {
            Route::Nowhere(Unreachable::PortDown)
        } else if destination == source || self.port.is_local(destination) {
            // The source was ours when the address was set, so a connection within the host outlives that address.
            self.neighbours.route(Block::of(to.qpn))
        } else if destination.is_multicast() {
            Route::Multicast
        } else if self.trains.is_none() {
            Route::Nowhere(Unreachable::NoNetdev)
        } else if source.ip().is_loopback() {
            Route::Nowhere(Unreachable::UnusableGid)
        } else {
            Route::Udp
        };
        match route {
            Route::Udp if source.is_ipv4() != destination.is_ipv4() => Route::Nowhere(Unreachable::UnusableGid),
            route => route,
        }
    }

    /// Makes sure that [`Outlets::reserve`] or [`Outlets::send`] can take the packet next, or says what to wait for.
    #[inline(always)]
    pub fn make_room(
        &mut self,
        route: Route,
        to: &Destination,
        len: usize,
        is_control: bool,
        observer: &mut Observer,
    ) -> Result<(), Gate> {
        let has_room = match (route, &mut self.trains) {
            (Route::Ring(block), _) => {
                let has_room = self.neighbours.ring(block).is_some_and(|ring| ring.writer.has_room(len, is_control));
                return if has_room { Ok(()) } else { Err(Gate::Ring(block)) };
            }
            (Route::Udp, Some(trains)) => trains.make_room(&to.envelope, Block::of(to.qpn), len, observer),
            (Route::Multicast, _) => return self.make_room_for_group(to, len, observer),
            _ => true,
        };
        if has_room { Ok(()) } else { Err(Gate::Retry) }
    }

    /// Only for a ring or UDP that has room.
    #[inline(always)]
    pub fn reserve(&mut self, route: Route, to: &Destination, len: usize) -> Option<&mut [u8]> {
        match route {
            Route::Ring(block) => Some(self.neighbours.ring(block)?.writer.reserve(&to.envelope, len)),
            _ => Some(self.trains.as_mut()?.reserve(len)),
        }
    }

    /// What [`Outlets::reserve`] last gave.
    pub fn reserved(&mut self, route: Route) -> Option<&[u8]> {
        match route {
            Route::Ring(block) => Some(self.neighbours.ring(block)?.writer.reserved()),
            _ => Some(self.trains.as_ref()?.reserved()),
        }
    }

    /// How payloads should be stored on a route.
    #[inline(always)]
    pub fn stores(&mut self, route: Option<Route>) -> Stores {
        match route {
            Some(Route::Ring(block)) => self.neighbours.ring(block).map_or(Stores::Cached, |ring| ring.stores()),
            _ => Stores::Cached,
        }
    }

    #[inline(always)]
    pub fn commit(&mut self, route: Route, corrupted: bool, stores: Stores, observer: &mut Observer) {
        if let Route::Ring(block) = route {
            self.neighbours.commit(block, corrupted, stores);
            observer.counters.add(Counter::RingSentPackets, 1);
        } else if let Some(trains) = &mut self.trains {
            trains.commit(corrupted);
            observer.counters.add(Counter::UdpSentPackets, 1);
        }
    }

    /// Copies a finished packet to wherever it goes. Where there is no room, it is lost.
    pub fn send(&mut self, route: Route, to: &Destination, packet: &[u8], corrupted: bool, observer: &mut Observer) {
        match route {
            Route::Nowhere(why) => {
                observer.counters.add(Counter::Unreachable, 1);
                if let (Unreachable::NoRing, Some(trouble)) = (why, &self.neighbours.trouble) {
                    observer.explainer.say(trouble);
                }
            }
            Route::Multicast => {
                for route in self.group_routes(to) {
                    self.send(route, to, packet, corrupted, observer);
                }
            }
            _ if self.make_room(route, to, packet.len(), true, observer).is_err() => {
                observer.counters.add(Counter::SendFailed, 1);
            }
            _ => {
                self.reserve(route, to, packet.len()).into_iter().for_each(|space| space.copy_from_slice(packet));
                self.commit(route, corrupted, Stores::Cached, observer);
            }
        }
    }

    /// Whether a gate is a ring whose reader has stopped reading.
    pub fn has_stalled(&mut self, gate: Gate) -> bool {
        matches!(gate, Gate::Ring(block) if self.neighbours.ring(block).is_none_or(|ring| ring.has_stalled()))
    }

    fn make_room_for_group(&mut self, to: &Destination, len: usize, observer: &mut Observer) -> Result<(), Gate> {
        for route in self.group_routes(to) {
            match self.make_room(route, to, len, false, observer) {
                Err(gate) if !self.has_stalled(gate) => return Err(gate),
                _ => {}
            }
        }
        Ok(())
    }

    /// A ring to each member on this host, and the network. Members that are reached by UDP get its looped copy.
    fn group_routes(&mut self, to: &Destination) -> Vec<Route> {
        let Envelope { source, destination: group, .. } = to.envelope;
        let members = self.members.entry(group).or_insert_with(|| {
            let _shield = crate::Uncancellable::begin();
            self.client.group_members(group).unwrap_or_default()
        });
        let mut routes: Vec<_> = members.iter().map(|&block| self.neighbours.route(block)).collect();
        routes.retain(|route| matches!(route, Route::Ring(_)));
        let leads_away = |trains: &Trains| trains.ifindex != LOOPBACK_IFINDEX || self.link == LinkChoice::Udp;
        if self.trains.as_ref().is_some_and(leads_away) && source.is_ipv4() == group.is_ipv4() {
            routes.push(Route::Udp);
        }
        routes
    }
}
