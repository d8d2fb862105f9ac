//! Opening and closing the device, and what becomes of it at `fork` and `exit`.

use std::cell::RefCell;
use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::os::unix::thread::JoinHandleExt;
use std::sync::{MutexGuard, Once, PoisonError};
use std::time::Duration;

use rustix::rand::{GetRandomFlags, getrandom};

use crate::device::{Core, Locked};
use crate::diagnosis::check;
use crate::diagnosis::taps::Taps;
use crate::objects::ContextId;
use crate::progress::{Attachment, thread};
use crate::{Context, Device, Error, EventQueue, Result};

/// The exit status of a run in which `--check` found something, if the program's own is 0.
const CHECK_FAILED: c_int = 3;

impl Device {
    /// The first context joins the host service and starts the progress thread.
    pub fn open(&'static self) -> Result<Context> {
        let events = EventQueue::new()?;
        self.attached(|_, core| Ok(Context { device: self, id: core.resources.contexts.insert_own(events) }))
    }

    /// Runs `body` under the lock, attaching first if this is the first use since the start or since a fork.
    pub(crate) fn attached<T>(&'static self, body: impl FnOnce(&mut Attachment, &mut Core) -> Result<T>) -> Result<T> {
        if let (core, Some(attachment)) = self.lock().parts() {
            return body(attachment, core);
        }
        let _transition = self.begin_transition();
        if self.lock().attachment.is_none() {
            self.attach()?;
        }
        let mut state = self.lock();
        let (core, attachment) = state.parts();
        body(attachment.expect("detaching needs the transition lock"), core)
    }

    fn begin_transition(&self) -> MutexGuard<'_, ()> {
        self.transition.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn attach(&'static self) -> Result<()> {
        let mut random = [0; 8];
        getrandom(&mut random, GetRandomFlags::empty()).map_err(Error::system("draw a random number"))?;
        let random = u64::from_ne_bytes(random);
        let attachment = Attachment::new(self.settings())?;
        let taps = Taps::new(self.settings(), attachment.client.block(), random >> 32)?;
        let (poller, client) = (attachment.poller.clone(), attachment.client.clone());
        {
            let mut state = self.lock();
            state.core.qps.start_at(random as u32);
            state.core.observer.taps = taps;
            state.attachment = Some(attachment);
        }
        let spawned = thread::spawn(self, poller, client);
        let mut state = self.lock();
        let thread = spawned.inspect_err(|_| state.attachment = None)?;
        state.attachment.as_mut().expect("just attached").thread = Some(thread);
        Ok(())
    }

    /// Destroys what the context still owns. The last one leaves the host service and ends the thread.
    pub(crate) fn close(&self, context: ContextId) {
        let transition = self.begin_transition();
        let mut state = self.lock();
        if self.settings().check {
            check::list_leftovers(&mut state.core, Some(context));
        }
        for qpn in state.core.qps.select(|qp| qp.home.context == context) {
            state.detach_from_all_groups(qpn);
            state.remove_qp(qpn);
        }
        state.core.resources.remove_context(context);
        if state.core.resources.contexts.len() != 0 {
            return;
        }
        let (core, attachment) = state.parts();
        attachment.into_iter().for_each(|attachment| attachment.send_what_is_held(core));
        core.observer.counters.log();
        (core.schedule, core.habits, core.observer.taps, core.is_dead) = Default::default();
        self.review_watchfulness(core);
        self.pulse.is_leased.store(false, std::sync::atomic::Ordering::Relaxed);
        let attachment = state.attachment.take();
        drop((state, transition));
        if let Some(Attachment { poller, thread: Some(thread), .. }) = &mut { attachment } {
            poller.kick();
            // Waiting for it means that all our descriptors are closed on return. Joining would be a cancellation point.
            // SAFETY: this only reads the calling thread's ID.
            let is_this_thread = thread.as_pthread_t() == unsafe { libc::pthread_self() };
            while !thread.is_finished() && !is_this_thread {
                softverbs_host::pause(Duration::from_micros(20));
            }
        }
    }
}

unsafe extern "C" {
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

pub fn register_handlers() {
    Device::prepare_for_forks();
    // SAFETY: the handler is a function of this library, which is never unloaded.
    unsafe { on_exit(at_exit, std::ptr::null_mut()) };
}

impl Device {
    /// Call it as early as possible: a fork handler that the program registers before this one must call no verb.
    pub fn prepare_for_forks() {
        static REGISTERED: Once = Once::new();
        // SAFETY: the handlers are functions of this library, which is never unloaded.
        REGISTERED.call_once(|| unsafe {
            libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
        });
    }
}

type Locks = (Locked<'static>, MutexGuard<'static, ()>);

thread_local! {
    /// Both locks, held across a fork so that the child inherits a device that no thread was changing.
    static FORKING: ManuallyDrop<RefCell<Option<Locks>>> =
        const { ManuallyDrop::new(RefCell::new(None)) };
}

extern "C" fn before_fork() {
    if let Some(device) = Device::existing() {
        let transition = device.begin_transition();
        FORKING.with(|locks| locks.replace(Some((device.lock(), transition))));
    }
}

extern "C" fn in_parent() {
    FORKING.with(|locks| locks.take());
}

/// The child keeps its copies of the objects, and lets go of everything that it shares with the parent. If it uses
/// the device it attaches afresh, with QP numbers of its own.
extern "C" fn in_child() {
    let (Some(device), Some((mut state, _transition))) = (Device::existing(), FORKING.with(|locks| locks.take()))
    else {
        return;
    };
    device.forget_threads();
    if let Some(mut attachment) = state.attachment.take() {
        attachment.client.abandon_in_child();
        std::mem::forget(attachment.thread.take());
    }
    let core = &mut state.core;
    for qp in core.qps.iter_mut() {
        (qp.is_inherited, qp.standing) = (true, Default::default());
    }
    (core.schedule, core.habits, core.groups) = Default::default();
    core.observer = crate::diagnosis::Observer::new(device.settings());
    core.observer.is_forked = true;
    let resources = &mut core.resources;
    resources.keys.forget_random();
    // If this fails for want of descriptors, the child's events can wake the parent, which then finds none.
    resources.contexts.iter_mut().for_each(|(_, events)| drop(events.separate_from_parent()));
    resources.channels.iter_mut().for_each(|(_, events)| drop(events.separate_from_parent()));
}

extern "C" fn at_exit(status: c_int, _: *mut c_void) {
    let Some(device) = Device::existing() else { return };
    let Some(mut state) = device.lock_or_give_up() else { return };
    let (core, attachment) = state.parts();
    core.observer.explainer.say_overdue(softverbs_transport::Time(u64::MAX));
    if let Some(attachment) = attachment {
        attachment.send_what_is_held(core);
        core.observer.counters.log();
        if device.settings().check && !core.observer.is_forked {
            check::list_leftovers(core, None);
        }
    }
    let findings = std::mem::take(&mut core.observer.findings);
    drop(state);
    if findings != 0 && status & 0xff == 0 {
        // SAFETY: glibc lets a handler call `exit` again: it runs the remaining handlers and uses the new status.
        unsafe { libc::exit(CHECK_FAILED) };
    }
}
