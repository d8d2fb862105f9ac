//! The keys of regions and windows, and the checks behind every access.

use rustc_hash::FxHashMap;
use rustix::rand::{GetRandomFlags, getrandom};
use softverbs_transport::qp::{Access, Atomic, Bind, Denial, Grant, Purpose, Sge, WindowType};
use softverbs_wire::Qpn;

use super::guarded;
use crate::objects::{ContextId, Dm, Pd, ensure_room};
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Region {
        windows: u32,
        device_memory: Option<Dm>,
    },
    /// While it is bound: the handle of its region, and the QP that bound it.
    Window {
        window_type: WindowType,
        bound: Option<(u32, Qpn)>,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct Key {
    /// The upper 24 bits are the object's handle. A bind changes the rest.
    pub key: u32,
    pub context: ContextId,
    pub pd: Pd,
    /// What `pd` protects for: itself, unless it is a parent domain.
    pub domain: Pd,
    pub grant: Grant,
    /// Where the grant's first byte is in this process.
    pub base: u64,
    pub kind: Kind,
}

/// Who asks for access.
#[derive(Clone, Copy)]
pub struct Accessor {
    pub domain: Pd,
    pub qpn: Qpn,
}

#[derive(Debug, Default)]
pub struct Keys {
    by_handle: FxHashMap<u32, Key>,
    regions: u32,
    windows: u32,
    random: Vec<u32>,
}

impl Keys {
    /// Gives `entry` a key that a peer cannot guess, and returns it. `most` limits the objects of its kind.
    ///
    /// # Safety
    /// Until it is removed, the device may read and write a region's memory as its grant allows.
    pub unsafe fn insert(&mut self, entry: Key, most: u32) -> Result<u32> {
        let (count, limit) = self.count(entry.kind);
        ensure_room(*count as usize, limit, most)?;
        let key = loop {
            let key = self.draw()?;
            // Some programs use all zeros or all ones for "no key".
            if !matches!(key >> 8, 0 | 0xff_ffff) && !self.by_handle.contains_key(&(key >> 8)) {
                break key;
            }
        };
        *self.count(entry.kind).0 += 1;
        self.by_handle.insert(key >> 8, Key { key, ..entry });
        Ok(key)
    }

    fn count(&mut self, kind: Kind) -> (&mut u32, &'static str) {
        match kind {
            Kind::Region { .. } => (&mut self.regions, "max_mr"),
            Kind::Window { .. } => (&mut self.windows, "max_mw"),
        }
    }

    fn draw(&mut self) -> Result<u32> {
        if self.random.is_empty() {
            // The kernel never cuts a request of up to 256 bytes short.
            let mut bytes = [0; 256];
            getrandom(&mut bytes, GetRandomFlags::empty()).map_err(Error::system("draw a random key"))?;
            self.random.extend(bytes.as_chunks().0.iter().map(|word| u32::from_ne_bytes(*word)));
        }
        Ok(self.random.pop().expect("just filled"))
    }

    /// A forked child must not hand out the keys that its parent will.
    pub fn forget_random(&mut self) {
        self.random.clear();
    }

    pub fn get(&self, handle: u32) -> Option<&Key> {
        self.by_handle.get(&handle)
    }

    /// # Safety
    /// As for [`Keys::insert`].
    pub unsafe fn replace(&mut self, entry: Key) {
        self.by_handle.insert(entry.key >> 8, entry);
    }

    pub fn remove(&mut self, handle: u32) {
        self.unbind(handle);
        if let Some(entry) = self.by_handle.remove(&handle) {
            *self.count(entry.kind).0 -= 1;
        }
    }

    pub fn remove_context(&mut self, context: ContextId) {
        let handles: Vec<_> =
            self.by_handle.values().filter(|key| key.context == context).map(|key| key.key >> 8).collect();
        handles.into_iter().for_each(|handle| self.remove(handle));
    }

    pub fn iter(&self) -> impl Iterator<Item = &Key> {
        self.by_handle.values()
    }

    /// Where a range is in this process, if `who` may use it for `purpose`.
    #[inline(always)]
    pub fn locate(&self, who: Accessor, range: Sge, purpose: Purpose) -> Result<u64, Denial> {
        let entry = self.by_handle.get(&(range.key >> 8)).filter(|entry| entry.key == range.key);
        let Key { domain, grant, base, kind, .. } = entry.ok_or(Denial::UnknownKey)?;
        if let Kind::Window { window_type, bound } = *kind {
            let (_, binder) = bound.ok_or(Denial::UnknownKey)?;
            if !matches!(purpose, Purpose::Remote(_)) {
                return Err(Denial::Rule("a window has no lkey"));
            }
            if window_type == WindowType::Two && binder != who.qpn {
                return Err(Denial::OtherQp);
            }
        }
        if *domain != who.domain {
            return Err(Denial::OtherDomain);
        }
        if !grant.access.contains(purpose.rights()) {
            return Err(Denial::Rights { needed: purpose.rights(), granted: *grant });
        }
        if !grant.covers(range.address, range.len.into()) {
            return Err(Denial::OutOfBounds(*grant));
        }
        Ok(base.wrapping_add(range.address - grant.address))
    }

    #[inline(always)]
    pub fn read(&self, who: Accessor, key: u32, address: u64, purpose: Purpose, into: &mut [u8]) -> Result<(), Denial> {
        guarded::read(self.locate(who, Sge { address, len: into.len() as u32, key }, purpose)?, into)
    }

    #[inline(always)]
    pub fn write(&self, who: Accessor, key: u32, address: u64, purpose: Purpose, from: &[u8]) -> Result<(), Denial> {
        debug_assert!(purpose.rights().intersects(Access::LOCAL_WRITE | Access::REMOTE_WRITE));
        let place = self.locate(who, Sge { address, len: from.len() as u32, key }, purpose)?;
        // SAFETY: the program registered these bytes with the right to write them.
        unsafe { guarded::write(place, from) }
    }

    pub fn atomic(&self, who: Accessor, key: u32, address: u64, operation: Atomic) -> Result<u64, Denial> {
        let place = self.locate(who, Sge { address, len: 8, key }, Purpose::Remote(Access::REMOTE_ATOMIC))?;
        if !place.is_multiple_of(8) {
            return Err(Denial::Rule("behind its zero-based address the word is not aligned"));
        }
        // SAFETY: the program registered this word with the right to change it.
        unsafe { guarded::atomic(place, operation) }
    }

    pub fn bind(&mut self, who: Accessor, bind: &Bind) -> Result<(), Denial> {
        let handle = bind.window >> 8;
        let Some(&window @ Key { kind: Kind::Window { window_type, bound }, .. }) = self.get(handle) else {
            return Err(Denial::Rule("the window does not exist"));
        };
        let Grant { address, len, access } = bind.grant;
        let zero_based = access.contains(Access::ZERO_BASED);
        let broken_rule = match window_type {
            _ if window.domain != who.domain => return Err(Denial::OtherDomain),
            _ if window_type != bind.window_type => "ibv_bind_mw binds windows of type 1, and a work request type 2",
            WindowType::One if zero_based => "a window of type 1 cannot be zero-based",
            WindowType::Two if bound.is_some() => "a window of type 2 must be invalidated before it is bound again",
            WindowType::Two if len == 0 => "a window of type 2 cannot be bound to no bytes",
            _ => "",
        };
        if !broken_rule.is_empty() {
            return Err(Denial::Rule(broken_rule));
        }

        let mut rebound =
            Key { key: handle << 8 | bind.rkey & 0xff, kind: Kind::Window { window_type, bound: None }, ..window };
        if len != 0 {
            let region = self.by_handle.get_mut(&(bind.region >> 8)).filter(|region| region.key == bind.region);
            let Some(Key { domain, grant, base, kind: Kind::Region { windows, .. }, .. }) = region else {
                return Err(Denial::Rule("the region does not exist"));
            };
            let mut needed = Access::MW_BIND;
            needed.set(Access::LOCAL_WRITE, access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC));
            if *domain != who.domain {
                return Err(Denial::OtherDomain);
            } else if !grant.access.contains(needed) {
                return Err(Denial::Rights { needed, granted: *grant });
            } else if !grant.covers(address, len) {
                return Err(Denial::OutOfBounds(*grant));
            }
            *windows += 1;
            rebound.base = base.wrapping_add(address - grant.address);
            rebound.grant = Grant { address: if zero_based { 0 } else { address }, len, access };
            rebound.kind = Kind::Window { window_type, bound: Some((bind.region >> 8, who.qpn)) };
        }
        self.unbind(handle);
        self.by_handle.insert(handle, rebound);
        Ok(())
    }

    pub fn invalidate(&mut self, who: Accessor, rkey: u32) -> Result<(), Denial> {
        let entry = self.get(rkey >> 8).filter(|entry| entry.key == rkey).ok_or(Denial::UnknownKey)?;
        match entry.kind {
            _ if entry.domain != who.domain => Err(Denial::OtherDomain),
            Kind::Window { window_type: WindowType::Two, bound: Some((_, binder)) } if binder != who.qpn => {
                Err(Denial::OtherQp)
            }
            Kind::Window { window_type: WindowType::Two, .. } => {
                self.unbind(rkey >> 8);
                Ok(())
            }
            _ => Err(Denial::Rule("only a window of type 2 can be invalidated")),
        }
    }

    fn unbind(&mut self, handle: u32) {
        if let Some(Key { kind: Kind::Window { bound, .. }, .. }) = self.by_handle.get_mut(&handle)
            && let Some((region, _)) = bound.take()
            && let Some(Key { kind: Kind::Region { windows, .. }, .. }) = self.by_handle.get_mut(&region)
        {
            *windows -= 1;
        }
    }
}
