//! The bytes that librdmacm writes, and the memory in which it expects replies.

use std::{mem, ptr, slice};

use rustix::io::Errno;
use softverbs_engine::{Error, Result};

use crate::sys::*;

/// Newer than the kernel headers that [`crate::sys`] comes from.
pub const RDMA_USER_CM_CMD_WRITE_CM_EVENT: u32 = 24;

/// librdmacm's `rdma_cm_event_type`, whose header cannot be included beside the kernel's.
#[derive(Clone, Copy)]
pub enum EventType {
    AddrResolved = 0,
    AddrError = 1,
    RouteResolved = 2,
    ConnectRequest = 4,
    ConnectResponse = 5,
    Unreachable = 7,
    Rejected = 8,
    Established = 9,
    Disconnected = 10,
    MulticastJoin = 12,
    TimewaitExit = 15,
    User = 18,
    Internal = 19,
}

/// The body of [`RDMA_USER_CM_CMD_WRITE_CM_EVENT`].
#[repr(C)]
#[derive(Clone, Copy)]
pub struct WrittenEvent {
    pub id: u32,
    reserved: u32,
    pub event: u32,
    pub status: u32,
    /// The largest member of a union.
    pub param: rdma_ucm_ud_param,
}

/// A C struct for which any bytes are a value.
///
/// # Safety
/// The type must hold nothing but integers.
pub unsafe trait Plain: Copy {
    fn zeroed() -> Self {
        // SAFETY: the trait's contract.
        unsafe { mem::zeroed() }
    }

    /// Missing bytes are zero, as older libraries send shorter structs.
    fn from_bytes(bytes: &[u8]) -> Self {
        let mut value = Self::zeroed();
        // SAFETY: both have room for the length, and the trait's contract covers the result.
        unsafe {
            ptr::copy_nonoverlapping(bytes.as_ptr(), (&raw mut value).cast(), bytes.len().min(size_of::<Self>()))
        };
        value
    }
}

macro_rules! plain {
    ($($type:ty),* $(,)?) => {$(
        // SAFETY: the kernel's ABI structs hold only integers.
        unsafe impl Plain for $type {}
    )*};
}

plain! {
    u32, Storage, PathReply, ib_path_rec_data, ib_uverbs_ah_attr, ib_uverbs_qp_attr, rdma_ucm_cmd_hdr,
    rdma_ucm_accept, rdma_ucm_bind, rdma_ucm_conn_param, rdma_ucm_connect, rdma_ucm_create_id, rdma_ucm_destroy_id,
    rdma_ucm_disconnect, rdma_ucm_event_resp, rdma_ucm_get_event, rdma_ucm_init_qp_attr, rdma_ucm_join_mcast,
    rdma_ucm_listen, rdma_ucm_migrate_id, rdma_ucm_notify, rdma_ucm_query, rdma_ucm_query_addr_resp, rdma_ucm_reject,
    rdma_ucm_resolve_addr, rdma_ucm_resolve_route, rdma_ucm_set_option, rdma_ucm_ud_param, WrittenEvent,
    sockaddr_in6, ib_user_path_rec, rdma_ucm_bind_ip, rdma_ucm_join_ip_mcast, rdma_ucm_query_route_resp,
    rdma_ucm_resolve_ip,
}

/// Room for any socket address.
pub type Storage = __kernel_sockaddr_storage;
pub type StorageBytes = [u8; size_of::<Storage>()];

pub fn storage_bytes(storage: Storage) -> StorageBytes {
    // SAFETY: it is an array of bytes, with no padding.
    unsafe { mem::transmute(storage) }
}

/// The older commands keep an address of either IP version in a `sockaddr_in6`.
pub fn widened(address: sockaddr_in6) -> Storage {
    // SAFETY: it consists of integers, with no padding.
    Storage::from_bytes(&unsafe { mem::transmute::<sockaddr_in6, [u8; size_of::<sockaddr_in6>()]>(address) })
}

pub fn narrowed(storage: Storage) -> sockaddr_in6 {
    sockaddr_in6::from_bytes(&storage_bytes(storage))
}

/// `rdma_ucm_query_path_resp` with room for one path.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct PathReply {
    pub paths: u32,
    pub reserved: u32,
    pub path: ib_path_rec_data,
}

/// One `write` to a channel.
pub struct Request<'a> {
    pub command: u32,
    body: &'a [u8],
    reply_len: usize,
}

impl<'a> Request<'a> {
    /// `None` if the bytes are not a command.
    ///
    /// # Safety
    /// If they are, any address in the body must be valid for the length that the command gives with it.
    pub unsafe fn parse(bytes: &'a [u8]) -> Option<Request<'a>> {
        let (header, body) = bytes.split_at_checked(size_of::<rdma_ucm_cmd_hdr>())?;
        let header = rdma_ucm_cmd_hdr::from_bytes(header);
        let request = Request { command: header.cmd, body, reply_len: header.out.into() };
        (!body.is_empty() && body.len() == usize::from(header.in_)).then_some(request)
    }

    pub fn body<T: Plain>(&self) -> T {
        T::from_bytes(self.body)
    }

    /// Writes as much of `reply` as the library has room for. Every command with a reply starts with its address,
    /// except the one that creates an id.
    pub fn reply<T: Plain>(&self, reply: &T) -> Result<()> {
        let address = match self.command {
            RDMA_USER_CM_CMD_CREATE_ID => self.body::<rdma_ucm_create_id>().response,
            _ => self.body::<rdma_ucm_get_event>().response,
        };
        let len = self.reply_len.min(size_of::<T>());
        // SAFETY: vouched for in `parse`.
        unsafe { ptr::copy_nonoverlapping(ptr::from_ref(reply).cast(), non_null(address)?, len) };
        Ok(())
    }

    /// The value that a command to set an option points at.
    pub fn option_value(&self) -> Result<&'a [u8]> {
        let rdma_ucm_set_option { optval, optlen, .. } = self.body();
        // SAFETY: vouched for in `parse`.
        Ok(unsafe { slice::from_raw_parts(non_null(optval)?, optlen as usize) })
    }
}

fn non_null(address: u64) -> Result<*mut u8> {
    match address {
        0 => Err(Error::new(Errno::FAULT, "a pointer is null")),
        _ => Ok(ptr::with_exposed_provenance_mut(address as usize)),
    }
}

/// `bytes`, and then zeros.
pub fn padded<const N: usize>(bytes: &[u8]) -> [u8; N] {
    std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0))
}
