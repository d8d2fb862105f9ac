//! The verbs for which libibverbs asks the kernel and not the provider: GID queries and completion channels.

use rustix::io::Errno;
use softverbs_engine::{Context, Error, PORT, Verb, check_port};
use softverbs_host::interfaces::{GID_TABLE_LEN, GidEntry};

use super::call::{only, traced};
use super::descriptors::{self, Descriptor};
use crate::sys::*;

/// # Safety
/// `header` must be a command that libibverbs built: its attributes follow it, and point to buffers of their length.
pub unsafe fn execute(context: Context, header: *mut ib_uverbs_ioctl_hdr) -> Result<(), Errno> {
    // SAFETY: the caller vouches for it.
    let (method, command) = unsafe {
        let attributes = std::slice::from_raw_parts((&raw const (*header).attrs).cast(), (*header).num_attrs.into());
        (((*header).object_id.into(), (*header).method_id.into()), Command(attributes))
    };
    match method {
        (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_ENTRY) => query_gid_entry(context, &command),
        (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_TABLE) => query_gid_table(context, &command),
        (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_INVOKE_WRITE) => match command.number(UVERBS_ATTR_WRITE_CMD)? {
            IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL => create_channel(context, &command),
            // libibverbs sends this one empty. The kernel's answer tells it to use ioctl for all such commands.
            IB_USER_VERBS_CMD_QUERY_DEVICE => Err(Errno::NOSPC),
            _ => Err(Errno::OPNOTSUPP),
        },
        _ => Err(Errno::PROTONOSUPPORT),
    }
}

struct Command<'a>(&'a [ib_uverbs_attr]);

impl Command<'_> {
    /// The attribute's length, and its data: a small value, or the address of a buffer.
    fn attribute(&self, id: u32) -> Result<(usize, u64), Errno> {
        let attribute = self.0.iter().find(|attribute| u32::from(attribute.attr_id) == id).ok_or(Errno::INVAL)?;
        // SAFETY: both variants are 64-bit integers.
        Ok((attribute.len.into(), unsafe { attribute.__bindgen_anon_1.data }))
    }

    fn number(&self, id: u32) -> Result<u32, Errno> {
        self.attribute(id)?.1.try_into().map_err(|_| Errno::INVAL)
    }

    /// The buffer of an output attribute, as slots of `stride` bytes that each hold a `T`.
    fn output<T>(&self, id: u32, stride: usize) -> Result<impl ExactSizeIterator<Item = impl FnOnce(T)>, Errno> {
        let (len, address) = self.attribute(id)?;
        if stride < size_of::<T>() {
            return Err(Errno::INVAL);
        }
        Ok((0..len / stride).map(move |index| {
            let slot = (address as usize + index * stride) as *mut u8;
            // SAFETY: the slot is inside the buffer, for which the caller of `execute` vouches.
            move |value| unsafe {
                slot.write_bytes(0, stride);
                slot.cast::<T>().write_unaligned(value);
            }
        }))
    }

    fn single_output<T>(&self, id: u32) -> Result<impl FnOnce(T), Errno> {
        self.output(id, self.attribute(id)?.0)?.next().ok_or(Errno::INVAL)
    }
}

fn as_result(status: i32) -> Result<(), Errno> {
    if status == 0 { Ok(()) } else { Err(Errno::from_raw_os_error(status)) }
}

fn create_channel(context: Context, command: &Command) -> Result<(), Errno> {
    let put_fd = command.single_output(UVERBS_ATTR_CORE_OUT)?;
    as_result(traced(context, Verb::CreateCompChannel, format_args!(""), || {
        let (channel, fd) = context.create_channel()?;
        descriptors::add(fd, context, Descriptor::Channel(channel));
        put_fd(fd);
        Ok(())
    }))
}

fn gid_entry(index: usize, entry: &GidEntry) -> ibv_gid_entry {
    ibv_gid_entry {
        gid: ibv_gid { raw: entry.gid.0 },
        gid_index: index as u32,
        port_num: PORT.into(),
        gid_type: IBV_GID_TYPE_ROCE_V2,
        ndev_ifindex: entry.ifindex,
    }
}

fn query_gid_entry(context: Context, command: &Command) -> Result<(), Errno> {
    let port = command.number(UVERBS_ATTR_QUERY_GID_ENTRY_PORT)?;
    let index = command.number(UVERBS_ATTR_QUERY_GID_ENTRY_GID_INDEX)? as usize;
    let flags = command.number(UVERBS_ATTR_QUERY_GID_ENTRY_FLAGS)?;
    let put_entry = command.single_output(UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY)?;
    let mut found = None;
    as_result(traced(context, Verb::QueryGid, format_args!("port={port}, index={index}"), || {
        check_port("port_num", port)?;
        only("flags", flags, 0).map_err(Error::invalid)?;
        if index >= GID_TABLE_LEN {
            return Err(Error::invalid(format_args!("the index is {index}, but gid_tbl_len is {GID_TABLE_LEN}")));
        }
        found = context.port()?.view.gids.get(index).map(|entry| gid_entry(index, entry));
        Ok(())
    }))?;
    // Programs scan the table, so an empty slot is no refusal to explain.
    found.map(put_entry).ok_or(Errno::NODATA)
}

fn query_gid_table(context: Context, command: &Command) -> Result<(), Errno> {
    let stride = command.number(UVERBS_ATTR_QUERY_GID_TABLE_ENTRY_SIZE)? as usize;
    let flags = command.number(UVERBS_ATTR_QUERY_GID_TABLE_FLAGS)?;
    let slots = command.output(UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES, stride)?;
    let put_count = command.single_output(UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES)?;
    let room = slots.len();
    as_result(traced(context, Verb::QueryGid, format_args!("max_entries={room}"), || {
        only("flags", flags, 0).map_err(Error::invalid)?;
        let gids = &context.port()?.view.gids;
        if room < gids.len() {
            return Err(Error::invalid(format_args!("max_entries is {room}, but there are {} GIDs", gids.len())));
        }
        slots.zip(gids.iter().enumerate()).for_each(|(put, (index, entry))| put(gid_entry(index, entry)));
        put_count(gids.len() as u64);
        Ok(())
    }))
}
