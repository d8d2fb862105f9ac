//! Recognises the programs into which the dynamic linker will not load the plugin.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, fmt};

use elf::ElfStream;
use elf::endian::AnyEndian;
use rustix::fs::{Access, StatVfsMountFlags};
use rustix::process::{getgid, getuid};

pub enum Obstacle {
    Static,
    /// It gains privileges in this way.
    Privileged(&'static str),
    Not64Bit,
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Obstacle::Static => f.write_str("it is statically linked; link it to the shared libibverbs"),
            Obstacle::Privileged(how) => write!(
                f,
                "it {how}, so the dynamic linker ignores LD_PRELOAD; run a plain copy of it, or put \
                 `softverbs run` after the change of user"
            ),
            Obstacle::Not64Bit => f.write_str("it is a 32-bit program"),
        }
    }
}

/// `None` also when the program cannot be found or read, which `exec` reports better.
pub fn obstacle(program: &OsStr) -> Option<Obstacle> {
    let path = find(program)?;
    // Set-user-ID programs are often unreadable, so that check comes first.
    privilege(&path).map(Obstacle::Privileged).or_else(|| linkage(&path))
}

fn find(program: &OsStr) -> Option<PathBuf> {
    if program.as_bytes().contains(&b'/') {
        return Some(PathBuf::from(program)).filter(|path| path.is_file());
    }
    let runnable = |path: &PathBuf| path.is_file() && rustix::fs::access(path, Access::EXEC_OK).is_ok();
    env::split_paths(&env::var_os("PATH")?).map(|directory| directory.join(program)).find(runnable)
}

fn privilege(path: &Path) -> Option<&'static str> {
    let status = path.metadata().ok()?;
    if rustix::fs::statvfs(path).ok()?.f_flag.contains(StatVfsMountFlags::NOSUID) {
        None
    } else if status.mode() & libc::S_ISUID != 0 && status.uid() != getuid().as_raw() {
        Some("is setuid")
    } else if status.mode() & libc::S_ISGID != 0 && status.gid() != getgid().as_raw() {
        Some("is setgid")
    } else {
        let has_capabilities = rustix::fs::getxattr(path, "security.capability", &mut [0u8; 0]).is_ok();
        (has_capabilities && !getuid().is_root()).then_some("has file capabilities")
    }
}

fn linkage(path: &Path) -> Option<Obstacle> {
    let mut file = ElfStream::<AnyEndian, _>::open_stream(File::open(path).ok()?).ok()?;
    if file.ehdr.class != elf::file::Class::ELF64 {
        return Some(Obstacle::Not64Bit);
    }
    let has_interpreter = file.segments().iter().any(|segment| segment.p_type == elf::abi::PT_INTERP);
    // The dynamic linker, run as a program, has no interpreter either, but it has a library's name.
    let is_linker = file.dynamic().ok()?.is_some_and(|table| table.iter().any(|e| e.d_tag == elf::abi::DT_SONAME));
    (!has_interpreter && !is_linker).then_some(Obstacle::Static)
}
