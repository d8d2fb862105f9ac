//! Device memory, which here is a block of the device's own heap.

use std::sync::atomic::AtomicU64;

use rustix::io::Errno;
use softverbs_transport::qp::{Access, Grant};

use super::memory::check_access;
use super::{Context, Registration};
use crate::memory::{Kind, guarded};
use crate::objects::{DeviceMemory, Resources};
use crate::{Dm, Error, Mr, Pd, Result};

impl Context {
    pub fn alloc_dm(self, len: u64) -> Result<Dm> {
        guarded::install_handler();
        let resources = &mut self.device.lock().core.resources;
        let (used, most) = (resources.device_memory_used, self.limits().max_dm_size);
        if len == 0 || len > most.into() {
            return Err(Error::invalid(format_args!("the length is {len}, but must be from 1 to max_dm_size, {most}")));
        } else if used + len > most.into() {
            return Err(Error::new(
                Errno::NOMEM,
                format_args!("{used} of the {most} bytes of device memory are in use"),
            ));
        }
        let words = (0..len.div_ceil(8)).map(|_| AtomicU64::new(0)).collect();
        resources.device_memory_used += len;
        Ok(resources.device_memory.insert(self.id, DeviceMemory { words, len }))
    }

    pub fn free_dm(self, dm: Dm) -> Result<()> {
        let resources = &mut self.device.lock().core.resources;
        resources.device_memory_used -= resources.device_memory.remove(self.id, dm)?.len;
        Ok(())
    }

    /// Where a range of device memory is in this process.
    fn locate_dm(self, resources: &mut Resources, dm: Dm, offset: u64, len: u64, errno: Errno) -> Result<u64> {
        let memory = resources.device_memory.get(self.id, dm)?;
        if !(Grant { len: memory.len, ..Grant::default() }).covers(offset, len) {
            return Err(Error::new(
                errno,
                format_args!("{len} bytes at offset {offset} do not fit its {}", memory.len),
            ));
        }
        Ok(memory.words.as_ptr() as u64 + offset)
    }

    /// As on a ConnectX, copies move whole words of four bytes.
    fn locate_dm_copy(self, resources: &mut Resources, dm: Dm, offset: u64, len: usize) -> Result<u64> {
        let place = self.locate_dm(resources, dm, offset, len as u64, Errno::FAULT)?;
        if !(offset | len as u64).is_multiple_of(4) {
            return Err(Error::invalid(format_args!("offset {offset} and length {len} must be multiples of 4")));
        }
        Ok(place)
    }

    pub fn copy_to_dm(self, dm: Dm, offset: u64, from: &[u8]) -> Result<()> {
        let resources = &mut self.device.lock().core.resources;
        let place = self.locate_dm_copy(resources, dm, offset, from.len())?;
        // SAFETY: the range is inside the device memory, which the lock keeps alive.
        unsafe { guarded::write(place, from) }.map_err(|_| Error::new(Errno::FAULT, "the source cannot be read"))
    }

    pub fn copy_from_dm(self, dm: Dm, offset: u64, into: &mut [u8]) -> Result<()> {
        let resources = &mut self.device.lock().core.resources;
        let place = self.locate_dm_copy(resources, dm, offset, into.len())?;
        guarded::read(place, into).map_err(|_| Error::new(Errno::FAULT, "the destination cannot be written"))
    }

    pub fn reg_dm_mr(self, pd: Pd, dm: Dm, offset: u64, len: u64, access: Access) -> Result<Registration<Mr>> {
        check_access(access)?;
        if !access.contains(Access::ZERO_BASED) {
            return Err(Error::invalid("a region of device memory needs IBV_ACCESS_ZERO_BASED"));
        }
        let resources = &mut self.device.lock().core.resources;
        let base = self.locate_dm(resources, dm, offset, len, Errno::INVAL)?;
        let kind = Kind::Region { windows: 0, device_memory: Some(dm) };
        // SAFETY: the range is inside the device memory, which cannot be freed while the region uses it.
        let registration = unsafe { self.add_key(resources, pd, Grant { address: 0, len, access }, base, kind)? };
        resources.device_memory.retain(dm);
        Ok(registration)
    }
}
