//! Finds this user a safe place for the bundle. Whoever can write there runs code in all the user's programs.

use std::fs::{self, DirBuilder, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::{env, io};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::StatVfsMountFlags;
use rustix::process::geteuid;

use crate::bundle;

/// Anyone can take a name in a shared directory, so each has some to fall back on.
const NAMES_PER_SHARED_DIRECTORY: usize = 4;

/// The unpacked bundle.
pub struct Cache {
    pub directory: PathBuf,
    /// False if only `noexec` file systems could take it. The tree is usable there, but not the plugin.
    pub executable: bool,
}

pub fn unpack() -> Result<Cache> {
    let mut refusals = String::new();
    for executable in [true, false] {
        refusals.clear();
        for place in places() {
            match unpack_in(&place, executable) {
                Ok(directory) => return Ok(Cache { directory, executable }),
                Err(error) => refusals += &format!("\n  {}: {error:#}", place.display()),
            }
        }
    }
    bail!("there is nowhere to unpack the plugin; set XDG_CACHE_HOME to a directory that only you can write{refusals}")
}

fn places() -> impl Iterator<Item = PathBuf> {
    let absolute = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let own =
        [absolute("XDG_CACHE_HOME"), absolute("HOME").map(|home| home.join(".cache")), absolute("XDG_RUNTIME_DIR")];
    let shared = absolute("TMPDIR").into_iter().chain(["/tmp", "/var/tmp", "/dev/shm"].map(PathBuf::from));
    let uid = geteuid().as_raw();
    let names = move |directory: PathBuf| {
        (0..NAMES_PER_SHARED_DIRECTORY).map(move |n| directory.join(format!("softverbs-{uid}-{n}")))
    };
    own.into_iter().flatten().map(|directory| directory.join("softverbs")).chain(shared.flat_map(names))
}

fn unpack_in(place: &Path, executable: bool) -> Result<PathBuf> {
    // Judge the part that exists before adding to it: under sudo, HOME can be another user's.
    let existing = place.ancestors().find(|path| path.exists()).context("no part of it exists")?;
    let place = existing.canonicalize()?.join(place.strip_prefix(existing)?);
    let is_separator = |byte: &u8| b" :;$".contains(byte);
    ensure!(!place.as_os_str().as_bytes().iter().any(is_separator), "LD_PRELOAD cannot hold a space, ':', ';' or '$'");
    ensure_trusted(&place)?;
    ensure!(
        !executable || !rustix::fs::statvfs(existing)?.f_flag.contains(StatVfsMountFlags::NOEXEC),
        "mounted noexec"
    );

    DirBuilder::new().recursive(true).mode(0o755).create(&place)?;
    // Somebody else may have been quicker to create it.
    ensure_trusted(&place)?;
    let status = place.symlink_metadata()?;
    ensure!(status.uid() == geteuid().as_raw() && status.mode() & 0o022 == 0, "it is not this user's alone");

    let directory = place.join(bundle::ID);
    if !bundle::is_unpacked(&directory) {
        // Parallel first runs wait for one of them. The lock ends with its holder.
        let lock = File::options().append(true).create(true).mode(0o600).open(place.join("lock"))?;
        lock.lock()?;
        if !bundle::is_unpacked(&directory) {
            if directory.exists() {
                fs::remove_dir_all(&directory)?;
            }
            bundle::unpack(&directory)?;
        }
    }
    Ok(directory)
}

/// Checks that nobody but this user and root can replace any existing part of `path`.
fn ensure_trusted(path: &Path) -> Result<()> {
    // In a user namespace, root's files show another owner.
    let owners = [0, fs::metadata("/")?.uid(), geteuid().as_raw()];
    for part in path.ancestors() {
        let status = match part.symlink_metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            status => status?,
        };
        ensure!(status.is_dir(), "{} is not a directory", part.display());
        ensure!(owners.contains(&status.uid()), "{} belongs to another user", part.display());
        let sticky = status.mode() & libc::S_ISVTX != 0;
        ensure!(sticky || status.mode() & 0o022 == 0, "other users can write to {}", part.display());
    }
    Ok(())
}
