//! How a successor knows of a dead service's members before they rejoin, which a stopped one cannot.
//!
//! The socket on which a member gets its events has an abstract name with its block in it, and so that name lasts
//! exactly as long as the membership. Anybody can forge one, so a mark is never a reason to refuse anything.

use std::os::fd::AsFd;

use rustix::io::Errno;
use rustix::net::{self, SocketAddrUnix};

use crate::{Block, sys};

const PREFIX: &str = "softverbs-member-";

pub(super) struct Mark {
    pub block: Block,
    /// False for another user's, and for this user's from another user namespace.
    pub is_ours: bool,
}

/// The random part keeps others from taking the name first.
pub(super) fn mark(socket: impl AsFd, block: Block) -> Result<(), Errno> {
    let name = format!("{PREFIX}{block}-{}-{:08x}{:08x}", user(), sys::random(), sys::random());
    net::bind(socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)
}

/// `None` where /proc is not mounted.
pub(super) fn survey() -> Option<Vec<Mark>> {
    let user = user();
    let parse = |name: &String| {
        let mut numbers = name.split('-');
        let block = numbers.next()?.parse::<u16>().ok()?.try_into().ok()?;
        Some(Mark { block, is_ours: numbers.next()?.parse() == Ok(user) })
    };
    Some(sys::socket_names(PREFIX)?.iter().filter_map(parse).collect())
}

fn user() -> u32 {
    rustix::process::geteuid().as_raw()
}
