//! Completion queues and channels.

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use softverbs_transport::Time;
use softverbs_transport::qp::{Completion, Status, WorkKind};

use super::Context;
use crate::device::{Core, Locked};
use crate::diagnosis::check;
use crate::diagnosis::counters::Counter;
use crate::diagnosis::failure::Story;
use crate::objects::{Arm, CompletionQueue, EventSource};
use crate::{Channel, Cq, Error, Event, EventCounts, EventQueue, Result};

#[derive(Clone, Copy, Debug, Default)]
pub struct CqOptions {
    pub entries: i64,
    pub channel: Option<Channel>,
    pub vector: i64,
    /// Comes back in its events.
    pub tag: u64,
    pub timestamps: bool,
    /// When it is full, the oldest completion is lost and nothing fails.
    pub ignore_overrun: bool,
}

/// What polling a CQ takes.
#[derive(Clone, Debug)]
pub struct CqPoller {
    pub handle: Cq,
    has_entries: Arc<AtomicBool>,
}

impl Context {
    /// All vectors are alike. There are several because programs spread their CQs over them.
    pub const COMPLETION_VECTORS: u32 = 16;

    /// The descriptor is read as [`EventQueue`] describes, and stays the channel's to close.
    pub fn create_channel(self) -> Result<(Channel, RawFd)> {
        let events = EventQueue::new()?;
        let fd = events.as_fd().as_raw_fd();
        Ok((self.device.lock().core.resources.channels.insert(self.id, events), fd))
    }

    pub fn destroy_channel(self, channel: Channel) -> Result<()> {
        self.device.lock().core.resources.channels.remove(self.id, channel).map(drop)
    }

    /// Before a read of the channel's descriptor. If that would block, this first looks for the event for a moment.
    pub fn anticipate_cq_event(self, channel: Channel) {
        self.device.anticipate(channel);
    }

    /// After a read of the channel's descriptor: the tag of the CQ that has an event.
    pub fn take_cq_event(self, channel: Channel) -> Option<u64> {
        let resources = &mut self.device.lock().core.resources;
        let cq = resources.channels.find(channel)?.1.pop()?;
        let queue = &mut resources.cqs[cq];
        queue.events.completion = queue.events.completion.wrapping_add(1);
        Some(queue.tag)
    }

    /// One less than a power of two, as on hardware, unless the limit comes first.
    fn cq_capacity(self, entries: i64) -> Result<u32> {
        let most = self.limits().max_cqe;
        match self.within("cqe", entries, "max_cqe", most)? {
            0 => Err(Error::invalid("cqe is 0, but a CQ holds at least 1")),
            entries => Ok(((entries + 1).next_power_of_two() - 1).min(most)),
        }
    }

    /// Also returns how many completions it holds.
    pub fn create_cq(self, options: &CqOptions) -> Result<(CqPoller, u32)> {
        let capacity = self.cq_capacity(options.entries)?;
        if !(0..Self::COMPLETION_VECTORS.into()).contains(&options.vector) {
            let (vector, count) = (options.vector, Self::COMPLETION_VECTORS);
            return Err(Error::invalid(format_args!("comp_vector is {vector}, but num_comp_vectors is {count}")));
        }
        let resources = &mut self.device.lock().core.resources;
        resources.cqs.ensure_room("max_cq", self.limits().max_cq)?;
        if let Some(channel) = options.channel {
            resources.channels.argument(self.id, channel)?;
            resources.channels.retain(channel);
        }
        let queue = CompletionQueue::new(options, capacity);
        let has_entries = queue.has_entries.clone();
        Ok((CqPoller { handle: resources.cqs.insert(self.id, queue), has_entries }, capacity))
    }

    /// Returns how many completions it holds now.
    pub fn resize_cq(self, cq: Cq, entries: i64) -> Result<u32> {
        let capacity = self.cq_capacity(entries)?;
        let mut state = self.device.lock();
        let (core, attachment) = state.parts();
        // Hardware would long have finished what was posted.
        attachment.into_iter().for_each(|attachment| attachment.settle(core));
        let queue = core.resources.cqs.get(self.id, cq)?;
        queue.sweep();
        if queue.len() as i64 > entries.min(capacity.into()) {
            return Err(Error::invalid(format_args!(
                "cqe is {entries}, but {} completions wait to be polled",
                queue.len()
            )));
        }
        (queue.capacity, queue.asked) = (capacity, entries.min(capacity.into()) as u32);
        Ok(capacity)
    }

    /// Its unread events are dropped.
    pub fn destroy_cq(self, cq: Cq) -> Result<EventCounts> {
        let resources = &mut self.device.lock().core.resources;
        let queue = resources.cqs.remove(self.id, cq)?;
        if let Some(channel) = queue.channel {
            resources.channels[channel].purge(cq.subject());
            resources.channels.release(channel);
        }
        resources.contexts[self.id].purge(EventSource::Cq(cq).subject());
        Ok(queue.events)
    }

    /// Asks for one event.
    pub fn req_notify_cq(self, cq: Cq, solicited_only: bool) -> Result<()> {
        let mut state = self.device.lock();
        let (core, attachment) = state.parts();
        let queue = core.resources.cqs.get(self.id, cq)?;
        if queue.arm(if solicited_only { Arm::Solicited } else { Arm::Any }) {
            core.resources.to_notify.push(cq);
        }
        if let Some(attachment) = attachment.filter(|_| !core.habits.waits_in_our_read) {
            attachment.end_lease(core, &self.device.pulse);
        }
        Ok(())
    }

    /// Hands up to `most` completions to `sink`, each with its time if the CQ keeps that, and returns how many.
    /// If there are none, it moves packets first. `sink` runs under the device's lock.
    #[inline(always)]
    pub fn poll_cq(self, cq: &CqPoller, most: usize, sink: impl FnMut(&Completion, Time)) -> usize {
        let pulse = &self.device.pulse;
        if cq.has_entries.load(Relaxed) {
            return self.hand_over(self.device.lock(), cq.handle, most, sink);
        }
        let Some(mut state) = (!pulse.is_contended()).then(|| self.device.try_lock()).flatten() else {
            // Whoever has the lock is doing the work, and may need this core for it.
            if pulse.count_empty_poll().is_multiple_of(32) {
                rustix::thread::sched_yield();
            }
            std::hint::spin_loop();
            return self.poll_cq_again(cq, most, sink);
        };
        let (core, Some(attachment)) = state.parts() else { return 0 };
        if attachment.poll(core, pulse) && !cq.has_entries.load(Relaxed) {
            state = self.device.rest_and_look_again(state);
        }
        if cq.has_entries.load(Relaxed) { self.hand_over(state, cq.handle, most, sink) } else { 0 }
    }

    /// Like [`Context::poll_cq`], but moves no packets: for `ibv_next_poll`.
    #[inline(always)]
    pub fn poll_cq_again(self, cq: &CqPoller, most: usize, sink: impl FnMut(&Completion, Time)) -> usize {
        if cq.has_entries.load(Relaxed) { self.hand_over(self.device.lock(), cq.handle, most, sink) } else { 0 }
    }

    #[inline(always)]
    fn hand_over(self, mut state: Locked, cq: Cq, most: usize, mut sink: impl FnMut(&Completion, Time)) -> usize {
        let (core, mut attachment) = state.parts();
        let Core { qps, resources, observer, .. } = core;
        let checks = self.device.settings().check;
        let (mut count, mut story, mut wrote_last) = (0, None, false);
        while count < most
            && let Some((completion, time)) = resources.cqs.find(cq).and_then(|(_, queue)| queue.pop())
        {
            let failed = completion.status != Status::Success;
            if (completion.slots != 0 || failed || checks)
                && let Some(qp) = qps.find(completion.qpn)
            {
                qp.transport.release_slots(completion.slots);
                wrote_last =
                    completion.kind == WorkKind::Write && qp.standing.awaits_write && qp.transport.pending_sends() == 0;
                if checks {
                    check::polled(qp, resources, observer, &completion);
                }
                if failed {
                    observer.counters.add(Counter::ErrorCompletions, 1);
                    story = story.or_else(|| Story::gather(qp, attachment.as_mut()?));
                }
            }
            sink(&completion, time);
            count += 1;
        }
        if wrote_last && core.habits.lingers != 0 && core.habits.awaits_write {
            self.device.linger(state);
        } else {
            drop(state);
        }
        if let Some(story) = story {
            let _shield = crate::Uncancellable::begin();
            story.tell(self.device);
        }
        count
    }
}
