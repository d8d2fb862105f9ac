//! The acknowledgements that a program owes for the events that it was given.

use std::collections::BTreeMap;
use std::sync::Once;

use libc::{pthread_cond_t, pthread_mutex_t};
use rustix::process::{Pid, getpid};
use rustix::time::{ClockId, clock_gettime};
use softverbs_engine::{Context, Device, Verb};

use crate::boundary::guard;
use crate::lock::Lock;
use crate::sys::{ibv_cq, ibv_qp, ibv_srq};

/// Where libibverbs counts the acknowledgements of one kind of event of one live object.
#[derive(Clone, Copy)]
pub struct Acknowledgements {
    mutex: *mut pthread_mutex_t,
    changed: *mut pthread_cond_t,
    count: *const u32,
    /// The function that the program has to call.
    by: &'static str,
}

// SAFETY: verbs objects may be used from any thread.
unsafe impl Send for Acknowledgements {}

pub struct Debt {
    acknowledgements: Acknowledgements,
    delivered: u32,
    /// A forked child owes nothing for its parent's events.
    debtor: Pid,
}

/// Under `--check`, the objects that have had events, by the address of their count.
pub static DEBTS: Lock<BTreeMap<usize, Debt>> = Lock::new(BTreeMap::new());

macro_rules! constructors {
    ($($name:ident: $object:ident.$count:ident, $by:literal;)*) => {$(
        /// # Safety
        /// The object must stay allocated until `await_all` has allowed its end.
        pub unsafe fn $name(object: *mut $object) -> Self {
            // SAFETY: the caller vouches for it.
            unsafe {
                let (mutex, changed) = (&raw mut (*object).mutex, &raw mut (*object).cond);
                Acknowledgements { mutex, changed, count: &raw const (*object).$count, by: $by }
            }
        }
    )*};
}

impl Acknowledgements {
    constructors! {
        of_completions: ibv_cq.comp_events_completed, "ibv_ack_cq_events";
        of_cq: ibv_cq.async_events_completed, "ibv_ack_async_event";
        of_qp: ibv_qp.events_completed, "ibv_ack_async_event";
        of_srq: ibv_srq.events_completed, "ibv_ack_async_event";
    }

    /// Notes an event that the program is about to get.
    pub fn expect_one(self, context: Context) {
        if !context.device().settings().check {
            return;
        }
        static AT_EXIT: Once = Once::new();
        // SAFETY: the library is never unloaded. This runs before the engine's handler, which sets the exit status.
        AT_EXIT.call_once(|| _ = unsafe { libc::atexit(report_debts) });
        DEBTS.with(|debts| {
            let new = Debt { acknowledgements: self, delivered: 0, debtor: getpid() };
            let debt = debts.entry(self.count as usize).or_insert(new);
            debt.delivered = debt.delivered.wrapping_add(1);
        });
    }

    /// Waits until all `delivered` events are acknowledged, as destroying must. Under `--check` it gives up with a
    /// report instead of hanging, and returns false: the object must then stay allocated.
    pub fn await_all(self, context: Context, verb: Verb, delivered: u32) -> bool {
        let now = clock_gettime(ClockId::Realtime);
        let missing = self.wait(delivered, Some(&libc::timespec { tv_sec: now.tv_sec + 1, tv_nsec: now.tv_nsec }));
        DEBTS.with(|debts| debts.remove(&(self.count as usize)));
        if missing == 0 {
            return true;
        }
        let device = context.device();
        let text = format_args!("{verb} waits for {missing} unacknowledged event(s); call {} for each first", self.by);
        if device.settings().check {
            device.report_misuse(text);
            return false;
        }
        device.explain(text);
        self.wait(delivered, None) == 0
    }

    fn missing(self, delivered: u32) -> i32 {
        // SAFETY: the object is allocated.
        (delivered.wrapping_sub(unsafe { self.count.read_volatile() }) as i32).max(0)
    }

    /// Returns how many are still missing.
    fn wait(self, delivered: u32, deadline: Option<&libc::timespec>) -> i32 {
        // SAFETY: the object is allocated, and libibverbs changes the count under this mutex.
        unsafe {
            let sleep = || match deadline {
                Some(deadline) => libc::pthread_cond_timedwait(self.changed, self.mutex, deadline),
                None => libc::pthread_cond_wait(self.changed, self.mutex),
            };
            libc::pthread_mutex_lock(self.mutex);
            while self.missing(delivered) != 0 && sleep() == 0 {}
            let missing = self.missing(delivered);
            libc::pthread_mutex_unlock(self.mutex);
            missing
        }
    }
}

extern "C" fn report_debts() {
    guard((), || {
        let unpaid = |debt: &Debt| {
            let missing = debt.acknowledgements.missing(debt.delivered);
            (missing != 0 && debt.debtor == getpid()).then_some((missing, debt.acknowledgements.by))
        };
        for (missing, by) in DEBTS.with(|debts| debts.values().filter_map(unpaid).collect::<Vec<_>>()) {
            let text = format_args!(
                "the program ends with {missing} unacknowledged event(s), so destroying their object would hang; \
                 call {by} for each"
            );
            Device::get().into_iter().for_each(|device| device.report_misuse(text));
        }
    });
}
