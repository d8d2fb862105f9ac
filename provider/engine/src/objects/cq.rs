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

/// The completions of QPs that were reset or destroyed. Taking them out at once would cost a pass over the queue for
/// each QP, so they stay until they reach its front or their room is needed.
#[derive(Debug, Default)]
struct Purged {
    /// The place of the queue's first entry.
    front: usize,
    /// A QP's entries before this place no longer count.
    ends: FxHashMap<Qpn, usize>,
    last_end: usize,
}

impl Purged {
    fn contains(&self, index: usize, completion: &Completion) -> bool {
        self.ends.get(&completion.qpn).is_some_and(|&end| self.front + index < end)
    }
}

#[derive(Debug)]
pub struct CompletionQueue {
    /// The first is never a purged one.
    entries: VecDeque<(Completion, Time)>,
    purged: Option<Box<Purged>>,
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
            purged: None,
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

    /// Exact if it is 0, and after [`CompletionQueue::sweep`].
    #[inline]
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Returns false if the completion was lost to an overrun.
    #[inline(always)]
    pub fn push(&mut self, completion: Completion) -> bool {
        if (self.is_broken || self.len() >= self.capacity as usize) && !self.make_room() {
            return false;
        }
        self.entries.push_back((completion, if self.timestamps { clock::now() } else { Time(0) }));
        self.has_entries.store(true, Ordering::Relaxed);
        self.unannounced += 1;
        true
    }

    #[cold]
    fn make_room(&mut self) -> bool {
        self.sweep();
        let is_full = self.len() >= self.capacity as usize;
        if self.is_broken || is_full && !self.ignore_overrun {
            return false;
        }
        if let Some((lost, _)) = self.entries.pop_front_if(|_| is_full) {
            *self.lost_slots.entry(lost.qpn).or_default() += lost.slots;
        }
        true
    }

    /// Returns whether the event is due at once. As on a ConnectX it is, for an unpolled completion that has raised
    /// none: programs that poll, arm and sleep rely on that.
    pub fn arm(&mut self, arm: Arm) -> bool {
        self.arm = self.arm.max(arm);
        let mut newest = (0..self.len()).rev().take(self.unannounced);
        newest.any(|index| {
            let (completion, _) = self.entries[index];
            !self.purged.as_ref().is_some_and(|purged| purged.contains(index, &completion))
                && self.disarm_for(&completion)
        })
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
        if let Some(purged) = &mut self.purged {
            purged.front += 1;
            self.skip_purged();
        }
        if self.entries.is_empty() {
            self.has_entries.store(false, Ordering::Relaxed);
        }
        Some(entry)
    }

    /// Drops the completions of a QP that is reset or destroyed, as a ConnectX does.
    pub fn purge(&mut self, qpn: Qpn) {
        self.lost_slots.remove(&qpn);
        if !self.entries.is_empty() {
            let purged = self.purged.get_or_insert_default();
            purged.last_end = purged.front + self.entries.len();
            purged.ends.insert(qpn, purged.last_end);
            self.skip_purged();
            self.has_entries.store(!self.entries.is_empty(), Ordering::Relaxed);
        }
    }

    #[cold]
    fn skip_purged(&mut self) {
        self.purged.take_if(|purged| {
            while self.entries.pop_front_if(|(first, _)| purged.contains(0, first)).is_some() {
                purged.front += 1;
            }
            purged.front >= purged.last_end
        });
    }

    /// Frees the room that purged completions still take.
    pub fn sweep(&mut self) {
        let Some(purged) = self.purged.take() else { return };
        let (announced, mut index) = (self.len().saturating_sub(self.unannounced), 0);
        self.unannounced = 0;
        self.entries.retain(|(completion, _)| {
            let stays = !purged.contains(index, completion);
            self.unannounced += usize::from(stays && index >= announced);
            index += 1;
            stays
        });
    }
}

#[cfg(test)]
mod tests {
    use softverbs_transport::qp::{Trailer, WorkKind};

    use super::*;

    fn completion(id: u64, qpn: Qpn) -> Completion {
        let (kind, status, trailer) = (WorkKind::Receive, Status::Success, Trailer::None);
        Completion { id, qpn, kind, status, trailer, len: 0, slots: 0, solicited: false, source: None }
    }

    #[test]
    fn purging_late_looks_the_same_as_purging_at_once() {
        const CAPACITY: usize = 12;
        let mut rng = fastrand::Rng::with_seed(1);
        for ignore_overrun in [false, true] {
            let mut queue =
                CompletionQueue::new(&CqOptions { ignore_overrun, ..CqOptions::default() }, CAPACITY as u32);
            // Each entry's id and QP, and whether it came before the last event.
            let mut model = VecDeque::<(u64, Qpn, bool)>::new();
            for id in 0..50_000 {
                let qpn = Qpn::new(rng.u32(..8));
                match rng.u8(..12) {
                    0 => {
                        queue.purge(qpn);
                        model.retain(|&(_, of, _)| of != qpn);
                    }
                    1 => {
                        assert_eq!(queue.arm(Arm::Any), model.iter().any(|&(.., is_announced)| !is_announced));
                        model.iter_mut().for_each(|(.., is_announced)| *is_announced = true);
                    }
                    2..6 => assert_eq!(queue.pop().map(|(entry, _)| entry.id), model.pop_front().map(|(id, ..)| id)),
                    _ => {
                        let is_full = model.len() == CAPACITY;
                        model.pop_front_if(|_| is_full && ignore_overrun);
                        let fits = model.len() < CAPACITY;
                        assert_eq!(queue.push(completion(id, qpn)), fits);
                        model.extend(fits.then_some((id, qpn, false)));
                    }
                }
                assert_eq!(queue.has_entries.load(Ordering::Relaxed), !model.is_empty());
            }
        }
    }
}
