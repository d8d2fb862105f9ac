//! Finding the one host service of this user and network namespace, and becoming it.
//!
//! The service listens on the abstract unix name `softverbs-host-N`. Such names belong to a network namespace, leave no
//! file and vanish with their process. They also have no permissions, so anybody may hold any of them: the service
//! takes the lowest free number, and both ends ask the kernel who the other is. Nothing here may ever depend on the
//! version, or two versions would run a service each and fight over the port.

use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::os::fd::{AsFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::{netlink, sys};

const PREFIX: &str = "softverbs-host-";
/// Numbers below this are simply tried; higher ones are looked up in /proc.
const USUAL_NUMBERS: u32 = 16;

/// Connects to the service, if there is one. Never waits: `AGAIN` means that its backlog is full.
pub(crate) fn find() -> Result<Option<OwnedFd>, Errno> {
    find_except(None)
}

/// Returns the service's listening socket, or `None` if another process is the service or is about to be.
pub(crate) fn stand() -> Result<Option<OwnedFd>, Errno> {
    if has_rival(None)? {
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
    Ok((!has_rival(Some(number))?).then_some(listener))
}

fn has_rival(own: Option<u32>) -> Result<bool, Errno> {
    match find_except(own) {
        Err(Errno::AGAIN) => Ok(true),
        found => Ok(found?.is_some()),
    }
}

/// The pid at the other end of `socket`, if that process belongs to this user. It is 0 outside our pid namespace.
pub(crate) fn own_peer(socket: impl AsFd) -> Option<u32> {
    // rustix's `socket_peercred` cannot represent that 0.
    let [pid, uid, _gid] = sys::option_words(socket, libc::SO_PEERCRED).ok()?;
    (uid == rustix::process::geteuid().as_raw()).then_some(pid)
}

fn find_except(own: Option<u32>) -> Result<Option<OwnedFd>, Errno> {
    let numbers = (0..USUAL_NUMBERS).chain(std::iter::once_with(unusual_numbers).flatten());
    let own_numbers = LazyCell::new(own_numbers);
    for number in numbers.filter(|&number| Some(number) != own) {
        let socket = socket()?;
        match net::connect(&socket, &name(number)?) {
            Ok(()) if own_peer(&socket).is_some() => return Ok(Some(socket)),
            // A full backlog. A squatter's must not hold us up, and a stranger who fills the service's must not make
            // it seem absent.
            Err(Errno::AGAIN) if own_numbers.contains(&number) => return Err(Errno::AGAIN),
            _ => {}
        }
    }
    Ok(None)
}

/// The higher numbers in use. The service may be on one although the squatters that drove it there have gone.
fn unusual_numbers() -> BTreeSet<u32> {
    let names = sys::socket_names(PREFIX).unwrap_or_default();
    names.iter().filter_map(|name| name.parse().ok()).filter(|&number| number >= USUAL_NUMBERS).collect()
}

/// The numbers on which this user listens, found without connecting. None on a kernel without `unix_diag`.
fn own_numbers() -> BTreeSet<u32> {
    const SOCK_DIAG_BY_FAMILY: u16 = 20;
    const LISTENING: u32 = 1 << 10;
    const SHOW_NAME_AND_USER: u32 = 0x01 | 0x40;
    const NAME: u16 = 0;
    const USER: u16 = 7;
    /// Of `unix_diag_msg`, whose second byte is the socket's type.
    const ANSWER_LEN: usize = 16;

    // A `unix_diag_req`: the family, the states, an inode, what to show, and a cookie.
    let family = [libc::AF_UNIX as u8, 0, 0, 0];
    let query = [family, LISTENING.to_ne_bytes(), [0; 4], SHOW_NAME_AND_USER.to_ne_bytes(), [0; 4], [0; 4]];
    let own = rustix::process::geteuid().as_raw().to_ne_bytes();
    let number = |answer: &[u8]| {
        let attributes = answer.get(ANSWER_LEN..)?;
        let name = str::from_utf8(netlink::attribute(attributes, NAME)?.strip_prefix(&[0])?).ok()?;
        let is_own = i32::from(answer[1]) == libc::SOCK_SEQPACKET && netlink::attribute(attributes, USER)? == own;
        name.strip_prefix(PREFIX).filter(|_| is_own)?.parse().ok()
    };
    let numbers = netlink::dump(Some(net::netlink::SOCK_DIAG), SOCK_DIAG_BY_FAMILY, query.as_flattened(), number);
    numbers.into_iter().flatten().collect()
}

fn name(number: u32) -> Result<SocketAddrUnix, Errno> {
    SocketAddrUnix::new_abstract_name(format!("{PREFIX}{number}").as_bytes())
}

fn socket() -> Result<OwnedFd, Errno> {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)
}
