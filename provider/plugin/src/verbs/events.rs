//! Completion and asynchronous events, and their acknowledgement.

use libc::{pthread_cond_t, pthread_mutex_t};
use rustix::time::{ClockId, clock_gettime};
use softverbs_engine::{AsyncEvent, Channel, Context, QpEvent, SrqEvent, Verb};

use super::query::PORT;
use crate::sys::*;

pub fn take_completion(context: Context, channel: Channel) -> Option<ib_uverbs_comp_event_desc> {
    let cq = context.take_cq_event(channel)?;
    tracing::trace!(target: "verbs", "ibv_get_cq_event() = {cq:#x}");
    Some(ib_uverbs_comp_event_desc { cq_handle: cq })
}

pub fn take_async(context: Context) -> Option<ib_uverbs_async_event_desc> {
    let event = context.take_async_event()?;
    tracing::debug!(target: "verbs", "ibv_get_async_event() = {event:?}");
    let (event_type, element) = match event {
        AsyncEvent::Qp { tag, event, .. } => (qp_event_type(event), tag),
        AsyncEvent::CqError { tag, .. } => (IBV_EVENT_CQ_ERR, tag),
        AsyncEvent::Srq { tag, event: SrqEvent::LimitReached, .. } => (IBV_EVENT_SRQ_LIMIT_REACHED, tag),
        AsyncEvent::PortActive => (IBV_EVENT_PORT_ACTIVE, PORT.into()),
        AsyncEvent::PortError => (IBV_EVENT_PORT_ERR, PORT.into()),
        AsyncEvent::GidChange => (IBV_EVENT_GID_CHANGE, PORT.into()),
        AsyncEvent::DeviceFatal => (IBV_EVENT_DEVICE_FATAL, 0),
    };
    Some(ib_uverbs_async_event_desc { element, event_type, reserved: 0 })
}

fn qp_event_type(event: QpEvent) -> ibv_event_type {
    match event {
        QpEvent::Fatal => IBV_EVENT_QP_FATAL,
        QpEvent::InvalidRequest => IBV_EVENT_QP_REQ_ERR,
        QpEvent::AccessViolation => IBV_EVENT_QP_ACCESS_ERR,
        QpEvent::CommunicationEstablished => IBV_EVENT_COMM_EST,
        QpEvent::SendQueueDrained => IBV_EVENT_SQ_DRAINED,
        QpEvent::LastWqeReached => IBV_EVENT_QP_LAST_WQE_REACHED,
    }
}

/// Where libibverbs counts the acknowledgements of one object's events.
pub struct Acknowledgements {
    pub mutex: *mut pthread_mutex_t,
    pub changed: *mut pthread_cond_t,
    pub count: *const u32,
    /// The function that the program has to call.
    pub by: &'static str,
}

impl Acknowledgements {
    /// Waits until all `delivered` events are acknowledged, as destroying must. Under `--check` it gives up with a
    /// report instead of hanging, and returns false: the object must then stay allocated.
    ///
    /// # Safety
    /// The pointers must be those of a live object.
    pub unsafe fn await_all(&self, context: Context, verb: Verb, delivered: u32) -> bool {
        let now = clock_gettime(ClockId::Realtime);
        let soon = libc::timespec { tv_sec: now.tv_sec + 1, tv_nsec: now.tv_nsec };
        // SAFETY: the caller vouches for the pointers.
        let missing = unsafe { self.wait(delivered, Some(&soon)) };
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
        // SAFETY: as above.
        unsafe { self.wait(delivered, None) == 0 }
    }

    /// Returns how many are still missing.
    unsafe fn wait(&self, delivered: u32, deadline: Option<&libc::timespec>) -> i32 {
        // SAFETY: the caller vouches for the pointers, and the count is read under its mutex.
        unsafe {
            let missing = || (delivered.wrapping_sub(self.count.read_volatile()) as i32).max(0);
            let sleep = || match deadline {
                Some(deadline) => libc::pthread_cond_timedwait(self.changed, self.mutex, deadline),
                None => libc::pthread_cond_wait(self.changed, self.mutex),
            };
            libc::pthread_mutex_lock(self.mutex);
            while missing() != 0 && sleep() == 0 {}
            let missing = missing();
            libc::pthread_mutex_unlock(self.mutex);
            missing
        }
    }
}
