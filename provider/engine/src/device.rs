//! The one device of a process, and the lock around it.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, TryLockError};
use std::time::Duration;

use rustc_hash::FxHashMap;
use rustix::io::Errno;
use softverbs_host::client::{Client, Notice};
use softverbs_wire::{Envelope, Gid, Qpn};

use crate::diagnosis::Observer;
use crate::diagnosis::explainer::Subject;
use crate::objects::{QpTable, Resources};
use crate::progress::{Attachment, Habits, Schedule};
use crate::{Error, Result, Settings, Verb, lifecycle};

static DEVICE: OnceLock<Result<Device>> = OnceLock::new();

pub struct Device {
    settings: Settings,
    state: Mutex<State>,
    pub(crate) pulse: Pulse,
    /// Held while attaching and detaching, which call into libc and so must not hold `state`. Taken before it.
    pub(crate) transition: Mutex<()>,
    /// Whether [`Device::call`] has anything to do besides the call.
    is_watchful: AtomicBool,
    notice_handler: OnceLock<fn(Notice)>,
}

/// What threads tell each other without the lock. Lost updates only blur a heuristic.
#[derive(Default)]
pub(crate) struct Pulse {
    /// Threads that are blocked on the lock. Pollers step aside for them, or they would never get it.
    waiters: AtomicU32,
    /// Whether the program's polling stands in for the progress thread. Changed under the lock.
    pub is_leased: AtomicBool,
    /// The pumps and packets of the program's threads.
    pub activity: AtomicU64,
    /// Since the program last asked for an event or lost its lease.
    pub empty_polls: AtomicU32,
    /// Whether the last yield let another thread run. If so, spinning only keeps the peer from answering.
    pub core_is_shared: AtomicBool,
    /// The futex on which pollers nap.
    pub alarm: AtomicU32,
}

impl Pulse {
    #[inline]
    pub fn is_contended(&self) -> bool {
        self.waiters.load(Relaxed) != 0
    }

    #[inline]
    pub fn count_activity(&self, amount: u32) {
        self.activity.store(self.activity.load(Relaxed) + u64::from(amount), Relaxed);
    }

    #[inline]
    pub fn count_empty_poll(&self) -> u32 {
        let count = self.empty_polls.load(Relaxed).wrapping_add(1);
        self.empty_polls.store(count, Relaxed);
        count
    }
}

pub(crate) struct State {
    pub core: Core,
    /// While a context is open; in a forked child, from its first use.
    pub attachment: Option<Attachment>,
}

/// The objects and what is known about them.
pub(crate) struct Core {
    pub qps: QpTable,
    pub resources: Resources,
    /// The QPs attached to each multicast group.
    pub groups: FxHashMap<Gid, Vec<Qpn>>,
    pub schedule: Schedule,
    pub habits: Habits,
    pub observer: Observer,
    /// The WRITEs that have come, with no completion, for a QP whose last post was a WRITE too.
    pub unannounced_writes: u64,
    pub is_dead: bool,
}

impl State {
    #[inline(always)]
    pub fn parts(&mut self) -> (&mut Core, Option<&mut Attachment>) {
        (&mut self.core, self.attachment.as_mut())
    }
}

impl Device {
    /// Reads the settings on first use. It starts no thread and opens no socket: [`Device::open`] does.
    pub fn get() -> Result<&'static Device> {
        DEVICE.get_or_init(|| Device::new().inspect_err(crate::stderr::print)).as_ref().map_err(Error::clone)
    }

    pub(crate) fn existing() -> Option<&'static Device> {
        DEVICE.get()?.as_ref().ok()
    }

    fn new() -> Result<Device> {
        let settings = Settings::from_environment().map_err(Error::invalid)?;
        let core = Core {
            qps: QpTable::default(),
            resources: Resources::default(),
            groups: FxHashMap::default(),
            schedule: Schedule::default(),
            habits: Habits::default(),
            observer: Observer::new(&settings),
            unannounced_writes: 0,
            is_dead: false,
        };
        lifecycle::register_handlers();
        Ok(Device {
            is_watchful: AtomicBool::new(!settings.fail.is_empty()),
            settings,
            state: Mutex::new(State { core, attachment: None }),
            pulse: Pulse::default(),
            transition: Mutex::new(()),
            notice_handler: OnceLock::new(),
        })
    }

    #[inline]
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> Locked<'_> {
        self.try_lock().unwrap_or_else(|| self.wait_for_lock())
    }

    #[cold]
    fn wait_for_lock(&self) -> Locked<'_> {
        self.pulse.waiters.fetch_add(1, Relaxed);
        let state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        self.pulse.waiters.fetch_sub(1, Relaxed);
        Locked { device: self, state }
    }

    #[inline(always)]
    pub(crate) fn try_lock(&self) -> Option<Locked<'_>> {
        match self.state.try_lock() {
            Ok(state) => Some(Locked { device: self, state }),
            Err(TryLockError::Poisoned(poisoned)) => Some(Locked { device: self, state: poisoned.into_inner() }),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    /// For a process that is ending, perhaps from a signal on the very thread that holds the lock.
    pub(crate) fn lock_or_give_up(&self) -> Option<Locked<'_>> {
        (0..2000).find_map(|_| self.try_lock().ok_or_else(|| softverbs_host::pause(Duration::from_micros(100))).ok())
    }

    /// In a forked child, where no other thread is.
    pub(crate) fn forget_threads(&self) {
        self.pulse.waiters.store(0, Relaxed);
        self.pulse.is_leased.store(false, Relaxed);
    }

    /// Runs one verb, from its arguments' conversion on. This is where `--fail` strikes and refusals are explained.
    #[inline(always)]
    pub fn call<T>(&self, verb: Verb, body: impl FnOnce() -> Result<T>) -> Result<T> {
        let is_watchful = self.is_watchful.load(Relaxed);
        if is_watchful {
            self.admit(verb)?;
        }
        let result = body();
        if is_watchful || result.is_err() {
            self.conclude(verb, result.as_ref().err());
        }
        result
    }

    #[cold]
    fn admit(&self, verb: Verb) -> Result<()> {
        let core = &mut self.lock().core;
        if core.is_dead && !verb.outlives_the_device() {
            return Err(Error::new(Errno::IO, "the device has had a fatal error; close it and open it again"));
        }
        let call = core.observer.count_call(verb);
        let Some(rule) = self.settings.fail.iter().find(|rule| rule.verb == verb && rule.call == call) else {
            return Ok(());
        };
        core.observer.explainer.say(format_args!("call {call} of {verb} fails, as --fail asks: {}", rule.errno));
        Err(Error::new(rule.errno, "--fail asks for it"))
    }

    #[cold]
    fn conclude(&self, verb: Verb, error: Option<&Error>) {
        let core = &mut self.lock().core;
        match error {
            Some(error) => core.observer.refused(verb, error),
            None => core.observer.explainer.withdraw(Subject::Verb(verb)),
        }
        self.review_watchfulness(core);
    }

    pub(crate) fn review_watchfulness(&self, core: &Core) {
        let is_watchful =
            !self.settings.fail.is_empty() || core.is_dead || core.observer.explainer.next_due().is_some();
        self.is_watchful.store(is_watchful, Relaxed);
    }

    /// Says on stderr what went wrong, once for each cause, unless `--quiet` is given. Two texts that differ only in
    /// their numbers have the same cause.
    pub fn explain(&self, text: impl std::fmt::Display) {
        self.lock().core.observer.explainer.say(text);
    }

    /// Reports misuse under `--check`, which fails the run. Does nothing otherwise.
    pub fn report_misuse(&self, text: impl std::fmt::Display) {
        self.lock().core.observer.misuse(text);
    }

    /// This process's counters, by name.
    pub fn counters(&self) -> Vec<(&'static str, u64)> {
        self.lock().core.observer.counters.iter().collect()
    }

    /// Adds a packet that did not pass through this process's links to the file of `--pcap`, if there is one.
    pub fn capture(&self, envelope: &Envelope, packet: &[u8]) {
        if let Some(taps) = &mut self.lock().core.observer.taps {
            taps.record(envelope, packet);
        }
    }

    /// Takes in the packets that have arrived. News that came by another way must not overtake them.
    pub fn catch_up(&self) {
        if let (core, Some(attachment)) = self.lock().parts() {
            attachment.settle(core);
        }
    }

    /// The connection to the host service. It lasts while a context is open.
    pub fn host(&'static self) -> Result<Arc<Client>> {
        self.attached(|attachment, _| Ok(attachment.client.clone()))
    }

    /// Has the progress thread call `handler`, with no lock held, for [`Notice::Rejoined`] and for each notice that
    /// is not the engine's. Only the first handler counts.
    pub fn on_host_notice(&self, handler: fn(Notice)) {
        let _ = self.notice_handler.set(handler);
    }

    pub(crate) fn pass_on(&self, notice: Notice) {
        if let Some(handler) = self.notice_handler.get() {
            handler(notice);
        }
    }
}

/// The lock. Letting go of it delivers what the call has caused.
pub(crate) struct Locked<'a> {
    device: &'a Device,
    state: MutexGuard<'a, State>,
}

impl Deref for Locked<'_> {
    type Target = State;
    #[inline(always)]
    fn deref(&self) -> &State {
        &self.state
    }
}

impl DerefMut for Locked<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut State {
        &mut self.state
    }
}

impl Drop for Locked<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        let (core, attachment) = self.state.parts();
        if !core.resources.overrun.is_empty() {
            core.handle_overruns();
        }
        if !core.resources.to_notify.is_empty() {
            core.resources.notify();
        }
        core.end_naps(&self.device.pulse);
        if let Some(attachment) = attachment {
            attachment.brief_thread(core, &self.device.pulse);
        }
    }
}
