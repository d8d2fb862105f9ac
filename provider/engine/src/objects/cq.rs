//! A completion queue.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rustc_hash::FxHashMap;
use softverbs_transport::Time;
use softverbs_transport::qp::{Completion, Status};
use softverbs_wire::Qpn;

use super::{Channel, EventCounts};
use crate::{CqOptions, clock};

/// Which completion raises the next event, from none to any.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Arm {
    None,
    Solicited,
    Any,
}

#[derive(Debug)]
pub struct CompletionQueue {
    entries: VecDeque<(Completion, Time)>,
    /// Lets a poller see an empty queue without waiting for the device's lock.
    pub has_entries: Arc<AtomicBool>,
    pub capacity: u32,
    /// The size that the program asked for, which is all that other devices promise.
    pub asked: u32,
    /// Under `--check`, the completions that posted work will cause and the program has not polled.
    pub expected: u32,
    pub channel: Option<Channel>,
    pub tag: u64,
    arm: Arm,
    pub is_broken: bool,
    pub events: EventCounts,
    /// How many of the newest entries came after the last event.
    unannounced: usize,
    timestamps: bool,
    ignore_overrun: bool,
    /// The send queue slots of overwritten completions, which the QP's next one frees.
    lost_slots: FxHashMap<Qpn, u32>,
}

impl CompletionQueue {
    pub fn new(options: &CqOptions, capacity: u32) -> CompletionQueue {
        let &CqOptions { entries, channel, tag, timestamps, ignore_overrun, .. } = options;
        CompletionQueue {
            entries: VecDeque::new(),
            has_entries: Arc::default(),
            capacity,
            asked: capacity.min(entries as u32),
            expected: 0,
            channel,
            tag,
            arm: Arm::None,
            is_broken: false,
            events: EventCounts::default(),
            unannounced: 0,
            timestamps,
            ignore_overrun,
            lost_slots: FxHashMap::default(),
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Returns false if the completion was lost to an overrun.
    #[inline(always)]
    pub fn push(&mut self, completion: Completion) -> bool {
        if self.is_broken || self.len() >= self.capacity as usize {
            if self.is_broken || !self.ignore_overrun {
                return false;
            }
            self.overwrite_oldest();
        }
        self.entries.push_back((completion, if self.timestamps { clock::now() } else { Time(0) }));
        self.has_entries.store(true, Ordering::Relaxed);
        self.unannounced += 1;
        true
    }

    #[cold]
    fn overwrite_oldest(&mut self) {
        if let Some((lost, _)) = self.entries.pop_front() {
            *self.lost_slots.entry(lost.qpn).or_default() += lost.slots;
        }
    }

    /// Returns whether the event is due at once. As on a ConnectX it is, for an unpolled completion that has raised
    /// none: programs that poll, arm and sleep rely on that.
    pub fn arm(&mut self, arm: Arm) -> bool {
        self.arm = self.arm.max(arm);
        let mut newest = (0..self.len()).rev().take(self.unannounced);
        newest.any(|index| self.disarm_for(&{ self.entries[index].0 }))
    }

    /// Whether this completion raises the event that the queue is armed for.
    #[inline]
    pub fn disarm_for(&mut self, completion: &Completion) -> bool {
        let fires = match self.arm {
            Arm::None => return false,
            Arm::Solicited => completion.solicited || completion.status != Status::Success,
            Arm::Any => true,
        };
        if fires {
            (self.arm, self.unannounced) = (Arm::None, 0);
        }
        fires
    }

    #[inline]
    pub fn pop(&mut self) -> Option<(Completion, Time)> {
        let mut entry = self.entries.pop_front()?;
        if self.ignore_overrun && entry.0.slots != 0 {
            entry.0.slots += self.lost_slots.remove(&entry.0.qpn).unwrap_or(0);
        }
        if self.entries.is_empty() {
            self.has_entries.store(false, Ordering::Relaxed);
        }
        Some(entry)
    }

    /// Drops the completions of a QP that is reset or destroyed, as a ConnectX does. Returns how many were receives.
    pub fn purge(&mut self, qpn: Qpn) -> usize {
        let receives = self.entries.iter().filter(|(entry, _)| entry.qpn == qpn && entry.kind.is_receive()).count();
        self.lost_slots.remove(&qpn);
        self.entries.retain(|(completion, _)| completion.qpn != qpn);
        self.has_entries.store(!self.entries.is_empty(), Ordering::Relaxed);
        receives
    }
}
