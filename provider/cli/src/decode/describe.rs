//! A packet's headers in words.

use std::fmt::{self, Formatter};

use softverbs_wire::cm::{self, Message, SidrStatus};
use softverbs_wire::{Envelope, Header, Nak, Operation, PKey, Packet, Parts, Syndrome, icrc};

pub struct Description<'a> {
    pub envelope: &'a Envelope,
    /// From the BTH on.
    pub bytes: &'a [u8],
    /// Whether `bytes` runs through the ICRC. If not, only the headers are described.
    pub whole: bool,
}

impl fmt::Display for Description<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        if self.whole {
            match Packet::parse(&self.bytes[..self.bytes.len().saturating_sub(icrc::LEN)]) {
                Ok(packet) => write_packet(f, &packet)?,
                Err(reason) => write!(f, "malformed: {reason}")?,
            }
        } else {
            // Any length that fits the headers and the padding will do.
            let stand_in = [0; Header::MAX_LEN];
            match (0..=stand_in.len()).find_map(|len| Packet::parse_with_head(self.bytes, &stand_in[..len]).ok()) {
                Some(packet) => write_header(f, &packet.header)?,
                None => write!(f, "no readable header")?,
            }
        }
        if self.envelope.met_congestion() {
            write!(f, " congestion-experienced")?;
        }
        Ok(())
    }
}

fn write_packet(f: &mut Formatter, packet: &Packet) -> fmt::Result {
    write_header(f, &packet.header)?;
    match cm::carried(packet).and_then(Message::parse) {
        Ok(message) => write_cm(f, &message),
        Err(_) if packet.header.bth.opcode.parts().contains(Parts::PAYLOAD) => {
            write!(f, " payload={}", packet.payload.len())
        }
        Err(_) => Ok(()),
    }
}

fn write_header(f: &mut Formatter, header: &Header) -> fmt::Result {
    let Header { bth, deth, feth, reth, atomic, aeth, .. } = header;
    write!(f, "{} qp={} psn={}", bth.opcode, bth.destination, bth.psn)?;
    if bth.pkey != PKey::DEFAULT {
        write!(f, " pkey={:#06x}", bth.pkey.0)?;
    }
    for (set, name) in [(bth.solicited, "solicited"), (bth.ack_request, "ack-request")] {
        if set {
            write!(f, " {name}")?;
        }
    }
    for part in bth.opcode.parts() {
        match part {
            Parts::DETH => write!(f, " from={} qkey={}", deth.source, deth.qkey),
            Parts::FETH => write!(f, " selectivity={} placement={}", feth.selectivity, feth.placement),
            Parts::RETH => write!(f, " address={:#x} rkey={:#x} length={}", reth.address, reth.rkey, reth.len),
            Parts::ATOMIC_ETH => {
                write!(f, " address={:#x} rkey={:#x}", atomic.address, atomic.rkey)?;
                match bth.opcode.operation() {
                    Operation::FetchAdd => write!(f, " add={:#x}", atomic.swap_or_add),
                    _ => write!(f, " compare={:#x} swap={:#x}", atomic.compare, atomic.swap_or_add),
                }
            }
            Parts::AETH => {
                write!(f, " msn={}", aeth.msn.get())?;
                write_syndrome(f, aeth.syndrome)
            }
            Parts::ATOMIC_ACK_ETH => write!(f, " original={:#x}", header.original),
            Parts::IMMEDIATE => write!(f, " immediate={:#x}", header.immediate),
            Parts::IETH => write!(f, " invalidate={:#x}", header.invalidate_rkey),
            _ => Ok(()),
        }?;
    }
    Ok(())
}

fn write_syndrome(f: &mut Formatter, syndrome: Syndrome) -> fmt::Result {
    match syndrome {
        Syndrome::ACK => Ok(()),
        Syndrome::Ack { credits } => write!(f, " credit-code={credits}"),
        Syndrome::Rnr(timer) => write!(f, " RNR-NAK wait={}us", timer.duration().as_micros()),
        Syndrome::Nak(Nak::PsnSequence) => write!(f, " NAK=psn-sequence"),
        Syndrome::Nak(Nak::InvalidRequest) => write!(f, " NAK=invalid-request"),
        Syndrome::Nak(Nak::RemoteAccess) => write!(f, " NAK=remote-access"),
        Syndrome::Nak(Nak::RemoteOperation) => write!(f, " NAK=remote-operation"),
    }
}

fn write_cm(f: &mut Formatter, message: &Message) -> fmt::Result {
    match message {
        Message::Req(req) => write!(f, " CM REQ port={} qp={} psn={}", req.service.port(), req.qpn, req.starting_psn),
        Message::Mra(_) => write!(f, " CM MRA"),
        Message::Rej(rej) => write!(f, " CM REJ ({})", rej.reason),
        Message::Rep(rep) => write!(f, " CM REP qp={} psn={}", rep.qpn, rep.starting_psn),
        Message::Rtu(_) => write!(f, " CM RTU"),
        Message::Dreq(dreq) => write!(f, " CM DREQ qp={}", dreq.remote_qpn),
        Message::Drep(_) => write!(f, " CM DREP"),
        Message::SidrReq(req) => write!(f, " CM SIDR_REQ port={}", req.service.port()),
        Message::SidrRep(rep) if rep.status == SidrStatus::VALID => {
            write!(f, " CM SIDR_REP qp={} qkey={}", rep.qpn, rep.qkey)
        }
        Message::SidrRep(rep) => write!(f, " CM SIDR_REP status={}", rep.status.0),
    }
}
