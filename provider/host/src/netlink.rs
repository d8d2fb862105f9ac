//! Asking the kernel for its lists of objects.

use std::os::fd::OwnedFd;

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{self, AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType};

use crate::sys::field;

/// The lengths of `nlmsghdr` and `nlattr`.
const HEADER_LEN: usize = 16;
const ATTRIBUTE_LEN: usize = 4;
const ALIGNMENT: usize = 4;
/// The kernel sends no more of a dump at once.
const BATCH_LEN: usize = 32 << 10;
/// How often a dump is repeated because the list changed under it.
const DUMP_ATTEMPTS: usize = 8;

/// The protocol for links and addresses.
pub(crate) const ROUTE: Option<Protocol> = None;

pub(crate) fn socket(protocol: Option<Protocol>) -> Result<OwnedFd, Errno> {
    net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, protocol)
}

/// Lists every object of a kind. `query` is the structure that its requests hold.
pub(crate) fn dump<T>(
    protocol: Option<Protocol>,
    kind: u16,
    query: &[u8],
    parse: impl Fn(&[u8]) -> Option<T>,
) -> Result<Vec<T>, Errno> {
    let mut request = [&[0; HEADER_LEN], query].concat();
    request[..4].copy_from_slice(&((HEADER_LEN + query.len()) as u32).to_ne_bytes());
    request[4..6].copy_from_slice(&kind.to_ne_bytes());
    request[6..8].copy_from_slice(&((libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16).to_ne_bytes());
    let socket = socket(protocol)?;
    let mut attempt = 1;
    loop {
        net::send(&socket, &request, SendFlags::empty())?;
        let (objects, consistent) = read_dump(&socket, &parse)?;
        if consistent || attempt == DUMP_ATTEMPTS {
            return Ok(objects);
        }
        attempt += 1;
    }
}

fn read_dump<T>(socket: &OwnedFd, parse: impl Fn(&[u8]) -> Option<T>) -> Result<(Vec<T>, bool), Errno> {
    let (mut objects, mut consistent, mut batch) = (Vec::new(), true, vec![0; BATCH_LEN]);
    loop {
        let (len, _) = retry_on_intr(|| net::recv(socket, &mut batch[..], RecvFlags::empty()))?;
        let length = |bytes: &[u8]| Some(u32::from_ne_bytes(field(bytes, 0)?) as usize);
        for message in records(&batch[..len], HEADER_LEN, length) {
            let half_word = |offset| field(message, offset).map_or(0, u16::from_ne_bytes).into();
            let (kind, flags, body): (i32, i32, _) = (half_word(4), half_word(6), &message[HEADER_LEN..]);
            consistent &= flags & libc::NLM_F_DUMP_INTR == 0;
            match (kind, field(body, 0).map_or(0, i32::from_ne_bytes)) {
                (libc::NLMSG_DONE | libc::NLMSG_ERROR, error @ ..0) => return Err(Errno::from_raw_os_error(-error)),
                (libc::NLMSG_DONE | libc::NLMSG_ERROR, _) => return Ok((objects, consistent)),
                _ => objects.extend(parse(body)),
            }
        }
    }
}

pub(crate) fn attribute(attributes: &[u8], kind: u16) -> Option<&[u8]> {
    records(attributes, ATTRIBUTE_LEN, |bytes| Some(u16::from_ne_bytes(field(bytes, 0)?).into()))
        .find(|record| field(record, 2) == Some(kind.to_ne_bytes()))
        .map(|record| &record[ATTRIBUTE_LEN..])
}

/// Splits aligned records that each start with their own length, which is at least `header_len`.
fn records(mut rest: &[u8], header_len: usize, length: fn(&[u8]) -> Option<usize>) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let record = rest.get(..length(rest).filter(|&len| len >= header_len)?)?;
        rest = rest.get(record.len().next_multiple_of(ALIGNMENT)..).unwrap_or_default();
        Some(record)
    })
}
