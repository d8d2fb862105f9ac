//! The messages and their fields. "Local" and "remote" are as the sender sees them.

use std::fmt;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::layout::{Field, messages};
use super::{MAD_LEN, Mad, NotCm, ServiceId, mad};
use crate::{Gid, PKey, Psn, QKey, Qpn};

/// One end's name for a connection. Zero stands for "not known yet".
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CommId(pub u32);

/// The message that a REJ or an MRA is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subject(pub u8);

impl Subject {
    pub const REQ: Subject = Subject(0);
    pub const REP: Subject = Subject(1);
    pub const OTHER: Subject = Subject(2);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RejectReason(pub u16);

impl RejectReason {
    pub const TIMEOUT: RejectReason = RejectReason(4);
    pub const INVALID_COMM_ID: RejectReason = RejectReason(6);
    pub const INVALID_SERVICE_ID: RejectReason = RejectReason(8);
    pub const INVALID_TRANSPORT: RejectReason = RejectReason(9);
    pub const STALE_CONNECTION: RejectReason = RejectReason(10);
    pub const INVALID_MTU: RejectReason = RejectReason(26);
    pub const CONSUMER: RejectReason = RejectReason(28);
    pub const VENDOR_OPTION: RejectReason = RejectReason(35);
}

impl fmt::Display for RejectReason {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match *self {
            Self::TIMEOUT => "the sender gave up waiting",
            Self::INVALID_COMM_ID => "no such connection",
            Self::INVALID_SERVICE_ID => "nothing listens on that port",
            Self::INVALID_TRANSPORT => "unsupported QP type",
            Self::STALE_CONNECTION => "stale connection",
            Self::INVALID_MTU => "unusable path MTU",
            Self::CONSUMER => "refused by the program",
            Self::VENDOR_OPTION => "unsupported vendor option",
            Self(other) => return write!(f, "reason {other}"),
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SidrStatus(pub u8);

impl SidrStatus {
    pub const VALID: SidrStatus = SidrStatus(0);
    /// Nothing listens.
    pub const UNSUPPORTED: SidrStatus = SidrStatus(1);
    pub const REJECTED: SidrStatus = SidrStatus(2);
}

messages! {
    /// Asks for a connection. Timeouts are exponents: 4.096 microseconds times two to that power.
    Req = 0x0010 {
        /// Enhanced connection establishment: options that only NICs of the named vendor understand.
        ece_options: u32 = (20, 0, 32),
        local_id: CommId = (24, 0, 32),
        ece_vendor: u32 = (29, 0, 24),
        service: ServiceId = (32, 0, 64),
        guid: u64 = (40, 0, 64),
        qkey: QKey = (52, 0, 32),
        qpn: Qpn = (56, 0, 24),
        responder_resources: u8 = (59, 0, 8),
        initiator_depth: u8 = (63, 0, 8),
        /// How long the receiver may take to answer.
        remote_response_timeout: u8 = (67, 0, 5),
        transport: u8 = (67, 5, 2),
        flow_control: bool = (67, 7, 1),
        /// The first PSN that the sender expects to *receive*.
        starting_psn: Psn = (68, 0, 24),
        /// How long the sender may take to answer the REP.
        local_response_timeout: u8 = (71, 0, 5),
        retry_count: u8 = (71, 5, 3),
        pkey: PKey = (72, 0, 16),
        /// A [`crate::Mtu`] code, unchecked.
        path_mtu: u8 = (74, 0, 4),
        /// For the receiver's QP.
        rnr_retry_count: u8 = (74, 5, 3),
        max_cm_retries: u8 = (75, 0, 4),
        srq: bool = (75, 4, 1),
        local_lid: u16 = (76, 0, 16),
        remote_lid: u16 = (78, 0, 16),
        local_gid: Gid = (80, 0, 128),
        remote_gid: Gid = (96, 0, 128),
        flow_label: u32 = (112, 0, 20),
        packet_rate: u8 = (115, 2, 6),
        traffic_class: u8 = (116, 0, 8),
        hop_limit: u8 = (117, 0, 8),
        service_level: u8 = (118, 0, 4),
        subnet_local: bool = (118, 4, 1),
        ack_timeout: u8 = (119, 0, 5),
        private_data: [u8; 92] = (164, 0, 92 * 8),
    }

    /// Asks the peer to wait longer for the answer to its REQ or REP.
    Mra = 0x0011 {
        local_id: CommId = (24, 0, 32),
        remote_id: CommId = (28, 0, 32),
        subject: Subject = (32, 0, 2),
        service_timeout: u8 = (33, 0, 5),
        private_data: [u8; 222] = (34, 0, 222 * 8),
    }

    /// Refuses or abandons a connection.
    Rej = 0x0012 {
        local_id: CommId = (24, 0, 32),
        remote_id: CommId = (28, 0, 32),
        subject: Subject = (32, 0, 2),
        info_len: u8 = (33, 0, 7),
        reason: RejectReason = (34, 0, 16),
        info: [u8; 72] = (36, 0, 72 * 8),
        private_data: [u8; 148] = (108, 0, 148 * 8),
    }

    /// Accepts a [`Req`].
    Rep = 0x0013 {
        ece_options: u32 = (20, 0, 32),
        local_id: CommId = (24, 0, 32),
        remote_id: CommId = (28, 0, 32),
        qkey: QKey = (32, 0, 32),
        qpn: Qpn = (36, 0, 24),
        ece_vendor_high: u8 = (39, 0, 8),
        ece_vendor_middle: u8 = (43, 0, 8),
        /// The first PSN that the sender expects to *receive*.
        starting_psn: Psn = (44, 0, 24),
        ece_vendor_low: u8 = (47, 0, 8),
        responder_resources: u8 = (48, 0, 8),
        initiator_depth: u8 = (49, 0, 8),
        target_ack_delay: u8 = (50, 0, 5),
        failover: u8 = (50, 5, 2),
        flow_control: bool = (50, 7, 1),
        /// For the receiver's QP.
        rnr_retry_count: u8 = (51, 0, 3),
        srq: bool = (51, 3, 1),
        guid: u64 = (52, 0, 64),
        private_data: [u8; 196] = (60, 0, 196 * 8),
    }

    /// "Ready to use": confirms a [`Rep`].
    Rtu = 0x0014 {
        local_id: CommId = (24, 0, 32),
        remote_id: CommId = (28, 0, 32),
        private_data: [u8; 224] = (32, 0, 224 * 8),
    }

    /// Asks to disconnect.
    Dreq = 0x0015 {
        local_id: CommId = (24, 0, 32),
        remote_id: CommId = (28, 0, 32),
        remote_qpn: Qpn = (32, 0, 24),
        private_data: [u8; 220] = (36, 0, 220 * 8),
    }

    /// Confirms a [`Dreq`].
    Drep = 0x0016 {
        local_id: CommId = (24, 0, 32),
        remote_id: CommId = (28, 0, 32),
        private_data: [u8; 224] = (32, 0, 224 * 8),
    }

    /// Service ID resolution: asks which datagram QP serves a port.
    SidrReq = 0x0017 {
        request_id: CommId = (24, 0, 32),
        pkey: PKey = (28, 0, 16),
        service: ServiceId = (32, 0, 64),
        private_data: [u8; 216] = (40, 0, 216 * 8),
    }

    /// Answers a [`SidrReq`].
    SidrRep = 0x0018 {
        request_id: CommId = (24, 0, 32),
        status: SidrStatus = (28, 0, 8),
        qpn: Qpn = (32, 0, 24),
        service: ServiceId = (36, 0, 64),
        qkey: QKey = (44, 0, 32),
        private_data: [u8; 136] = (120, 0, 136 * 8),
    }
}

impl Req {
    /// Values of `transport`.
    pub const RC: u8 = 0;
    pub const UC: u8 = 1;
    /// RoCE has no LIDs, so both fields hold this.
    pub const PERMISSIVE_LID: u16 = 0xffff;
}

impl Rep {
    /// The vendor ID, which is spread over three bytes that used to be reserved.
    pub fn ece_vendor(&self) -> u32 {
        u32::from_be_bytes([0, self.ece_vendor_high, self.ece_vendor_middle, self.ece_vendor_low])
    }

    pub fn set_ece_vendor(&mut self, vendor: u32) {
        [_, self.ece_vendor_high, self.ece_vendor_middle, self.ece_vendor_low] = vendor.to_be_bytes();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_message_survives_a_round_trip() {
        let mut rng = fastrand::Rng::with_seed(1);
        for attribute in (0x10..=0x18).cycle().take(2000) {
            let mut bytes = mad::blank(attribute, rng.u64(..));
            rng.fill(&mut bytes[20..]);
            let message = Message::parse(&bytes).unwrap();
            let written = message.to_bytes();
            assert_eq!(Message::parse(&written), Ok(message));
            assert!(written.iter().zip(bytes).all(|(ours, theirs)| ours & !theirs == 0), "only reserved bits change");
        }
    }

    #[test]
    fn a_value_too_wide_for_its_field_spares_its_neighbours() {
        let written = Message::from(Req { retry_count: 0xff, flow_label: u32::MAX, ..Req::default() }).to_bytes();
        let expected = Req { retry_count: 7, flow_label: 0xf_ffff, ..Req::default() };
        assert_eq!(Message::parse(&written), Ok(expected.into()));
    }
}
