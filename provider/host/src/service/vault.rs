//! What lets the sockets on port 4791 outlive the service.
//!
//! When a socket of a `SO_REUSEPORT` group closes, the last one takes its index, and with it another process's packets.
//! So none may close while any is in use. The vault is a unix socket with all of them queued on it, unread: whoever
//! holds that one descriptor keeps them open, and a successor gets them back by peeking. The first message holds a
//! ledger of which block each socket serves, so that a successor leaves alone the members that have not rejoined yet.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SocketAddrUnix, SocketFlags, SocketType};

use crate::channel::{self, Frame};
use crate::{Block, sys};

/// Each message's body is the number of its descriptors.
pub(super) struct Vault {
    socket: OwnedFd,
    /// For each socket a 16-bit block number, or 0.
    ledger: OwnedFd,
}

impl Vault {
    pub fn create() -> Result<Self, Errno> {
        // Connected to itself, one descriptor both sends and receives, and nobody else can send to it.
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        net::bind(&socket, &SocketAddrUnix::new_unnamed())?;
        net::connect(&socket, &net::getsockname(&socket)?)?;
        // Until then, anybody could.
        while net::recv(&socket, &mut [0; 1], RecvFlags::DONTWAIT).is_ok() {}
        let vault = Self { socket, ledger: memfd_create("softverbs-ledger", MemfdFlags::CLOEXEC)? };
        vault.deposit(&[vault.ledger.as_fd()])?;
        Ok(vault)
    }

    /// Takes over a predecessor's vault. Also returns copies of the sockets, in the order of their deposit.
    pub fn open(socket: OwnedFd) -> Result<(Self, Vec<OwnedFd>), Errno> {
        // With an offset set, each peek moves on to the next message.
        sys::set_option(&socket, libc::SOL_SOCKET, libc::SO_PEEK_OFF, 0)?;
        let mut contents = Vec::new();
        let peek = || channel::try_receive::<usize>(socket.as_fd(), RecvFlags::PEEK).map_err(|error| error.errno());
        while let Some(mut message) = peek()? {
            for _ in 0..message.body {
                contents.push(message.fds.take().map_err(|error| error.errno())?);
            }
        }
        let mut contents = contents.into_iter();
        let ledger = contents.next().ok_or(Errno::PROTO)?;
        Ok((Self { socket, ledger }, contents.collect()))
    }

    pub fn deposit(&self, fds: &[BorrowedFd]) -> Result<(), Errno> {
        Frame::new(&fds.len()).map_err(|error| error.errno())?.try_send(self.socket.as_fd(), fds)
    }

    pub fn record(&self, index: usize, owner: Option<Block>) -> Result<(), Errno> {
        rustix::io::pwrite(&self.ledger, &owner.map_or(0, u16::from).to_ne_bytes(), 2 * index as u64).map(drop)
    }

    pub fn owner(&self, index: usize) -> Result<Option<Block>, Errno> {
        let mut entry = [0; 2];
        rustix::io::pread(&self.ledger, &mut entry, 2 * index as u64)?;
        Ok(Block::try_from(u16::from_ne_bytes(entry)).ok().filter(|block| block.is_assignable()))
    }
}

impl AsFd for Vault {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
