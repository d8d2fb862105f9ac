//! One QP of any type, in every state, between a peer that sends anything and a program that does anything.

#[path = "../../../provider/transport/tests/qp/node.rs"]
pub mod node;

use std::collections::VecDeque;
use std::time::Duration;

use node::{KEY, MEMORY_LEN, Node, QKEY, attributes, remote};
use serde::{Deserialize, Serialize};
use softverbs_transport::qp::*;
use softverbs_wire::*;

use crate::decode::datagrams;

/// The peer may change the first window and read the second. The program's buffers lie behind them.
const WRITABLE: (u32, Grant) = window(1, 1024, Access::all().difference(Access::REMOTE_READ));
const READABLE: (u32, Grant) = window(2, 10_240, Access::REMOTE_READ);
const BUFFERS: u64 = 20_480;

const fn window(key: u32, address: u64, access: Access) -> (u32, Grant) {
    (key, Grant { address, len: 8192, access })
}

#[derive(Serialize, Deserialize)]
enum Step {
    /// Starts again with a new QP, `stages` transitions out of RESET.
    Create {
        service: Service,
        shares_receives: bool,
        stages: u8,
        limit: u8,
        knobs: Knobs,
    },
    Modify {
        state: State,
        mask: u32,
        knobs: Knobs,
    },
    Post {
        kind: u8,
        flags: u8,
        lens: Vec<u32>,
        retracts: bool,
    },
    PostReceive {
        lens: Vec<u32>,
    },
    /// `more` copies follow it, each at the PSN that is then expected plus its own offset.
    Receive {
        packet: Sketch,
        more: u8,
    },
    Output {
        room: u8,
    },
    Tick {
        micros: u32,
        link: u8,
    },
    /// Takes a key away, or gives all back.
    Deregister {
        key: u8,
    },
    Fail,
}

/// A QP's attributes. All zero gives the usual ones.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Knobs {
    mtu: u8,
    forbidden: u16,
    psn: i32,
    timeout: u8,
    fewer_retries: u8,
    less_depth: u8,
}

/// A packet, with its PSN counted from the one expected and its address from the start of its key's window.
#[derive(Default, Serialize, Deserialize)]
struct Sketch {
    opcode: u8,
    psn: i32,
    /// `None` for one MTU.
    payload_len: Option<u16>,
    key: u8,
    offset: i64,
    len: u32,
    /// The syndrome, the flush header and the operand of an atomic.
    detail: u8,
    ack_request: bool,
    congested: bool,
    /// Which other field is wrong, if any.
    flaw: u8,
}

pub fn seeds(capture: &[u8]) -> Vec<Vec<u8>> {
    let datagrams = datagrams(capture);
    let packets = datagrams.iter().filter_map(|datagram| Packet::parse(datagram.split_last_chunk::<4>()?.0).ok());
    let packets: Vec<_> = packets.filter(|packet| packet.header.bth.destination != Qpn::GSI).take(8).collect();
    let service = packets.first().and_then(|packet| packet.header.bth.opcode.service()).unwrap_or(Service::Rc);
    let knobs = Knobs { mtu: 2, ..Knobs::default() };
    let steps = packets.iter().flat_map(|&Packet { header: Header { bth, reth, aeth, .. }, payload }| {
        let post = |kind, len| Step::Post { kind, flags: SendFlags::SIGNALED.bits(), lens: vec![len], retracts: false };
        let preparation = match bth.opcode.operation() {
            Operation::Acknowledge => post(0, 3000),
            Operation::ReadResponse => post(5, payload.len() as u32),
            Operation::AtomicAcknowledge => post(6, 8),
            _ => Step::PostReceive { lens: vec![4096] },
        };
        let packet = Sketch {
            opcode: bth.opcode.code(),
            psn: 0,
            payload_len: Some(payload.len() as u16),
            key: if bth.opcode.operation() == Operation::Read { READABLE.0 } else { WRITABLE.0 } as u8,
            offset: 0,
            len: reth.len,
            detail: aeth.syndrome.to_byte(),
            ack_request: bth.ack_request,
            congested: false,
            flaw: 0,
        };
        [preparation, Step::Output { room: 9 }, Step::Tick { micros: 400, link: 0 }, Step::Receive { packet, more: 0 }]
    });
    let create = Step::Create { service, shares_receives: false, stages: 3, limit: 0, knobs };
    vec![crate::script([create].into_iter().chain(steps)), every_opcode()]
}

/// The captures lack some, such as the atomic write.
fn every_opcode() -> Vec<u8> {
    let requests = (0..12).map(|kind| Step::Post { kind, flags: 0, lens: vec![8], retracts: false });
    let packets = (0..Service::Uc as u8).rev().filter(|&code| Opcode::from_code(code).is_some()).flat_map(|opcode| {
        let packet = Sketch { opcode, payload_len: Some(8), key: WRITABLE.0 as u8, len: 8, ..Sketch::default() };
        [Step::Output { room: 9 }, Step::Receive { packet, more: 0 }]
    });
    crate::script(requests.chain(packets))
}

pub fn run(input: &[u8]) {
    let mut bench = Bench::new(Service::Rc, false, State::Rts, 0, Knobs::default());
    for step in crate::steps(input).take(128) {
        bench.take(step);
        bench.check();
    }
    bench.finish();
}

/// A posted request that has not completed.
struct Pending {
    id: u64,
    is_signalled: bool,
    /// Where it lets the peer's bytes go.
    buffers: Vec<Sge>,
}

struct Bench {
    node: Node,
    shares_receives: bool,
    /// The node's memory at the last check.
    memory: Vec<u8>,
    sends: VecDeque<Pending>,
    receives: VecDeque<Pending>,
    posted_sends: u64,
    posted_receives: u64,
    allotted: u64,
    /// Whether the peer was allowed to change its window during this step.
    is_writable: bool,
}

impl Bench {
    fn new(service: Service, shares_receives: bool, state: State, limit: u8, knobs: Knobs) -> Bench {
        let mut node = Node::in_reset(service, shares_receives);
        node.bring_up(knobs.attributes(), state);
        node.limit = (limit != 0).then_some(limit.into());
        node.device.access = Access::LOCAL_WRITE;
        node.device.windows.extend([WRITABLE, READABLE]);
        Bench {
            memory: node.device.memory.clone(),
            node,
            shares_receives,
            sends: VecDeque::new(),
            receives: VecDeque::new(),
            posted_sends: 0,
            posted_receives: 0,
            allotted: 0,
            is_writable: false,
        }
    }

    fn take(&mut self, step: Step) {
        let node = &mut self.node;
        match step {
            Step::Create { service, shares_receives, stages, limit, knobs } => {
                self.finish();
                let state = State::from_code(u32::from(stages % 4)).unwrap();
                *self = Bench::new(service, shares_receives, state, limit, knobs);
            }
            Step::Modify { state, mask, knobs } => self.modify(state, Mask::from_bits_retain(mask), knobs),
            Step::Post { kind, flags, lens, retracts } => {
                self.post(work(kind), SendFlags::from_bits_truncate(flags), &lens, retracts);
            }
            Step::PostReceive { lens } if self.shares_receives || node.qp.state() != State::Reset => {
                let buffers = self.allot(&lens[..lens.len().min(4)]);
                self.node.post_receive(self.posted_receives, &buffers);
                self.receives.push_back(Pending { id: self.posted_receives, is_signalled: true, buffers });
                self.posted_receives += 1;
            }
            Step::PostReceive { .. } => assert!(node.qp.post_receive(&mut node.device, 0, &[]).is_err()),
            Step::Receive { packet, more } => (0..=more).for_each(|_| self.receive(&packet)),
            Step::Output { room } => self.output(room.into()),
            Step::Tick { micros, link } => {
                node.now = node.now + Duration::from_micros(micros.into());
                let links = [LinkState::Lossy, LinkState::Lossless, LinkState::Unread, LinkState::LossyAndRead];
                let deadline = node.tick(links[usize::from(link) % links.len()]);
                assert!(deadline.is_none_or(|deadline| deadline > node.now), "its timer would spin");
            }
            Step::Deregister { key: 0 } => node.device.key = !KEY,
            Step::Deregister { key } => {
                if node.device.windows.remove(&key.into()).is_none() {
                    node.device.key = KEY;
                    node.device.windows.extend([WRITABLE, READABLE]);
                }
            }
            Step::Fail => node.qp.fail(&mut node.device, "it was told to", Some(QpEvent::Fatal)),
        }
    }

    fn modify(&mut self, state: State, mask: Mask, knobs: Knobs) {
        let (before, held_receive) = (self.node.qp.attributes(), self.node.qp.holds_receive());
        let notify_when_drained = mask.contains(Mask::EN_SQD_ASYNC_NOTIFY);
        let new = Attributes { state, notify_when_drained, ..knobs.attributes() };
        if let Err(refusal) = self.node.modify_as_needed(mask | Mask::STATE, new) {
            assert_eq!(self.node.qp.attributes(), before, "it said: {refusal}");
        } else if state == State::Reset {
            self.sends.clear();
            self.receives.drain(..if self.shares_receives { held_receive.into() } else { self.receives.len() });
        }
    }

    fn post(&mut self, work: Work, flags: SendFlags, lens: &[u32], retracts: bool) {
        let list = self.allot(&lens[..lens.len().min(5)]);
        if self.node.post_with(work, flags, &list, QKEY).is_err() {
            return;
        }
        if retracts {
            self.node.qp.retract_send();
        } else {
            let buffers = if matches!(work, Work::Read { .. } | Work::Atomic { .. }) { list } else { Vec::new() };
            let is_signalled = flags.contains(SendFlags::SIGNALED);
            self.sends.push_back(Pending { id: self.posted_sends, is_signalled, buffers });
        }
        self.posted_sends += 1;
    }

    /// Buffers with gaps between them. A long one runs off the end of the memory.
    fn allot(&mut self, lens: &[u32]) -> Vec<Sge> {
        let buffer = |&len: &u32| {
            let address = BUFFERS + self.allotted % (MEMORY_LEN as u64 - BUFFERS);
            self.allotted += u64::from(len) + 1;
            Sge { address, len, key: KEY }
        };
        lens.iter().map(buffer).collect()
    }

    fn receive(&mut self, sketch: &Sketch) {
        let Some(opcode) = Opcode::from_code(sketch.opcode) else { return };
        let Attributes { send_psn, receive_psn, mtu, access, state, address, .. } = self.node.qp.attributes();
        let expected = if opcode.operation().is_response() { send_psn - self.node.qp.in_flight() } else { receive_psn };
        let mut header = Header::new(opcode, self.node.qp.number(), expected + sketch.psn as u32);
        let (rkey, start) = match u32::from(sketch.key) {
            0 => (KEY, 0),
            key => (key, if key == READABLE.0 { READABLE.1.address } else { WRITABLE.1.address }),
        };
        let at = start.wrapping_add_signed(sketch.offset);
        header.reth = Reth { address: at, rkey, len: sketch.len };
        header.atomic = AtomicEth { address: at, rkey, swap_or_add: sketch.detail.into(), compare: sketch.len.into() };
        header.feth = Feth { selectivity: sketch.detail >> 4, placement: sketch.detail };
        header.aeth.syndrome = Syndrome::from_byte(sketch.detail).unwrap_or_default();
        (header.bth.ack_request, header.deth.qkey, header.invalidate_rkey) = (sketch.ack_request, QKEY, rkey);
        let mut envelope = Envelope { traffic_class: 0b11 * u8::from(sketch.congested), ..address.envelope };
        match sketch.flaw {
            1 => header.bth.pkey = PKey(0x8001),
            2 => header.deth.qkey = QKey(0),
            3 => envelope.source = Gid::ZERO,
            _ => {}
        }

        let has_payload = opcode.parts().contains(Parts::PAYLOAD);
        let len = if has_payload { sketch.payload_len.map_or(mtu.bytes() as usize, usize::from) } else { 0 };
        let mut bytes = vec![0; header.packet_len(len)];
        // The memory starts without these values, and each packet brings another.
        header.emit(len, &mut bytes).fill(251 + (header.bth.psn.get() % 5) as u8);
        let Ok(packet) = Packet::parse(&bytes) else { return };
        // A WRITE is allowed or not as a whole, so the QP's rights may have changed since its first packet.
        let is_enabled = access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC) || !opcode.position().starts();
        self.is_writable |= is_enabled && state.receives() && self.node.device.windows.contains_key(&WRITABLE.0);
        let _ = self.node.input_from(&envelope, &packet);
    }

    fn output(&mut self, room: usize) {
        let state = self.node.qp.state();
        for bytes in self.node.output_at_most(room) {
            let Packet { header, payload } = Packet::parse(&bytes).unwrap();
            let (opcode, qp) = (header.bth.opcode, &self.node.qp);
            assert!(opcode.service().is_none_or(|service| service == qp.service()));
            assert!(payload.len() <= qp.mtu().bytes() as usize || qp.service() == Service::Ud);
            let is_request = opcode.service().is_some() && !opcode.operation().is_response();
            assert!(!is_request || matches!(state, State::Rts | State::Sqd), "{opcode} in {state}");
            assert!(!matches!(state, State::Reset | State::Init), "{opcode} in {state}");
        }
    }

    /// Memory has changed only where that was allowed, and requests have completed once and in order.
    fn check(&mut self) {
        let Node { qp, device, .. } = &mut self.node;
        if self.memory != device.memory {
            let buffers = self.sends.iter().chain(&self.receives).flat_map(|pending| &pending.buffers);
            let window = self.is_writable.then_some((WRITABLE.1.address, WRITABLE.1.len));
            for (address, len) in buffers.map(|sge| (sge.address, sge.len.into())).chain(window) {
                let range = address as usize..MEMORY_LEN.min((address + len) as usize);
                self.memory[range.clone()].copy_from_slice(&device.memory[range]);
            }
            assert!(self.memory == device.memory, "memory was written that no request or right covers");
        }
        self.is_writable = false;

        for done in device.completions.drain(..) {
            let (queue, count) =
                if done.kind.is_receive() { (&mut self.receives, 1) } else { (&mut self.sends, done.slots) };
            let mut finished = queue.drain(..count as usize);
            let last = finished.next_back().unwrap();
            assert_eq!(last.id, done.id);
            assert!(finished.all(|pending| !pending.is_signalled), "a completion was skipped");
            assert!(done.status == Status::Success || matches!(qp.state(), State::Sqe | State::Error));
            if (done.kind, done.status) == (WorkKind::Receive, Status::Success) {
                assert!(u64::from(done.len) <= last.buffers.iter().map(|sge| u64::from(sge.len)).sum());
            }
            qp.release_slots(done.slots);
        }
    }

    /// The peer falls silent, which must end every request. Then an error must flush every receive.
    fn finish(&mut self) {
        let Attributes { state, timeout, .. } = self.node.qp.attributes();
        if state == State::Rts && (timeout != 0 || self.node.qp.service() != Service::Rc) {
            for round in 0.. {
                self.node.tick(LinkState::Lossless);
                self.node.output();
                if self.node.qp.pending_sends() == 0 {
                    break;
                }
                self.node.now = self.node.tick(LinkState::Lossless).expect("a request waits with no timer running");
                assert!(round < 10_000, "a request never ends");
            }
        }
        self.modify(State::Error, Mask::empty(), Knobs::default());
        self.check();
        assert_eq!(self.node.qp.pending_sends(), 0);
        assert!(self.sends.iter().all(|pending| !pending.is_signalled));
        assert_eq!(self.receives.len(), if self.shares_receives { self.node.device.receives.len() } else { 0 });
    }
}

impl Knobs {
    fn attributes(self) -> Attributes {
        let usual = attributes();
        Attributes {
            mtu: Mtu::ALL[usize::from(self.mtu) % Mtu::ALL.len()],
            access: Access::from_bits_truncate(!u32::from(self.forbidden)),
            send_psn: Psn::new(self.psn as u32),
            receive_psn: Psn::new(self.psn as u32),
            timeout: (usual.timeout ^ self.timeout) % 32,
            retry_count: !self.fewer_retries % 8,
            rnr_retry: !self.fewer_retries / 8 % 8,
            max_rd_atomic: usual.max_rd_atomic.wrapping_sub(self.less_depth),
            max_dest_rd_atomic: usual.max_dest_rd_atomic.wrapping_sub(self.less_depth),
            ..usual
        }
    }
}

fn work(kind: u8) -> Work {
    let (at, (rkey, grant)) = (remote(0), WRITABLE);
    match kind % 12 {
        0 => Work::Send(Trailer::None),
        1 => Work::Send(Trailer::Immediate(1)),
        2 => Work::Send(Trailer::Invalidate(rkey)),
        3 => Work::Write { to: at, immediate: None },
        4 => Work::Write { to: at, immediate: Some(1) },
        5 => Work::Read { from: at },
        6 => Work::Atomic { at, operation: Atomic::FetchAdd(1) },
        7 => Work::Atomic { at, operation: Atomic::CompareSwap { compare: 0, swap: 1 } },
        8 => Work::AtomicWrite { to: at, value: [1; 8] },
        9 => Work::Flush { at, len: 8, how: Feth::default() },
        10 => Work::Bind(Bind { window_type: WindowType::Two, window: rkey, rkey, region: KEY, grant }),
        _ => Work::Invalidate { rkey },
    }
}
