//! Both ends of a ring, while somebody stores anything anywhere in its memory.

use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};

use serde::{Deserialize, Serialize};
use softverbs_engine::Stores;
use softverbs_engine::ring::{Impairment, Reader, SIZES, Writer};
use softverbs_wire::{Envelope, Header, Packet};

use crate::decode::datagrams;

const SIZE: usize = *SIZES.start();
const LINE: usize = 64;

#[derive(Serialize, Deserialize)]
enum Step {
    /// Packets of `len` bytes that start with `head`, as many of `count` as fit.
    Write {
        count: u8,
        head: Vec<u8>,
        len: u16,
        hop_limit: u8,
        is_control: bool,
        commits: bool,
        corrupted: bool,
    },
    Read {
        count: u8,
    },
    Publish,
    Sleep(bool),
    /// Stores `bytes` at the same offset in `more + 1` cache lines.
    Scribble {
        line: u16,
        more: u8,
        offset: u8,
        bytes: [u8; 8],
    },
    /// Packets are streamed until the next release.
    Stream,
    Release,
}

pub fn seeds(capture: &[u8]) -> Vec<Vec<u8>> {
    let steps = datagrams(capture).into_iter().take(4).flat_map(|mut head| {
        let len = head.len() as u16;
        head.truncate(Header::MAX_LEN);
        let write =
            Step::Write { count: 9, head, len, hop_limit: 64, is_control: false, commits: true, corrupted: false };
        [write, Step::Release, Step::Read { count: 8 }, Step::Publish]
    });
    let scribble = Step::Scribble { line: 0, more: 99, offset: 0, bytes: (1 << 32 | 16u64).to_ne_bytes() };
    vec![crate::script(steps.chain([scribble, Step::Read { count: 8 }]))]
}

struct Ring {
    writer: Writer,
    reader: Reader,
    file: OwnedFd,
    stores: Stores,
    /// Until then, the writer may hide what it has committed.
    is_released: bool,
    /// What the reader must get. `None` once the memory has been tampered with.
    unread: Option<VecDeque<(Envelope, Vec<u8>, bool)>>,
    /// The addresses that the reader's records have spanned.
    span: (usize, usize),
}

pub fn run(input: &[u8]) {
    let (writer, file) = Writer::create(SIZE, Impairment::None).unwrap();
    let reader = Reader::open(file.as_fd(), Impairment::None).unwrap();
    let mut ring = Ring {
        writer,
        reader,
        file,
        stores: Stores::Cached,
        is_released: true,
        unread: Some(VecDeque::new()),
        span: (usize::MAX, 0),
    };
    let mut consumed = 0;
    for step in crate::steps(input).take(64) {
        ring.take(step);
        let before = std::mem::replace(&mut consumed, ring.writer.consumed());
        assert!((before..=ring.writer.position()).contains(&consumed));
        assert!(ring.writer.position() - consumed <= SIZE as u64, "the writer has lapped the reader");
    }
}

impl Ring {
    fn take(&mut self, step: Step) {
        match step {
            Step::Write { count, head: mut bytes, len, hop_limit, is_control, commits, corrupted } => {
                bytes.resize(usize::from(len).clamp(1, Packet::MAX_LEN), count);
                let envelope = Envelope { hop_limit, ..Envelope::default() };
                for _ in 0..count {
                    if !self.writer.has_room(bytes.len(), is_control) {
                        self.writer.await_room();
                        break;
                    }
                    self.writer.reserve(&envelope, bytes.len()).copy_from_slice(&bytes);
                    if commits {
                        self.writer.commit(corrupted, self.stores);
                        self.is_released = false;
                        self.unread
                            .iter_mut()
                            .for_each(|unread| unread.push_back((envelope, bytes.clone(), corrupted)));
                    }
                }
                self.writer.take_sleeping_reader();
            }
            Step::Read { count } => _ = (0..count).all(|_| self.read()),
            Step::Publish => {
                self.reader.publish();
                self.reader.take_waiting_writer();
            }
            Step::Stream => self.stores = Stores::Streaming,
            Step::Release => {
                self.writer.release();
                (self.stores, self.is_released) = (Stores::Cached, true);
            }
            Step::Sleep(asleep) => self.reader.set_asleep(asleep),
            Step::Scribble { line, more, offset, bytes } => {
                self.unread = None;
                for line in usize::from(line)..=usize::from(line) + usize::from(more) {
                    let at = (line * LINE % SIZE + usize::from(offset) % LINE).min(SIZE - bytes.len());
                    rustix::io::pwrite(&self.file, &bytes, at as u64).unwrap();
                }
            }
        }
    }

    /// Returns whether there may be more.
    fn read(&mut self) -> bool {
        match self.reader.peek() {
            Ok(Some(record)) => {
                let place = record.bytes.as_ptr_range();
                self.span = (self.span.0.min(place.start.addr()), self.span.1.max(place.end.addr()));
                assert!(record.bytes.len() <= Packet::MAX_LEN && self.span.1 - self.span.0 <= SIZE);
                let bytes = record.bytes.to_vec();
                let head = &bytes[..bytes.len().min(Header::MAX_LEN)];
                assert_eq!(Packet::parse_with_head(head, record.bytes).is_ok(), Packet::parse(&bytes).is_ok());
                if let Some(unread) = &mut self.unread {
                    assert_eq!(unread.pop_front(), Some((*record.envelope, bytes, record.corrupted)));
                }
                self.reader.advance();
                true
            }
            Ok(None) => {
                let is_empty = self.reader.is_empty();
                let is_owed = self.is_released && self.unread.as_ref().is_some_and(|unread| !unread.is_empty());
                assert!(!(is_empty && is_owed), "packets were lost");
                !is_empty
            }
            Err(_) => {
                assert!(self.unread.is_none(), "an honest writer was refused");
                false
            }
        }
    }
}
