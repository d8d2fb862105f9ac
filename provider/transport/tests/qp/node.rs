//! One QP with a little memory around it.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use softverbs_transport::Time;
use softverbs_transport::qp::*;
use softverbs_wire::*;

/// The key for all of the node's memory. Addresses are offsets into it.
pub const KEY: u32 = 0x1234;
pub const MEMORY_LEN: usize = 1 << 16;
pub const MTU: usize = 256;
pub const QKEY: QKey = QKey(0x11);

pub fn sge(address: usize, len: usize) -> Sge {
    Sge { address: address as u64, len: len as u32, key: KEY }
}

pub fn remote(address: usize) -> Remote {
    Remote { address: address as u64, rkey: KEY }
}

pub const SEND: Work = Work::Send(Trailer::None);

pub struct Device {
    pub memory: Vec<u8>,
    /// The address of the first byte of `memory`.
    pub base: u64,
    pub key: u32,
    /// What `key` allows.
    pub access: Access,
    /// Further keys, each for a part of `memory`.
    pub windows: BTreeMap<u32, Grant>,
    pub receives: ReceiveQueue,
    pub completions: Vec<Completion>,
    pub events: Vec<QpEvent>,
}

impl Device {
    fn range(&mut self, key: u32, address: u64, len: usize, purpose: Purpose) -> Result<&mut [u8], Denial> {
        let granted = match key == self.key {
            true => Grant { address: self.base, len: self.memory.len() as u64, access: self.access },
            false => *self.windows.get(&key).ok_or(Denial::UnknownKey)?,
        };
        if !granted.access.contains(purpose.rights()) {
            return Err(Denial::Rights { needed: purpose.rights(), granted });
        }
        if !granted.covers(address, len as u64) {
            return Err(Denial::OutOfBounds(granted));
        }
        Ok(&mut self.memory[(address - self.base) as usize..][..len])
    }
}

pub fn apply_atomic(word: &mut [u8], operation: Atomic) -> u64 {
    let original = u64::from_ne_bytes(word.try_into().unwrap());
    let new = match operation {
        Atomic::FetchAdd(addend) => original.wrapping_add(addend),
        Atomic::CompareSwap { compare, swap } if compare == original => swap,
        Atomic::CompareSwap { .. } => original,
    };
    word.copy_from_slice(&new.to_ne_bytes());
    original
}

impl Adapter for Device {
    fn check(&mut self, range: Sge, purpose: Purpose) -> Result<(), Denial> {
        self.range(range.key, range.address, range.len as usize, purpose).map(drop)
    }

    fn read(&mut self, key: u32, address: u64, purpose: Purpose, into: &mut [u8]) -> Result<(), Denial> {
        self.range(key, address, into.len(), purpose).map(|bytes| into.copy_from_slice(bytes))
    }

    fn write(&mut self, key: u32, address: u64, purpose: Purpose, from: &[u8]) -> Result<(), Denial> {
        self.range(key, address, from.len(), purpose).map(|bytes| bytes.copy_from_slice(from))
    }

    fn read_inline(&mut self, address: u64, into: &mut [u8]) -> Result<(), Denial> {
        self.read(self.key, address, Purpose::Source, into)
    }

    fn atomic(&mut self, rkey: u32, address: u64, operation: Atomic) -> Result<u64, Denial> {
        self.range(rkey, address, 8, Purpose::Remote(Access::REMOTE_ATOMIC)).map(|word| apply_atomic(word, operation))
    }

    fn bind(&mut self, bind: &Bind) -> Result<(), Denial> {
        self.windows.insert(bind.rkey, bind.grant);
        Ok(())
    }

    fn invalidate(&mut self, rkey: u32) -> Result<(), Denial> {
        self.windows.remove(&rkey).map(drop).ok_or(Denial::UnknownKey)
    }

    fn receives(&mut self) -> &mut ReceiveQueue {
        &mut self.receives
    }

    fn complete(&mut self, completion: Completion) {
        self.completions.push(completion);
    }

    fn raise(&mut self, event: QpEvent) {
        self.events.push(event);
    }
}

/// A link that takes `room` packets.
struct Wire {
    packets: Vec<Vec<u8>>,
    reserved: Vec<u8>,
    room: usize,
}

impl Link for Wire {
    fn reserve(&mut self, _: &Destination, len: usize, _: Traffic) -> Option<&mut [u8]> {
        // Junk shows any byte that the QP leaves unwritten.
        self.reserved = vec![0xee; len];
        (self.packets.len() < self.room).then_some(&mut self.reserved)
    }

    fn commit(&mut self) {
        self.packets.push(std::mem::take(&mut self.reserved));
    }
}

pub struct Node {
    pub qp: Qp,
    pub device: Device,
    /// The limit on packets in flight, as over UDP.
    pub limit: Option<u32>,
    pub now: Time,
    pub shares_receives: bool,
    next_id: u64,
}

/// Both ends have the same address and QPN, so that one set of attributes serves both.
pub fn attributes() -> Attributes {
    let gid = IpAddr::from([10, 0, 0, 1]).into();
    let envelope = Envelope { source: gid, destination: gid, hop_limit: 64, ..Envelope::default() };
    Attributes {
        access: Access::all(),
        qkey: QKEY,
        address: AddressVector { envelope, is_global: true, port: 1, ..AddressVector::default() },
        mtu: Mtu::Bytes256,
        timeout: 14,
        retry_count: 7,
        rnr_retry: 7,
        min_rnr_timer: 12,
        max_rd_atomic: 16,
        max_dest_rd_atomic: 16,
        destination: Qpn::new(0x4000),
        ..Attributes::default()
    }
}

impl Node {
    pub fn in_reset(service: Service, shares_receives: bool) -> Node {
        let caps = SendCaps { depth: 4096, max_sges: 4, max_inline: 600 };
        let mut memory = Vec::from_iter(0..251).repeat(MEMORY_LEN.div_ceil(251));
        memory.truncate(MEMORY_LEN);
        let device = Device {
            memory,
            base: 0,
            key: KEY,
            access: Access::all(),
            windows: BTreeMap::new(),
            receives: ReceiveQueue::new(4096, 4),
            completions: Vec::new(),
            events: Vec::new(),
        };
        let qp = Qp::new(Qpn::new(0x4000), service, caps, false, shares_receives);
        Node { qp, device, limit: None, now: Time(0), shares_receives, next_id: 0 }
    }

    pub fn new(service: Service, attributes: Attributes) -> Node {
        let mut node = Node::in_reset(service, false);
        node.bring_up(attributes, State::Rts);
        node
    }

    pub fn rc() -> Node {
        Node::new(Service::Rc, attributes())
    }

    pub fn bring_up(&mut self, attributes: Attributes, last: State) {
        for state in [State::Init, State::Rtr, State::Rts].into_iter().take(last as usize) {
            self.modify_as_needed(Mask::STATE, Attributes { state, ..attributes }).unwrap();
        }
    }

    /// Adds to `mask` exactly what the transition says is missing.
    pub fn modify_as_needed(&mut self, mask: Mask, new: Attributes) -> Result<(), Refusal> {
        match self.qp.check_transition(mask, &new) {
            Err(Refusal::Mask { missing, .. }) => self.modify(mask | missing, new),
            _ => self.modify(mask, new),
        }
    }

    pub fn modify(&mut self, mask: Mask, new: Attributes) -> Result<(), Refusal> {
        self.qp.modify(&mut self.device, mask, &new, new.mtu)
    }

    /// Requests get the ids 0, 1, 2...
    pub fn post_with(&mut self, work: Work, flags: SendFlags, sges: &[Sge], qkey: QKey) -> Result<(), Refusal> {
        let to = Destination { envelope: attributes().address.envelope, qpn: attributes().destination, qkey };
        self.qp.post_send(&mut self.device, &SendRequest { id: self.next_id, work, flags }, sges, Some(&to))?;
        self.next_id += 1;
        Ok(())
    }

    pub fn post(&mut self, work: Work, sges: &[Sge]) {
        self.post_with(work, SendFlags::SIGNALED, sges, QKEY).unwrap();
    }

    pub fn post_receive(&mut self, id: u64, sges: &[Sge]) {
        match self.shares_receives {
            true => self.device.receives.post(id, sges).unwrap(),
            false => self.qp.post_receive(&mut self.device, id, sges).unwrap(),
        }
    }

    pub fn output_at_most(&mut self, room: usize) -> Vec<Vec<u8>> {
        let mut wire = Wire { packets: Vec::new(), reserved: Vec::new(), room };
        if self.qp.has_responses() {
            self.qp.send_responses(&mut self.device, &mut wire);
        }
        if self.qp.has_requests() {
            self.qp.send_requests(&mut self.device, &mut wire, self.limit);
        }
        wire.packets
    }

    pub fn output(&mut self) -> Vec<Vec<u8>> {
        self.output_at_most(usize::MAX)
    }

    pub fn input_from(&mut self, envelope: &Envelope, packet: &Packet) -> Result<(), Discard> {
        self.qp.receive(&mut self.device, packet, &Arrival { envelope, ip_id: 0 })
    }

    pub fn input(&mut self, packet: &[u8]) -> Result<(), Discard> {
        self.input_from(&attributes().address.envelope, &Packet::parse(packet).unwrap())
    }

    /// Takes all these packets, whatever becomes of them, and returns what it sends then.
    pub fn exchange(&mut self, packets: &[Vec<u8>]) -> Vec<Vec<u8>> {
        for packet in packets {
            let _ = self.input(packet);
        }
        self.output()
    }

    pub fn tick(&mut self, link: LinkState) -> Option<Time> {
        self.qp.tick(&mut self.device, self.now, link)
    }

    /// Lets time pass until the QP sends something or has no timer left. Returns how long that took, and what it sent.
    pub fn wait(&mut self, link: LinkState) -> (Duration, Vec<Vec<u8>>) {
        let start = self.now;
        loop {
            let deadline = self.tick(link);
            let output = self.output();
            match deadline {
                Some(deadline) if output.is_empty() => self.now = deadline,
                _ => return (self.now - start, output),
            }
        }
    }

    /// The id and status of each completion since the last call.
    pub fn completed(&mut self) -> Vec<(u64, Status)> {
        self.device.completions.drain(..).map(|completion| (completion.id, completion.status)).collect()
    }
}

/// Such as `RC_SEND_ONLY 0` or `RC_ACK 3 Nak(PsnSequence)`.
pub fn names(packets: &[Vec<u8>]) -> Vec<String> {
    let name = |bytes: &Vec<u8>| {
        let Header { bth, aeth, .. } = Packet::parse(bytes).unwrap().header;
        let syndrome = if aeth.syndrome == Syndrome::ACK { String::new() } else { format!(" {:?}", aeth.syndrome) };
        format!("{} {}{syndrome}", bth.opcode, bth.psn.get())
    };
    packets.iter().map(name).collect()
}

/// A copy of a packet with a changed header.
pub fn edited(bytes: &[u8], edit: impl FnOnce(&mut Header)) -> Vec<u8> {
    let mut packet = Packet::parse(bytes).unwrap();
    edit(&mut packet.header);
    let mut out = vec![0; packet.wire_len()];
    packet.emit(&mut out);
    out
}
