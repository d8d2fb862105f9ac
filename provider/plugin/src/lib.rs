//! The softverbs provider for rdma-core: the shared library that lives in the user's process.
//!
//! It is loaded in one of two ways. `LD_PRELOAD` makes its [`sysfs`] view visible to the whole process, and it
//! registers when libibverbs first lists devices. As a plugin, libibverbs loads it after finding the installed
//! device node. Either way nothing else happens until libibverbs matches our device: then [`rdma_core`] learns the
//! library's private layout and [`imports`] takes over the few calls that would go to the kernel.

mod allocator;
mod boundary;
mod c_heap;
mod cm;
mod event_fd;
mod imports;
mod lock;
mod log;
mod rdma_core;
mod sysfs;
mod verbs;

use softverbs_sys as sys;

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = on_load;

extern "C" fn on_load() {
    boundary::guard((), || {
        survive_fork();
        softverbs_engine::Device::prepare_for_forks();
        sysfs::on_load();
        rdma_core::attach();
    });
}

/// Holds our locks across a fork, so that the child finds them free. Being registered before the engine's handlers,
/// these lock after those have run and unlock before they run again, so those may allocate.
fn survive_fork() {
    extern "C" fn acquire() {
        verbs::DESCRIPTORS.acquire();
        verbs::DEBTS.acquire();
        allocator::SMALL.acquire();
    }
    unsafe extern "C" fn release() {
        // SAFETY: this thread ran `acquire`.
        unsafe {
            allocator::SMALL.release();
            verbs::DEBTS.release();
            verbs::DESCRIPTORS.release();
        }
    }
    // SAFETY: the handlers stay mapped, because the library is linked with `-z nodelete`.
    unsafe { libc::pthread_atfork(Some(acquire), Some(release), Some(release)) };
}
