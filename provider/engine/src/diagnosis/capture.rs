//! The file of `--pcap`: raw IP packets with valid ICRCs, in pcap format.
//!
//! Each packet is one appending write, so a crash loses nothing and several processes can share the file. A process
//! marks itself as a writer by locking a byte of the file for each address it sends from. Its peers see that mark and
//! leave out what they receive from it, so that a packet appears once.

use std::hash::BuildHasher;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use rustc_hash::{FxBuildHasher, FxHashSet};
use rustix::fs::{self, FlockOperation, Mode, OFlags};
use rustix::io::{self, Errno};
use rustix::time::{ClockId, clock_gettime};
use softverbs_host::Block;
use softverbs_transport::qp::Arrival;
use softverbs_wire::{Envelope, Gid, Qpn, icrc};

use crate::{Error, Result};

/// Nanosecond timestamps, version 2.4, packets of up to 65,535 bytes, raw IP.
const FILE_HEADER: [u32; 6] = [0xa1b2_3c4d, 0x0004_0002, 0, 0, 0xffff, 101];

pub struct Capture {
    /// Gone after a failed write, since whatever followed half a record could not be read.
    file: Option<OwnedFd>,
    block: Block,
    /// The senders known to write to this file, this process among them.
    writers: FxHashSet<(Gid, Block)>,
    record: Vec<u8>,
}

fn words(words: &[u32]) -> impl Iterator<Item = u8> {
    words.iter().flat_map(|word| word.to_le_bytes())
}

impl Capture {
    pub fn open(path: &Path, block: Block) -> Result<Capture> {
        let failed = |errno| Error::new(errno, format_args!("--pcap {}: {errno}", path.display()));
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::APPEND | OFlags::CLOEXEC;
        // It holds the program's data and keys.
        let file = fs::open(path, flags, Mode::RUSR | Mode::WUSR).map_err(failed)?;
        let header: Vec<u8> = words(&FILE_HEADER).collect();
        let mut found = [0; size_of_val(&FILE_HEADER)];
        io::retry_on_intr(|| fs::flock(&file, FlockOperation::LockExclusive)).map_err(failed)?;
        match io::pread(&file, &mut found, 0) {
            Ok(0) | Err(Errno::SPIPE) => drop(io::write(&file, &header).map_err(failed)?),
            Ok(_) if found[..] == header => {}
            Ok(_) => {
                let reason = format_args!(
                    "--pcap {}: the file is not a capture of softverbs; remove it or name another",
                    path.display()
                );
                return Err(Error::new(Errno::EXIST, reason));
            }
            Err(errno) => return Err(failed(errno)),
        }
        fs::flock(&file, FlockOperation::Unlock).map_err(failed)?;
        Ok(Capture { file: Some(file), block, writers: FxHashSet::default(), record: Vec::new() })
    }

    pub fn record_sent(&mut self, envelope: &Envelope, sender: Qpn, packet: &[u8]) {
        let writer = (envelope.source, self.block);
        if self.writers.insert(writer) {
            self.lock_mark(libc::F_OFD_SETLK, libc::F_RDLCK, writer);
        }
        self.record(&with_port(envelope, sender), 0, packet);
    }

    pub fn record_received(&mut self, arrival: &Arrival, sender: Qpn, packet: &[u8]) {
        let writer = (arrival.envelope.source, Block::of(sender));
        if self.writers.contains(&writer) || self.lock_mark(libc::F_OFD_GETLK, libc::F_WRLCK, writer) == libc::F_RDLCK {
            self.writers.insert(writer);
        } else {
            self.record(&with_port(arrival.envelope, sender), arrival.ip_id, packet);
        }
    }

    /// Takes or tests the lock on a writer's byte, and returns the kind of lock that the kernel reports.
    fn lock_mark(&self, command: i32, kind: i32, writer: (Gid, Block)) -> i32 {
        let Some(file) = &self.file else { return libc::F_UNLCK };
        let l_start = (FxBuildHasher.hash_one(writer) >> 2) as i64;
        let mut lock =
            libc::flock { l_type: kind as i16, l_whence: libc::SEEK_SET as i16, l_start, l_len: 1, l_pid: 0 };
        // SAFETY: both commands take a `flock`. The call is raw because librspreload replaces libc's `fcntl`, and
        // `errno` is put back because it is the program's.
        unsafe {
            let errno = *libc::__errno_location();
            libc::syscall(libc::SYS_fcntl, file.as_raw_fd(), command, &mut lock);
            *libc::__errno_location() = errno;
        }
        lock.l_type.into()
    }

    pub fn record(&mut self, envelope: &Envelope, ip_id: u16, packet: &[u8]) {
        let Some(file) = &self.file else { return };
        let mut headers = [0; Envelope::MAX_HEADERS_LEN];
        let headers_len = envelope.write_headers(ip_id, packet.len() + icrc::LEN, &mut headers);
        let (len, time) = ((headers_len + packet.len() + icrc::LEN) as u32, clock_gettime(ClockId::Realtime));
        self.record.clear();
        self.record.extend(words(&[time.tv_sec as u32, time.tv_nsec as u32, len, len]));
        self.record.extend_from_slice(&headers[..headers_len]);
        self.record.extend_from_slice(packet);
        self.record.extend(icrc::compute(envelope, ip_id, packet).to_le_bytes());
        let written = io::retry_on_intr(|| io::write(file, &self.record));
        if written != Ok(self.record.len()) {
            crate::stderr::print(&format_args!("--pcap stops here: {}", written.err().unwrap_or(Errno::NOSPC)));
            self.file = None;
        }
    }
}

/// A packet that has met no socket gets a source port from its QPN, as on a NIC.
fn with_port(envelope: &Envelope, sender: Qpn) -> Envelope {
    let source_port = if envelope.source_port == 0 { 0xc000 | sender.get() as u16 } else { envelope.source_port };
    Envelope { source_port, ..*envelope }
}
