//! What a REQ and its REP mean for one end's QP.

use softverbs_wire::{Psn, Qpn};

use super::{Connection, Role};

/// The values that one end gives its QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    pub remote_guid: u64,
    pub remote_qpn: Qpn,
    pub remote_srq: bool,
    pub remote_flow_control: bool,
    pub send_psn: Psn,
    /// How many reads and atomics the peer may have outstanding here.
    pub responder_resources: u8,
    /// How many this end may have outstanding there.
    pub initiator_depth: u8,
    pub retry_count: u8,
    pub rnr_retry_count: u8,
}

impl Connection {
    /// `None` until the peer has named its QP, and for a lookup.
    pub fn terms(&self) -> Option<Terms> {
        let req = self.request()?;
        Some(match (self.role, self.reply) {
            (Role::Active, None) => return None,
            (Role::Active, Some(rep)) => Terms {
                remote_guid: rep.guid,
                remote_qpn: rep.qpn,
                remote_srq: rep.srq,
                remote_flow_control: rep.flow_control,
                send_psn: rep.starting_psn,
                responder_resources: rep.initiator_depth,
                initiator_depth: rep.responder_resources,
                retry_count: req.retry_count,
                rnr_retry_count: rep.rnr_retry_count,
            },
            (Role::Passive, rep) => Terms {
                remote_guid: req.guid,
                remote_qpn: req.qpn,
                remote_srq: req.srq,
                remote_flow_control: req.flow_control,
                send_psn: req.starting_psn,
                responder_resources: rep.map_or(req.initiator_depth, |rep| rep.responder_resources),
                initiator_depth: rep.map_or(req.responder_resources, |rep| rep.initiator_depth),
                retry_count: req.retry_count,
                rnr_retry_count: req.rnr_retry_count,
            },
        })
    }
}
