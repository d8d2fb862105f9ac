//! A heap of our own.
//!
//! UCX, libfabric and jemalloc users hook `malloc` and `munmap`, and call `ibv_dereg_mr` from those hooks. If the
//! engine freed memory through libc while it held its lock, such a hook would deadlock on that lock. So nothing
//! here enters libc's allocator or its `mmap`.

use std::alloc::{GlobalAlloc, Layout};
use std::ptr;

use dlmalloc::Dlmalloc;
use rustix::mm::{self, MapFlags, ProtFlags};
use softverbs_engine::mapping_hint;

use crate::lock::Lock;

#[global_allocator]
static HEAP: Heap = Heap;

/// Serves the blocks that have no mapping to themselves.
pub static SMALL: Lock<Dlmalloc<Pages>> = Lock::new(Dlmalloc::new_with_allocator(Pages));

/// Blocks from this size up get a mapping to themselves, so a large queue costs memory only as it is used.
const OWN_MAPPING_FROM: usize = 256 << 10;
const SMALLEST_PAGE: usize = 4096;

struct Heap;

fn has_own_mapping(size: usize, align: usize) -> bool {
    size >= OWN_MAPPING_FROM && align <= SMALLEST_PAGE
}

// SAFETY: a block's layout alone decides which of the two sources serves it, so it returns to the one it came from.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if has_own_mapping(layout.size(), layout.align()) {
            return map(layout.size());
        }
        // SAFETY: the caller's duties are dlmalloc's.
        SMALL.with(|heap| unsafe { heap.malloc(layout.size(), layout.align()) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        if has_own_mapping(layout.size(), layout.align()) {
            return map(layout.size());
        }
        // SAFETY: the caller's duties are dlmalloc's.
        SMALL.with(|heap| unsafe { heap.calloc(layout.size(), layout.align()) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        if has_own_mapping(layout.size(), layout.align()) {
            // SAFETY: the caller gives up the block, which is the whole mapping.
            unsafe { unmap(block, layout.size()) };
        } else {
            // SAFETY: the caller's duties are dlmalloc's.
            SMALL.with(|heap| unsafe { heap.free(block, layout.size(), layout.align()) });
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        let (size, align) = (layout.size(), layout.align());
        // SAFETY: the caller owns `block`, allocated with `layout`, and vouches for `new_size`.
        unsafe {
            if !has_own_mapping(size.max(new_size), align) {
                return SMALL.with(|heap| heap.realloc(block, size, align, new_size));
            }
            let moved = self.alloc(Layout::from_size_align_unchecked(new_size, align));
            if !moved.is_null() {
                ptr::copy_nonoverlapping(block, moved, size.min(new_size));
                self.dealloc(block, layout);
            }
            moved
        }
    }
}

fn map(size: usize) -> *mut u8 {
    // SAFETY: the address is only a hint, so the kernel picks an unused one.
    unsafe { mm::mmap_anonymous(mapping_hint(size), size, ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE) }
        .map_or(ptr::null_mut(), |start| start.cast())
}

unsafe fn unmap(start: *mut u8, size: usize) -> bool {
    // SAFETY: the caller owns the range and is done with it.
    unsafe { mm::munmap(start.cast(), size) }.is_ok()
}

/// dlmalloc's source of memory: raw system calls.
pub struct Pages;

// SAFETY: each method is the system call that its name says, on ranges that dlmalloc got from `alloc`.
unsafe impl dlmalloc::Allocator for Pages {
    fn alloc(&self, size: usize) -> (*mut u8, usize, u32) {
        let start = map(size);
        (start, if start.is_null() { 0 } else { size }, 0)
    }

    /// Declines, because `mremap` takes no hint.
    fn remap(&self, _start: *mut u8, _size: usize, _new_size: usize, _can_move: bool) -> *mut u8 {
        ptr::null_mut()
    }

    fn free_part(&self, start: *mut u8, size: usize, new_size: usize) -> bool {
        // SAFETY: dlmalloc gives up the tail of its own mapping.
        unsafe { unmap(start.add(new_size), size - new_size) }
    }

    fn free(&self, start: *mut u8, size: usize) -> bool {
        // SAFETY: dlmalloc gives up its own mapping.
        unsafe { unmap(start, size) }
    }

    fn can_release_part(&self, _flags: u32) -> bool {
        true
    }

    fn allocates_zeros(&self) -> bool {
        true
    }

    fn page_size(&self) -> usize {
        rustix::param::page_size()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn contents_survive_moves_between_the_two_sources() {
        let pattern = |len: usize| (0..len).map(|i| (i % 251) as u8);
        let mut bytes: Vec<u8> = pattern(1000).collect();
        for capacity in [2000, OWN_MAPPING_FROM, 8 * OWN_MAPPING_FROM] {
            bytes.reserve_exact(capacity - bytes.len());
            assert!(bytes.iter().copied().eq(pattern(1000)));
        }
        bytes.shrink_to_fit();
        assert!(bytes.iter().copied().eq(pattern(1000)));
    }
}
