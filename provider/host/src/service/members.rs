//! The processes that have joined: their blocks, their multicast groups, and sending them events.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;

use softverbs_wire::Gid;

use super::outbox::Outbox;
use crate::protocol::{Event, Process, Seat};
use crate::{Block, Profile, Refusal, sys};

pub(super) struct Member {
    pub pid: u32,
    pub profile: Profile,
    pub seat: Seat,
    pub held_acks: OwnedFd,
    pub events: Outbox,
    pub groups: BTreeSet<Gid>,
    /// The groups whose members it has asked for since they last changed.
    pub watched_groups: BTreeSet<Gid>,
}

pub(super) struct Members {
    by_block: BTreeMap<Block, Member>,
    /// Where the search for a free block starts. It moves on cyclically, so that packets for a dead process's QPs do
    /// not reach its successor's.
    cursor: usize,
    /// The blocks that were marked when this service started, until their owners come back.
    absent: BTreeSet<Block>,
    pub events_dropped: u64,
}

impl Members {
    pub fn new(absent: BTreeSet<Block>) -> Self {
        Self { by_block: BTreeMap::new(), cursor: sys::random() as usize % Block::COUNT, absent, events_dropped: 0 }
    }

    pub fn get(&self, block: Block) -> Option<&Member> {
        self.by_block.get(&block)
    }

    pub fn get_mut(&mut self, block: Block) -> Option<&mut Member> {
        self.by_block.get_mut(&block)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Member> {
        self.by_block.values()
    }

    /// The owner of `to`, if it is in the same fabric as the owner of `from`.
    pub fn peer(&self, from: Block, to: Block) -> Option<&Member> {
        let fabric = &self.get(from)?.profile.fabric;
        self.get(to).filter(|peer| peer.profile.fabric == *fabric)
    }

    pub fn processes(&self) -> Vec<Process> {
        let describe =
            |member: &Member| Process { pid: member.pid, block: member.seat.block, profile: member.profile.clone() };
        self.iter().map(describe).collect()
    }

    /// An absent member's block is the last resort.
    pub fn next_free_block(&mut self, is_reserved: impl Fn(Block) -> bool) -> Option<Block> {
        let mut free = (self.cursor..Block::COUNT)
            .chain(0..self.cursor)
            .filter_map(|index| Block::try_from(index as u16).ok())
            .filter(|&block| block.is_assignable() && self.get(block).is_none() && !is_reserved(block));
        let block = free.clone().find(|block| !self.absent.contains(block)).or_else(|| free.next())?;
        self.cursor = block.index() + 1;
        Some(block)
    }

    pub fn insert(&mut self, member: Member) {
        self.absent.remove(&member.seat.block);
        self.by_block.insert(member.seat.block, member);
    }

    pub fn remove(&mut self, block: Block) -> Option<Member> {
        for group in self.get(block)?.groups.clone() {
            self.set_membership(block, group, false);
        }
        self.by_block.remove(&block)
    }

    /// Queues an event for the owner of `block`, if there is one.
    pub fn notify(&mut self, block: Block, event: &Event, fds: Vec<OwnedFd>) -> Result<(), Refusal> {
        let Some(member) = self.by_block.get_mut(&block) else { return Ok(()) };
        member.events.send(event, fds).inspect_err(|_| self.events_dropped += 1)
    }

    pub fn flush_stalled(&mut self) {
        self.by_block.values_mut().filter(|member| member.events.is_stalled()).for_each(|member| member.events.flush());
    }

    pub fn set_membership(&mut self, block: Block, group: Gid, joined: bool) {
        let Some(member) = self.get_mut(block) else { return };
        let changed = if joined { member.groups.insert(group) } else { member.groups.remove(&group) };
        if !changed {
            return;
        }
        let fabric = member.profile.fabric.clone();
        let neighbours = self.by_block.values_mut().filter(|other| other.profile.fabric == fabric);
        let watchers = neighbours.filter_map(|other| other.watched_groups.remove(&group).then_some(other.seat.block));
        for watcher in watchers.collect::<Vec<_>>() {
            // Counted if it fails, and there is nobody to tell.
            let _ = self.notify(watcher, &Event::GroupChanged(group), Vec::new());
        }
    }

    /// The members of `group` that `asker` can reach. It is told when they next change.
    pub fn watch_group(&mut self, asker: Block, group: Gid) -> Vec<Block> {
        if let Some(member) = self.get_mut(asker) {
            member.watched_groups.insert(group);
        }
        let in_group = |&block: &Block| self.peer(asker, block).is_some_and(|peer| peer.groups.contains(&group));
        self.by_block.keys().copied().filter(in_group).collect()
    }
}
