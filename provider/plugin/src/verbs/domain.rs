//! Protection, parent and thread domains.
//!
//! A parent domain's allocator is never called: it is for buffers that a device's queues live in, and ours have none
//! that the program could place to any effect.

use std::ffi::c_int;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::Errno;
use softverbs_engine::{Error, Pd, Result, Verb};

use super::call::{only, required, traced};
use super::context::engine;
use crate::c_heap::{free, leak};
use crate::sys::*;

/// Counts the objects that depend on one, where the engine does not know of them.
#[derive(Default)]
struct Users(AtomicU32);

/// One of them.
pub struct Use(NonNull<Users>);

impl Users {
    fn add(&self) -> Use {
        self.0.fetch_add(1, Relaxed);
        Use(self.into())
    }

    fn ensure_none(&self, kind: &str) -> Result<()> {
        match self.0.load(Relaxed) {
            0 => Ok(()),
            count => Err(Error::new(Errno::BUSY, format_args!("it is still used by {count} {kind}(s)"))),
        }
    }
}

impl Drop for Use {
    fn drop(&mut self) {
        // SAFETY: what has users is not freed.
        unsafe { self.0.as_ref() }.0.fetch_sub(1, Relaxed);
    }
}

#[repr(C)]
pub struct ThreadDomain {
    ibv: ibv_td,
    parent_domains: Users,
}

#[repr(C)]
pub struct Domain {
    pub ibv: ibv_pd,
    is_parent: bool,
    thread_domain: Option<Use>,
    cqs: Users,
}

impl Domain {
    fn new(context: *mut ibv_context, Pd(handle): Pd, is_parent: bool, thread_domain: Option<Use>) -> *mut Domain {
        leak(Domain { ibv: ibv_pd { context, handle }, is_parent, thread_domain, cqs: Users::default() })
    }

    pub fn handle(&self) -> Pd {
        Pd(self.ibv.handle)
    }

    /// Whether the program promises to use its objects from one thread at a time.
    pub fn is_single_threaded(&self) -> bool {
        self.thread_domain.is_some()
    }

    pub fn add_cq(&self, context: *mut ibv_context) -> Result<Use> {
        if !self.is_parent || self.ibv.context != context {
            return Err(Error::invalid("parent_domain is not one from ibv_alloc_parent_domain on this context"));
        }
        Ok(self.cqs.add())
    }
}

pub unsafe extern "C" fn alloc_pd(context: *mut ibv_context) -> *mut Domain {
    // SAFETY: the verb's contract.
    let engine = unsafe { engine(context) };
    traced(engine, Verb::AllocPd, format_args!("{context:?}"), || {
        Ok(Domain::new(context, engine.alloc_pd()?, false, None))
    })
}

pub unsafe extern "C" fn alloc_parent_domain(
    context: *mut ibv_context,
    wanted: *const ibv_parent_domain_init_attr,
) -> *mut Domain {
    // SAFETY: the verb's contract. Fields past `comp_mask` may be missing, and are not read.
    unsafe {
        let (engine, pd, td, mask) = (engine(context), (*wanted).pd, (*wanted).td, (*wanted).comp_mask);
        traced(engine, Verb::AllocParentDomain, format_args!("pd={pd:?}, td={td:?}, comp_mask={mask:#x}"), || {
            let known = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS
                | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT
                | IBV_PARENT_DOMAIN_INIT_ATTR_ALLOW_CC_UNPROTECTED_ALLOC;
            only("comp_mask", mask, known).map_err(Error::invalid)?;
            let td = td.cast::<ThreadDomain>().as_ref();
            if td.is_some_and(|td| td.ibv.context != context) {
                return Err(Error::invalid("the thread domain belongs to another context"));
            }
            let handle = engine.alloc_parent_domain(Pd(required("pd", pd)?.handle))?;
            Ok(Domain::new(context, handle, true, td.map(|td| td.parent_domains.add())))
        })
    }
}

pub unsafe extern "C" fn dealloc_pd(pd: *mut Domain) -> c_int {
    // SAFETY: the verb's contract.
    unsafe {
        let engine = engine((*pd).ibv.context);
        traced(engine, Verb::DeallocPd, format_args!("{pd:?}"), || {
            (*pd).cqs.ensure_none("CQ")?;
            engine.dealloc_pd((*pd).handle()).map(|()| free(pd))
        })
    }
}

pub unsafe extern "C" fn alloc_td(context: *mut ibv_context, wanted: *const ibv_td_init_attr) -> *mut ThreadDomain {
    // SAFETY: the verb's contract.
    let (engine, mask) = unsafe { (engine(context), (*wanted).comp_mask) };
    traced(engine, Verb::AllocTd, format_args!("{context:?}"), || {
        only("comp_mask", mask, 0).map_err(Error::invalid)?;
        Ok(leak(ThreadDomain { ibv: ibv_td { context }, parent_domains: Users::default() }))
    })
}

pub unsafe extern "C" fn dealloc_td(td: *mut ThreadDomain) -> c_int {
    // SAFETY: the verb's contract.
    unsafe {
        traced(engine((*td).ibv.context), Verb::DeallocTd, format_args!("{td:?}"), || {
            (*td).parent_domains.ensure_none("parent domain").map(|()| free(td))
        })
    }
}
