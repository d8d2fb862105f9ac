//! Objects that C holds pointers to. They live in libc's heap, as other providers' do, so that sanitizers and
//! valgrind see them leak or get used after their end. Nothing here may run under the engine's lock.

use std::alloc::{GlobalAlloc, Layout, System, handle_alloc_error};
use std::convert::Infallible;

pub fn leak<T>(object: T) -> *mut T {
    let Ok(pointer) = with_tag(|_| Ok::<_, Infallible>(object));
    pointer
}

/// Makes an object whose events will carry its address. `make` gets that address as a tag.
pub fn with_tag<T, E>(make: impl FnOnce(u64) -> Result<T, E>) -> Result<*mut T, E> {
    const { assert!(size_of::<T>() != 0) };
    let layout = Layout::new::<T>();
    // SAFETY: the layout is not empty, and the place is either filled or given back.
    unsafe {
        let place = System.alloc(layout).cast::<T>();
        if place.is_null() {
            handle_alloc_error(layout);
        }
        place.write(make(place as u64).inspect_err(|_| System.dealloc(place.cast(), layout))?);
        Ok(place)
    }
}

/// # Safety
/// `object` must come from [`leak`] or [`with_tag`], and never be used again.
pub unsafe fn free<T>(object: *mut T) {
    // SAFETY: the caller vouches for it.
    unsafe {
        object.drop_in_place();
        System.dealloc(object.cast(), Layout::new::<T>());
    }
}
