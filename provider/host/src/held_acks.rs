//! ACKs that a process is holding back, noted where the service finds them however the process ends.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::Errno;
use rustix::mm::{self, MapFlags, ProtFlags};
use softverbs_wire::{Envelope, Gid};

/// A BTH and an AETH.
pub(crate) type Ack = [u8; 16];

/// The two addresses, the ACK, and the rest of the envelope.
const RECORD_WORDS: usize = 7;
/// A word that says which record is held, or 0 for none, then two records. A new ACK goes into the other record, so
/// that a process killed halfway leaves the one before intact.
const SLOT_WORDS: usize = 1 + 2 * RECORD_WORDS;
const PAGE_LEN: usize = size_of::<Page>();
const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

type Page = [[AtomicU64; SLOT_WORDS]; HeldAcks::SLOTS];

/// A page shared with the service. When this process ends or leaves, the service sends what is still held, with its
/// ICRC, before it does anything else for the process. Each slot must have one writer at a time.
pub struct HeldAcks(NonNull<Page>);

// SAFETY: the page is owned by this value and holds only atomics.
unsafe impl Send for HeldAcks {}
// SAFETY: as above.
unsafe impl Sync for HeldAcks {}

impl HeldAcks {
    pub const SLOTS: usize = 16;

    /// Also returns the page's file, for the service.
    pub(crate) fn create() -> Result<(Self, OwnedFd), Errno> {
        let file = memfd_create("softverbs-held-acks", MemfdFlags::CLOEXEC)?;
        rustix::fs::ftruncate(&file, PAGE_LEN as u64)?;
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let page = unsafe { mm::mmap(std::ptr::null_mut(), PAGE_LEN, READ_WRITE, MapFlags::SHARED, &file, 0) }?;
        Ok((Self(NonNull::new(page.cast()).ok_or(Errno::NOMEM)?), file))
    }

    /// Replaces what `slot` holds. The envelope's source port is not kept: the service sends from its own.
    #[inline]
    pub fn hold(&self, slot: usize, envelope: &Envelope, ack: &Ack) {
        let [current, records @ ..] = &self.page()[slot];
        let spare = usize::from(current.load(Ordering::Relaxed) == 1);
        for (word, value) in records[spare * RECORD_WORDS..].iter().zip(encode(envelope, ack)) {
            word.store(value, Ordering::Release);
        }
        current.store(spare as u64 + 1, Ordering::Release);
    }

    #[inline]
    pub fn release(&self, slot: usize) {
        self.page()[slot][0].store(0, Ordering::Release);
    }

    /// Swaps in a private page, so that a forked child cannot touch its parent's ACKs.
    pub(crate) fn unshare(&self) {
        let flags = MapFlags::PRIVATE | MapFlags::FIXED;
        // SAFETY: this replaces our own mapping with another as valid. It adds no mapping, so it does not fail.
        let _ = unsafe { mm::mmap_anonymous(self.0.as_ptr().cast(), PAGE_LEN, READ_WRITE, flags) };
    }

    #[inline]
    fn page(&self) -> &Page {
        // SAFETY: mapped and aligned until drop, and any bytes are valid atomics.
        unsafe { self.0.as_ref() }
    }
}

impl Drop for HeldAcks {
    fn drop(&mut self) {
        // SAFETY: our own mapping, to which no reference remains.
        let _ = unsafe { mm::munmap(self.0.as_ptr().cast(), PAGE_LEN) };
    }
}

/// What a departed process left in its page. Reading the file, unlike mapping it, cannot fault.
pub(crate) fn left_behind(file: BorrowedFd) -> Vec<(Envelope, Ack)> {
    let mut page = [0; PAGE_LEN];
    if rustix::io::pread(file, &mut page, 0) != Ok(PAGE_LEN) {
        return Vec::new();
    }
    let words: Vec<u64> = page.as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word)).collect();
    let held = |slot: &[u64]| slot[1..].as_chunks().0.get(slot[0].checked_sub(1)? as usize).map(decode);
    words.chunks(SLOT_WORDS).filter_map(held).collect()
}

#[inline]
fn encode(envelope: &Envelope, ack: &Ack) -> [u64; RECORD_WORDS] {
    let [source, destination, ack] = [envelope.source.0, envelope.destination.0, *ack].map(u128::from_le_bytes);
    let high = |value: u128| (value >> 64) as u64;
    let rest =
        u64::from(envelope.flow_label) << 16 | u64::from(envelope.hop_limit) << 8 | u64::from(envelope.traffic_class);
    [source as u64, high(source), destination as u64, high(destination), ack as u64, high(ack), rest]
}

fn decode(record: &[u64; RECORD_WORDS]) -> (Envelope, Ack) {
    let bytes = |at: usize| (u128::from(record[at + 1]) << 64 | u128::from(record[at])).to_le_bytes();
    let rest = record[6];
    let envelope = Envelope {
        source: Gid(bytes(0)),
        destination: Gid(bytes(2)),
        source_port: 0,
        traffic_class: rest as u8,
        hop_limit: (rest >> 8) as u8,
        flow_label: (rest >> 16) as u32,
    };
    (envelope, bytes(4))
}
