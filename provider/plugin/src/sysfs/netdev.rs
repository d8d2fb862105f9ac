//! `device/net`, the one directory whose entries depend on the run.

use std::path::{Path, PathBuf};

pub fn relocate(_path: &Path) -> Option<PathBuf> {
    None
}
