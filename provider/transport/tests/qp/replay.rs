//! Other implementations' RC conversations, with softverbs standing in for each end in turn.

use std::collections::BTreeMap;
use std::path::Path;

use softverbs_transport::qp::*;
use softverbs_wire::*;

use crate::frames;
use crate::node::*;

/// The requests of one end, and the other's answers, each in PSN order: captures do not always keep it.
struct Conversation {
    name: String,
    requests: Vec<Vec<u8>>,
    answers: Vec<Vec<u8>>,
}

fn conversations(file: &Path) -> Vec<Conversation> {
    let mut by_requester = BTreeMap::<Gid, [Vec<Vec<u8>>; 2]>::new();
    for (envelope, ip_id, datagram) in frames::read(file) {
        let (bytes, _) = icrc::verify(&envelope, ip_id, &datagram).unwrap();
        let opcode = header(bytes).bth.opcode;
        if opcode.service() == Some(Service::Rc) {
            let is_answer = opcode.operation().is_response();
            let requester = if is_answer { envelope.destination } else { envelope.source };
            by_requester.entry(requester).or_default()[usize::from(is_answer)].push(bytes.to_vec());
        }
    }
    let conversation = |(requester, [mut requests, mut answers]): (Gid, [Vec<Vec<u8>>; 2])| {
        requests.sort_by_key(|packet| header(packet).bth.psn.get());
        answers.sort_by_key(|packet| header(packet).bth.psn.get());
        (!requests.is_empty()).then(|| Conversation {
            name: format!("{requester} in {}", file.display()),
            requests,
            answers,
        })
    };
    by_requester.into_iter().filter_map(conversation).collect()
}

fn header(bytes: &[u8]) -> Header {
    Packet::parse(bytes).unwrap().header
}

/// Less what the specification leaves to the sender: MigReq, reserved bits, asking for an ACK, and credits.
fn fixed_fields(bytes: &[u8]) -> Packet<'_> {
    let mut packet = Packet::parse(bytes).unwrap();
    let Header { bth, aeth, .. } = &mut packet.header;
    (bth.migrated, bth.congestion, bth.ack_request) = (true, 0, false);
    if matches!(aeth.syndrome, Syndrome::Ack { .. }) {
        aeth.syndrome = Syndrome::ACK;
    }
    packet
}

impl Conversation {
    /// A node that sends to the QP for which `sample` is.
    fn node(&self, sample: Option<&Vec<u8>>) -> Node {
        let psn = header(&self.requests[0]).bth.psn;
        let destination = sample.map_or(Qpn::new(1), |packet| header(packet).bth.destination);
        Node::new(
            Service::Rc,
            Attributes { mtu: Mtu::Bytes1024, send_psn: psn, receive_psn: psn, destination, ..attributes() },
        )
    }

    fn answers_to(&self, first: Psn, len: u32) -> impl Iterator<Item = Packet<'_>> {
        let answers = self.answers.iter().map(|bytes| fixed_fields(bytes));
        answers.filter(move |answer| answer.header.bth.psn.since(first) < Mtu::Bytes1024.packets(len))
    }

    /// The requests, message by message, with the data of each.
    fn messages(&self) -> impl Iterator<Item = (&[Vec<u8>], Vec<u8>)> {
        let messages = self.requests.split_inclusive(|packet| header(packet).bth.opcode.position().ends());
        messages
            .map(|packets| (packets, packets.iter().flat_map(|packet| fixed_fields(packet).payload).copied().collect()))
    }

    /// Our responder takes their requests, and answers as the real peer did. Returns how many answers were compared.
    fn respond(&self) -> usize {
        let mut node = self.node(self.answers.first());
        let mut compared = 0;
        for (packets, data) in self.messages() {
            let Header { bth, reth, atomic, .. } = header(&packets[0]);
            let theirs: Vec<_> = self.answers_to(bth.psn, reth.len.max(data.len() as u32)).collect();
            // Our memory takes the key, the address and the contents that the real peer's had.
            let device = &mut node.device;
            (device.key, device.base) = (reth.rkey | atomic.rkey, reth.address | atomic.address);
            let contents = theirs.iter().flat_map(|answer| match answer.header.bth.opcode {
                Opcode::ATOMIC_ACKNOWLEDGE => answer.header.original.to_ne_bytes().to_vec(),
                _ => answer.payload.to_vec(),
            });
            device.memory.iter_mut().zip(contents).for_each(|(byte, value)| *byte = value);
            if header(packets.last().unwrap()).bth.opcode.parts().contains(Parts::IMMEDIATE)
                || bth.opcode.operation() == Operation::Send
            {
                node.post_receive(0, &[Sge { address: 0, len: 8192, key: 0 }]);
            }

            let mut ours = Vec::new();
            for packet in packets {
                // A responder may acknowledge unasked. Where the real one did, ours is asked.
                let was_answered = theirs.iter().any(|answer| answer.header.bth.psn == header(packet).bth.psn);
                let mut packet = packet.clone();
                packet[8] |= u8::from(was_answered) << 7;
                assert_eq!(node.input(&packet), Ok(()), "{}", self.name);
                ours.extend(node.output());
            }
            assert_eq!(node.device.memory[..data.len()], data, "{}", self.name);
            let ours: Vec<_> = ours.iter().map(|bytes| fixed_fields(bytes)).collect();
            assert!(!ours.is_empty() || !header(packets.last().unwrap()).bth.ack_request, "{}", self.name);
            for answer in theirs {
                assert!(ours.contains(&answer), "{}: {:?} is not among {ours:?}", self.name, answer.header);
                compared += 1;
            }
        }
        compared
    }

    /// Our requester sends the same requests, and takes the real peer's answers.
    fn request(&self) {
        let mut node = self.node(self.requests.first());
        let mut answered = 0;
        for (packets, data) in self.messages() {
            let (Header { bth, reth, atomic, .. }, last) = (header(&packets[0]), header(packets.last().unwrap()));
            let immediate = last.bth.opcode.parts().contains(Parts::IMMEDIATE).then_some(last.immediate);
            let at = Remote { address: reth.address | atomic.address, rkey: reth.rkey | atomic.rkey };
            let AtomicEth { swap_or_add: swap, compare, .. } = atomic;
            let (work, len) = match bth.opcode.operation() {
                Operation::Send => (Work::Send(immediate.map_or(Trailer::None, Trailer::Immediate)), data.len()),
                Operation::Write => (Work::Write { to: at, immediate }, data.len()),
                Operation::Read => (Work::Read { from: at }, reth.len as usize),
                Operation::FetchAdd => (Work::Atomic { at, operation: Atomic::FetchAdd(swap) }, 8),
                _ => (Work::Atomic { at, operation: Atomic::CompareSwap { compare, swap } }, 8),
            };
            node.device.memory[..data.len()].copy_from_slice(&data);
            let flags =
                if last.bth.solicited { SendFlags::SIGNALED | SendFlags::SOLICITED } else { SendFlags::SIGNALED };
            node.post_with(work, flags, &[sge(0, len)], QKEY).unwrap();
            let ours = node.output();
            let (ours, theirs) =
                (ours.iter().map(|bytes| fixed_fields(bytes)), packets.iter().map(|bytes| fixed_fields(bytes)));
            assert_eq!(ours.collect::<Vec<_>>(), theirs.collect::<Vec<_>>(), "{}", self.name);

            let end = bth.psn + Mtu::Bytes1024.packets(len as u32);
            for answer in
                self.answers.iter().filter(|answer| header(answer).bth.psn.since(bth.psn) < end.since(bth.psn))
            {
                assert_eq!(node.input(answer), Ok(()), "{}", self.name);
                if header(answer).bth.psn + 1 == end {
                    answered += 1;
                    assert_eq!(node.qp.pending_sends(), 0, "{}", self.name);
                }
            }
        }
        let completed = node.completed();
        assert!(
            completed.len() >= answered && completed.iter().all(|(_, status)| *status == Status::Success),
            "{}",
            self.name
        );
    }
}

/// Returns how many of the real responders' answers were compared with ours.
fn replay(folder: &Path, files: &[&str]) -> usize {
    let conversations = files.iter().flat_map(|file| conversations(&folder.join(file).with_extension("pcap")));
    conversations.inspect(Conversation::request).map(|conversation| conversation.respond()).sum()
}

#[test]
fn conversations_of_rxe() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../wire/tests/data/rxe");
    assert_eq!(replay(&folder, &["rc-send", "rc-write", "rc-read", "rc-atomic", "cm-rping"]), 23);
}

/// These belong to other people, so they cannot come with the project. `tests/run` says when they are missing.
#[test]
fn conversations_of_real_nics() {
    let Some(captures) = std::env::var_os("SOFTVERBS_CAPTURES") else { return };
    let files = [
        "cx5_cm_send_write",
        "cx5_cm_read",
        "cx5_cm_send",
        "cx455a_and_rxe_write_ack",
        "mlx_ib_send_bw",
        "mlx_nvmeof_discover_a",
        "huawei_send_imm",
    ];
    assert_eq!(replay(&Path::new(&captures).join("nic"), &files), 81);
}
