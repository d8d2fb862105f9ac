//! The one table of opcodes: what each means and which headers it carries.

use std::fmt;

use bitflags::bitflags;
use serde::{Deserialize, Serialize};

/// The kind of QP that an opcode is for: its top three bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Service {
    Rc = 0x00,
    Uc = 0x20,
    Ud = 0x60,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Send,
    Write,
    Read,
    CompareSwap,
    FetchAdd,
    Flush,
    AtomicWrite,
    /// Also answers a flush and an atomic write, with no payload.
    ReadResponse,
    Acknowledge,
    AtomicAcknowledge,
    CongestionNotice,
}

impl Operation {
    pub const fn is_response(self) -> bool {
        matches!(self, Self::ReadResponse | Self::Acknowledge | Self::AtomicAcknowledge)
    }
}

/// A packet's place in its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Position {
    First,
    Middle,
    Last,
    Only,
}

impl Position {
    pub const fn new(starts: bool, ends: bool) -> Position {
        match (starts, ends) {
            (true, false) => Self::First,
            (false, false) => Self::Middle,
            (false, true) => Self::Last,
            (true, true) => Self::Only,
        }
    }

    pub const fn starts(self) -> bool {
        matches!(self, Self::First | Self::Only)
    }

    pub const fn ends(self) -> bool {
        matches!(self, Self::Last | Self::Only)
    }
}

bitflags! {
    /// What may follow the BTH, in wire order.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Parts: u16 {
        const DETH = 1 << 0;
        const FETH = 1 << 1;
        const RETH = 1 << 2;
        const ATOMIC_ETH = 1 << 3;
        const AETH = 1 << 4;
        const ATOMIC_ACK_ETH = 1 << 5;
        const IMMEDIATE = 1 << 6;
        const IETH = 1 << 7;
        const PAYLOAD = 1 << 8;
    }
}

/// The length of each header in [`Parts`], by bit.
const PART_LENS: [u8; 8] = [8, 4, 16, 28, 4, 8, 4, 4];

#[derive(Clone, Copy)]
struct Row {
    operation: Operation,
    position: Position,
    parts: Parts,
    header_len: u8,
}

const fn row(operation: Operation, position: Position, listed: &[Parts]) -> Row {
    let mut parts = Parts::empty();
    let mut header_len = crate::Bth::LEN as u8;
    let mut index = 0;
    while index < listed.len() {
        parts = parts.union(listed[index]);
        let bit = listed[index].bits().trailing_zeros() as usize;
        if bit < PART_LENS.len() {
            header_len += PART_LENS[bit];
        }
        index += 1;
    }
    Row { operation, position, parts, header_len }
}

const fn describe(code: u8) -> Option<Row> {
    use Operation::*;
    use Parts as P;
    use Position::*;
    Some(match code {
        0x00 | 0x20 => row(Send, First, &[P::PAYLOAD]),
        0x01 | 0x21 => row(Send, Middle, &[P::PAYLOAD]),
        0x02 | 0x22 => row(Send, Last, &[P::PAYLOAD]),
        0x03 | 0x23 => row(Send, Last, &[P::IMMEDIATE, P::PAYLOAD]),
        0x04 | 0x24 => row(Send, Only, &[P::PAYLOAD]),
        0x05 | 0x25 => row(Send, Only, &[P::IMMEDIATE, P::PAYLOAD]),
        0x06 | 0x26 => row(Write, First, &[P::RETH, P::PAYLOAD]),
        0x07 | 0x27 => row(Write, Middle, &[P::PAYLOAD]),
        0x08 | 0x28 => row(Write, Last, &[P::PAYLOAD]),
        0x09 | 0x29 => row(Write, Last, &[P::IMMEDIATE, P::PAYLOAD]),
        0x0a | 0x2a => row(Write, Only, &[P::RETH, P::PAYLOAD]),
        0x0b | 0x2b => row(Write, Only, &[P::RETH, P::IMMEDIATE, P::PAYLOAD]),
        0x0c => row(Read, Only, &[P::RETH]),
        0x0d => row(ReadResponse, First, &[P::AETH, P::PAYLOAD]),
        0x0e => row(ReadResponse, Middle, &[P::PAYLOAD]),
        0x0f => row(ReadResponse, Last, &[P::AETH, P::PAYLOAD]),
        0x10 => row(ReadResponse, Only, &[P::AETH, P::PAYLOAD]),
        0x11 => row(Acknowledge, Only, &[P::AETH]),
        0x12 => row(AtomicAcknowledge, Only, &[P::AETH, P::ATOMIC_ACK_ETH]),
        0x13 => row(CompareSwap, Only, &[P::ATOMIC_ETH]),
        0x14 => row(FetchAdd, Only, &[P::ATOMIC_ETH]),
        0x16 => row(Send, Last, &[P::IETH, P::PAYLOAD]),
        0x17 => row(Send, Only, &[P::IETH, P::PAYLOAD]),
        0x1c => row(Flush, Only, &[P::FETH, P::RETH]),
        0x1d => row(AtomicWrite, Only, &[P::RETH, P::PAYLOAD]),
        0x64 => row(Send, Only, &[P::DETH, P::PAYLOAD]),
        0x65 => row(Send, Only, &[P::DETH, P::IMMEDIATE, P::PAYLOAD]),
        // Its payload is 16 reserved bytes.
        0x81 => row(CongestionNotice, Only, &[P::PAYLOAD]),
        _ => return None,
    })
}

const OPERATIONS: usize = Operation::CongestionNotice as usize + 1;

static ROWS: [Option<Row>; 256] = {
    let mut rows = [None; 256];
    let mut code = 0;
    while code < rows.len() {
        rows[code] = describe(code as u8);
        code += 1;
    }
    rows
};

const fn trailer_index(parts: Parts) -> usize {
    parts.contains(Parts::IMMEDIATE) as usize + 2 * parts.contains(Parts::IETH) as usize
}

/// The table inverted, for RC: the code by operation, position and trailer.
static RC_CODES: [[[Option<u8>; 4]; 4]; OPERATIONS] = {
    let mut codes = [[[None; 4]; 4]; OPERATIONS];
    let mut code = 0;
    while code < Service::Uc as u8 {
        if let Some(row) = describe(code) {
            codes[row.operation as usize][row.position as usize][trailer_index(row.parts)] = Some(code);
        }
        code += 1;
    }
    codes
};

/// An opcode that is in the table.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Opcode(u8);

impl Opcode {
    pub const ACKNOWLEDGE: Opcode = Opcode(0x11);
    pub const ATOMIC_ACKNOWLEDGE: Opcode = Opcode(0x12);
    pub const UD_SEND: Opcode = Opcode(0x64);
    pub const CONGESTION_NOTICE: Opcode = Opcode(0x81);

    #[inline]
    pub fn from_code(code: u8) -> Option<Opcode> {
        ROWS[usize::from(code)].map(|_| Opcode(code))
    }

    /// The opcode for this packet, if the service has one. `trailer` is empty, `IMMEDIATE` or `IETH`.
    #[inline]
    pub fn find(service: Service, operation: Operation, position: Position, trailer: Parts) -> Option<Opcode> {
        let code = RC_CODES[operation as usize][position as usize][trailer_index(trailer)]?;
        Self::from_code(service as u8 | code)
    }

    #[inline]
    fn row(self) -> Row {
        ROWS[usize::from(self.0)].expect("an Opcode is in the table")
    }

    pub const fn code(self) -> u8 {
        self.0
    }

    /// `None` for a congestion notice, which any QP may get.
    #[inline]
    pub fn service(self) -> Option<Service> {
        [Service::Rc, Service::Uc, Service::Ud].into_iter().find(|&service| service as u8 == self.0 & 0xe0)
    }

    #[inline]
    pub fn operation(self) -> Operation {
        self.row().operation
    }

    #[inline]
    pub fn position(self) -> Position {
        self.row().position
    }

    #[inline]
    pub fn parts(self) -> Parts {
        self.row().parts
    }

    /// The length of the BTH and the headers after it.
    #[inline]
    pub fn header_len(self) -> usize {
        self.row().header_len.into()
    }
}

impl fmt::Display for Service {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Self::Rc => "RC",
            Self::Uc => "UC",
            Self::Ud => "UD",
        })
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Self::Send => "SEND",
            Self::Write => "WRITE",
            Self::Read => "READ",
            Self::CompareSwap => "COMPARE_SWAP",
            Self::FetchAdd => "FETCH_ADD",
            Self::Flush => "FLUSH",
            Self::AtomicWrite => "ATOMIC_WRITE",
            Self::ReadResponse => "READ_RESPONSE",
            Self::Acknowledge => "ACK",
            Self::AtomicAcknowledge => "ATOMIC_ACK",
            Self::CongestionNotice => "CNP",
        })
    }
}

/// Names such as `RC_SEND_LAST_IMM`, `RC_ACK` and `CNP`.
impl fmt::Display for Opcode {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if let Some(service) = self.service() {
            write!(f, "{service}_")?;
        }
        write!(f, "{}", self.operation())?;
        if matches!(self.operation(), Operation::Send | Operation::Write | Operation::ReadResponse) {
            f.write_str(["_FIRST", "_MIDDLE", "_LAST", "_ONLY"][self.position() as usize])?;
        }
        f.write_str(["", "_IMM", "_INV"][trailer_index(self.parts())])
    }
}

impl fmt::Debug for Opcode {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_opcode_is_found_from_its_meaning() {
        for opcode in (0..=255).filter_map(Opcode::from_code) {
            if let Some(service) = opcode.service() {
                assert_eq!(Opcode::find(service, opcode.operation(), opcode.position(), opcode.parts()), Some(opcode));
            }
        }
    }

    #[test]
    fn unreliable_services_lack_some_operations() {
        assert_eq!(Opcode::find(Service::Uc, Operation::Read, Position::Only, Parts::empty()), None);
        assert_eq!(Opcode::find(Service::Uc, Operation::Send, Position::Only, Parts::IETH), None);
        assert_eq!(Opcode::find(Service::Ud, Operation::Send, Position::First, Parts::empty()), None);
    }
}
