//! Same-host connections of which only one end has come back from a dead service.
//!
//! The other end may have ended with no service there to say so, and then nothing else would ever tell this one.

use std::collections::HashSet;

use softverbs_transport::cm::{Connection, Link, Manager, Role, Route, State};
use softverbs_wire::cm::{Dreq, Message};

use crate::Block;

struct Resumed {
    route: Route,
    peer: Block,
    /// What the other end would send to disconnect.
    dreq: Dreq,
}

#[derive(Default)]
pub(super) struct Resumptions {
    /// The processes that have rejoined, but may have more connections to bring.
    pub restoring: HashSet<Block>,
    unmatched: Vec<Resumed>,
}

impl Resumptions {
    pub fn note(&mut self, connection: &Connection) {
        // In any other state a message is being repeated, or will be, and its fate settles the matter.
        let is_silent = matches!(connection.state, State::RepReceived | State::Established);
        let (true, Link::Host { .. }, Some(req), Some(rep)) =
            (is_silent, connection.route.link, connection.request(), connection.reply)
        else {
            return;
        };
        let (own_qpn, peers_qpn, peers_id) = match connection.role {
            Role::Active => (req.qpn, rep.qpn, rep.local_id),
            Role::Passive => (rep.qpn, req.qpn, req.local_id),
        };
        let dreq = Dreq { local_id: peers_id, remote_id: connection.id, remote_qpn: own_qpn, ..Dreq::default() };
        self.unmatched.push(Resumed { route: connection.route, peer: Block::of(peers_qpn), dreq });
    }

    pub fn is_settled(&self) -> bool {
        self.unmatched.is_empty()
    }

    /// Returns a DREQ, with the route that it arrives by, for each connection whose other end will never come.
    pub fn review(&mut self, manager: &Manager<Block>, is_absent: impl Fn(Block) -> bool) -> Vec<(Route, Message)> {
        let mut farewells = Vec::new();
        self.unmatched.retain(|&Resumed { route, peer, dreq }| {
            let state = |route, dreq: Dreq| manager.addressed(route, &dreq.into()).map(|found| found.state);
            let mirrored = Dreq { local_id: dreq.remote_id, remote_id: dreq.local_id, ..dreq };
            match (state(route, dreq), state(route.reversed(), mirrored)) {
                (Some(State::RepReceived), None | Some(State::Closed)) => true,
                (Some(State::Established), None) if self.restoring.contains(&peer) || is_absent(peer) => true,
                (Some(State::Established), None | Some(State::Closed)) => {
                    farewells.push((route, dreq.into()));
                    false
                }
                _ => false,
            }
        });
        farewells
    }
}
