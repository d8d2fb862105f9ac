//! Which QPs need attention, so that idle ones cost nothing.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use softverbs_transport::Time;
use softverbs_wire::{Mtu, Qpn};

use crate::link::{Gate, Route};
use crate::objects::QueuePair;

/// A QP's place in the schedule. The lists may name QPs that are gone.
#[derive(Debug, Default)]
pub struct Standing {
    pub is_ready: bool,
    pub is_gated: bool,
    pub is_timed: bool,
    /// What its packets in flight count for in a peer's window.
    pub charge: Option<(Gate, u32)>,
    /// The ring's position after its last request.
    pub ring_mark: u64,
    /// Where it last sent.
    pub route: Option<Route>,
    /// The program's pump count when a request last came for it, until it posts.
    pub asked_at: Option<u64>,
    /// Whether its program answered the last request within a few polls.
    pub answers_at_once: bool,
    /// Whether its last post was a WRITE, and no WRITE has come for it since.
    pub awaits_write: bool,
    /// Since when a datagram has been left in its link for want of a receive.
    pub starved_since: Option<Time>,
    /// Whether a drop has been explained since the last packet that it accepted.
    pub drop_is_explained: bool,
}

/// What our QPs have put into one peer's socket buffer, by the buffer's own reckoning.
#[derive(Debug, Default)]
pub struct Window {
    pub used: u32,
    /// The probes since the peer last acknowledged anything.
    pub probed: u32,
}

/// What a packet that arrives alone takes of a socket's buffer, at most: the kernel rounds it up to a power of two.
pub fn buffer_cost(mtu: Mtu) -> u32 {
    2 * mtu.bytes() + 512
}

#[derive(Debug, Default)]
pub struct Schedule {
    /// Those with something new to send or to account for.
    pub ready: VecDeque<Qpn>,
    pub gates: Vec<(Gate, VecDeque<Qpn>)>,
    pub windows: FxHashMap<Gate, Window>,
    /// Those whose ACK is held back, by their slot in the page that the host service shares.
    pub held_acks: Vec<Qpn>,
    /// Those with a timer to start or to fire.
    pub timed: Vec<Qpn>,
    /// Whether a timer is waiting to be started.
    pub is_touched: bool,
    pub last_tick: Time,
    pub deadline: Option<Time>,
    /// Whether there is work that no packet or timer will announce to the progress thread.
    pub wants_thread: bool,
}

impl Schedule {
    #[inline(always)]
    pub fn make_ready(&mut self, qp: &mut QueuePair) {
        if !std::mem::replace(&mut qp.standing.is_ready, true) {
            self.ready.push_back(qp.home.qpn);
        }
    }

    #[inline(always)]
    pub fn time(&mut self, qp: &mut QueuePair) {
        self.is_touched = true;
        if !std::mem::replace(&mut qp.standing.is_timed, true) {
            self.timed.push(qp.home.qpn);
        }
    }

    /// One that got nothing out at its turn keeps its place.
    pub fn wait_at(&mut self, gate: Gate, qp: &mut QueuePair, keeps_place: bool) {
        if std::mem::replace(&mut qp.standing.is_gated, true) {
            return;
        }
        let index = self.gates.iter().position(|(other, _)| *other == gate).unwrap_or_else(|| {
            self.gates.push((gate, VecDeque::new()));
            self.gates.len() - 1
        });
        let waiting = &mut self.gates[index].1;
        if keeps_place {
            waiting.push_front(qp.home.qpn)
        } else {
            waiting.push_back(qp.home.qpn)
        }
        self.wants_thread |= !matches!(gate, Gate::Window(..));
    }

    pub fn occupied_gates(&self) -> impl Iterator<Item = Gate> {
        self.gates.iter().filter(|(_, waiting)| !waiting.is_empty()).map(|(gate, _)| *gate)
    }

    /// Replaces what a QP is charged.
    #[inline]
    pub fn charge(&mut self, standing: &mut Standing, charge: Option<(Gate, u32)>) {
        if let Some((gate, old)) = std::mem::replace(&mut standing.charge, charge) {
            self.windows.entry(gate).and_modify(|window| {
                window.used -= old;
                if charge.is_none_or(|(_, new)| new < old) {
                    window.probed = 0;
                }
            });
        }
        if let Some((gate, new)) = charge {
            self.windows.entry(gate).or_default().used += new;
        }
    }
}
