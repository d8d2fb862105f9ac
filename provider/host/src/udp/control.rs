//! `sendmsg` and `recvmsg` with the IP and UDP control messages, which rustix does not cover.

use std::ffi::c_int;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::io::Errno;
use rustix::net::addr::SocketAddrStorage;
use rustix::net::{SendFlags, SocketAddrAny, sendto};

use crate::sys::{field, syscall};

/// The kernel's `cmsghdr` is a length of this size, a level and a type. Messages are aligned to it too.
const WORD: usize = size_of::<usize>();
const HEADER_LEN: usize = WORD + 2 * size_of::<c_int>();

/// A buffer of control messages, with room for all that our sockets use at once.
pub(super) struct Control {
    bytes: [u8; 256],
    len: usize,
}

impl Control {
    pub fn new() -> Self {
        Self { bytes: [0; _], len: 0 }
    }

    #[inline(always)]
    pub fn push(&mut self, level: c_int, kind: c_int, data: &[u8]) {
        let len = HEADER_LEN + data.len();
        for field in [&len.to_ne_bytes()[..], &level.to_ne_bytes(), &kind.to_ne_bytes(), data] {
            self.bytes[self.len..][..field.len()].copy_from_slice(field);
            self.len += field.len();
        }
        self.len = self.len.next_multiple_of(WORD);
    }

    /// The level, type and data of each message.
    pub fn messages(&self) -> impl Iterator<Item = (c_int, c_int, &[u8])> {
        let mut rest = &self.bytes[..self.len];
        std::iter::from_fn(move || {
            let len = usize::from_ne_bytes(field(rest, 0)?);
            let (level, kind) =
                (c_int::from_ne_bytes(field(rest, WORD)?), c_int::from_ne_bytes(field(rest, WORD + 4)?));
            let data = rest.get(HEADER_LEN..len)?;
            rest = rest.get(len.next_multiple_of(WORD)..).unwrap_or_default();
            Some((level, kind, data))
        })
    }

    pub fn send(&self, socket: BorrowedFd, to: SocketAddr, payload: &[u8]) -> Result<(), Errno> {
        if self.len == 0 {
            // The kernel has less to copy and check for this call.
            return sendto(socket, payload, SendFlags::DONTWAIT, &to).map(drop);
        }
        let to = SocketAddrAny::from(to);
        let mut payload = libc::iovec { iov_base: payload.as_ptr().cast_mut().cast(), iov_len: payload.len() };
        let header =
            header((to.as_ptr().cast_mut(), to.addr_len()), &mut payload, (self.bytes.as_ptr().cast_mut(), self.len));
        let args = [socket.as_raw_fd() as usize, &raw const header as usize, libc::MSG_DONTWAIT as usize, 0, 0];
        // SAFETY: the header points to live buffers of the lengths it gives, and the kernel only reads them.
        unsafe { syscall(libc::SYS_sendmsg, args) }.map(drop)
    }

    /// Receives a datagram and its control messages. Returns its length and sender.
    pub fn receive(&mut self, socket: BorrowedFd, payload: &mut [u8]) -> Result<(usize, SocketAddr), Errno> {
        let mut from = std::mem::MaybeUninit::<SocketAddrStorage>::uninit();
        let mut payload = libc::iovec { iov_base: payload.as_mut_ptr().cast(), iov_len: payload.len() };
        let name = (from.as_mut_ptr(), size_of_val(&from) as u32);
        let mut header = header(name, &mut payload, (self.bytes.as_mut_ptr(), self.bytes.len()));
        let args = [socket.as_raw_fd() as usize, &raw mut header as usize, libc::MSG_DONTWAIT as usize, 0, 0];
        // SAFETY: the header points to live, writable buffers of the lengths it gives.
        let len = unsafe { syscall(libc::SYS_recvmsg, args) }?;
        self.len = header.msg_controllen as _;
        // SAFETY: the kernel wrote an address of this length, as it does for every UDP datagram.
        let from = unsafe { SocketAddrAny::new(from, header.msg_namelen) };
        Ok((len, from.try_into()?))
    }
}

fn header(name: (*mut SocketAddrStorage, u32), payload: &mut libc::iovec, control: (*mut u8, usize)) -> libc::msghdr {
    // SAFETY: it consists of integers and raw pointers.
    let mut header: libc::msghdr = unsafe { std::mem::zeroed() };
    (header.msg_name, header.msg_namelen) = (name.0.cast(), name.1);
    (header.msg_iov, header.msg_iovlen) = (payload, 1);
    (header.msg_control, header.msg_controllen) = (control.0.cast(), control.1 as _);
    header
}
