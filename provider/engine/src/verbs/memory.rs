//! Protection domains, regions, windows and device memory.

use std::sync::atomic::AtomicU64;

use rustix::io::Errno;
use softverbs_transport::qp::{Access, Grant, Purpose, Sge, WindowType};
use softverbs_wire::Qpn;

use super::Context;
use crate::diagnosis::check;
use crate::memory::{Accessor, Key, Kind, guarded};
use crate::objects::{DeviceMemory, Domain, Handle, Resources, no_such};
use crate::{Dm, Error, Mr, Mw, Pd, Result};

/// A new or changed region or window. A region's lkey and rkey are both `key`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Registration<H> {
    pub handle: H,
    pub key: u32,
}

/// The memory of a region, and the address by which work requests and peers name its first byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Translation {
    pub address: u64,
    pub len: u64,
    pub iova: u64,
}

const REGION: Kind = Kind::Region { windows: 0, device_memory: None };

fn check_access(access: Access) -> Result<()> {
    if !Access::all().contains(access) {
        Err(Error::invalid(format_args!("the access flags {:#x} are unknown", access.difference(Access::all()).bits())))
    } else if access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC) && !access.contains(Access::LOCAL_WRITE) {
        Err(Error::invalid("IBV_ACCESS_REMOTE_WRITE and IBV_ACCESS_REMOTE_ATOMIC also need IBV_ACCESS_LOCAL_WRITE"))
    } else if access.contains(Access::FLUSH_PERSISTENT) {
        Err(Error::unsupported("flushing to persistent memory"))
    } else {
        Ok(())
    }
}

/// Checks a range as pinning it would. That can take long, so it holds no lock.
fn prepare(Translation { address, len, iova }: Translation, access: Access) -> Result<Grant> {
    check_access(access)?;
    let iova = if access.contains(Access::ZERO_BASED) { 0 } else { iova };
    let page = rustix::param::page_size() as u64;
    // The kernel counts pages, and an empty range that starts inside one has one.
    if len == 0 && address.is_multiple_of(page) {
        return Err(Error::invalid("the length is 0"));
    } else if address.checked_add(len).and(iova.checked_add(len)).is_none() {
        return Err(Error::invalid(format_args!("{len} bytes at {address:#x} wrap around the address space")));
    } else if address % page != iova % page && !access.contains(Access::ZERO_BASED) {
        return Err(Error::invalid(format_args!(
            "iova {iova:#x} and address {address:#x} differ in their offset in a page"
        )));
    }
    guarded::install_handler();
    if !access.contains(Access::ON_DEMAND) {
        guarded::populate(address, len, access.contains(Access::LOCAL_WRITE))?;
    }
    Ok(Grant { address: iova, len, access })
}

impl Context {
    pub fn alloc_pd(self) -> Result<Pd> {
        self.add_domain(None)
    }

    /// A domain that protects like `pd`. [`Context::dealloc_pd`] frees it.
    pub fn alloc_parent_domain(self, pd: Pd) -> Result<Pd> {
        self.add_domain(Some(pd))
    }

    fn add_domain(self, stands_for: Option<Pd>) -> Result<Pd> {
        let resources = &mut self.device.lock().core.resources;
        resources.domains.ensure_room("max_pd", self.limits().max_pd)?;
        let stands_for = stands_for.map(|pd| resources.domain(self.id, pd)).transpose()?;
        stands_for.into_iter().for_each(|pd| resources.domains.retain(pd));
        Ok(resources.domains.insert(self.id, Domain { stands_for, datagram_qps: 0 }))
    }

    pub fn dealloc_pd(self, pd: Pd) -> Result<()> {
        let domains = &mut self.device.lock().core.resources.domains;
        domains.remove(self.id, pd)?.stands_for.into_iter().for_each(|pd| domains.release(pd));
        Ok(())
    }

    /// `access` must be free of the optional flags, such as relaxed ordering.
    ///
    /// # Safety
    /// Until the region is deregistered, the device may read the range, and write it if `access` allows that.
    pub unsafe fn reg_mr(self, pd: Pd, translation: Translation, access: Access) -> Result<Registration<Mr>> {
        let grant = prepare(translation, access)?;
        // SAFETY: the caller vouches for the range.
        unsafe { self.add_key(&mut self.device.lock().core.resources, pd, grant, translation.address, REGION) }
    }

    unsafe fn add_key<H: Handle>(
        self,
        resources: &mut Resources,
        pd: Pd,
        grant: Grant,
        base: u64,
        kind: Kind,
    ) -> Result<Registration<H>> {
        let entry = Key { key: 0, context: self.id, pd, domain: resources.domain(self.id, pd)?, grant, base, kind };
        let most = if matches!(kind, Kind::Region { .. }) { self.limits().max_mr } else { self.limits().max_mw };
        // SAFETY: the callers vouch for the memory.
        let key = unsafe { resources.keys.insert(entry, most)? };
        resources.domains.retain(pd);
        Ok(Registration { handle: (key >> 8).into(), key })
    }

    /// A region that no window is bound to.
    fn free_region(self, resources: &Resources, mr: Mr) -> Result<Key> {
        match resources.keys.get(mr.0).filter(|key| key.context == self.id) {
            Some(key @ Key { kind: Kind::Region { windows: 0, .. }, .. }) => Ok(*key),
            Some(Key { kind: Kind::Region { windows, .. }, .. }) => {
                Err(Error::new(Errno::BUSY, format_args!("{windows} memory window(s) are still bound to the region")))
            }
            _ => Err(no_such(Mr::NAME, mr.0)),
        }
    }

    /// Changes what is given. The key stays, and so does the rest of the region if this fails.
    ///
    /// # Safety
    /// As for [`Context::reg_mr`].
    pub unsafe fn rereg_mr(
        self,
        mr: Mr,
        pd: Option<Pd>,
        translation: Option<Translation>,
        access: Option<Access>,
    ) -> Result<()> {
        let old = self.free_region(&self.device.lock().core.resources, mr)?;
        if old.kind != REGION {
            return Err(Error::unsupported("changing a region of device memory"));
        }
        let translation =
            translation.unwrap_or(Translation { address: old.base, len: old.grant.len, iova: old.grant.address });
        let grant = prepare(translation, access.unwrap_or(old.grant.access))?;

        let resources = &mut self.device.lock().core.resources;
        let old = self.free_region(resources, mr)?;
        let pd = pd.unwrap_or(old.pd);
        let domain = resources.domain(self.id, pd)?;
        resources.domains.release(old.pd);
        resources.domains.retain(pd);
        // SAFETY: the caller vouches for the range.
        unsafe { resources.keys.replace(Key { pd, domain, grant, base: translation.address, ..old }) };
        Ok(())
    }

    /// Once this returns, the device never touches the region's memory again.
    pub fn dereg_mr(self, mr: Mr) -> Result<()> {
        let mut state = self.device.lock();
        let (core, attachment) = state.parts();
        let region = self.free_region(&core.resources, mr)?;
        if self.device.settings().check {
            check::deregistering(core, region.key);
        }
        // A send that was only waiting for its batch must not fail for that.
        if let Some(attachment) = attachment.filter(|_| core.habits.batch.0 != 0) {
            attachment.transmit(core);
        }
        core.resources.keys.remove(mr.0);
        core.resources.domains.release(region.pd);
        if let Kind::Region { device_memory: Some(dm), .. } = region.kind {
            core.resources.device_memory.release(dm);
        }
        Ok(())
    }

    /// Prefetches ranges of on-demand regions. Without `fault_in` it only checks them.
    pub fn advise_mr(self, pd: Pd, ranges: &[Sge], for_write: bool, fault_in: bool) -> Result<()> {
        for range in ranges {
            let place = {
                let resources = &mut self.device.lock().core.resources;
                let who = Accessor { domain: resources.domain(self.id, pd)?, qpn: Qpn::default() };
                let place = resources.keys.locate(who, *range, if for_write { Purpose::Sink } else { Purpose::Source });
                let place = place.map_err(|denial| {
                    use softverbs_transport::qp::Denial::*;
                    let errno = match denial {
                        OtherDomain | Rights { .. } => Errno::PERM,
                        OutOfBounds(_) => Errno::FAULT,
                        _ => Errno::NOENT,
                    };
                    Error::new(errno, softverbs_transport::qp::MemoryFault { asked: *range, denial })
                })?;
                if resources.keys.get(range.key >> 8).is_some_and(|key| !key.grant.access.contains(Access::ON_DEMAND)) {
                    return Err(Error::invalid("the region was not registered with IBV_ACCESS_ON_DEMAND"));
                }
                place
            };
            if fault_in {
                guarded::populate(place, range.len.into(), for_write)?;
            }
        }
        Ok(())
    }

    pub fn alloc_mw(self, pd: Pd, window_type: WindowType) -> Result<Registration<Mw>> {
        let kind = Kind::Window { window_type, bound: None };
        // SAFETY: a window reaches only what a region's owner has granted.
        unsafe { self.add_key(&mut self.device.lock().core.resources, pd, Grant::default(), 0, kind) }
    }

    pub fn dealloc_mw(self, mw: Mw) -> Result<()> {
        let resources = &mut self.device.lock().core.resources;
        let window =
            resources.keys.get(mw.0).filter(|key| key.context == self.id && matches!(key.kind, Kind::Window { .. }));
        let pd = window.ok_or_else(|| no_such(Mw::NAME, mw.0))?.pd;
        resources.keys.remove(mw.0);
        resources.domains.release(pd);
        Ok(())
    }

    pub fn alloc_dm(self, len: u64) -> Result<Dm> {
        let table = &mut self.device.lock().core.resources.device_memory;
        let (used, most) = (table.iter_mut().map(|(_, memory)| memory.len).sum::<u64>(), self.limits().max_dm_size);
        if len == 0 || len > most.into() {
            return Err(Error::invalid(format_args!("the length is {len}, but must be from 1 to max_dm_size, {most}")));
        } else if used + len > most.into() {
            return Err(Error::new(
                Errno::NOMEM,
                format_args!("{used} of the {most} bytes of device memory are in use"),
            ));
        }
        let words = (0..len.div_ceil(8)).map(|_| AtomicU64::new(0)).collect();
        guarded::install_handler();
        Ok(table.insert(self.id, DeviceMemory { words, len }))
    }

    pub fn free_dm(self, dm: Dm) -> Result<()> {
        self.device.lock().core.resources.device_memory.remove(self.id, dm).map(drop)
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
