//! QP states and attributes, and the rules for changing them.

use std::fmt;
use std::time::Duration;

use bitflags::bitflags;
use serde::{Deserialize, Serialize};
use softverbs_wire::{Envelope, Mtu, Psn, QKey, Qpn, Service};

use super::{Access, Refusal};

/// With the values of `ibv_qp_state`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum State {
    #[default]
    Reset,
    Init,
    /// Ready to receive.
    Rtr,
    /// Ready to send.
    Rts,
    /// Send queue drain: requests already begun finish, and no more begin.
    Sqd,
    /// Send queue error, on UC and UD: sends are flushed while receives go on.
    Sqe,
    Error,
}

impl State {
    pub fn from_code(code: u32) -> Option<State> {
        [Self::Reset, Self::Init, Self::Rtr, Self::Rts, Self::Sqd, Self::Sqe, Self::Error].get(code as usize).copied()
    }

    #[inline]
    pub fn receives(self) -> bool {
        matches!(self, Self::Rtr | Self::Rts | Self::Sqd | Self::Sqe)
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(["RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERROR"][*self as usize])
    }
}

bitflags! {
    /// With the values of `ibv_qp_attr_mask`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Mask: u32 {
        const STATE = 1 << 0;
        const CUR_STATE = 1 << 1;
        const EN_SQD_ASYNC_NOTIFY = 1 << 2;
        const ACCESS_FLAGS = 1 << 3;
        const PKEY_INDEX = 1 << 4;
        const PORT = 1 << 5;
        const QKEY = 1 << 6;
        const AV = 1 << 7;
        const PATH_MTU = 1 << 8;
        const TIMEOUT = 1 << 9;
        const RETRY_CNT = 1 << 10;
        const RNR_RETRY = 1 << 11;
        const RQ_PSN = 1 << 12;
        const MAX_QP_RD_ATOMIC = 1 << 13;
        const ALT_PATH = 1 << 14;
        const MIN_RNR_TIMER = 1 << 15;
        const SQ_PSN = 1 << 16;
        const MAX_DEST_RD_ATOMIC = 1 << 17;
        const PATH_MIG_STATE = 1 << 18;
        const CAP = 1 << 19;
        const DEST_QPN = 1 << 20;
        const RATE_LIMIT = 1 << 25;
    }
}

impl fmt::Display for Mask {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let known = self.iter_names().map(|(name, _)| format!("IBV_QP_{name}"));
        let unknown = Some(self.difference(Mask::all()).bits()).filter(|&bits| bits != 0);
        f.write_str(&known.chain(unknown.map(|bits| format!("{bits:#x}"))).collect::<Vec<_>>().join(" | "))
    }
}

/// The way to a peer, as `ibv_ah_attr` gives it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AddressVector {
    /// The device fills in its source from `gid_index`.
    pub envelope: Envelope,
    pub gid_index: u8,
    pub is_global: bool,
    pub port: u8,
    /// Only reported back.
    pub service_level: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attributes {
    pub state: State,
    /// What the caller believes the state to be.
    pub current_state: State,
    pub notify_when_drained: bool,
    pub access: Access,
    pub pkey_index: u16,
    pub port: u8,
    pub qkey: QKey,
    pub address: AddressVector,
    /// For UD this is the port's MTU.
    pub mtu: Mtu,
    pub timeout: u8,
    pub retry_count: u8,
    /// 7 is for ever.
    pub rnr_retry: u8,
    pub min_rnr_timer: u8,
    pub receive_psn: Psn,
    pub send_psn: Psn,
    pub max_rd_atomic: u8,
    pub max_dest_rd_atomic: u8,
    pub destination: Qpn,
}

impl Default for Attributes {
    fn default() -> Self {
        Attributes {
            state: State::Reset,
            current_state: State::Reset,
            notify_when_drained: false,
            access: Access::empty(),
            pkey_index: 0,
            port: 1,
            qkey: QKey(0),
            address: AddressVector::default(),
            mtu: Mtu::MAX,
            timeout: 0,
            retry_count: 0,
            rnr_retry: 0,
            min_rnr_timer: 0,
            receive_psn: Psn::default(),
            send_psn: Psn::default(),
            max_rd_atomic: 0,
            max_dest_rd_atomic: 0,
            destination: Qpn::default(),
        }
    }
}

/// The specification lets a device set a floor, and a peer that is a process can be off its CPU for many
/// milliseconds. This one is 67 ms. Probes repair a loss long before it.
const SHORTEST_TIMEOUT: u8 = 14;

impl Attributes {
    /// `None` is for ever.
    pub(super) fn ack_timeout(&self) -> Option<Duration> {
        (self.timeout != 0).then(|| Duration::from_nanos(4096 << self.timeout.max(SHORTEST_TIMEOUT)))
    }

    /// These attributes with the fields that `mask` names taken from `new`, if the rules allow that.
    pub(super) fn changed(&self, service: Service, mask: Mask, new: &Attributes) -> Result<Attributes, Refusal> {
        let from = self.state;
        let to = if mask.contains(Mask::STATE) { new.state } else { from };
        let (required, optional) = transition(service, from, to).ok_or(Refusal::Transition { from, to })?;
        let (missing, forbidden) = (required - mask, mask - required - optional - Mask::STATE);
        if !(missing | forbidden).is_empty() {
            return Err(Refusal::Mask { service, from, to, missing, forbidden });
        }
        if mask.contains(Mask::CUR_STATE) && new.current_state != from {
            return Err(Refusal::CurrentState { claimed: new.current_state, actual: from });
        }

        let mut result = Attributes { state: to, current_state: to, notify_when_drained: false, ..*self };
        macro_rules! take {
            ($($bit:ident => $field:ident),*) => { $(if mask.contains(Mask::$bit) { result.$field = new.$field; })* };
        }
        take!(
            EN_SQD_ASYNC_NOTIFY => notify_when_drained, ACCESS_FLAGS => access, PKEY_INDEX => pkey_index,
            PORT => port, QKEY => qkey, AV => address, PATH_MTU => mtu, TIMEOUT => timeout, RETRY_CNT => retry_count,
            RNR_RETRY => rnr_retry, MIN_RNR_TIMER => min_rnr_timer, RQ_PSN => receive_psn, SQ_PSN => send_psn,
            MAX_QP_RD_ATOMIC => max_rd_atomic, MAX_DEST_RD_ATOMIC => max_dest_rd_atomic, DEST_QPN => destination
        );
        for (field, value, most) in [
            ("pkey_index", result.pkey_index.into(), 0),
            ("timeout", result.timeout.into(), 31),
            ("retry_cnt", result.retry_count.into(), 7),
            ("rnr_retry", result.rnr_retry.into(), 7),
            ("min_rnr_timer", result.min_rnr_timer.into(), 31),
        ] {
            if value > most {
                return Err(Refusal::Value { field, value, most });
            }
        }
        Ok(result)
    }
}

/// The attributes that a transition requires and those that it also permits, or `None` if there is no such transition.
fn transition(service: Service, from: State, to: State) -> Option<(Mask, Mask)> {
    use State::*;
    let only = |applies: bool, mask: Mask| if applies { mask } else { Mask::empty() };
    let connected = |mask| only(service != Service::Ud, mask);
    let reliable = |mask| only(service == Service::Rc, mask);
    let none = Mask::empty();
    let admission = if service == Service::Ud { Mask::QKEY } else { Mask::ACCESS_FLAGS };
    let identity = Mask::PKEY_INDEX | Mask::PORT | admission;
    let alternate = connected(Mask::ALT_PATH | Mask::PATH_MIG_STATE);
    let responding = reliable(Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER);
    let requesting = reliable(Mask::TIMEOUT | Mask::RETRY_CNT | Mask::RNR_RETRY | Mask::MAX_QP_RD_ATOMIC);
    let while_running = Mask::CUR_STATE | admission | alternate | reliable(Mask::MIN_RNR_TIMER);
    Some(match (from, to) {
        (_, Reset) => (none, none),
        (Reset, Init) => (identity, none),
        (Reset, _) => return None,
        (_, Error) => (none, none),
        (Init, Init) => (none, identity),
        (Init, Rtr) => (
            connected(Mask::AV | Mask::PATH_MTU | Mask::DEST_QPN | Mask::RQ_PSN) | responding,
            Mask::PKEY_INDEX | admission | connected(Mask::ALT_PATH),
        ),
        (Rtr, Rts) => (Mask::SQ_PSN | requesting, while_running),
        (Rts | Sqd, Rts) => (none, while_running),
        (Rts, Sqd) => (none, Mask::EN_SQD_ASYNC_NOTIFY),
        (Sqd, Sqd) => {
            let path = Mask::PKEY_INDEX | connected(Mask::AV) | reliable(Mask::PORT) | alternate;
            (none, path | admission | responding | requesting)
        }
        (Sqe, Rts) => (none, Mask::CUR_STATE | admission),
        _ => return None,
    })
}
