//! Access to the program's memory that fails, instead of crashing, when the memory has gone.
//!
//! Nothing pins a registered page, so the program can unmap or protect it. A handler for SIGSEGV and SIGBUS turns a
//! fault in our own copy into an error, and passes every other fault on as if it were not there.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Once, OnceLock};
use std::{mem, ptr};

use rustix::io::Errno;
use rustix::mm::{Advice, madvise};
use softverbs_transport::qp::{Atomic, Denial};

use crate::diagnosis::last_words;
use crate::{Error, Result, arch};

const SIGNALS: [c_int; 2] = [libc::SIGSEGV, libc::SIGBUS];
static EARLIER_ACTIONS: OnceLock<[libc::sigaction; 2]> = OnceLock::new();
/// Whether an earlier handler that asked to be called only once has been.
static IS_SPENT: [AtomicBool; 2] = [const { AtomicBool::new(false) }; 2];

fn verdict(succeeded: bool) -> Result<(), Denial> {
    if succeeded { Ok(()) } else { Err(Denial::Unmapped) }
}

/// # Safety
/// The program must have given the device leave to write these bytes.
#[inline]
pub unsafe fn write(address: u64, from: &[u8]) -> Result<(), Denial> {
    // SAFETY: the caller vouches for the destination, and a fault there is caught.
    unsafe { copy(address as *mut u8, from.as_ptr(), from.len()) }
}

#[inline]
pub fn read(address: u64, into: &mut [u8]) -> Result<(), Denial> {
    // SAFETY: the destination is ours, and a fault at the source is caught.
    unsafe { copy(into.as_mut_ptr(), address as *const u8, into.len()) }
}

/// How a payload is stored in its packet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stores {
    #[default]
    Cached,
    /// Long runs of whole cache lines go straight to memory, and need [`arch::finish_streaming`] to be published.
    Streaming,
}

impl Stores {
    const STREAMED_FROM: usize = 1024;

    #[inline(always)]
    pub fn read(self, address: u64, into: &mut [u8]) -> Result<(), Denial> {
        let (to, len) = (into.as_mut_ptr(), into.len());
        if self == Stores::Cached || len < Self::STREAMED_FROM || !(to.addr() | len).is_multiple_of(64) {
            return read(address, into);
        }
        // SAFETY: the destination is ours and is whole cache lines, and a fault at the source is caught.
        verdict(unsafe { arch::softverbs_guarded_stream(to, address as *const u8, len) })
    }
}

/// # Safety
/// The device must have leave to write at `to`. Either range may be unmapped.
#[inline]
unsafe fn copy(to: *mut u8, from: *const u8, len: usize) -> Result<(), Denial> {
    // SAFETY: the length is not 0, and the callers vouch for the rest.
    verdict(len == 0 || unsafe { arch::softverbs_guarded_copy(to, from, len, arch::has_wide_vectors()) })
}

/// Atomic with respect to the processors too.
///
/// # Safety
/// As for [`write`].
pub unsafe fn atomic(address: u64, operation: Atomic) -> Result<u64, Denial> {
    let (word, mut original) = (address as *mut u64, 0);
    // SAFETY: the caller vouches for the word, and a fault there is caught.
    let succeeded = unsafe {
        match operation {
            Atomic::FetchAdd(addend) => arch::softverbs_guarded_fetch_add(word, addend, &mut original),
            Atomic::CompareSwap { compare, swap } => {
                arch::softverbs_guarded_compare_swap(word, swap, &mut original, compare)
            }
        }
    };
    verdict(succeeded).map(|()| original)
}

/// Faults a range in, as pinning it would, and refuses one that hardware would refuse.
pub fn populate(address: u64, len: u64, writable: bool) -> Result<()> {
    let advice = if writable { Advice::LinuxPopulateWrite } else { Advice::LinuxPopulateRead };
    let start = address & !(rustix::param::page_size() as u64 - 1);
    // SAFETY: populating changes no byte, whatever the range.
    let advise = |len: u64| unsafe { madvise(start as *mut c_void, len as usize, advice) };
    let problem = match advise(len.saturating_add(address - start)) {
        Ok(()) => return Ok(()),
        // Linux before 5.14 refuses even an empty range. There a bad range shows when it is used.
        Err(Errno::INVAL) if advise(0).is_err() => return Ok(()),
        Err(Errno::NOMEM) => "are not all mapped",
        Err(Errno::INVAL) if writable => "are not all writable, which the access flags need",
        Err(Errno::INVAL) => "are not all readable",
        Err(_) => "reach past the end of the mapped file",
    };
    Err(Error::new(Errno::FAULT, format_args!("the {len} bytes at {address:#x} {problem}")))
}

pub fn install_handler() {
    static INSTALLED: Once = Once::new();
    // SAFETY: zeros are a valid sigaction, and the handler has the signature that SA_SIGINFO calls for.
    INSTALLED.call_once(|| unsafe {
        // Known before ours is in place, because another thread may fault at any time and expect its handler.
        let earlier = EARLIER_ACTIONS.get_or_init(|| {
            SIGNALS.map(|signal| {
                let mut earlier = mem::zeroed();
                libc::sigaction(signal, ptr::null(), &mut earlier);
                earlier
            })
        });
        // The program's handler runs under the mask and flags that it asked for.
        for (signal, mut ours) in SIGNALS.into_iter().zip(*earlier) {
            ours.sa_sigaction = on_fault as *const () as usize;
            ours.sa_flags = ours.sa_flags & !libc::SA_RESETHAND | libc::SA_SIGINFO | libc::SA_ONSTACK;
            libc::sigaction(signal, &ours, ptr::null_mut());
        }
    });
}

extern "C-unwind" fn on_fault(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes both, valid for the length of the handler.
    let (from_kernel, counter) = unsafe { ((*info).si_code > 0, arch::program_counter(&mut *context.cast())) };
    let resume_at = arch::softverbs_guarded_fault as *const () as usize;
    if from_kernel && (arch::softverbs_guarded_start as *const () as usize..resume_at).contains(&(*counter as usize)) {
        *counter = resume_at as _;
        return;
    }

    let index = usize::from(signal == libc::SIGBUS);
    let is_spent = |flags| flags & libc::SA_RESETHAND != 0 && IS_SPENT[index].swap(true, Ordering::Relaxed);
    let earlier = EARLIER_ACTIONS.get().map(|actions| actions[index]).filter(|action| !is_spent(action.sa_flags));
    let handler = earlier.map_or(libc::SIG_DFL, |action| action.sa_sigaction);
    // SAFETY: these calls are async-signal-safe, and the earlier handler is called as its flags say.
    unsafe {
        match handler {
            libc::SIG_IGN if !from_kernel => {}
            libc::SIG_DFL | libc::SIG_IGN => {
                last_words::say_what_is_held();
                // A real fault comes again on return, and then leaves a true core dump.
                libc::signal(signal, libc::SIG_DFL);
                if !from_kernel {
                    libc::raise(signal);
                }
            }
            _ => {
                // A handler without SA_SIGINFO ignores the extra arguments, which the kernel passes to it too.
                type Handler = extern "C-unwind" fn(c_int, *mut libc::siginfo_t, *mut c_void);
                mem::transmute::<usize, Handler>(handler)(signal, info, context);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_exactly_the_bytes_asked_for() {
        let source: Vec<u8> = (1..=255).cycle().take(700).collect();
        for wide in [false, arch::has_wide_vectors()] {
            for (len, offset) in (1..600).flat_map(|len| [(len, 0), (len, 3)]) {
                let mut target = [0; 700];
                // SAFETY: both ranges are inside their buffers.
                assert!(unsafe { arch::softverbs_guarded_copy(&mut target[offset], &source[5], len, wide) });
                assert_eq!(target[offset..offset + len], source[5..5 + len]);
                assert!(target[..offset].iter().chain(&target[offset + len..]).all(|&byte| byte == 0), "{len}");
            }
        }
    }

    #[repr(align(64))]
    struct Lines([u8; 2048]);

    #[test]
    fn streaming_copies_exactly_the_bytes_asked_for() {
        let source: Vec<u8> = (1..=255).cycle().take(2048).collect();
        for (offset, len) in [(0, 1024), (64, 1088), (8, 1024), (0, 1030), (0, 64)] {
            let mut target = Lines([0; _]);
            assert_eq!(Stores::Streaming.read(source[3..].as_ptr() as u64, &mut target.0[offset..][..len]), Ok(()));
            assert_eq!(target.0[offset..][..len], source[3..][..len]);
            assert!(target.0[..offset].iter().chain(&target.0[offset + len..]).all(|&byte| byte == 0), "{len}");
        }
    }

    #[test]
    fn a_fault_becomes_a_denial() {
        install_handler();
        assert_eq!(Stores::Streaming.read(64, &mut Lines([0; _]).0), Err(Denial::Unmapped));
        assert_eq!(read(64, &mut [0; 300]), Err(Denial::Unmapped));
        // SAFETY: nothing is mapped in the first page.
        unsafe {
            assert_eq!(write(64, &[1]), Err(Denial::Unmapped));
            assert_eq!(atomic(64, Atomic::FetchAdd(1)), Err(Denial::Unmapped));
        }
    }

    #[test]
    fn atomics_return_what_they_found() {
        let mut word = 5u64;
        let address = &raw mut word as u64;
        let steps = [
            Atomic::FetchAdd(2),
            Atomic::CompareSwap { compare: 5, swap: 1 },
            Atomic::CompareSwap { compare: 7, swap: 9 },
        ];
        // SAFETY: the word is ours.
        assert_eq!(steps.map(|step| unsafe { atomic(address, step) }), [Ok(5), Ok(7), Ok(7)]);
        assert_eq!(word, 9);
    }
}
