//! Memory regions and windows.

use rustix::io::Errno;
use softverbs_transport::qp::{Access, Denial, Grant, MemoryFault, Purpose, Sge, WindowType};
use softverbs_wire::Qpn;

use super::Context;
use crate::diagnosis::check;
use crate::memory::{Accessor, Key, Kind, guarded};
use crate::objects::{Handle, Resources, no_such};
use crate::{Error, Mr, Mw, Pd, Result};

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

pub(super) fn check_access(access: Access) -> Result<()> {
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
    /// `access` must be free of the optional flags, such as relaxed ordering.
    ///
    /// # Safety
    /// Until the region is deregistered, the device may read the range, and write it if `access` allows that.
    pub unsafe fn reg_mr(self, pd: Pd, translation: Translation, access: Access) -> Result<Registration<Mr>> {
        let grant = prepare(translation, access)?;
        // SAFETY: the caller vouches for the range.
        unsafe { self.add_key(&mut self.device.lock().core.resources, pd, grant, translation.address, REGION) }
    }

    /// # Safety
    /// As for [`Context::reg_mr`], for the memory at `base`.
    pub(super) unsafe fn add_key<H: Handle>(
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
                    let errno = match denial {
                        Denial::OtherDomain | Denial::Rights { .. } => Errno::PERM,
                        Denial::OutOfBounds(_) => Errno::FAULT,
                        _ => Errno::NOENT,
                    };
                    Error::new(errno, MemoryFault { asked: *range, denial })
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
}
