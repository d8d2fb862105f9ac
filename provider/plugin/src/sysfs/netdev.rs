//! `device/net`, the one directory whose entries depend on the run.
//!
//! The tree gains a directory for each interface name that is asked for, which holds just a link to that interface.

use std::fs::DirBuilder;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};

use super::{attributes, root};

/// The real path behind a path of the view that leads through `device/net`.
pub fn relocate(path: &Path) -> Option<PathBuf> {
    let net = path.ancestors().find(|part| part.ends_with("device/net") || part.ends_with("softverbs/net"))?;
    root().join(net.strip_prefix("/").ok()?).exists().then_some(())?;
    let name = attributes::gid(0)?.ifname;
    let directory = root().join("net").join(&name);
    DirBuilder::new().recursive(true).mode(0o755).create(&directory).ok()?;
    // An earlier run has usually made it.
    let _ = symlink(Path::new("/sys/class/net").join(&name), directory.join(&name));
    Some(directory.join(path.strip_prefix(net).ok()?).components().collect())
}
