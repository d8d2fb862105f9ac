//! Finds this user a safe place for the bundle. Whoever can write there runs code in all the user's programs.

use std::fs::{self, DirBuilder, File, FileTimes, Metadata};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{env, io};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::StatVfsMountFlags;
use rustix::process::geteuid;

use crate::bundle;

/// Another build's copy may be in use: by a running program, or by a shell that has its `env`.
const KEPT_UNUSED: Duration = Duration::from_secs(30 * 24 * 60 * 60);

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
    own.into_iter().flatten().map(|directory| directory.join("softverbs")).chain(shared.filter_map(place_in_shared))
}

/// Anyone can take names in a shared directory, so this is the first that is ours or free.
fn place_in_shared(directory: PathBuf) -> Option<PathBuf> {
    let mut names = (0u32..).map(|n| directory.join(format!("softverbs-{}-{n}", geteuid().as_raw())));
    names.find(|place| place.symlink_metadata().ok().is_none_or(|status| is_ours_alone(&status)))
}

fn is_ours_alone(status: &Metadata) -> bool {
    status.is_dir() && status.uid() == geteuid().as_raw() && status.mode() & 0o022 == 0
}

fn unpack_in(place: &Path, executable: bool) -> Result<PathBuf> {
    // Judge the part that exists before adding to it: under sudo, HOME can be another user's. A link in the place
    // itself is never followed, since in a shared directory anyone may have put it there.
    let existing = place.ancestors().skip(1).find(|path| path.exists()).context("no part of it exists")?;
    let place = existing.canonicalize()?.join(place.strip_prefix(existing)?);
    let is_separator = |byte: &u8| b" :;$".contains(byte);
    ensure!(!place.as_os_str().as_bytes().iter().any(is_separator), "LD_PRELOAD cannot hold a space, ':', ';' or '$'");
    ensure_trusted(&place)?;
    let mount = rustix::fs::statvfs(if place.exists() { &place } else { existing })?;
    ensure!(!executable || !mount.f_flag.contains(StatVfsMountFlags::NOEXEC), "mounted noexec");

    DirBuilder::new().recursive(true).mode(0o755).create(&place)?;
    // Somebody else may have been quicker to create it.
    ensure_trusted(&place)?;
    ensure!(is_ours_alone(&place.symlink_metadata()?), "it is not this user's alone");

    let directory = place.join(bundle::ID);
    if !bundle::is_unpacked(&directory) {
        // Parallel first runs wait for one of them. The lock ends with its holder.
        let lock = File::options().append(true).create(true).mode(0o600).open(place.join("lock"))?;
        lock.lock()?;
        if !bundle::is_unpacked(&directory) {
            if directory.exists() {
                fs::remove_dir_all(&directory)?;
            }
            prune(&place)?;
            bundle::unpack(&directory)?;
        }
    }
    // Loading the library does the same, except on a `noatime` mount. On a read-only one nothing is pruned.
    let now = FileTimes::new().set_accessed(SystemTime::now());
    let _ = File::open(directory.join(bundle::LIBRARY)).and_then(|library| library.set_times(now));
    Ok(directory)
}

/// Removes what interrupted runs have left, and copies that have long been unused. The caller holds the lock.
fn prune(place: &Path) -> io::Result<()> {
    for entry in fs::read_dir(place)? {
        let entry = entry?;
        let last_use = fs::metadata(entry.path().join(bundle::LIBRARY)).and_then(|library| library.accessed());
        let is_stale = last_use.is_ok_and(|time| time.elapsed().is_ok_and(|unused| unused > KEPT_UNUSED));
        if is_stale || entry.file_name().as_bytes().starts_with(bundle::STAGING_PREFIX.as_bytes()) {
            // A copy that will not go, such as one that root made, is no reason to give this place up.
            let _ = fs::remove_dir_all(entry.path());
        }
    }
    Ok(())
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
