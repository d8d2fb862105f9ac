//! Plugin mode: `softverbs install` and `uninstall`.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::fs::{Access, Mode};
use rustix::net::{AddressFamily, SocketType, netlink};

use crate::bundle;
use crate::output::report;

pub const DIRECTORY: &str = "/usr/local/lib/softverbs";
/// In `DIRECTORY`: the paths that `install` created, one to a line, parents first.
const RECORD: &str = "created";
const DRIVER_LIST: &str = "/etc/libibverbs.d/softverbs.driver";
/// /dev starts empty at each boot, and systemd refills it from here.
const BOOT_RULES: &str = "/etc/tmpfiles.d";

pub fn install() -> Result<()> {
    ensure!(
        !kernel_has_rdma(),
        "this kernel has RDMA loaded, so libibverbs asks it for devices and would never load the plugin; \
         use `softverbs run`, which works here"
    );
    ensure_writable("install")?;
    if Path::new(DIRECTORY).exists() {
        uninstall()?;
    }
    rustix::process::umask(Mode::from(0o022));
    let mut changes = Changes::default();
    if let Err(error) = changes.make() {
        changes.undo()?;
        return Err(error);
    }
    report(r#"Programs see the device after: eval "$(softverbs env --plugin)""#);
    Ok(())
}

pub fn uninstall() -> Result<()> {
    let directory = Path::new(DIRECTORY);
    if !directory.exists() {
        report("Nothing is installed.");
        return Ok(());
    }
    ensure_writable("uninstall")?;
    let record = fs::read_to_string(directory.join(RECORD))
        .with_context(|| format!("{DIRECTORY} was not made by `softverbs install`, so it is left alone"))?;
    Changes { created: record.lines().map(PathBuf::from).collect() }.undo()
}

/// The same question that libibverbs asks.
fn kernel_has_rdma() -> bool {
    rustix::net::socket(AddressFamily::NETLINK, SocketType::RAW, Some(netlink::RDMA)).is_ok()
}

fn ensure_writable(subcommand: &str) -> Result<()> {
    let parent = Path::new(DIRECTORY).ancestors().skip(1).find(|parent| parent.exists()).unwrap_or(Path::new("/"));
    // sudo's own PATH lacks the folder that `cargo install` uses.
    let advice = format!("this needs root, as in: sudo \"$(command -v softverbs)\" {subcommand}");
    rustix::fs::access(parent, Access::WRITE_OK)
        .map_err(|errno| anyhow!("cannot write to {}: {errno}; {advice}", parent.display()))
}

#[derive(Default)]
struct Changes {
    created: Vec<PathBuf>,
}

impl Changes {
    fn make(&mut self) -> Result<()> {
        let directory = Path::new(DIRECTORY);
        self.create(directory, bundle::unpack)?;
        self.write(Path::new(DRIVER_LIST), &format!("driver {}\n", directory.join(bundle::DRIVER).display()))?;

        let node = Path::new("/").join(bundle::NODE);
        let target = fs::read_link(directory.join(bundle::NODE))?;
        if !node.exists() {
            self.create(&node, |node| symlink(&target, node))?;
        }
        if Path::new(BOOT_RULES).is_dir() {
            let rule = format!("L {} - - - - {}\n", node.display(), target.display());
            self.write(&Path::new(BOOT_RULES).join("softverbs.conf"), &rule)?;
        }

        let record: String = self.created.iter().map(|path| format!("{}\n", path.display())).collect();
        Ok(fs::write(directory.join(RECORD), record)?)
    }

    fn write(&mut self, path: &Path, text: &str) -> Result<()> {
        self.create(path, |path| File::create_new(path)?.write_all(text.as_bytes()))
    }

    fn create(&mut self, path: &Path, make: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
        let missing: Vec<_> = path.ancestors().skip(1).take_while(|parent| !parent.exists()).collect();
        for parent in missing.into_iter().rev() {
            self.note(parent, fs::create_dir(parent))?;
        }
        self.note(path, make(path))
    }

    fn note(&mut self, path: &Path, creation: io::Result<()>) -> Result<()> {
        creation.with_context(|| format!("cannot create {}", path.display()))?;
        report(format_args!("created {}", path.display()));
        self.created.push(path.into());
        Ok(())
    }

    fn undo(&self) -> Result<()> {
        for path in self.created.iter().rev() {
            let removal = if path == Path::new(DIRECTORY) {
                fs::remove_dir_all(path)
            } else if path.is_dir() {
                fs::remove_dir(path)
            } else {
                fs::remove_file(path)
            };
            match removal {
                Ok(()) => report(format_args!("removed {}", path.display())),
                // It went with a reboot, or others have come to use the directory.
                Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::DirectoryNotEmpty) => {}
                Err(error) => return Err(error).with_context(|| format!("cannot remove {}", path.display())),
            }
        }
        Ok(())
    }
}
