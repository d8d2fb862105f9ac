//! Which packets `--fault` hits.
//!
//! A packet's fate is a hash of the seed, of which QP this is in order of creation, of the packet's place in that
//! QP's traffic, and of how often that packet has been hit before. QPNs, starting PSNs and timing play no part.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use softverbs_wire::{Bth, Opcode, Service};

use super::taps::Stream;
use crate::settings::FaultRates;

/// Far more than are ever waiting to be sent again.
const HITS_REMEMBERED: usize = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Lose,
    Reorder,
    Duplicate,
    Corrupt,
}

pub struct Faults {
    shares: [(Fault, f64); 4],
    seed: u64,
    hits: FxHashMap<u64, u64>,
    oldest_first: VecDeque<u64>,
}

/// The finaliser of SplitMix64. It is written out because a seed must mean the same in every release.
fn mix(state: u64, input: u64) -> u64 {
    let x = (state ^ input).wrapping_add(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}

impl Faults {
    pub fn new(rates: FaultRates, seed: u64) -> Faults {
        let FaultRates { loss, reorder, duplicate, corrupt, .. } = rates;
        let shares =
            [(Fault::Lose, loss), (Fault::Reorder, reorder), (Fault::Duplicate, duplicate), (Fault::Corrupt, corrupt)];
        Faults { shares, seed, hits: FxHashMap::default(), oldest_first: VecDeque::new() }
    }

    pub fn judge(&mut self, stream: Stream, is_sent: bool, bth: &Bth) -> Option<Fault> {
        let is_response = bth.opcode.operation().is_response();
        let place = match stream.service {
            // Its senders count their PSNs from wherever they like.
            Service::Ud if !is_sent => stream.received_packets,
            _ if bth.opcode == Opcode::CONGESTION_NOTICE => 0,
            _ if is_sent != is_response => bth.psn.since(stream.first_psns.0).into(),
            _ => bth.psn.since(stream.first_psns.1).into(),
        };
        let packet =
            [stream.ordinal, is_sent.into(), is_response.into(), place].into_iter().fold(mix(0, self.seed), mix);
        let earlier_hits = self.hits.get(&packet).copied().unwrap_or(0);
        let mut draw = (mix(packet, earlier_hits) >> 11) as f64 / (1u64 << 53) as f64;
        let (fault, _) = *self.shares.iter().find(|(_, share)| {
            draw -= share;
            draw < 0.0
        })?;

        tracing::debug!(target: "faults", qp = stream.ordinal, sent = is_sent, response = is_response, place, earlier_hits, ?fault);
        if self.hits.insert(packet, earlier_hits + 1).is_none() {
            self.oldest_first.push_back(packet);
        }
        if self.oldest_first.len() > HITS_REMEMBERED {
            self.oldest_first.pop_front().and_then(|oldest| self.hits.remove(&oldest));
        }
        Some(fault)
    }
}
