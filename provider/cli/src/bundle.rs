//! What this binary carries for the user's process: the plugin, and the tree behind its view of sysfs.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use rustix::fs::{MemfdFlags, Mode, SealFlags};
use softverbs_engine::COUNTER_NAMES;
use softverbs_host::interfaces::GID_TABLE_LEN;

static PLUGIN: &[u8] = include_bytes!(env!("PLUGIN_FILE"));
const TREE: &str = include_str!(env!("TREE_FILE"));

/// Differs whenever the contents do.
pub const ID: &str = concat!(env!("CARGO_PKG_VERSION"), "-", env!("BUNDLE_HASH"));
pub const LIBRARY: &str = "libsoftverbs.so";
/// Starts the name of a copy that is still being written.
pub const STAGING_PREFIX: &str = ".unpacking-";
/// The device node that plugin mode needs, as the tree names it.
pub const NODE: &str = "dev/infiniband/uverbs4791";

/// What libibverbs is told to load. It appends `-rdmavNN.so`, with the number of its private ABI.
pub const DRIVER: &str = "libsoftverbs";
const PRIVATE_ABIS: [u32; 5] = [34, 57, 59, 64, 65];

/// Creates `directory` with the whole bundle in it, or not at all.
pub fn unpack(directory: &Path) -> io::Result<()> {
    // The tree is for any user that the program turns into. The program's own umask is put back.
    let umask = rustix::process::umask(Mode::from(0o022));
    let unpacked = unpack_through_staging(directory);
    rustix::process::umask(umask);
    unpacked
}

fn unpack_through_staging(directory: &Path) -> io::Result<()> {
    let parent = directory.parent().ok_or(io::ErrorKind::InvalidInput)?;
    let staging = tempfile::Builder::new().prefix(STAGING_PREFIX).tempdir_in(parent)?;
    fs::set_permissions(&staging, Permissions::from_mode(0o755))?;
    write_tree(staging.path())?;
    for abi in PRIVATE_ABIS {
        symlink(LIBRARY, staging.path().join(format!("{DRIVER}-rdmav{abi}.so")))?;
    }
    fs::write(staging.path().join(LIBRARY), PLUGIN)?;
    fs::rename(&staging, directory)
}

/// A cleaner of temporary files, or a crash before the data reached the disk, can leave a part.
pub fn is_unpacked(directory: &Path) -> bool {
    fs::metadata(directory.join(LIBRARY)).is_ok_and(|library| library.len() == PLUGIN.len() as u64)
        && entries().all(|(pattern, _)| directory.join(&expand(&pattern)[0]).symlink_metadata().is_ok())
}

/// For a copy whose directory is not named after its contents.
pub fn holds_this_plugin(directory: &Path) -> bool {
    fs::read(directory.join(LIBRARY)).is_ok_and(|library| library == PLUGIN)
}

/// The plugin as a sealed in-memory file, which stays open across `exec`.
pub fn plugin_in_memory() -> io::Result<OwnedFd> {
    let mut file = File::from(rustix::fs::memfd_create(LIBRARY, MemfdFlags::ALLOW_SEALING)?);
    file.write_all(PLUGIN)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::WRITE | SealFlags::SHRINK | SealFlags::GROW)?;
    Ok(file.into())
}

enum Entry {
    File(&'static str),
    Link(&'static str),
    Directory,
}

fn entries() -> impl Iterator<Item = (String, Entry)> {
    let mut section = "";
    TREE.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).filter_map(move |line| {
        if let Some(name) = line.strip_prefix('[') {
            section = name.trim_end_matches(']');
            return None;
        }
        let (path, entry) = match (line.split_once(" = "), line.split_once(" -> ")) {
            (Some((path, text)), _) => (path, Entry::File(text)),
            (_, Some((path, target))) => (path, Entry::Link(target)),
            _ => (line, Entry::Directory),
        };
        Some((format!("{section}/{path}"), entry))
    })
}

fn expand(pattern: &str) -> Vec<String> {
    if pattern.contains("{gid}") {
        (0..GID_TABLE_LEN).map(|index| pattern.replace("{gid}", &index.to_string())).collect()
    } else if pattern.contains("{counter}") {
        COUNTER_NAMES.iter().map(|name| pattern.replace("{counter}", name)).collect()
    } else {
        vec![pattern.into()]
    }
}

fn write_tree(root: &Path) -> io::Result<()> {
    for (pattern, entry) in entries() {
        for name in expand(&pattern) {
            let path = root.join(name);
            fs::create_dir_all(path.parent().unwrap_or(root))?;
            match entry {
                Entry::File(text) => fs::write(path, format!("{text}\n"))?,
                Entry::Link(target) => symlink(target, path)?,
                Entry::Directory => fs::create_dir_all(path)?,
            }
        }
    }
    Ok(())
}
