//! The kernel's side of librdmacm.
//!
//! The library sends each command as one `write` to an event channel, which [`hooks`] catches. Ids, their addresses
//! and their events live here; ports and the handshakes themselves live in the host service.

mod abi;
mod address;
mod arrivals;
mod attachment;
mod binding;
mod commands;
mod fallback;
mod handshake;
mod hooks;
mod ids;
mod path;
mod queries;

use std::collections::HashMap;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use softverbs_engine::{Device, Error};
use softverbs_host::client::Notice;
use softverbs_wire::QKey;
use softverbs_wire::cm::CommId;

use self::attachment::{Attachment, attach};
pub use self::hooks::REDIRECTS;
use self::ids::{Handle, Ids};

/// `RDMA_UDP_QKEY`, which all of rdma_cm's datagram QPs use.
const DATAGRAM_QKEY: QKey = QKey(0x0123_4567);

/// The process's rdma_cm state. Its lock is held across requests to the host service, so a connection is recorded
/// before the progress thread can bring news of it. It comes before the engine's lock.
#[derive(Default)]
struct Cm {
    ids: Ids,
    owners: HashMap<CommId, Handle>,
    /// From the first call that needs the device.
    attachment: Option<Attachment>,
}

/// Null until first used, and again in a forked child: the parent's state stays behind, whoever held its lock.
static CM: AtomicPtr<Mutex<Cm>> = AtomicPtr::new(ptr::null_mut());

fn lock() -> MutexGuard<'static, Cm> {
    extern "C" fn forget_in_child() {
        CM.store(ptr::null_mut(), Ordering::Relaxed);
    }

    if CM.load(Ordering::Acquire).is_null() {
        static WATCHING_FORKS: Once = Once::new();
        // SAFETY: the handler is a function of this library, which is never unloaded.
        WATCHING_FORKS.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(forget_in_child)) });
        // A thread that loses this race leaks an empty state.
        let _ = CM.compare_exchange(ptr::null_mut(), Box::leak(Box::default()), Ordering::AcqRel, Ordering::Acquire);
    }
    // SAFETY: it is not null now, and what it points to is never freed.
    unsafe { &*CM.load(Ordering::Acquire) }.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs on the engine's progress thread.
fn on_host_notice(notice: Notice) {
    let cm = &mut *lock();
    let Some(attachment) = &mut cm.attachment else { return };
    let (what, result) = match notice {
        Notice::Cm(notice) => ("a connection", attachment.read(notice).map_or(Ok(()), |news| cm.handle_news(news))),
        Notice::Rejoined => ("restoring rdma_cm after the host service's death", attachment.restore()),
        _ => return,
    };
    if let Err(error) = result {
        explain(what, &error);
    }
}

fn explain(what: &str, error: &Error) {
    // Bad settings were reported when they were read.
    if let Some(device) = Device::get().ok().filter(|_| !error.is_harmless()) {
        device.explain(format_args!("{what} failed: {error}"));
    }
}
