//! Locks for spans that begin in one C call and end in another, where a guard has nowhere to live.

use std::cell::UnsafeCell;

pub struct Lock<T> {
    mutex: UnsafeCell<libc::pthread_mutex_t>,
    value: UnsafeCell<T>,
}

// SAFETY: the value is only reached under the mutex.
unsafe impl<T: Send> Sync for Lock<T> {}

impl<T> Lock<T> {
    pub const fn new(value: T) -> Self {
        Lock { mutex: UnsafeCell::new(libc::PTHREAD_MUTEX_INITIALIZER), value: UnsafeCell::new(value) }
    }

    #[inline]
    pub fn acquire(&self) {
        // SAFETY: the mutex is initialised.
        unsafe { libc::pthread_mutex_lock(self.mutex.get()) };
    }

    /// # Safety
    /// The caller must have acquired it, and be done with the value.
    #[inline]
    pub unsafe fn release(&self) {
        // SAFETY: the mutex is initialised.
        unsafe { libc::pthread_mutex_unlock(self.mutex.get()) };
    }

    /// For whoever has acquired it, or otherwise knows that no other thread uses it.
    #[inline]
    pub fn value(&self) -> *mut T {
        self.value.get()
    }

    #[inline]
    pub fn with<R>(&self, body: impl FnOnce(&mut T) -> R) -> R {
        self.acquire();
        // SAFETY: the mutex makes this the only reference, and it ends before the release.
        unsafe {
            let result = body(&mut *self.value());
            self.release();
            result
        }
    }
}
