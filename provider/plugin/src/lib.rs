//! The softverbs provider for rdma-core: the shared library that lives in the user's process.
//!
//! It is loaded in one of two ways. `LD_PRELOAD` makes its [`sysfs`] view visible to the whole process, and it
//! registers when libibverbs first lists devices. As a plugin, libibverbs loads it after finding the installed
//! device node. Either way nothing else happens until libibverbs matches our device: then [`rdma_core`] learns the
//! library's private layout and [`imports`] takes over the few calls that would go to the kernel.

mod allocator;
pub mod boundary;
mod cm;
pub mod event_fd;
pub mod imports;
mod log;
pub mod rdma_core;
pub mod sys;
mod sysfs;
mod verbs;

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = on_load;

extern "C" fn on_load() {
    boundary::guard((), || {
        allocator::survive_fork();
        sysfs::on_load();
        rdma_core::attach();
    });
}
