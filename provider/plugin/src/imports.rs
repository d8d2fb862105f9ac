//! Redirects chosen imports of one loaded library, by rewriting its global offset table.
//!
//! Exporting `read` or `close` would put every descriptor of the program through our code. This way only the
//! library's own calls reach us. A hook passes a call on through its own import of the same function.

use std::ffi::{CStr, CString, c_int, c_void};
use std::ops::Range;
use std::ptr::NonNull;
use std::slice;
use std::sync::atomic::{AtomicUsize, Ordering};

use libc::{Elf64_Phdr, Elf64_Rela, Elf64_Sym, dl_phdr_info};
use rustix::io::Errno;
use rustix::mm::{MprotectFlags, mprotect};
use softverbs_engine::IMPORT_RELOCATIONS;

const DT_PLTRELSZ: u64 = 2;
const DT_STRTAB: u64 = 5;
const DT_SYMTAB: u64 = 6;
const DT_RELA: u64 = 7;
const DT_RELASZ: u64 = 8;
const DT_JMPREL: u64 = 23;

/// An import, and the function with the same signature that replaces it.
pub struct Redirect {
    symbol: &'static CStr,
    hook: *const (),
}

impl Redirect {
    pub const fn new(symbol: &'static CStr, hook: *const ()) -> Redirect {
        Redirect { symbol, hook }
    }
}

/// A shared library that is fully loaded and will never be unloaded.
pub struct Object {
    handle: NonNull<c_void>,
    path: CString,
    base: usize,
    segments: &'static [Elf64_Phdr],
}

// SAFETY: a dlopen handle may be used from any thread.
unsafe impl Send for Object {}
// SAFETY: as above.
unsafe impl Sync for Object {}

impl Object {
    /// The loaded copies of a library such as "libibverbs". Python wheels bring theirs as `libibverbs-HASH.so.1`.
    pub fn named(stem: &str) -> Vec<Object> {
        let handles: Vec<_> = mapped(stem)
            .into_iter()
            .filter_map(|listed| {
                // This waits for another thread that is still loading the library, and pins it.
                let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
                // SAFETY: the path is a C string, and NOLOAD runs no new code.
                let handle = NonNull::new(unsafe { libc::dlopen(listed.path.as_ptr(), flags) })?;
                Some((listed.path, handle))
            })
            .collect();
        // Addresses are read only now that the libraries cannot move.
        mapped(stem)
            .into_iter()
            .filter_map(|Listed { path, base, segments }| {
                let &(_, handle) = handles.iter().find(|(pinned, _)| *pinned == path)?;
                // SAFETY: the library is pinned, and its program headers with it.
                Some(Object { handle, path, base, segments: unsafe { &*segments } })
            })
            .collect()
    }

    pub fn path(&self) -> &CStr {
        &self.path
    }

    /// The load address, which tells copies apart.
    pub fn base(&self) -> usize {
        self.base
    }

    /// The default version of an exported symbol.
    pub fn symbol(&self, name: &CStr) -> Option<NonNull<c_void>> {
        // SAFETY: the handle is open for good and the name is a C string.
        let address = NonNull::new(unsafe { libc::dlsym(self.handle.as_ptr(), name.as_ptr()) });
        // SAFETY: takes no argument. It clears the error, which the program would take for its own.
        unsafe { libc::dlerror() };
        address
    }

    /// Applies those of `redirects` that name one of this library's imports. Repeating it changes nothing.
    pub fn redirect(&self, redirects: &[Redirect]) -> Result<(), Errno> {
        for (name, slot) in self.imports() {
            if let Some(redirect) = redirects.iter().find(|redirect| redirect.symbol == name) {
                self.rewrite(slot, redirect.hook as usize)?;
            }
        }
        Ok(())
    }

    fn imports(&self) -> impl Iterator<Item = (&'static CStr, &'static AtomicUsize)> {
        let tables = self.dynamic_address(DT_SYMTAB).zip(self.dynamic_address(DT_STRTAB));
        let relocations = self.relocations(DT_RELA, DT_RELASZ).iter().chain(self.relocations(DT_JMPREL, DT_PLTRELSZ));
        relocations.filter(|relocation| IMPORT_RELOCATIONS.contains(&(relocation.r_info as u32))).filter_map(
            move |relocation| {
                let (symbols, strings) = tables?;
                // SAFETY: the dynamic linker has followed the same indexes and offsets to bind this slot.
                unsafe {
                    let symbol = &*(symbols as *const Elf64_Sym).add((relocation.r_info >> 32) as usize);
                    let name = CStr::from_ptr((strings + symbol.st_name as usize) as *const _);
                    Some((name, AtomicUsize::from_ptr((self.base + relocation.r_offset as usize) as *mut usize)))
                }
            },
        )
    }

    fn rewrite(&self, slot: &AtomicUsize, hook: usize) -> Result<(), Errno> {
        if slot.load(Ordering::Relaxed) == hook {
            return Ok(());
        }
        let page = page_start(slot.as_ptr() as usize);
        let read_only = self.read_only_after_relocation().contains(&page);
        let protect = |flags| {
            if !read_only {
                return Ok(());
            }
            // SAFETY: the page holds this library's relocated data, and stays readable throughout.
            unsafe { mprotect(page as *mut c_void, rustix::param::page_size(), flags) }
        };
        protect(MprotectFlags::READ | MprotectFlags::WRITE)?;
        slot.store(hook, Ordering::Release);
        protect(MprotectFlags::READ)
    }

    /// The dynamic linker rounds both ends down, leaving a last partial page writable.
    fn read_only_after_relocation(&self) -> Range<usize> {
        self.segment(libc::PT_GNU_RELRO).map_or(0..0, |range| page_start(range.start)..page_start(range.end))
    }

    fn relocations(&self, table: u64, size: u64) -> &'static [Elf64_Rela] {
        match self.dynamic_address(table).zip(self.dynamic_value(size)) {
            // SAFETY: the dynamic section describes a table that is mapped with the library.
            Some((start, size)) => unsafe { slice::from_raw_parts(start as *const _, size / size_of::<Elf64_Rela>()) },
            None => &[],
        }
    }

    /// glibc adds the load address to these entries only if the dynamic section is writable.
    fn dynamic_address(&self, tag: u64) -> Option<usize> {
        self.dynamic_value(tag).map(|value| if value < self.base { self.base + value } else { value })
    }

    fn dynamic_value(&self, tag: u64) -> Option<usize> {
        let section = self.segment(libc::PT_DYNAMIC)?;
        // SAFETY: the dynamic section is a mapped array of tag and value pairs.
        let entries: &[[u64; 2]] = unsafe { slice::from_raw_parts(section.start as *const _, section.len() / 16) };
        entries.iter().take_while(|entry| entry[0] != 0).find(|entry| entry[0] == tag).map(|entry| entry[1] as usize)
    }

    fn segment(&self, kind: u32) -> Option<Range<usize>> {
        let header = self.segments.iter().find(|header| header.p_type == kind)?;
        let start = self.base + header.p_vaddr as usize;
        Some(start..start + header.p_memsz as usize)
    }
}

fn page_start(address: usize) -> usize {
    address & !(rustix::param::page_size() - 1)
}

struct Listed {
    path: CString,
    base: usize,
    segments: *const [Elf64_Phdr],
}

fn mapped(stem: &str) -> Vec<Listed> {
    struct Search<'a> {
        stem: &'a str,
        found: Vec<Listed>,
    }

    unsafe extern "C" fn visit(info: *mut dl_phdr_info, _size: usize, search: *mut c_void) -> c_int {
        // SAFETY: `search` is the one passed below, and libc describes a mapped object, whose name is never null.
        let (info, search, path) =
            unsafe { (&*info, &mut *search.cast::<Search>(), CStr::from_ptr((*info).dlpi_name)) };
        if is_copy_of(search.stem, path.to_bytes()) {
            let segments = std::ptr::slice_from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
            search.found.push(Listed { path: path.to_owned(), base: info.dlpi_addr as usize, segments });
        }
        0
    }

    let mut search = Search { stem, found: Vec::new() };
    // SAFETY: `search` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
    search.found
}

fn is_copy_of(stem: &str, path: &[u8]) -> bool {
    let file_name = path.rsplit(|&byte| byte == b'/').next().unwrap_or(path);
    matches!(file_name.strip_prefix(stem.as_bytes()), Some([b'.' | b'-', ..]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn recognises_copies_by_file_name() {
        assert!(is_copy_of("libibverbs", b"/usr/lib/libibverbs.so.1"));
        assert!(is_copy_of("libibverbs", b"/site-packages/x.libs/libibverbs-9f1c2a77.so.1.14.39.0"));
        assert!(!is_copy_of("libibverbs", b"/usr/lib/libibverbs/librxe-rdmav34.so"));
        assert!(!is_copy_of("libibverbs", b"/usr/lib/libibverbsx.so"));
    }
}
