//! Hand-built packets, for a sender that has no softverbs.

use std::fs;
use std::net::IpAddr;

use softverbs_tests::{Host, Program, repository};
use softverbs_wire::cm::{self, CommId, IpHeader, Message, PortSpace, Req, ServiceId};
use softverbs_wire::{Envelope, Gid, Header, Mtu, PKey, Packet, Psn, Qpn, icrc};

/// The one that tests/python/send_file.py uses.
const SOURCE_PORT: u16 = 4790;

/// Datagrams from one address to another.
pub struct Batch {
    envelope: Envelope,
    lines: String,
}

impl Batch {
    pub fn new(source: &str, destination: &str) -> Batch {
        let [source, destination] = [source, destination].map(|ip| Gid::from(ip.parse::<IpAddr>().unwrap()));
        Batch {
            envelope: Envelope { source, destination, source_port: SOURCE_PORT, ..Envelope::default() },
            lines: String::new(),
        }
    }

    pub fn add_raw(&mut self, datagram: &[u8]) {
        let digit = |value: u8| char::from_digit(value.into(), 16).unwrap();
        self.lines.extend(datagram.iter().flat_map(|byte| [digit(byte >> 4), digit(byte & 15)]).chain(['\n']));
    }

    /// Gives `packet` a valid ICRC.
    pub fn add_sealed(&mut self, packet: &[u8]) {
        let mut datagram = [packet, &[0; icrc::LEN]].concat();
        icrc::seal(&self.envelope, 0, &mut datagram);
        self.add_raw(&datagram);
    }

    pub fn add_packet(&mut self, header: Header, payload: &[u8]) {
        let packet = Packet { header, payload };
        let mut bytes = vec![0; packet.wire_len()];
        packet.emit(&mut bytes);
        self.add_sealed(&bytes);
    }

    pub fn add_message(&mut self, message: impl Into<Message>) {
        self.add_sealed(&cm::carrier(&message.into().to_bytes(), Psn::default()));
    }

    /// A request that a listener accepts, and then waits on for minutes. It seems to come from port `number`.
    pub fn add_request(&mut self, port: u16, number: u16) {
        let Envelope { source, destination, .. } = self.envelope;
        let mut req = Req {
            local_id: CommId(u32::from(port) << 16 | u32::from(number)),
            qpn: Qpn::new(u32::from(number) + 2),
            guid: port.into(),
            service: ServiceId::new(PortSpace::Tcp, port),
            pkey: PKey::DEFAULT,
            transport: Req::RC,
            path_mtu: Mtu::Bytes1024.code(),
            local_gid: source,
            remote_gid: destination,
            local_response_timeout: 21,
            max_cm_retries: 15,
            ..Req::default()
        };
        req.private_data[..IpHeader::LEN]
            .copy_from_slice(&IpHeader { source, source_port: number, destination }.to_bytes());
        self.add_message(req);
    }

    /// The program that sends them all from `host`, `rounds` times.
    pub fn sender(&self, host: &Host, rounds: u32) -> Program {
        let [source, destination] = [self.envelope.source, self.envelope.destination].map(|gid| gid.ip().to_string());
        let script = host.install(repository().join("tests/python/send_file.py"));
        let file = host.home().join(format!("{source}-{destination}.hex"));
        fs::write(&file, &self.lines).unwrap();
        host.plain("").arg(script).args([source, destination]).arg(host.install(file)).arg(rounds.to_string())
    }
}
