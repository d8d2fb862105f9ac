//! Keeps the device's own mappings out of the holes that the program leaves.
//!
//! A region that is unmapped while registered still names its addresses. Left to itself the kernel would put our next
//! mapping there, and a peer could then read and write the device's heap or a ring.

use std::ffi::c_void;
use std::sync::atomic::{AtomicUsize, Ordering};

/// The kernel hands out addresses downwards from the libraries, and few programs come this far. ThreadSanitizer has
/// no shadow for addresses much further away.
const DISTANCE: usize = 256 << 30;
const SPAN: usize = 64 << 30;

static USED: AtomicUsize = AtomicUsize::new(0);

/// The address to suggest to `mmap` for `len` bytes. The kernel picks another if it is taken.
pub fn mapping_hint(len: usize) -> *mut c_void {
    let page = rustix::param::page_size();
    let offset = USED.fetch_add(len.next_multiple_of(page), Ordering::Relaxed) % SPAN;
    let library = &raw const USED as usize & !(page - 1);
    // valgrind loads libraries at low addresses.
    library.checked_sub(DISTANCE).map_or(0, |start| start + offset) as *mut c_void
}
