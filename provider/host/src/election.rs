//! Finding the one host service of this user and network namespace, and becoming it.
//!
//! The service listens on the abstract unix name `softverbs-host-N`. Such names belong to a network namespace, leave no
//! file and vanish with their process. They also have no permissions, so anybody may hold any of them: the service
//! takes the lowest free number, and both ends ask the kernel who the other is. Nothing here may ever depend on the
//! version, or two versions would run a service each and fight over the port.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::sys;

const PREFIX: &str = "softverbs-host-";
/// Numbers below this are simply tried; higher ones are looked up in /proc.
const USUAL_NUMBERS: u32 = 16;

/// Connects to the service, if there is one. Never waits.
pub(crate) fn find() -> Result<Option<OwnedFd>, Errno> {
    find_except(None)
}

/// Returns the service's listening socket, or `None` if another process is the service or is about to be.
pub(crate) fn stand() -> Result<Option<OwnedFd>, Errno> {
    if find()?.is_some() {
        return Ok(None);
    }
    let listener = socket()?;
    let mut number = 0;
    while let Err(errno) = net::bind(&listener, &name(number)?) {
        if errno != Errno::ADDRINUSE {
            return Err(errno);
        }
        number += 1;
    }
    net::listen(&listener, i32::MAX)?;
    // Each candidate listens before it looks for rivals, so of any two at least one sees the other and withdraws.
    // If both do, their clients start new ones.
    Ok(find_except(Some(number))?.is_none().then_some(listener))
}

/// The pid at the other end of `socket`, if that process belongs to this user. It is 0 outside our pid namespace.
pub(crate) fn own_peer(socket: impl AsFd) -> Option<u32> {
    // rustix's `socket_peercred` cannot represent that 0.
    let [pid, uid, _gid] = sys::option_words(socket, libc::SO_PEERCRED).ok()?;
    (uid == rustix::process::geteuid().as_raw()).then_some(pid)
}

fn find_except(own: Option<u32>) -> Result<Option<OwnedFd>, Errno> {
    let numbers = (0..USUAL_NUMBERS).chain(std::iter::once_with(unusual_numbers).flatten());
    for number in numbers.filter(|&number| Some(number) != own) {
        let socket = socket()?;
        // The socket does not block, so a squatter with a full backlog is just one more failure.
        if net::connect(&socket, &name(number)?).is_ok() && own_peer(&socket).is_some() {
            return Ok(Some(socket));
        }
    }
    Ok(None)
}

/// The higher numbers in use. The service may be on one although the squatters that drove it there have gone.
fn unusual_numbers() -> BTreeSet<u32> {
    String::from_utf8_lossy(&sys::read_proc("/proc/thread-self/net/unix"))
        .lines()
        .filter_map(|line| line.rsplit_once(PREFIX)?.1.parse().ok())
        .filter(|&number| number >= USUAL_NUMBERS)
        .collect()
}

fn name(number: u32) -> Result<SocketAddrUnix, Errno> {
    SocketAddrUnix::new_abstract_name(format!("{PREFIX}{number}").as_bytes())
}

fn socket() -> Result<OwnedFd, Errno> {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)
}
