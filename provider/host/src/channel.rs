//! Typed messages with descriptors over a unix socket, one to a datagram.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, sys};

/// The most descriptors that a message carries.
pub(crate) const MAX_FDS: usize = 8;
const CONTROL_LEN: usize = rustix::cmsg_space!(ScmRights(MAX_FDS));
/// A longer body travels in a memfd, so that a message of any size is sent whole or not at all.
const MAX_INLINE: usize = 2048;
const MAX_BODY: usize = 256 << 20;
/// A datagram's first byte says where the body is: after it, or in the last descriptor.
const INLINE: u8 = 0;
const SPILLED: u8 = 1;

/// An encoded message.
pub(crate) struct Frame {
    datagram: Vec<u8>,
    spill: Option<OwnedFd>,
    body_len: usize,
}

pub struct Message<T> {
    pub body: T,
    pub fds: Fds,
}

/// The descriptors that came with a message.
pub struct Fds {
    received: std::vec::IntoIter<OwnedFd>,
    /// The kernel dropped some, because this process is at its limit.
    truncated: bool,
}

impl Fds {
    pub fn take(&mut self) -> Result<OwnedFd, Error> {
        self.received.next().ok_or_else(|| self.shortage())
    }

    fn shortage(&self) -> Error {
        if self.truncated { Error::system("receive a file descriptor")(Errno::MFILE) } else { Error::Malformed }
    }
}

impl Frame {
    pub fn new(body: &impl Serialize) -> Result<Self, Error> {
        let datagram = postcard::to_extend(body, vec![INLINE]).map_err(|_| Error::Malformed)?;
        let body_len = datagram.len() - 1;
        if body_len <= MAX_INLINE {
            return Ok(Self { datagram, spill: None, body_len });
        }
        if body_len > MAX_BODY {
            return Err(Error::Malformed);
        }
        let failed = Error::system("store a long message");
        let file = memfd_create("softverbs-message", MemfdFlags::CLOEXEC).map_err(failed)?;
        let mut rest = &datagram[1..];
        while !rest.is_empty() {
            rest = &rest[rustix::io::write(&file, rest).map_err(failed)?..];
        }
        Ok(Self { datagram: vec![SPILLED], spill: Some(file), body_len })
    }

    pub fn body_len(&self) -> usize {
        self.body_len
    }

    /// Never waits. `TOOMANYREFS` is as temporary as `AGAIN`, but `poll` does not tell when it is over: the user has
    /// more descriptors in transit, on all sockets together, than this process may have open.
    pub fn try_send(&self, socket: BorrowedFd, fds: &[BorrowedFd]) -> Result<(), Errno> {
        let fds: Vec<_> = fds.iter().copied().chain(self.spill.as_ref().map(AsFd::as_fd)).collect();
        let mut space = [MaybeUninit::uninit(); CONTROL_LEN];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(&fds)) {
            return Err(Errno::INVAL);
        }
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        net::sendmsg(socket, &[IoSlice::new(&self.datagram)], &mut control, flags).map(drop)
    }
}

pub(crate) fn send(
    socket: BorrowedFd,
    body: &impl Serialize,
    fds: &[BorrowedFd],
    deadline: Instant,
) -> Result<(), Error> {
    let frame = Frame::new(body)?;
    loop {
        match frame.try_send(socket, fds) {
            Err(Errno::AGAIN) => wait(socket, PollFlags::OUT, deadline)?,
            Err(Errno::TOOMANYREFS) if Instant::now() < deadline => sys::pause(Duration::from_millis(2)),
            result => return result.map_err(failure),
        }
    }
}

pub(crate) fn receive<T: DeserializeOwned>(socket: BorrowedFd, deadline: Instant) -> Result<Message<T>, Error> {
    loop {
        wait(socket, PollFlags::IN, deadline)?;
        if let Some(message) = try_receive(socket, RecvFlags::empty())? {
            return Ok(message);
        }
    }
}

/// Never waits.
pub fn try_receive<T: DeserializeOwned>(socket: BorrowedFd, flags: RecvFlags) -> Result<Option<Message<T>>, Error> {
    let mut datagram = [0; 1 + MAX_INLINE];
    let mut space = [MaybeUninit::uninit(); CONTROL_LEN];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = flags | RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let header = loop {
        match net::recvmsg(socket, &mut [IoSliceMut::new(&mut datagram)], &mut control, flags) {
            Err(Errno::AGAIN) => return Ok(None),
            // Reported once if the peer left messages unread, ahead of those that it sent before it went.
            Err(Errno::CONNRESET) => {}
            result => break result.map_err(failure)?,
        }
    };
    let mut received = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(fds) = message {
            received.extend(fds);
        }
    }
    let mut fds = Fds { received: received.into_iter(), truncated: header.flags.contains(ReturnFlags::CTRUNC) };
    let body = match &datagram[..header.bytes] {
        [] => return Err(Error::Disconnected),
        [INLINE, body @ ..] => postcard::from_bytes(body),
        [SPILLED] if fds.truncated => return Err(fds.shortage()),
        [SPILLED] => postcard::from_bytes(&read_spill(fds.received.next_back().ok_or(Error::Malformed)?)?),
        _ => return Err(Error::Malformed),
    };
    Ok(Some(Message { body: body.map_err(|_| Error::Malformed)?, fds }))
}

fn read_spill(file: OwnedFd) -> Result<Vec<u8>, Error> {
    let len = rustix::fs::fstat(&file).ok().and_then(|stat| usize::try_from(stat.st_size).ok());
    let mut body = vec![0; len.filter(|&len| len <= MAX_BODY).ok_or(Error::Malformed)?];
    (rustix::io::pread(&file, &mut body[..], 0) == Ok(body.len())).then_some(body).ok_or(Error::Malformed)
}

fn wait(socket: BorrowedFd, flags: PollFlags, deadline: Instant) -> Result<(), Error> {
    sys::wait(socket, flags, deadline).map_err(failure)?.then_some(()).ok_or(Error::Unresponsive)
}

fn failure(errno: Errno) -> Error {
    match errno {
        Errno::PIPE | Errno::CONNRESET | Errno::NOTCONN => Error::Disconnected,
        Errno::TOOMANYREFS => Error::System { action: "pass a file descriptor", errno },
        errno => Error::System { action: "talk to the host service", errno },
    }
}
