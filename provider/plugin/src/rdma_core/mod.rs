//! Registration with rdma-core. Everything that depends on its private ABI is in this module.

pub mod abi;
mod library;
mod probe;

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::{Mutex, OnceLock, PoisonError};

use rustix::io::Errno;
use softverbs_engine::stderr;

use self::abi::{DeviceOps, MatchEntry, OpTable, VerbsDevice};
use self::library::Library;
use self::probe::Layout;
pub use self::probe::Op;
use crate::boundary::{guard, keeping_errno};
use crate::imports::Object;
use crate::sys::{ibv_context, ibv_device};
use crate::{c_heap, cm, log, verbs};

/// The newest private ABI that softverbs has been run against.
const NEWEST_TESTED_ABI: u32 = 65;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it is older than rdma-core 37")]
    TooOld,
    #[error("it does not export {0}")]
    Missing(String),
    #[error("its private layout is not one that softverbs understands: {0}")]
    Layout(String),
    #[error("its imports cannot be redirected: {0}")]
    Redirect(#[from] Errno),
    #[error("the process has already loaded {MAX_COPIES} other copies of it")]
    TooManyCopies,
}

/// A process can hold several copies of libibverbs, since Python wheels bundle their own.
const MAX_COPIES: usize = 4;

/// Our driver as one copy of libibverbs knows it.
struct Registration {
    library: Library,
    /// Set when the library first matches our device. A host's real devices never lead there, so an installed
    /// plugin leaves the programs that use those alone.
    driver: OnceLock<Option<Driver>>,
}

static REGISTRATIONS: [OnceLock<Registration>; MAX_COPIES] = [const { OnceLock::new() }; MAX_COPIES];

/// `alloc_device` is not told which library calls it, so each copy gets its own instance.
static DEVICE_OPS: [DeviceOps; MAX_COPIES] =
    [device_ops::<0>(), device_ops::<1>(), device_ops::<2>(), device_ops::<3>()];

const fn device_ops<const COPY: usize>() -> DeviceOps {
    const MATCH_TABLE: &[MatchEntry] = &[MatchEntry::modalias(c"softverbs"), MatchEntry::END];
    DeviceOps {
        match_table: MATCH_TABLE.as_ptr(),
        alloc_device: Some(alloc_device::<COPY>),
        uninit_device: Some(free_device),
        ..DeviceOps::new(alloc_context::<COPY>)
    }
}

/// Registers with each libibverbs that is new to us, and takes over each new librdmacm once our device is in use.
///
/// This runs under libibverbs' device list lock, so it must not list devices.
pub fn attach() {
    static SEEN: Mutex<Vec<usize>> = Mutex::new(Vec::new());
    let is_new = |object: &Object| {
        let mut seen = SEEN.lock().unwrap_or_else(PoisonError::into_inner);
        let new = !seen.contains(&object.base());
        seen.extend(new.then_some(object.base()));
        new
    };
    keeping_errno(|| {
        for object in Object::named("libibverbs").into_iter().filter(is_new) {
            let path = object.path().to_owned();
            if let Err(error) = register(object) {
                refuse(&path, error);
            }
        }
        if (0..MAX_COPIES).any(|copy| driver(copy).is_some()) {
            redirect_rdmacm();
        }
    });
}

fn refuse(path: &std::ffi::CStr, error: Error) {
    stderr::print(&format_args!("cannot offer a device through {}: {error}", path.to_string_lossy()));
}

fn register(object: Object) -> Result<(), Error> {
    let library = Library::bind(object)?;
    let register_driver = library.register_driver;
    let mut registration = Registration { library, driver: OnceLock::new() };
    for (place, ops) in REGISTRATIONS.iter().zip(&DEVICE_OPS) {
        match place.set(registration) {
            Ok(()) => {
                // SAFETY: the ops are static.
                unsafe { register_driver(ops) };
                return Ok(());
            }
            Err(unplaced) => registration = unplaced,
        }
    }
    Err(Error::TooManyCopies)
}

fn redirect_rdmacm() {
    // Two threads must not change the protection of one page at once.
    static REDIRECTING: Mutex<()> = Mutex::new(());
    for object in Object::named("librdmacm") {
        let _alone = REDIRECTING.lock().unwrap_or_else(PoisonError::into_inner);
        if let Err(errno) = object.redirect(cm::REDIRECTS) {
            refuse(object.path(), errno.into());
        }
    }
}

fn driver(copy: usize) -> Option<&'static Driver> {
    REGISTRATIONS[copy].get()?.driver.get()?.as_ref()
}

extern "C" fn alloc_device<const COPY: usize>(_sysfs: *mut c_void) -> *mut VerbsDevice {
    guard(None, || {
        let Registration { library, driver } = REGISTRATIONS[COPY].get()?;
        let start = || Driver::start(library).map_err(|error| refuse(library.object.path(), error)).ok();
        keeping_errno(|| driver.get_or_init(start)).as_ref()?;
        Some(VerbsDevice::zeroed())
    })
    .map_or(ptr::null_mut(), c_heap::leak)
}

unsafe extern "C" fn free_device(device: *mut VerbsDevice) {
    // SAFETY: libibverbs has dropped its last reference to what `alloc_device` gave it.
    unsafe { c_heap::free(device) };
}

unsafe extern "C" fn alloc_context<const COPY: usize>(
    device: *mut ibv_device,
    fd: c_int,
    _: *mut c_void,
) -> *mut c_void {
    guard(ptr::null_mut(), || {
        let driver = driver(COPY).expect("a device exists only once its driver has started");
        // SAFETY: libibverbs passes our device, and a descriptor for us to own.
        let context = unsafe { verbs::open(driver, device, fd) };
        if context.is_null() { ptr::null_mut() } else { driver.block_of(context) }
    })
}

/// What it takes to serve one copy of libibverbs.
pub struct Driver {
    library: &'static Library,
    layout: Layout,
    ops: OpTable,
}

impl Driver {
    fn start(library: &'static Library) -> Result<Driver, Error> {
        log::start();
        let layout = Layout::probe(library)?;
        let ops = layout.arrange(verbs::OPS)?;
        let (path, abi) = (library.object.path().to_string_lossy(), library.private_abi);
        tracing::debug!(%path, abi, layout.context_offset, layout.qp_mask_offset, "attached to libibverbs");
        if abi > NEWEST_TESTED_ABI {
            stderr::print(&format_args!("{path} is newer than any tested release (private ABI {abi}); going on"));
        }
        library.object.redirect(verbs::REDIRECTS)?;
        redirect_rdmacm();
        Ok(Driver { library, layout, ops })
    }

    /// Makes a context with our ops, followed by zeroed room up to `size` bytes. On failure `fd` is closed and
    /// `errno` is set.
    ///
    /// # Safety
    /// `device` must be one that this driver made, and `fd` ours to give away.
    pub unsafe fn new_context(&self, device: *mut ibv_device, fd: c_int, size: usize) -> Option<*mut ibv_context> {
        let offset = self.layout.context_offset;
        // SAFETY: the block is large enough for the library's `verbs_context`, which starts it.
        unsafe {
            let block = (self.library.init_and_alloc_context)(device, fd, offset + size, 0, 0);
            (!block.is_null()).then(|| {
                (self.library.set_ops)(block, &self.ops);
                block.byte_add(offset).cast()
            })
        }
    }

    /// Closes the context's `cmd_fd` and `async_fd`, and frees it.
    ///
    /// # Safety
    /// `context` must come from `new_context`, and never be used again.
    pub unsafe fn free_context(&self, context: *mut ibv_context) {
        let block = self.block_of(context);
        // SAFETY: the block came from the library's calloc.
        unsafe {
            (self.library.uninit_context)(block);
            libc::free(block);
        }
    }

    /// The size of this library's `ibv_qp_ex`, and so the offset of the `comp_mask` that follows it.
    pub fn qp_mask_offset(&self) -> usize {
        self.layout.qp_mask_offset
    }

    fn block_of(&self, context: *mut ibv_context) -> *mut c_void {
        context.wrapping_byte_sub(self.layout.context_offset).cast()
    }
}
