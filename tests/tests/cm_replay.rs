//! Our connection manager against a scripted peer, which mostly replays what rxe and real NICs sent.

use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use softverbs_tests::{CProgram, Host, Layout, Running, Signal, Testbed, optional_input, repository};
use softverbs_wire::cm::{
    self, CARRIER_LEN, CommId, Drep, Dreq, IpHeader, Mad, Message, Mra, RejectReason, Rep, Req, Rtu, Subject,
};
use softverbs_wire::{Envelope, Gid, Packet, Psn, Qpn, UDP_PORT, icrc};

fn rxe_captures() -> PathBuf {
    repository().join("wire/tests/data/rxe")
}

/// The MADs of each capture that has any: rxe's, and real NICs' where they are at hand.
fn captures() -> Vec<(PathBuf, Vec<Mad>)> {
    let nics = optional_input("SOFTVERBS_CAPTURES", "real NICs' CM messages").map(|folder| folder.join("nic"));
    let files = [rxe_captures()].into_iter().chain(nics).flat_map(|folder| fs::read_dir(folder).unwrap());
    let files = files.map(|entry| entry.unwrap().path()).map(|file| (mads(&file), file));
    files.filter(|(mads, _)| !mads.is_empty()).map(|(mads, file)| (file, mads)).collect()
}

/// QP1's number and keys make its packets easy to find, whatever frames them.
fn mads(capture: &Path) -> Vec<Mad> {
    let bytes = fs::read(capture).unwrap();
    bytes.windows(CARRIER_LEN).filter_map(|bytes| cm::carried(&Packet::parse(bytes).ok()?).ok().copied()).collect()
}

/// The first message of a kind.
macro_rules! first {
    ($kind:ident in $mads:expr) => {
        $mads.iter().find_map(|mad| match Message::parse(mad) {
            Ok(Message::$kind(message)) => Some(message),
            _ => None,
        })
    };
}

/// The next message of a kind that the peer receives. Repeats of others may come first on a slow machine.
macro_rules! next {
    ($kind:ident at $peer:expr) => {
        loop {
            if let Some(message) = first!($kind in [$peer.receive()]) {
                break message;
            }
        }
    };
}

fn gid(host: &Host) -> Gid {
    host.address().parse::<IpAddr>().unwrap().into()
}

/// QP1 of a host that has no softverbs.
struct Peer {
    pipe: Running,
    envelope: Envelope,
    received: usize,
}

impl Peer {
    /// It plays the testbed's client, facing its server.
    fn new() -> (Testbed, Peer) {
        let bed = Testbed::new(Layout::Veth);
        bed.server.compile(&CProgram::new("tests/c/cm"));
        let script = bed.client.install(repository().join("tests/python/udp_pipe.py"));
        let mut pipe = bed.client.plain("").arg(script).args([bed.client.address(), bed.server.address()]).spawn();
        pipe.await_output("ready");
        let (source, destination) = (gid(&bed.client), gid(&bed.server));
        let envelope = Envelope { source, destination, source_port: UDP_PORT, ..Envelope::default() };
        (bed, Peer { pipe, envelope, received: 0 })
    }

    fn send(&mut self, message: impl Into<Message>) {
        self.send_datagram(&self.datagram(&message.into().to_bytes()));
    }

    fn datagram(&self, mad: &Mad) -> Vec<u8> {
        let mut datagram = [&cm::carrier(mad, Psn::new(0))[..], &[0; icrc::LEN]].concat();
        icrc::seal(&self.envelope, 0, &mut datagram);
        datagram
    }

    fn send_datagram(&mut self, datagram: &[u8]) {
        self.pipe.write(&datagram.iter().map(|byte| format!("{byte:02x}")).chain(["\n".into()]).collect::<String>());
    }

    fn receive(&mut self) -> Mad {
        let line =
            |pipe: &Running| pipe.output().lines().filter(|&line| line != "ready").nth(self.received).map(String::from);
        self.pipe.await_until("a packet", |pipe| line(pipe).is_some());
        let line = line(&self.pipe).unwrap();
        self.received += 1;
        let (port, hex) = line.split_once(' ').unwrap();
        let bytes: Vec<_> =
            (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect();
        let Envelope { source: destination, destination: source, .. } = self.envelope;
        let envelope = Envelope { source, destination, source_port: port.parse().unwrap(), ..self.envelope };
        *cm::carried(&Packet::parse(icrc::verify(&envelope, 0, &bytes).unwrap().0).unwrap()).unwrap()
    }

    /// A captured request, moved to the testbed's addresses.
    fn readdressed(&self, mut req: Req) -> Req {
        let Envelope { source, destination, .. } = self.envelope;
        let header = IpHeader { source, destination, ..IpHeader::parse(&req.private_data).unwrap() };
        req.private_data[..IpHeader::LEN].copy_from_slice(&header.to_bytes());
        Req { local_gid: source, remote_gid: destination, ..req }
    }

    fn rping_request(&self) -> Req {
        self.readdressed(first!(Req in mads(&rxe_captures().join("cm-rping.pcap"))).unwrap())
    }
}

fn serve(host: &Host, port: u16) -> Running {
    let mut server = host.run(&format!("cm serve 0.0.0.0 {port}")).spawn();
    server.await_cm_listener();
    server
}

#[test]
fn captured_messages_parse_and_encode_back_to_the_same_bytes() {
    let captures = captures();
    assert!(captures.len() >= 5);
    for (file, mads) in captures {
        for mad in mads {
            let message = Message::parse(&mad).unwrap();
            assert_eq!(message.to_bytes(), mad, "{}: {message:?}", file.display());
            if let Message::Req(req) = message {
                let header = IpHeader::parse(&req.private_data).unwrap();
                assert_eq!((header.source, header.destination), (req.local_gid, req.remote_gid));
                assert_eq!(header.to_bytes(), req.private_data[..IpHeader::LEN]);
            }
        }
    }
}

#[test]
fn captured_clients_get_the_answers_that_their_own_servers_gave() {
    let (bed, mut peer) = Peer::new();
    for (file, mads) in captures() {
        println!("{}", file.display());
        let Some(req) = first!(Req in mads).map(|req| peer.readdressed(req)) else { continue };
        if let Some(rej) = first!(Rej in mads) {
            let _on_another_port = serve(&bed.server, 9);
            peer.send(req);
            assert_eq!(next!(Rej at peer), rej);
            continue;
        }
        let mut server = serve(&bed.server, req.service.port());
        peer.send(req);
        let rep = next!(Rep at peer);
        // We know no vendor's options, and an answer without any keeps a NIC to standard go-back-N.
        assert_eq!((rep.transaction, rep.remote_id, rep.ece_options), (req.transaction, req.local_id, 0));
        assert_eq!((rep.responder_resources, rep.initiator_depth), (req.initiator_depth, req.responder_resources));
        if let Some(real) = first!(Rep in mads) {
            assert_eq!((rep.transaction, rep.remote_id, rep.qkey), (real.transaction, real.remote_id, real.qkey));
            assert_eq!((rep.failover, rep.ece_vendor()), (real.failover, real.ece_vendor()));
        }

        let rtu = first!(Rtu in mads).unwrap();
        peer.send(Rtu { remote_id: rep.local_id, ..rtu });
        server.await_output("ESTABLISHED 0");
        let port = IpHeader::parse(&req.private_data).unwrap().source_port;
        let [own, theirs, sends, receives] =
            [rep.qpn.get(), req.qpn.get(), req.starting_psn.get(), rep.starting_psn.get()];
        let Req { path_mtu, responder_resources, initiator_depth, retry_count, rnr_retry_count, ack_timeout, .. } = req;
        server.await_output(&format!(
            "from {} port {port}\nqp {own} to {theirs} sends {sends} receives {receives} mtu {path_mtu} reads \
             {responder_resources} serves {initiator_depth} retries {retry_count}/{rnr_retry_count} timeout {ack_timeout}\n",
            bed.client.address()
        ));

        match first!(Dreq in mads).zip(first!(Drep in mads)) {
            Some((dreq, drep)) if dreq.local_id == req.local_id => {
                peer.send(Dreq { remote_id: rep.local_id, remote_qpn: rep.qpn, ..dreq });
                assert_eq!(next!(Drep at peer), Drep { local_id: rep.local_id, ..drep });
                server.succeed();
            }
            real => {
                server.succeed();
                let ours = next!(Dreq at peer);
                let Dreq { transaction, local_id, remote_id, .. } = ours;
                assert_eq!((local_id, remote_id, ours.remote_qpn), (rep.local_id, req.local_id, req.qpn));
                assert!(real.is_none_or(|(dreq, _)| ours == Dreq { transaction, local_id, ..dreq }));
                peer.send(Drep { transaction, local_id: remote_id, remote_id: local_id, ..Drep::default() });
            }
        }
    }
}

#[test]
fn captured_servers_get_the_messages_that_their_own_clients_sent() {
    let (bed, mut peer) = Peer::new();
    for (file, mads) in captures() {
        println!("{}", file.display());
        let (Some(real), Some(rep), Some(rtu)) = (first!(Req in mads), first!(Rep in mads), first!(Rtu in mads)) else {
            continue;
        };
        let mut client = bed.server.run(&format!("cm dial {} {}", bed.client.address(), real.service.port())).spawn();
        let req = next!(Req at peer);
        let fixed = |req: Req| {
            let Req { service, qkey, transport, pkey, local_lid, remote_lid, hop_limit, max_cm_retries, .. } = req;
            (service, qkey, transport, pkey, local_lid, remote_lid, hop_limit, max_cm_retries, req.subnet_local)
        };
        assert_eq!(fixed(req), fixed(real));
        let header = IpHeader::parse(&req.private_data).unwrap();
        assert_eq!([req.local_gid, req.remote_gid], [gid(&bed.server), gid(&bed.client)]);
        assert_eq!([req.local_gid, req.remote_gid], [header.source, header.destination]);

        let (transaction, local_id) = (req.transaction, req.local_id);
        peer.send(Rep { transaction, remote_id: local_id, ..rep });
        assert_eq!(next!(Rtu at peer), Rtu { transaction, local_id, ..rtu });
        let [own, theirs, sends, receives] =
            [req.qpn.get(), rep.qpn.get(), rep.starting_psn.get(), req.starting_psn.get()];
        client.await_output(&format!(
            "qp {own} to {theirs} sends {sends} receives {receives} mtu 5 reads {} serves {} retries 7/{}",
            rep.responder_resources, rep.initiator_depth, rep.rnr_retry_count
        ));

        client.write("disconnect\n");
        let dreq = next!(Dreq at peer);
        assert_eq!((dreq.local_id, dreq.remote_id, dreq.remote_qpn), (local_id, rep.local_id, rep.qpn));
        peer.send(Drep {
            transaction: dreq.transaction,
            local_id: rep.local_id,
            remote_id: local_id,
            ..Drep::default()
        });
        assert!(client.succeed().stdout.ends_with("DISCONNECTED 0\n"));
    }
}

#[test]
fn a_stopped_server_asks_for_time_and_accepts_once() {
    let (bed, mut peer) = Peer::new();
    let req = peer.rping_request();
    let mut server = serve(&bed.server, req.service.port());
    server.stop();
    peer.send(req);
    peer.send(req);
    let mra @ Mra { subject: Subject::REQ, service_timeout: 24, .. } = next!(Mra at peer) else {
        panic!("a wrong MRA")
    };
    server.signal(Signal::CONT);
    assert_eq!((mra.remote_id, mra.local_id), (req.local_id, next!(Rep at peer).local_id));
    assert_eq!(server.succeed().stdout.matches("CONNECT_REQUEST").count(), 1);
}

#[test]
fn junk_is_dropped_and_unknown_questions_are_refused() {
    let (bed, mut peer) = Peer::new();
    let req = peer.rping_request();
    let server = serve(&bed.server, req.service.port());
    let request = Message::from(req).to_bytes();
    let mut corrupt = peer.datagram(&request);
    corrupt[100] ^= 1;
    let (mut alternate_path, mut class_port_info) = (request, request);
    alternate_path[17] = 0x19;
    (class_port_info[3], class_port_info[17]) = (0x01, 0x01);
    for datagram in [&corrupt, &corrupt[..30], &peer.datagram(&alternate_path), &peer.datagram(&class_port_info)] {
        peer.send_datagram(datagram);
    }
    assert_eq!(Some(peer.receive()), cm::refusal(&class_port_info));

    peer.send(Req { private_data: [0xff; 92], ..req });
    assert_eq!(next!(Rej at peer).reason, RejectReason::CONSUMER, "it has no IP header");
    assert_eq!(server.succeed().stdout, "");
}

#[test]
fn a_flood_of_requests_does_not_starve_this_host() {
    let (bed, mut peer) = Peer::new();
    let req = peer.rping_request();
    let (mut stalled, _server) = (serve(&bed.server, req.service.port()), serve(&bed.server, 9));
    let mut established = bed.server.run("cm dial 127.0.0.1 9").spawn();
    established.await_output("ESTABLISHED");
    stalled.stop();
    for number in 1..=6000 {
        peer.send(Req { local_id: CommId(number), qpn: Qpn::new(number), ..req });
    }
    established.write("ping\n");
    established.await_output("pong 1");
    assert!(bed.server.run("cm dial 127.0.0.1 9").succeed().stdout.starts_with("ESTABLISHED"));
}
