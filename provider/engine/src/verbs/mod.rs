//! The verbs, as methods of a context. Wrap each call in [`Device::call`].

mod address;
mod completion;
mod device_memory;
mod domain;
mod memory;
mod multicast;
mod post;
mod queue_pair;
mod shared_receives;

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;

pub use address::{PORT, check_port};
pub use completion::{CqOptions, CqPoller};
pub use memory::{Registration, Translation};
pub use post::{DatagramTarget, ReceivePoster, SendPoster};
pub use queue_pair::{QpCaps, QpOptions, QpStatus};
pub use shared_receives::SrqCaps;
use softverbs_host::interfaces::PortView;

use crate::diagnosis::counters::Counter;
use crate::objects::ContextId;
use crate::settings::{CapsPolicy, Limits};
use crate::{AsyncEvent, Device, Error, Result};

/// An open device. Objects belong to the context that created them, and another context's handles find nothing.
#[derive(Clone, Copy)]
pub struct Context {
    pub(crate) device: &'static Device,
    pub(crate) id: ContextId,
}

impl PartialEq for Context {
    fn eq(&self, other: &Context) -> bool {
        self.id == other.id
    }
}

#[derive(Clone, Debug)]
pub struct Port {
    pub view: Arc<PortView>,
    pub is_active: bool,
    /// These two stick at 0xffff, as on hardware.
    pub bad_pkeys: u16,
    pub qkey_violations: u16,
}

impl Context {
    #[inline]
    pub fn device(self) -> &'static Device {
        self.device
    }

    pub fn limits(self) -> &'static Limits {
        &self.device.settings().limits
    }

    /// Destroys whatever the context still owns, and closes its descriptors. It must not be used again.
    pub fn close(self) {
        self.device.close(self.id);
    }

    pub fn port(self) -> Result<Port> {
        self.device.attached(|attachment, core| {
            let count = |counter| core.observer.counters.get(counter).try_into().unwrap_or(u16::MAX);
            let (bad_pkeys, qkey_violations) = (count(Counter::BadPkey), count(Counter::QkeyViolation));
            Ok(Port {
                view: attachment.outlets.port.clone(),
                is_active: attachment.port_is_active(),
                bad_pkeys,
                qkey_violations,
            })
        })
    }

    /// Read as [`crate::EventQueue`] describes. It stays the context's to close.
    pub fn async_fd(self) -> RawFd {
        self.device.lock().core.resources.contexts[self.id].as_fd().as_raw_fd()
    }

    /// After a read of [`Context::async_fd`].
    pub fn take_async_event(self) -> Option<AsyncEvent> {
        let core = &mut self.device.lock().core;
        let event = core.resources.contexts.find(self.id)?.1.pop()?;
        match event {
            AsyncEvent::Qp { qpn, .. } => core.qps.find(qpn)?.events.asynchronous += 1,
            AsyncEvent::CqError { cq, .. } => core.resources.cqs[cq].events.asynchronous += 1,
            AsyncEvent::Srq { srq, .. } => core.resources.srqs[srq].events.asynchronous += 1,
            _ => {}
        }
        Some(event)
    }

    /// Checks one requested size against a limit, and returns what is to be granted before any rounding.
    fn within(self, field: &str, asked: impl Into<i64>, limit: &str, most: u32) -> Result<u32> {
        match asked.into() {
            asked if (0..=most.into()).contains(&asked) => Ok(asked as u32),
            asked if asked < 0 => Err(Error::invalid(format_args!("{field} is {asked}, which is negative"))),
            _ if self.device.settings().caps == CapsPolicy::Clamp => Ok(most),
            asked => Err(Error::invalid(format_args!(
                "{field} is {asked}, but the device's {limit} is {most}; ask for less, or run with `--caps clamp`"
            ))),
        }
    }

    /// A queue's depth: a power of two, as on hardware, unless the limit comes first.
    fn depth(self, field: &str, asked: u32, limit: &str, most: u32) -> Result<u32> {
        Ok(self.within(field, asked, limit, most)?.next_power_of_two().min(most))
    }
}
