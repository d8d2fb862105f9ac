//! The transport headers as values.

use crate::{Malformed, Msn, Opcode, PKey, Parts, Psn, QKey, Qpn, Syndrome};

/// The base transport header, which starts every packet. Its pad count is derived from the payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bth {
    pub opcode: Opcode,
    pub solicited: bool,
    /// MigReq. NICs set it and rxe does not; neither checks it.
    pub migrated: bool,
    pub pkey: PKey,
    /// FECN, BECN and six reserved bits, which some NICs set. The ICRC does not cover them.
    pub congestion: u8,
    pub destination: Qpn,
    pub ack_request: bool,
    pub psn: Psn,
}

impl Bth {
    pub const LEN: usize = 12;
    /// The bit of `congestion` that a congestion notice sets.
    pub const BECN: u8 = 0x40;
}

/// The datagram header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Deth {
    pub qkey: QKey,
    pub source: Qpn,
}

/// The flush header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Feth {
    /// 0 for the RETH's range, 1 for its whole region.
    pub selectivity: u8,
    /// Bit 0 asks for global visibility, bit 1 for persistence.
    pub placement: u8,
}

/// The RDMA header: a range of the responder's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reth {
    pub address: u64,
    pub rkey: u32,
    pub len: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AtomicEth {
    pub address: u64,
    pub rkey: u32,
    pub swap_or_add: u64,
    pub compare: u64,
}

/// The acknowledgement header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Aeth {
    pub syndrome: Syndrome,
    pub msn: Msn,
}

/// All of a packet's headers. Only those in the opcode's [`Parts`] are on the wire; the rest keep their defaults.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub bth: Bth,
    pub deth: Deth,
    pub feth: Feth,
    pub reth: Reth,
    pub atomic: AtomicEth,
    pub aeth: Aeth,
    /// The value that an atomic found.
    pub original: u64,
    /// As a number: verbs hand it over in network order.
    pub immediate: u32,
    pub invalidate_rkey: u32,
}

impl Header {
    /// The length of an atomic request's headers.
    pub const MAX_LEN: usize = 40;

    #[inline]
    pub fn new(opcode: Opcode, destination: Qpn, psn: Psn) -> Header {
        Header {
            bth: Bth {
                opcode,
                solicited: false,
                migrated: true,
                pkey: PKey::DEFAULT,
                congestion: 0,
                destination,
                ack_request: false,
                psn,
            },
            deth: Deth::default(),
            feth: Feth::default(),
            reth: Reth::default(),
            atomic: AtomicEth::default(),
            aeth: Aeth::default(),
            original: 0,
            immediate: 0,
            invalidate_rkey: 0,
        }
    }

    /// The length of a packet with this header, from the BTH through the padding.
    #[inline]
    pub fn packet_len(&self, payload_len: usize) -> usize {
        self.bth.opcode.header_len() + payload_len.next_multiple_of(4)
    }

    /// Writes the headers and the padding into `packet`, which must be [`Header::packet_len`] long, and returns the
    /// space between them for the payload.
    #[inline(always)]
    pub fn emit<'a>(&self, payload_len: usize, packet: &'a mut [u8]) -> &'a mut [u8] {
        let Header { bth, deth, feth, reth, atomic, aeth, .. } = self;
        let pad = payload_len.wrapping_neg() % 4;
        let flags = u32::from(bth.solicited) << 7 | u32::from(bth.migrated) << 6 | (pad as u32) << 4;
        let parts = bth.opcode.parts();
        let mut out = Writer(packet);
        out.u32(u32::from(bth.opcode.code()) << 24 | flags << 16 | u32::from(bth.pkey.0));
        out.u32(u32::from(bth.congestion) << 24 | bth.destination.get());
        out.u32(u32::from(bth.ack_request) << 31 | bth.psn.get());
        if parts.contains(Parts::DETH) {
            out.u32(deth.qkey.0);
            out.u32(deth.source.get());
        }
        if parts.contains(Parts::FETH) {
            out.u32(u32::from((feth.selectivity & 0b11) << 4 | feth.placement & 0xf));
        }
        if parts.contains(Parts::RETH) {
            out.u64(reth.address);
            out.u32(reth.rkey);
            out.u32(reth.len);
        }
        if parts.contains(Parts::ATOMIC_ETH) {
            out.u64(atomic.address);
            out.u32(atomic.rkey);
            out.u64(atomic.swap_or_add);
            out.u64(atomic.compare);
        }
        if parts.contains(Parts::AETH) {
            out.u32(u32::from(aeth.syndrome.to_byte()) << 24 | aeth.msn.get());
        }
        if parts.contains(Parts::ATOMIC_ACK_ETH) {
            out.u64(self.original);
        }
        if parts.contains(Parts::IMMEDIATE) {
            out.u32(self.immediate);
        }
        if parts.contains(Parts::IETH) {
            out.u32(self.invalidate_rkey);
        }
        if pad != 0 {
            *out.0.last_chunk_mut().expect("a padded payload ends in a whole word") = [0; 4];
        }
        &mut out.0[..payload_len]
    }

    /// Reads the headers at the start of `bytes`, and the pad count.
    #[inline(always)]
    pub(crate) fn parse(bytes: &[u8]) -> Result<(Header, usize), Malformed> {
        let too_short = Malformed::Length { len: bytes.len() };
        let &[code, flags, pkey @ ..] = bytes.first_chunk::<4>().ok_or(too_short)?;
        if flags & 0xf != 0 {
            return Err(Malformed::Version(flags & 0xf));
        }
        let opcode = Opcode::from_code(code).ok_or(Malformed::Opcode(code))?;
        let parts = opcode.parts();
        let mut input = Reader(bytes.get(4..opcode.header_len()).ok_or(too_short)?);
        let (second, third) = (input.u32(), input.u32());
        let mut header = Header::new(opcode, Qpn::new(second), Psn::new(third));
        header.bth.solicited = flags & 0x80 != 0;
        header.bth.migrated = flags & 0x40 != 0;
        header.bth.pkey = PKey(u16::from_be_bytes(pkey));
        header.bth.congestion = (second >> 24) as u8;
        header.bth.ack_request = third >> 31 == 1;
        if parts.contains(Parts::DETH) {
            header.deth = Deth { qkey: QKey(input.u32()), source: Qpn::new(input.u32()) };
        }
        if parts.contains(Parts::FETH) {
            let bits = input.u32() as u8;
            header.feth = Feth { selectivity: bits >> 4 & 0b11, placement: bits & 0xf };
        }
        if parts.contains(Parts::RETH) {
            header.reth = Reth { address: input.u64(), rkey: input.u32(), len: input.u32() };
        }
        if parts.contains(Parts::ATOMIC_ETH) {
            header.atomic =
                AtomicEth { address: input.u64(), rkey: input.u32(), swap_or_add: input.u64(), compare: input.u64() };
        }
        if parts.contains(Parts::AETH) {
            let word = input.u32();
            let byte = (word >> 24) as u8;
            let syndrome = Syndrome::from_byte(byte).ok_or(Malformed::Syndrome(byte))?;
            header.aeth = Aeth { syndrome, msn: Msn::new(word) };
        }
        if parts.contains(Parts::ATOMIC_ACK_ETH) {
            header.original = input.u64();
        }
        if parts.contains(Parts::IMMEDIATE) {
            header.immediate = input.u32();
        }
        if parts.contains(Parts::IETH) {
            header.invalidate_rkey = input.u32();
        }
        Ok((header, usize::from(flags >> 4 & 0b11)))
    }
}

/// Big-endian fields in sequence, over bytes whose length was checked against the opcode table.
struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    #[inline(always)]
    fn u32(&mut self) -> u32 {
        let (field, rest) = self.0.split_first_chunk().expect("the opcode table gave the length");
        self.0 = rest;
        u32::from_be_bytes(*field)
    }

    #[inline(always)]
    fn u64(&mut self) -> u64 {
        u64::from(self.u32()) << 32 | u64::from(self.u32())
    }
}

struct Writer<'a>(&'a mut [u8]);

impl Writer<'_> {
    #[inline(always)]
    fn u32(&mut self, value: u32) {
        let (field, rest) = std::mem::take(&mut self.0).split_first_chunk_mut().expect("sized by packet_len");
        *field = value.to_be_bytes();
        self.0 = rest;
    }

    #[inline(always)]
    fn u64(&mut self, value: u64) {
        self.u32((value >> 32) as u32);
        self.u32(value as u32);
    }
}
