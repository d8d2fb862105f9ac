//! A one-way ring of packets in memory that two processes share.
//!
//! A record is a stamp (its kind and length), padding, and its bytes, which end on a cache line: so a full packet's
//! payload is aligned. The reader polls the next stamp itself, which costs one cache miss where an index would cost
//! two. For that the writer clears the following stamp before it sets the current one.
//!
//! Neither end trusts the other. Positions are private, the file cannot shrink, and whatever is read from the ring
//! is checked after it has been copied.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{self, MapFlags, ProtFlags};
use softverbs_wire::{Envelope, Gid, Packet};

use crate::arch;
use crate::memory::guarded::Stores;
use crate::settings::FaultRates;

const LINE: usize = 64;
const STAMP_LEN: usize = 8;
const ENVELOPE_LEN: usize = 40;
pub const SIZES: std::ops::RangeInclusive<usize> = 64 * 1024..=4 * 1024 * 1024;
/// Kept free for ACKs, so that data in one direction never holds up the answers to the other.
const CONTROL_RESERVE: usize = 16 * 1024;
/// The reader frees space this often, so that both ends work on a long message at once.
const PUBLISH_EVERY: u64 = 32 * 1024;
/// The writer shows its records this many bytes at a time. A reader on its heels would take each line from it twice,
/// and streamed bytes have to be waited for.
const CACHED_AT_ONCE: u64 = 4 * 1024;
const STREAMED_AT_ONCE: u64 = 32 * 1024;

/// Lines are still in the reader's cache from the last lap. After a short record the writer claims some ahead of it.
const PREFETCH_AHEAD: usize = 2048;

const PACKET: u64 = 1;
const CORRUPTED_PACKET: u64 = 2;
/// Applies to the packets after it.
const ENVELOPE: u64 = 3;
/// The next record is at the start.
const WRAP: u64 = 4;

/// The reader often writes `consumed` and the writer often reads the rest, so they are lines apart.
#[repr(C)]
struct Control {
    consumed: AtomicU64,
    _apart: [u8; 120],
    reader_asleep: AtomicU32,
    writer_waiting: AtomicU32,
    /// The greater [`Impairment`] of the two ends.
    impairment: AtomicU32,
    _end: [u8; 116],
}

/// What `--fault` does to the packets of one end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Impairment {
    None,
    /// Those that arrive are on time.
    Losses,
    Delays,
}

impl Impairment {
    pub fn of(faults: Option<FaultRates>) -> Impairment {
        match faults {
            None => Impairment::None,
            Some(rates) if rates.delay.is_zero() && rates.reorder == 0.0 => Impairment::Losses,
            Some(_) => Impairment::Delays,
        }
    }
}

#[derive(Debug)]
struct Mapping {
    start: NonNull<u8>,
    /// Of the records, which follow the control block.
    capacity: usize,
}

// SAFETY: the mapping belongs to no thread.
unsafe impl Send for Mapping {}

impl Mapping {
    fn new(file: BorrowedFd, size: usize, impairment: Impairment) -> Result<Mapping, Errno> {
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the address is only a hint, so the kernel picks an unused one.
        let start = unsafe { mm::mmap(crate::mapping_hint(size), size, rights, MapFlags::SHARED, file, 0)? };
        let mapping =
            Mapping { start: NonNull::new(start.cast()).ok_or(Errno::NOMEM)?, capacity: size - size_of::<Control>() };
        mapping.control().impairment.fetch_max(impairment as u32, Ordering::Relaxed);
        Ok(mapping)
    }

    #[inline(always)]
    fn control(&self) -> &Control {
        // SAFETY: the mapping starts with it, any bytes are valid for it, and only its atomics are used.
        unsafe { self.start.cast().as_ref() }
    }

    #[inline(always)]
    fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset + len <= self.capacity);
        // SAFETY: just checked to be inside the mapping.
        unsafe { self.start.as_ptr().add(size_of::<Control>() + offset) }
    }

    #[inline(always)]
    fn stamp(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: records start on lines, so it is aligned.
        unsafe { AtomicU64::from_ptr(self.at(offset, STAMP_LEN).cast()) }
    }

    /// Where the bytes of the record at `offset` start.
    #[inline(always)]
    fn body(&self, offset: usize, len: usize) -> *mut u8 {
        self.at(offset + record_len(len) - len, len)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and every borrow of it has ended.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.capacity + size_of::<Control>()) };
    }
}

#[inline(always)]
const fn record_len(len: usize) -> usize {
    (STAMP_LEN + len).next_multiple_of(LINE)
}

#[inline(always)]
const fn stamp(kind: u64, len: usize) -> u64 {
    kind << 32 | len as u64
}

/// A place in the ring.
#[derive(Clone, Copy, Debug, Default)]
struct Cursor {
    /// Bytes since the ring was made.
    position: u64,
    offset: usize,
}

impl Cursor {
    #[inline(always)]
    fn after(self, bytes: usize, capacity: usize) -> Cursor {
        let offset = self.offset + bytes;
        Cursor { position: self.position + bytes as u64, offset: if offset == capacity { 0 } else { offset } }
    }
}

#[derive(Debug)]
pub struct Writer {
    mapping: Mapping,
    cursor: Cursor,
    /// How far the reader had come when we last looked.
    consumed: u64,
    envelope: Envelope,
    reserved: usize,
    /// The place and stamp of the first record that the reader may not see yet. It hides those after it too.
    withheld: Option<(Cursor, u64)>,
}

impl Writer {
    /// Also returns the file for the reader. Its pages are allocated as they are first written.
    pub fn create(size: usize, impairment: Impairment) -> Result<(Writer, OwnedFd), Errno> {
        let file = fs::memfd_create("softverbs-ring", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&file, size as u64)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let mapping = Mapping::new(file.as_fd(), size, impairment)?;
        let (cursor, envelope) = Default::default();
        Ok((Writer { mapping, cursor, consumed: 0, envelope, reserved: 0, withheld: None }, file))
    }

    /// Whether a packet fits, even if it takes a new envelope and a wrap.
    #[inline(always)]
    pub fn has_room(&mut self, len: usize, is_control: bool) -> bool {
        let needed = 2 * (record_len(len) + LINE) + if is_control { 0 } else { CONTROL_RESERVE };
        let most_unread = (self.mapping.capacity - needed) as u64;
        self.cursor.position - self.consumed <= most_unread || self.cursor.position - self.consumed() <= most_unread
    }

    /// How far the reader has come.
    #[inline]
    pub fn consumed(&mut self) -> u64 {
        self.consumed =
            self.mapping.control().consumed.load(Ordering::Acquire).clamp(self.consumed, self.cursor.position);
        self.consumed
    }

    /// Whether what was written before `mark`, an earlier position, still lies unread.
    pub fn has_unread(&mut self, mark: u64) -> bool {
        self.consumed() < mark && mark <= self.cursor.position
    }

    #[inline]
    pub fn position(&self) -> u64 {
        self.cursor.position
    }

    /// There must be room.
    #[inline(always)]
    pub fn reserve(&mut self, envelope: &Envelope, len: usize) -> &mut [u8] {
        if *envelope != self.envelope {
            self.change_envelope(envelope);
        }
        self.space(len)
    }

    /// What was last reserved.
    pub fn reserved(&mut self) -> &[u8] {
        self.space(self.reserved)
    }

    /// The packet may stay hidden until [`Writer::release`].
    #[inline(always)]
    pub fn commit(&mut self, corrupted: bool, stores: Stores) {
        let mut stamp = stamp(if corrupted { CORRUPTED_PACKET } else { PACKET }, self.reserved);
        let (first, _) = *self.withheld.get_or_insert_with(|| (self.cursor, std::mem::take(&mut stamp)));
        self.append(stamp, record_len(self.reserved));
        let most = if stores == Stores::Streaming { STREAMED_AT_ONCE } else { CACHED_AT_ONCE };
        if self.cursor.position - first.position >= most {
            self.release();
        }
    }

    #[inline(always)]
    pub fn release(&mut self) {
        if let Some((at, stamp)) = self.withheld.take() {
            arch::finish_streaming();
            self.mapping.stamp(at.offset).store(stamp, Ordering::Release);
        }
    }

    #[cold]
    fn change_envelope(&mut self, envelope: &Envelope) {
        self.envelope = *envelope;
        let bytes = self.space(ENVELOPE_LEN);
        bytes[..16].copy_from_slice(&envelope.source.0);
        bytes[16..32].copy_from_slice(&envelope.destination.0);
        bytes[32..36].copy_from_slice(&envelope.flow_label.to_ne_bytes());
        bytes[36..].copy_from_slice(&[envelope.traffic_class, envelope.hop_limit, 0, 0]);
        self.append(stamp(ENVELOPE, ENVELOPE_LEN), record_len(ENVELOPE_LEN));
    }

    #[inline(always)]
    fn space(&mut self, len: usize) -> &mut [u8] {
        let to_end = self.mapping.capacity - self.cursor.offset;
        if record_len(len) > to_end {
            self.append(stamp(WRAP, 0), to_end);
        }
        self.reserved = len;
        // SAFETY: the bytes are in the mapping and only ever written here, so a reader that scribbles on them
        // spoils nothing but its own input.
        unsafe { std::slice::from_raw_parts_mut(self.mapping.body(self.cursor.offset, len), len) }
    }

    #[inline(always)]
    fn append(&mut self, stamp: u64, bytes: usize) {
        let next = self.cursor.after(bytes, self.mapping.capacity);
        self.mapping.stamp(next.offset).store(0, Ordering::Relaxed);
        self.mapping.stamp(self.cursor.offset).store(stamp, Ordering::Release);
        self.cursor = next;
        let ahead = next.offset + PREFETCH_AHEAD;
        if bytes <= PREFETCH_AHEAD && ahead < self.mapping.capacity {
            for offset in (ahead - bytes..ahead).step_by(LINE) {
                arch::prefetch_for_writing(self.mapping.at(offset, LINE));
            }
        }
    }

    /// Whether the reader must be woken. Needs a full fence after the last commit.
    #[inline]
    pub fn take_sleeping_reader(&self) -> bool {
        take(&self.mapping.control().reader_asleep)
    }

    /// Asks to be woken when space is freed. Returns false if some was freed since the last look.
    pub fn await_room(&mut self) -> bool {
        self.mapping.control().writer_waiting.store(1, Ordering::SeqCst);
        std::sync::atomic::fence(Ordering::SeqCst);
        let before = self.consumed;
        self.consumed() == before
    }

    pub fn impairment(&self) -> Impairment {
        match self.mapping.control().impairment.load(Ordering::Relaxed) {
            0 => Impairment::None,
            1 => Impairment::Losses,
            _ => Impairment::Delays,
        }
    }
}

#[inline]
fn take(flag: &AtomicU32) -> bool {
    flag.load(Ordering::Relaxed) != 0 && flag.swap(0, Ordering::Relaxed) != 0
}

/// The writer broke the ring's format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Broken;

pub struct Record<'a> {
    pub envelope: &'a Envelope,
    /// The writer can still change them: copy what is to be checked.
    pub bytes: &'a [u8],
    pub corrupted: bool,
}

#[derive(Debug)]
pub struct Reader {
    mapping: Mapping,
    cursor: Cursor,
    published: u64,
    envelope: Envelope,
    peeked: usize,
}

impl Reader {
    pub fn open(file: BorrowedFd, impairment: Impairment) -> Result<Reader, Errno> {
        // The seal first: after it the size cannot fall.
        let sealed = fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK);
        let size = fs::fstat(file)?.st_size as usize;
        if !sealed || !SIZES.contains(&size) || !size.is_multiple_of(LINE) {
            return Err(Errno::PROTO);
        }
        let mapping = Mapping::new(file, size, impairment)?;
        Ok(Reader { mapping, cursor: Cursor::default(), published: 0, envelope: Envelope::default(), peeked: 0 })
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.mapping.stamp(self.cursor.offset).load(Ordering::Acquire) == 0
    }

    /// The next packet, which stays there until [`Reader::advance`].
    #[inline(always)]
    pub fn peek(&mut self) -> Result<Option<Record<'_>>, Broken> {
        // A wrap and an envelope may come first. With any more, the caller sees that the ring is not empty.
        for _ in 0..3 {
            let stamp = self.mapping.stamp(self.cursor.offset).load(Ordering::Acquire);
            let (kind, len) = (stamp >> 32, stamp as u32 as usize);
            let to_end = self.mapping.capacity - self.cursor.offset;
            if stamp == 0 {
                break;
            } else if len > Packet::MAX_LEN || record_len(len) > to_end {
                return Err(Broken);
            }
            let body = self.mapping.body(self.cursor.offset, len);
            self.peeked = record_len(len);
            match kind {
                PACKET | CORRUPTED_PACKET => {
                    // SAFETY: the bytes are in the mapping. Callers only copy them, so a writer that goes on changing
                    // them changes only what is copied.
                    let bytes = unsafe { std::slice::from_raw_parts(body, len) };
                    return Ok(Some(Record { envelope: &self.envelope, bytes, corrupted: kind == CORRUPTED_PACKET }));
                }
                ENVELOPE if len == ENVELOPE_LEN => {
                    type Fields = ([u8; 16], [u8; 16], [u8; 4], [u8; 4]);
                    // SAFETY: the record holds these 40 bytes, which need no alignment.
                    let (source, destination, flow, [traffic_class, hop_limit, ..]): Fields = unsafe {
                        let field = |at: usize| body.add(at);
                        (read(field(0)), read(field(16)), read(field(32)), read(field(36)))
                    };
                    let (source, destination, flow_label) = (Gid(source), Gid(destination), u32::from_ne_bytes(flow));
                    self.envelope =
                        Envelope { source, destination, source_port: 0, traffic_class, hop_limit, flow_label };
                }
                WRAP => self.peeked = to_end,
                _ => return Err(Broken),
            }
            self.advance();
        }
        Ok(None)
    }

    #[inline(always)]
    pub fn advance(&mut self) {
        self.cursor = self.cursor.after(self.peeked, self.mapping.capacity);
        if self.cursor.position - self.published >= PUBLISH_EVERY {
            self.publish();
        }
    }

    /// Frees what has been read.
    #[inline]
    pub fn publish(&mut self) {
        self.published = self.cursor.position;
        self.mapping.control().consumed.store(self.published, Ordering::Release);
    }

    /// Whether the writer must be woken. Needs a full fence after [`Reader::publish`].
    #[inline]
    pub fn take_waiting_writer(&self) -> bool {
        take(&self.mapping.control().writer_waiting)
    }

    /// Asks for the bell, or stops asking. After asking, a full fence must precede the last look at the ring.
    pub fn set_asleep(&self, asleep: bool) {
        let flag = &self.mapping.control().reader_asleep;
        if flag.load(Ordering::Relaxed) != asleep.into() {
            flag.store(asleep.into(), Ordering::Relaxed);
        }
    }
}

/// # Safety
/// `N` bytes at `from` must be mapped.
unsafe fn read<const N: usize>(from: *const u8) -> [u8; N] {
    // SAFETY: the caller vouches for it.
    unsafe { from.cast::<[u8; N]>().read_volatile() }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    fn pair() -> (Writer, Reader) {
        let (writer, file) = Writer::create(*SIZES.start(), Impairment::None).unwrap();
        (writer, Reader::open(file.as_fd(), Impairment::None).unwrap())
    }

    #[test]
    fn packets_and_envelopes_arrive_whole_and_in_order() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut writer, mut reader) = pair();
        let mut sent = VecDeque::new();
        for _ in 0..2000 {
            for _ in 0..rng.usize(..60) {
                let most = rng.choice([64, Packet::MAX_LEN]).unwrap();
                let mut bytes = vec![0; rng.usize(1..=most)];
                rng.fill(&mut bytes);
                let envelope = Envelope { hop_limit: rng.u8(..2), ..Envelope::default() };
                if writer.has_room(bytes.len(), rng.bool()) {
                    writer.reserve(&envelope, bytes.len()).copy_from_slice(&bytes);
                    if rng.u8(..20) != 0 {
                        writer.commit(false, rng.choice([Stores::Cached, Stores::Streaming]).unwrap());
                        sent.push_back((envelope, bytes));
                    }
                }
            }
            writer.release();
            for _ in 0..rng.usize(..60) {
                if let Some(record) = reader.peek().unwrap() {
                    assert_eq!(Some((*record.envelope, record.bytes.to_vec())), sent.pop_front());
                    reader.advance();
                } else {
                    assert!(sent.is_empty() || !reader.is_empty());
                }
            }
            reader.publish();
        }
        assert!(writer.position() > 100 * *SIZES.start() as u64);
    }

    #[test]
    fn a_hostile_end_cannot_lead_the_other_out_of_the_ring() {
        let mut rng = fastrand::Rng::with_seed(2);
        let (mut writer, mut reader) = pair();
        let mut refused = 0;
        for _ in 0..100_000 {
            let stamp = rng.u64(..6) << 32 | rng.u64(..5000);
            writer.mapping.stamp(reader.cursor.offset).store(stamp, Ordering::Relaxed);
            match reader.peek() {
                Ok(Some(_)) => reader.advance(),
                result => refused += usize::from(result.is_err()),
            }
            reader.mapping.control().consumed.store(rng.u64(..), Ordering::Relaxed);
            if writer.has_room(100, false) {
                writer.reserve(&Envelope::default(), 100).fill(0xff);
                writer.commit(false, Stores::Cached);
            }
        }
        assert!(refused > 1000);
    }

    #[test]
    fn a_file_that_could_shrink_is_refused() {
        let file = fs::memfd_create("unsealed", MemfdFlags::ALLOW_SEALING).unwrap();
        fs::ftruncate(&file, *SIZES.start() as u64).unwrap();
        assert_eq!(Reader::open(file.as_fd(), Impairment::None).unwrap_err(), Errno::PROTO);
    }
}
