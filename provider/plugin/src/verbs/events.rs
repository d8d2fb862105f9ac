//! Completion and asynchronous events, as the kernel would hand them to libibverbs.

use softverbs_engine::{AsyncEvent, Channel, Context, PORT, QpEvent, SrqEvent};

use super::acknowledgements::Acknowledgements;
use crate::sys::*;

pub fn take_completion(context: Context, channel: Channel) -> Option<ib_uverbs_comp_event_desc> {
    let cq = context.take_cq_event(channel)?;
    tracing::trace!(target: "verbs", "ibv_get_cq_event() = {cq:#x}");
    // SAFETY: a tag is its object's address, and destroying the object waits for this event's acknowledgement.
    unsafe { Acknowledgements::of_completions(cq as _) }.expect_one(context);
    Some(ib_uverbs_comp_event_desc { cq_handle: cq })
}

pub fn take_async(context: Context) -> Option<ib_uverbs_async_event_desc> {
    let event = context.take_async_event()?;
    tracing::debug!(target: "verbs", "ibv_get_async_event() = {event:?}");
    // SAFETY: as in `take_completion`.
    let acknowledgements = unsafe {
        match event {
            AsyncEvent::Qp { tag, .. } => Some(Acknowledgements::of_qp(tag as _)),
            AsyncEvent::CqError { tag, .. } => Some(Acknowledgements::of_cq(tag as _)),
            AsyncEvent::Srq { tag, .. } => Some(Acknowledgements::of_srq(tag as _)),
            _ => None,
        }
    };
    acknowledgements.into_iter().for_each(|acknowledgements| acknowledgements.expect_one(context));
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
