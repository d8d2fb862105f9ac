//! Work queues. They grow as they are used and keep their buffers, so a deep queue is cheap and a warm one never
//! allocates.

use std::ops::{Index, IndexMut};

use super::{Refusal, Sge};

/// A first-in, first-out queue whose entries are numbered for ever and reused in place.
#[derive(Debug, Default)]
pub(super) struct Slots<T> {
    /// Empty or a power of two long.
    slots: Vec<T>,
    head: u64,
    tail: u64,
}

impl<T: Default> Slots<T> {
    /// The number of the oldest entry.
    #[inline]
    pub fn head(&self) -> u64 {
        self.head
    }

    /// The number that the next entry gets.
    #[inline]
    pub fn tail(&self) -> u64 {
        self.tail
    }

    #[inline]
    pub fn len(&self) -> usize {
        (self.tail - self.head) as usize
    }

    #[inline]
    pub fn front(&self) -> Option<&T> {
        (self.head != self.tail).then(|| &self[self.head])
    }

    /// Appends an entry, which holds whatever its slot held last.
    #[inline]
    pub fn push(&mut self) -> &mut T {
        if self.len() == self.slots.len() {
            self.grow();
        }
        let number = self.tail;
        self.tail += 1;
        &mut self[number]
    }

    #[inline]
    pub fn pop_front(&mut self) -> Option<&mut T> {
        let number = self.head;
        (number != self.tail).then(|| {
            self.head += 1;
            &mut self[number]
        })
    }

    pub fn pop_back(&mut self) -> &T {
        self.tail -= 1;
        &self[self.tail]
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        (self.head..self.tail).map(|number| &self[number])
    }

    #[cold]
    fn grow(&mut self) {
        let old_len = self.slots.len();
        self.slots.resize_with((old_len * 2).max(1), T::default);
        for number in self.head..self.tail {
            self.slots.swap(number as usize & (old_len - 1), number as usize & (old_len * 2 - 1));
        }
    }
}

impl<T> Index<u64> for Slots<T> {
    type Output = T;
    #[inline]
    fn index(&self, number: u64) -> &T {
        &self.slots[number as usize & (self.slots.len() - 1)]
    }
}

impl<T> IndexMut<u64> for Slots<T> {
    #[inline]
    fn index_mut(&mut self, number: u64) -> &mut T {
        let mask = self.slots.len() - 1;
        &mut self.slots[number as usize & mask]
    }
}

/// Replaces `list` with `sges` and returns the bytes that they name.
#[inline]
pub(super) fn store_list(list: &mut Vec<Sge>, sges: &[Sge]) -> u64 {
    list.clear();
    match sges {
        [only] => list.push(*only),
        _ => list.extend_from_slice(sges),
    }
    total_len(sges)
}

#[inline]
pub(super) fn total_len(sges: &[Sge]) -> u64 {
    sges.iter().map(|sge| u64::from(sge.len)).sum()
}

#[derive(Debug, Default)]
pub(super) struct Receive {
    pub id: u64,
    pub capacity: u64,
    pub list: Vec<Sge>,
}

/// The receives posted to one QP, or to a shared receive queue.
#[derive(Debug)]
pub struct ReceiveQueue {
    pub depth: u32,
    pub max_sges: u32,
    pub(super) posted: Slots<Receive>,
}

impl ReceiveQueue {
    pub fn new(depth: u32, max_sges: u32) -> ReceiveQueue {
        ReceiveQueue { depth, max_sges, posted: Slots::default() }
    }

    #[inline]
    pub fn post(&mut self, id: u64, sges: &[Sge]) -> Result<(), Refusal> {
        if sges.len() > self.max_sges as usize {
            return Err(Refusal::TooManySges { asked: sges.len(), granted: self.max_sges });
        }
        if self.len() >= self.depth as usize {
            return Err(Refusal::ReceiveQueueFull { depth: self.depth });
        }
        let receive = self.posted.push();
        receive.id = id;
        receive.capacity = store_list(&mut receive.list, sges);
        Ok(())
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.posted.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether a posted receive names this key.
    pub fn uses_key(&self, key: u32) -> bool {
        self.posted.iter().flat_map(|receive| &receive.list).any(|sge| sge.key == key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_keep_their_order_while_growing() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut slots = Slots::<u64>::default();
        for _ in 0..10_000 {
            if rng.u8(..5) < 3 {
                let number = slots.tail();
                *slots.push() = number;
            } else if slots.len() > 0 {
                let number = slots.head();
                assert_eq!(slots.pop_front().copied(), Some(number));
            }
        }
        assert!(slots.iter().copied().eq(slots.head()..slots.tail()));
    }
}
