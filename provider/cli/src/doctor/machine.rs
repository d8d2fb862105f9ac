//! The checks that only look.

use std::ffi::{CStr, OsStr, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, io, mem};

use libloading::Library;
use rustix::net::{self, AddressFamily, SocketType, sockopt};
use rustix::process::{Resource, getrlimit};
use softverbs_engine::settings::{self, BadSetting, Settings};
use softverbs_host::interfaces::{LOOPBACK_IFINDEX, PortView};
use softverbs_wire::Mtu;

use super::Verdict::{self, Failure, Good, Warning};
use super::probe::LIBIBVERBS;
use crate::cache::{self, Cache};

/// It brought close_range. Some distributions' older kernels have that too, so only the trial can fail a machine.
const KERNEL_FOR_SERVICE: (u32, u32) = (5, 9);
/// It brought MADV_POPULATE_WRITE.
const KERNEL_FOR_REGISTRATION: (u32, u32) = (5, 14);
const OLDEST_RDMA_CORE: u32 = 37;
/// The usual default, which is enough for a few hundred peers.
const ENOUGH_DESCRIPTORS: u64 = 1024;
/// Holds the windows of several peers that send at full speed.
const ENOUGH_BUFFER: usize = 4 << 20;

pub fn kernel(release: &str) -> Verdict {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map_while(|number| number.parse().ok());
    match numbers.next().zip(numbers.next()) {
        Some(version) if version < KERNEL_FOR_SERVICE => {
            Warning(format!("Linux {release} may lack close_range, which starts the host service; use 5.9 or later"))
        }
        Some(version) if version < KERNEL_FOR_REGISTRATION => Warning(format!(
            "Linux {release} lacks MADV_POPULATE_WRITE of 5.14, so ibv_reg_mr accepts a bad range, which fails when used"
        )),
        _ => Good(format!("Linux {release}")),
    }
}

pub fn libibverbs() -> Verdict {
    match locate(LIBIBVERBS, c"ibv_open_device") {
        Err(error) => Failure(format!("{error}\ninstall libibverbs1 (Debian, Ubuntu) or libibverbs (Fedora, RHEL)")),
        Ok(path) if release_of(&path).is_some_and(|release| release < OLDEST_RDMA_CORE) => Failure(format!(
            "{}\ninstall rdma-core {OLDEST_RDMA_CORE} or later, or put one first in LD_LIBRARY_PATH",
            describe(&path)
        )),
        Ok(path) => Good(describe(&path)),
    }
}

pub fn librdmacm() -> Verdict {
    match locate("librdmacm.so.1", c"rdma_create_id") {
        Err(error) => Warning(format!(
            "{error}\nfor rdma_cm programs, install librdmacm1 (Debian, Ubuntu) or librdmacm (Fedora, RHEL)"
        )),
        Ok(path) => Good(describe(&path)),
    }
}

/// The file that the dynamic linker gives a program for `name`, which defines `function`.
fn locate(name: &str, function: &CStr) -> anyhow::Result<PathBuf> {
    // SAFETY: rdma-core's initialisers are harmless, the function is not called, and the name that `dladdr` gives
    // is copied while the library is loaded.
    unsafe {
        let library = Library::new(name)?;
        let address = *library.get::<*const c_void>(function.to_bytes_with_nul())?;
        let mut info = mem::zeroed();
        anyhow::ensure!(libc::dladdr(address, &mut info) != 0, "{name} has no file");
        Ok(Path::new(OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes())).canonicalize()?)
    }
}

/// rdma-core ends its libraries' names with its release, as in libibverbs.so.1.14.44.0.
fn release_of(library: &Path) -> Option<u32> {
    library.file_name()?.to_str()?.split('.').nth(4)?.parse().ok()
}

fn describe(library: &Path) -> String {
    let release = release_of(library).map_or(String::new(), |release| format!("rdma-core {release}, "));
    format!("{release}{}", library.display())
}

pub fn environment(settings: &Result<Settings, BadSetting>) -> Verdict {
    let misspellings: Vec<_> = settings::misspellings().collect();
    let set: Vec<_> =
        settings::variables().filter_map(|name| Some(format!("{name}={}", env::var_os(&name)?.display()))).collect();
    match settings {
        Err(error) => Failure(error.to_string()),
        Ok(_) if !misspellings.is_empty() => Warning(misspellings.join("\n")),
        Ok(_) if set.is_empty() => Good("no SOFTVERBS_* option is set".into()),
        Ok(_) => Good(set.join("\n")),
    }
}

pub fn plugin() -> Verdict {
    match cache::unpack() {
        Err(error) => Failure(format!("{error:#}")),
        Ok(Cache { directory, executable: true }) => Good(directory.display().to_string()),
        Ok(Cache { executable: false, .. }) => Warning(
            "every writable directory is noexec, so `softverbs run` works but `softverbs env` does not\n\
             set XDG_CACHE_HOME to a directory that is not"
                .into(),
        ),
    }
}

pub fn service() -> Verdict {
    match softverbs_host::inspect::status() {
        Err(error) => Failure(error.to_string()),
        Ok(None) => Good("not running; it starts when a program opens the device".into()),
        Ok(Some(status)) => Good(format!("pid {}; processes served: {}", status.pid, status.processes.len())),
    }
}

pub fn descriptors() -> Verdict {
    match getrlimit(Resource::Nofile).current {
        None => Good("no limit".into()),
        Some(limit @ ENOUGH_DESCRIPTORS..) => Good(format!("{limit} for each process")),
        Some(limit) => Warning(format!(
            "only {limit} for each process, and each peer on this host takes 2\nrun: ulimit -n {ENOUGH_DESCRIPTORS}"
        )),
    }
}

/// Asks a socket, because a container may not see the sysctls.
pub fn socket_buffers() -> Verdict {
    let granted = || -> io::Result<_> {
        let socket = net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
        sockopt::set_socket_recv_buffer_size(&socket, ENOUGH_BUFFER)?;
        sockopt::set_socket_send_buffer_size(&socket, ENOUGH_BUFFER)?;
        // The kernel reports twice what it granted.
        Ok([sockopt::socket_recv_buffer_size(&socket)? / 2, sockopt::socket_send_buffer_size(&socket)? / 2])
    };
    granted().map_or_else(|error| Warning(format!("cannot open a UDP socket: {error}")), judge_buffers)
}

fn judge_buffers([receive, send]: [usize; 2]) -> Verdict {
    if receive.min(send) >= ENOUGH_BUFFER {
        return Good(format!("at least {} MiB each way", ENOUGH_BUFFER >> 20));
    }
    let short = [("rmem_max", receive), ("wmem_max", send)].into_iter().filter(|(_, size)| *size < ENOUGH_BUFFER);
    let fix: String = short.map(|(name, _)| format!(" net.core.{name}={ENOUGH_BUFFER}")).collect();
    Warning(format!(
        "{} KiB to receive and {} KiB to send; over UDP that slows RC and drops bursts of UC and UD\n\
         run: sudo sysctl -w{fix}",
        receive >> 10,
        send >> 10
    ))
}

pub fn interfaces(netdev: Option<&str>) -> Verdict {
    let port = match PortView::survey(netdev) {
        Ok(port) => port,
        Err(error) => return Failure(error.to_string()),
    };
    let (main, mtu) = (&port.gids[0], port.active_mtu());
    let gid = format!("GID 0 is {} on {}", main.gid, main.ifname);
    match &port.netdev {
        None if main.ifindex == LOOPBACK_IFINDEX => {
            Warning(format!("{gid}: no other interface has an address, and some programs (libfabric) skip loopback"))
        }
        None => Good(format!("{gid}; to reach other hosts, add --netdev {}", main.ifname)),
        Some(netdev) if !netdev.up => {
            Failure(format!("{0} is down or has no carrier\nrun: sudo ip link set {0} up", netdev.name))
        }
        Some(netdev) if Mtu::fitting(netdev.mtu).is_none() => {
            Failure(format!("{}'s MTU of {} is too small for any RoCE path MTU; raise it", netdev.name, netdev.mtu))
        }
        Some(netdev) => Good(format!("{gid}; its MTU of {} allows a path MTU of {}", netdev.mtu, mtu.bytes())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn old_kernels_are_told_what_they_lack() {
        assert!(matches!(kernel("4.18.0-553.el8_10.x86_64"), Warning(text) if text.contains("close_range")));
        assert!(matches!(kernel("5.10.0-28-amd64"), Warning(text) if text.contains("ibv_reg_mr")));
        for release in ["5.14.0-427.el9", "6.1", "5.15.153.1-microsoft-standard-WSL2", "10.0-rc1"] {
            assert!(matches!(kernel(release), Good(_)), "{release}");
        }
    }

    #[test]
    fn the_release_is_read_from_the_file_name() {
        assert_eq!(release_of(Path::new("/usr/lib.d/libibverbs.so.1.14.44.0")), Some(44));
        assert_eq!(release_of(Path::new("libibverbs.so.1")), None);
    }

    #[test]
    fn only_a_small_buffer_is_to_be_raised() {
        let fix = "sysctl -w net.core.rmem_max=4194304";
        assert!(matches!(judge_buffers([212_992, ENOUGH_BUFFER]), Warning(text) if text.ends_with(fix)));
        assert!(matches!(judge_buffers([ENOUGH_BUFFER; 2]), Good(_)));
    }
}
