//! The sockets on port 4791: an append-only `SO_REUSEPORT` group, one socket to each member that has an interface.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;

use super::steering::{self, DISCARD, QP1};
use super::vault::Vault;
use crate::udp::{self, Receiver};
use crate::{Block, Refusal, channel};

/// Sockets are added a message's worth at a time, so that a full pool still fits the vault's queue.
const GROWTH: usize = channel::MAX_FDS;

pub(super) struct Pool {
    vault: Vault,
    /// In the kernel's order.
    entries: Vec<Entry>,
}

struct Entry {
    receiver: Receiver,
    owner: Option<Block>,
}

pub(super) enum OpenError {
    /// Sockets of this user have the port, so members of a dead service may be about to bring its vault.
    Orphaned,
    Refused(Refusal),
}

impl Pool {
    pub fn open() -> Result<Self, OpenError> {
        let refused = |errno| match errno {
            Errno::ADDRINUSE => OpenError::Refused(Refusal::PortTaken),
            errno => OpenError::Refused(Refusal::system("open UDP port 4791")(errno)),
        };
        // A shared bind would silently join an existing group of this user's, and then take over its steering.
        if !udp::port_is_free().map_err(refused)? {
            return Err(Receiver::bind_shared().map_or_else(refused, |_| OpenError::Orphaned));
        }
        let mut pool = Self { vault: Vault::create().map_err(refused)?, entries: Vec::new() };
        pool.grow().and_then(|()| pool.steer()).map_err(refused)?;
        Ok(pool)
    }

    /// Takes over from a dead service. Its members keep their sockets and blocks, whether or not they have rejoined.
    pub fn inherit(vault: OwnedFd) -> Result<Self, Errno> {
        let (vault, sockets) = Vault::open(vault)?;
        let entry = |(index, socket)| Ok(Entry { receiver: Receiver::adopt(socket)?, owner: vault.owner(index)? });
        let entries = sockets.into_iter().enumerate().map(entry).collect::<Result<Vec<_>, Errno>>()?;
        if entries.len() <= DISCARD {
            return Err(Errno::PROTO);
        }
        Ok(Self { vault, entries })
    }

    pub fn vault(&self) -> BorrowedFd<'_> {
        self.vault.as_fd()
    }

    pub fn receiver(&self, index: usize) -> &Receiver {
        &self.entries[index].receiver
    }

    pub fn serves(&self, block: Block) -> bool {
        self.entries.iter().any(|entry| entry.owner == Some(block))
    }

    /// Steers `block` to an empty socket, and returns its index.
    pub fn assign(&mut self, block: Block) -> Result<usize, Errno> {
        let index = (0..self.entries.len()).find(|&index| self.is_free(index)).unwrap_or(self.entries.len());
        if index == self.entries.len() {
            self.grow()?;
        }
        while self.receiver(index).receive(&mut [])?.is_some() {}
        self.set_owner(index, Some(block)).inspect_err(|_| self.release(index))?;
        Ok(index)
    }

    /// Confirms the socket that a rejoining member already holds. False if it is another's now.
    pub fn reclaim(&mut self, index: usize, block: Block) -> Result<bool, Errno> {
        let available = self.entries.get(index).is_some_and(|entry| entry.owner == Some(block) || self.is_free(index));
        if available {
            self.set_owner(index, Some(block))?;
        }
        Ok(available)
    }

    pub fn release(&mut self, index: usize) {
        if let Err(errno) = self.set_owner(index, None) {
            // Harmless: nobody reads that socket, and giving it out again replaces the program.
            tracing::warn!(%errno, "cannot steer a departed process's packets away");
        }
    }

    fn is_free(&self, index: usize) -> bool {
        index != QP1 && index != DISCARD && self.entries[index].owner.is_none()
    }

    fn set_owner(&mut self, index: usize, owner: Option<Block>) -> Result<(), Errno> {
        self.entries[index].owner = owner;
        self.vault.record(index, owner)?;
        self.steer()
    }

    fn steer(&self) -> Result<(), Errno> {
        let routes = self.entries.iter().enumerate().filter_map(|(index, entry)| Some((index, entry.owner?)));
        steering::attach(self.receiver(QP1).as_fd(), routes)
    }

    /// If this fails, or the service dies in it, only the group's last sockets close, which moves no other.
    fn grow(&mut self) -> Result<(), Errno> {
        let receivers = (0..GROWTH).map(|_| Receiver::bind_shared()).collect::<Result<Vec<_>, _>>()?;
        self.vault.deposit(&receivers.iter().map(AsFd::as_fd).collect::<Vec<_>>())?;
        self.entries.extend(receivers.into_iter().map(|receiver| Entry { receiver, owner: None }));
        Ok(())
    }
}
