//! The environment that gives a program the device.

use std::env;
use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::os::fd::IntoRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use softverbs_engine::Settings;
use softverbs_host::interfaces::PortView;

use crate::cache::{self, Cache};
use crate::options::{Options, Variables};
use crate::output::complain;
use crate::{bundle, install};

/// Out of the way of the descriptors that shell scripts name.
const FIRST_FD_FOR_PLUGIN: i32 = 200;

#[derive(clap::Args)]
pub struct Args {
    /// Print what remains to be set after `softverbs install`, with no LD_PRELOAD
    #[arg(long)]
    plugin: bool,
    /// How to print the variables
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    format: Format,
    #[command(flatten)]
    options: Options,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Format {
    /// Commands for a POSIX shell's `eval`
    #[default]
    Sh,
    /// Unquoted NAME=VALUE lines, for $GITHUB_ENV or docker's --env-file
    Plain,
}

pub fn print(args: Args) -> Result<()> {
    let (mut variables, _) = common(args.options)?;
    if args.plugin {
        variables.extend(for_plugin_mode()?);
    } else {
        variables.extend(for_preload(&executable_directory()?.join(bundle::LIBRARY)));
    }
    let mut text = Vec::new();
    for (name, value) in variables {
        let value = value.as_bytes();
        match args.format {
            Format::Sh => {
                text.extend([&b"export "[..], name.as_bytes(), b"=", &shlex::bytes::try_quote(value)?].concat())
            }
            Format::Plain => {
                ensure!(!value.contains(&b'\n'), "--format plain cannot print the line break in {name}");
                text.extend([name.as_bytes(), b"=", value].concat());
            }
        }
        text.push(b'\n');
    }
    Ok(io::stdout().write_all(&text)?)
}

/// The variables for a program that this process is about to become.
pub fn for_exec(options: Options) -> Result<Variables> {
    let (mut variables, settings) = common(options)?;
    if let Some(interface) = settings.profile.interface() {
        PortView::survey(Some(interface))?;
    }
    let Cache { directory, executable } = cache::unpack()?;
    let library = if executable {
        directory.join(bundle::LIBRARY)
    } else {
        variables.push(("SOFTVERBS_TREE", directory.into()));
        library_in_memory().context("every writable directory is noexec, and the plugin cannot be kept in memory")?
    };
    variables.extend(for_preload(&library));
    Ok(variables)
}

/// A path that works for the program and its children for as long as it keeps the descriptor.
fn library_in_memory() -> Result<PathBuf> {
    let file = rustix::io::fcntl_dupfd_cloexec(bundle::plugin_in_memory()?, FIRST_FD_FOR_PLUGIN)?;
    rustix::io::fcntl_setfd(&file, rustix::io::FdFlags::empty())?;
    Ok(Path::new("/proc/self/fd").canonicalize()?.join(file.into_raw_fd().to_string()))
}

fn executable_directory() -> Result<PathBuf> {
    let cache = cache::unpack()?;
    ensure!(cache.executable, "every writable directory is noexec: use `softverbs run`, or set XDG_CACHE_HOME");
    Ok(cache.directory)
}

fn common(options: Options) -> Result<(Variables, Settings)> {
    let (mut variables, settings) = options.resolve()?;
    variables.push(("SOFTVERBS_EXE", env::current_exe().context("cannot find this executable")?.into()));
    Ok((variables, settings))
}

fn for_preload(library: &Path) -> Variables {
    let inherited = |name| env::var_os(name).unwrap_or_default();
    let mut variables = vec![
        ("LD_PRELOAD", add_preload(&inherited("LD_PRELOAD"), library)),
        ("ASAN_OPTIONS", allow_preload_under_asan(inherited("ASAN_OPTIONS"))),
    ];
    // libibverbs would look for devices there instead.
    variables.extend(env::var_os("SYSFS_PATH").map(|_| ("SYSFS_PATH", "/sys".into())));
    variables
}

/// Ours goes last, because a sanitizer's runtime has to be first. It replaces that of an outer `softverbs run`.
fn add_preload(inherited: &OsStr, library: &Path) -> OsString {
    let entries = inherited.as_bytes().split(|byte| b" :".contains(byte)).map(OsStr::from_bytes);
    let others = entries.filter(|entry| !entry.is_empty() && !Path::new(entry).ends_with(bundle::LIBRARY));
    others.chain([library.as_os_str()]).collect::<Vec<_>>().join(OsStr::new(":"))
}

/// A program linked to AddressSanitizer refuses to start behind any preload unless told otherwise.
fn allow_preload_under_asan(inherited: OsString) -> OsString {
    const OPTION: &str = "verify_asan_link_order=0";
    match inherited.as_bytes() {
        [] => OPTION.into(),
        bytes if bytes.starts_with(OPTION.as_bytes()) => inherited,
        _ => [OPTION.into(), inherited].join(OsStr::new(":")),
    }
}

fn for_plugin_mode() -> Result<Variables> {
    let installed = Path::new(install::DIRECTORY);
    let directory: PathBuf = if installed.exists() { installed.into() } else { executable_directory()? };
    let node = Path::new("/").join(bundle::NODE);
    if !node.exists() {
        complain(format_args!("programs will find no device until `softverbs install` has made {}", node.display()));
    } else if directory == installed && !bundle::holds_this_plugin(installed) {
        complain(format_args!("{} is from another build; run `softverbs install` again", install::DIRECTORY));
    }
    // A libibverbs that a program brings along does not read the system's list of drivers.
    Ok(vec![("SYSFS_PATH", directory.join("sys").into()), ("RDMAV_DRIVERS", directory.join(bundle::DRIVER).into())])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_preloads_stay_first_and_an_outer_run_is_replaced() {
        let added = |inherited| add_preload(OsStr::new(inherited), Path::new("/new/libsoftverbs.so"));
        assert_eq!(added(""), "/new/libsoftverbs.so");
        assert_eq!(added("a.so /old/libsoftverbs.so:/b.so"), "a.so:/b.so:/new/libsoftverbs.so");
    }
}
