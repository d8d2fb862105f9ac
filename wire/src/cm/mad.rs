//! The header common to all management datagrams, and the packet that carries one.

use crate::{Deth, Header, Opcode, PKey, Packet, Psn, QKey, Qpn};

pub const MAD_LEN: usize = 256;
/// With the BTH and the DETH before it.
pub const CARRIER_LEN: usize = 20 + MAD_LEN;
pub type Mad = [u8; MAD_LEN];

const BASE_VERSION: u8 = 1;
const CLASS_CM: u8 = 0x07;
const CM_VERSION: u8 = 2;
/// Subnet management belongs on QP0, which RoCE does not have.
const SUBNET_CLASSES: [u8; 2] = [0x01, 0x81];
const METHOD_GET: u8 = 0x01;
const METHOD_SET: u8 = 0x02;
const METHOD_SEND: u8 = 0x03;
const METHOD_GET_RESPONSE: u8 = 0x81;
const STATUS_UNSUPPORTED: u16 = 0x000c;

/// Why a packet for QP1 is not a connection manager message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NotCm {
    #[error("it is not a datagram for QP1")]
    Carrier,
    #[error("its Q_Key {0} is not that of QP1")]
    QKey(QKey),
    #[error("its P_Key {:#06x} is not the default partition", .0.0)]
    PKey(PKey),
    #[error("it has {0} bytes, and a MAD has 256")]
    Length(usize),
    #[error("MAD version {0} is not 1")]
    BaseVersion(u8),
    #[error("nothing handles method {method:#04x} of class {class:#04x}, version {version}")]
    Method { class: u8, version: u8, method: u8 },
    #[error("CM attribute {0:#06x} is not used on RoCE")]
    Attribute(u16),
}

/// The packet that takes `mad` from one QP1 to another, without its ICRC.
pub fn carrier(mad: &Mad, psn: Psn) -> [u8; CARRIER_LEN] {
    let mut header = Header::new(Opcode::UD_SEND, Qpn::GSI, psn);
    header.deth = Deth { qkey: QKey::GSI, source: Qpn::GSI };
    let mut bytes = [0; CARRIER_LEN];
    Packet { header, payload: mad }.emit(&mut bytes);
    bytes
}

/// The MAD in a packet, if QP1 accepts the packet.
pub fn carried<'a>(packet: &Packet<'a>) -> Result<&'a Mad, NotCm> {
    let Header { bth, deth, .. } = packet.header;
    if bth.opcode != Opcode::UD_SEND || bth.destination != Qpn::GSI {
        return Err(NotCm::Carrier);
    }
    if deth.qkey != QKey::GSI {
        return Err(NotCm::QKey(deth.qkey));
    }
    if !bth.pkey.matches(PKey::DEFAULT) {
        return Err(NotCm::PKey(bth.pkey));
    }
    packet.payload.try_into().map_err(|_| NotCm::Length(packet.payload.len()))
}

/// The answer to a MAD that nothing handles. As on Linux, a Get or a Set comes back marked as unsupported, and
/// anything else gets no answer.
pub fn refusal(mad: &Mad) -> Option<Mad> {
    let [base_version, class, _, method, ..] = *mad;
    let asks = base_version == BASE_VERSION && matches!(method, METHOD_GET | METHOD_SET);
    (asks && !SUBNET_CLASSES.contains(&class)).then(|| {
        let mut answer = *mad;
        answer[3] = METHOD_GET_RESPONSE;
        answer[4..6].copy_from_slice(&STATUS_UNSUPPORTED.to_be_bytes());
        answer
    })
}

pub(super) fn cm_attribute(mad: &Mad) -> Result<u16, NotCm> {
    match *mad {
        [BASE_VERSION, CLASS_CM, CM_VERSION, METHOD_SEND, ..] => Ok(u16::from_be_bytes([mad[16], mad[17]])),
        [BASE_VERSION, class, version, method, ..] => Err(NotCm::Method { class, version, method }),
        [other, ..] => Err(NotCm::BaseVersion(other)),
    }
}

pub(super) fn transaction(mad: &Mad) -> u64 {
    u64::from_be_bytes(std::array::from_fn(|index| mad[8 + index]))
}

/// A CM message with nothing after its header.
pub(super) fn blank(attribute: u16, transaction: u64) -> Mad {
    let mut mad = [0; MAD_LEN];
    mad[..4].copy_from_slice(&[BASE_VERSION, CLASS_CM, CM_VERSION, METHOD_SEND]);
    mad[8..16].copy_from_slice(&transaction.to_be_bytes());
    mad[16..18].copy_from_slice(&attribute.to_be_bytes());
    mad
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cm::Message;

    fn with_header(header: [u8; 4]) -> Mad {
        let mut mad = blank(0x0001, 77);
        mad[..4].copy_from_slice(&header);
        mad
    }

    #[test]
    fn only_questions_are_refused_aloud() {
        let performance_get = with_header([1, 0x04, 1, METHOD_GET]);
        assert_eq!(Message::parse(&performance_get), Err(NotCm::Method { class: 4, version: 1, method: 1 }));
        let answer = refusal(&performance_get).unwrap();
        assert_eq!((&answer[..6], &answer[6..]), (&[1, 4, 1, 0x81, 0, 0x0c][..], &performance_get[6..]));
        assert_eq!(refusal(&answer), None, "two refusers must not answer each other for ever");
        for header in [[1, 0x07, 1, METHOD_SEND], [1, 0x01, 1, METHOD_GET], [2, 0x04, 1, METHOD_SET]] {
            assert!(Message::parse(&with_header(header)).is_err());
            assert_eq!(refusal(&with_header(header)), None);
        }
        assert_eq!(Message::parse(&blank(0x0019, 0)), Err(NotCm::Attribute(0x19)), "there are no alternate paths");
    }

    #[test]
    fn qp1_checks_keys_and_length() {
        let mad = blank(0x0010, 1);
        let changed = |change: fn(&mut Packet)| {
            let bytes = carrier(&mad, Psn::new(0));
            let mut packet = Packet::parse(&bytes).unwrap();
            change(&mut packet);
            carried(&packet).copied()
        };
        assert_eq!(changed(|_| ()), Ok(mad));
        assert_eq!(changed(|packet| packet.header.bth.destination = Qpn::new(2)), Err(NotCm::Carrier));
        assert_eq!(changed(|packet| packet.header.deth.qkey = QKey(1)), Err(NotCm::QKey(QKey(1))));
        assert_eq!(changed(|packet| packet.header.bth.pkey = PKey(0x8001)), Err(NotCm::PKey(PKey(0x8001))));
        assert_eq!(changed(|packet| packet.payload = &packet.payload[..24]), Err(NotCm::Length(24)));
    }
}
