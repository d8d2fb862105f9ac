//! One round of receiving and sending.

use std::sync::atomic::{Ordering, fence};

use super::turn::Turn;
use super::{Attachment, Habits};
use crate::device::Core;
use crate::link::Stop;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pumper {
    /// A poll, after which the program may be about to answer.
    Program,
    /// Anything else.
    Device,
}

impl Core {
    /// Whether the program has gone on polling instead of answering. Its QPs' ACKs are then no longer held.
    fn answers_are_overdue(&mut self) -> bool {
        let mut are_overdue = false;
        for &qpn in &self.schedule.held_acks {
            if let Some(qp) = self.qps.find(qpn) {
                qp.standing.answers_at_once &= qp.standing.asked_at.is_some_and(|pump| self.habits.is_recent(pump));
                are_overdue |= !qp.standing.answers_at_once;
            }
        }
        are_overdue
    }
}

impl Attachment {
    /// Returns how many packets came and went.
    #[inline]
    pub fn pump(&mut self, core: &mut Core, pumper: Pumper) -> u32 {
        let mut moved = 0;
        let gives_up_acks =
            !core.schedule.held_acks.is_empty() && (pumper == Pumper::Device || core.answers_are_overdue());
        if gives_up_acks || !core.schedule.ready.is_empty() {
            moved += self.transmit(core);
        }
        if let Some((file, bell)) = self.outlets.neighbours.loopback.take() {
            self.add_ring(core, file, bell);
        }
        let unannounced_writes = core.unannounced_writes;
        moved += self.inbox.receive(core, &self.outlets);
        if core.unannounced_writes != unannounced_writes && pumper == Pumper::Device {
            core.habits.lingers = Habits::LINGER_TRIES;
        }
        let may_hold = pumper == Pumper::Program && core.habits.answers_again.holds() && core.observer.taps.is_none();
        moved += self.give_turns(core, if may_hold { Turn::MayHoldAck } else { Turn::Ordinary });
        self.flush(core);
        moved
    }

    /// Sends all that can go now, held ACKs included.
    #[inline]
    pub fn transmit(&mut self, core: &mut Core) -> u32 {
        core.habits.batch = (0, 0);
        for index in 0..core.schedule.held_acks.len() {
            if let Some(qp) = core.qps.find(core.schedule.held_acks[index]) {
                core.schedule.make_ready(qp);
            }
        }
        let moved = self.give_turns(core, Turn::Ordinary);
        self.flush(core);
        for (slot, _) in core.schedule.held_acks.drain(..).enumerate() {
            self.client.held_acks().release(slot);
        }
        moved
    }

    #[inline(always)]
    fn give_turns(&mut self, core: &mut Core, turn: Turn) -> u32 {
        let mut moved = 0;
        for _ in 0..core.schedule.ready.len() {
            let Some(qpn) = core.schedule.ready.pop_front() else { break };
            moved += self.serve(core, qpn, turn).0;
        }
        if !core.schedule.gates.is_empty() {
            moved += self.open_gates(core);
        }
        moved
    }

    fn open_gates(&mut self, core: &mut Core) -> u32 {
        let mut moved = 0;
        for index in 0..core.schedule.gates.len() {
            for _ in 0..core.schedule.gates[index].1.len() {
                let Some(qpn) = core.schedule.gates[index].1.pop_front() else { break };
                let (sent, stop) = self.serve(core, qpn, Turn::Admitted);
                moved += sent;
                let (gate, waiting) = &mut core.schedule.gates[index];
                if stop == Some(Stop::At(*gate)) {
                    if !self.outlets.has_stalled(*gate) {
                        break;
                    }
                    // Unreliable QPs behind this one wait no longer.
                    waiting.rotate_left(1);
                }
            }
        }
        moved
    }

    /// Ends a round: nothing stays in a half-built train, and sleeping peers are woken.
    #[inline]
    pub fn flush(&mut self, core: &mut Core) {
        if let Some(trains) = &mut self.outlets.trains {
            trains.send(&mut core.observer);
            core.schedule.wants_thread |= trains.is_stuck();
        }
        if self.outlets.neighbours.release() || self.inbox.has_freed() {
            fence(Ordering::SeqCst);
            self.outlets.neighbours.wake_readers();
            self.inbox.wake_writers();
        }
    }
}
