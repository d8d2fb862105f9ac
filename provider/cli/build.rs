//! Builds the plugin so that the command can carry it. Cargo can depend on a cdylib only on nightly, so this runs a
//! second cargo, with a target directory of its own.

use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// What the plugin is built from, relative to the workspace.
const SOURCES: [&str; 8] = [
    "Cargo.toml",
    "Cargo.lock",
    "wire",
    "provider/transport",
    "provider/host",
    "provider/engine",
    "provider/sys",
    "provider/plugin",
];

fn main() {
    let workspace = Path::new(&variable("CARGO_MANIFEST_DIR")).join("../..");
    let out = PathBuf::from(variable("OUT_DIR"));
    println!("cargo::rerun-if-env-changed=CLIPPY_ARGS");
    // Clippy produces no binary, and lints the plugin as a member of the workspace.
    let plugin = if env::var_os("CLIPPY_ARGS").is_some() {
        let empty = out.join("empty");
        fs::write(&empty, "").expect("OUT_DIR is writable");
        empty
    } else {
        build_plugin(&workspace, &out.join("target"))
    };
    let tree = workspace.join("provider/plugin/src/sysfs/tree.txt");

    let mut hasher = DefaultHasher::new();
    for file in [&plugin, &tree] {
        hasher.write(&fs::read(file).unwrap_or_else(|error| panic!("cannot read {}: {error}", file.display())));
    }
    println!("cargo::rustc-env=PLUGIN_FILE={}", plugin.display());
    println!("cargo::rustc-env=TREE_FILE={}", tree.display());
    println!("cargo::rustc-env=BUNDLE_HASH={:016x}", hasher.finish());
}

fn build_plugin(workspace: &Path, target_dir: &Path) -> PathBuf {
    for source in SOURCES {
        println!("cargo::rerun-if-changed={}", workspace.join(source).display());
    }
    let (target, profile) = (variable("TARGET"), variable("PROFILE"));
    let status = Command::new(variable("CARGO"))
        .current_dir(workspace)
        .args(["build", "--locked", "--package", "softverbs-plugin", "--target", &target])
        .args((profile == "release").then_some("--release"))
        .arg("--target-dir")
        .arg(target_dir)
        // A build directory shared with the cargo that runs us would be locked.
        .env("CARGO_BUILD_BUILD_DIR", target_dir)
        .status()
        .expect("cannot run cargo");
    assert!(status.success(), "the plugin did not build");
    target_dir.join(target).join(profile).join("libsoftverbs_plugin.so")
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|error| panic!("{name}: {error}"))
}
