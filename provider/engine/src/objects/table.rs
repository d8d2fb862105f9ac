//! Objects by handle, with the checks that the kernel makes on handles.

use std::marker::PhantomData;
use std::ops::{Index, IndexMut};

use rustc_hash::FxHashMap;
use rustix::io::Errno;

use crate::{Error, Result};

pub trait Handle: Copy + From<u32> + Into<u32> {
    const NAME: &str;
}

macro_rules! handles {
    ($($name:ident = $text:literal,)*) => {$(
        #[doc = concat!("The handle of this kind of object: ", $text, ".")]
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub struct $name(pub u32);

        impl From<u32> for $name {
            fn from(handle: u32) -> Self {
                Self(handle)
            }
        }

        impl From<$name> for u32 {
            fn from(handle: $name) -> u32 {
                handle.0
            }
        }

        impl Handle for $name {
            const NAME: &str = $text;
        }
    )*};
}

handles! {
    ContextId = "context",
    Pd = "protection domain",
    Mr = "memory region",
    Mw = "memory window",
    Dm = "device memory",
    Channel = "completion channel",
    Cq = "CQ",
    Srq = "SRQ",
    Ah = "address handle",
}

pub fn no_such(kind: &str, handle: u32) -> Error {
    Error::new(Errno::NOENT, format_args!("this context has no {kind} with handle {handle:#x}"))
}

pub fn ensure_room(count: usize, limit: &str, most: u32) -> Result<()> {
    if count < most as usize {
        return Ok(());
    }
    Err(Error::new(Errno::NOMEM, format_args!("this process has reached the device's {limit} of {most}")))
}

#[derive(Debug)]
struct Entry<T> {
    context: ContextId,
    /// The objects that depend on this one.
    users: u32,
    object: T,
}

/// Handles are not reused until they wrap, so a stale one finds nothing. Indexing is for handles that a live object
/// holds, and panics otherwise.
#[derive(Debug)]
pub struct Table<H, T> {
    entries: FxHashMap<u32, Entry<T>>,
    last: u32,
    handle: PhantomData<H>,
}

impl<H, T> Default for Table<H, T> {
    fn default() -> Self {
        Table { entries: FxHashMap::default(), last: 0, handle: PhantomData }
    }
}

impl<H: Handle, T> Table<H, T> {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn ensure_room(&self, limit: &str, most: u32) -> Result<()> {
        ensure_room(self.len(), limit, most)
    }

    /// The handle that the next object gets.
    fn next_handle(&self) -> H {
        let mut candidates = (1..).map(|step| self.last.wrapping_add(step));
        candidates.find(|handle| !self.entries.contains_key(handle)).expect("limits leave handles free").into()
    }

    pub fn insert(&mut self, context: ContextId, object: T) -> H {
        self.last = self.next_handle().into();
        self.entries.insert(self.last, Entry { context, users: 0, object });
        self.last.into()
    }

    #[inline]
    pub fn get(&mut self, context: ContextId, handle: H) -> Result<&mut T> {
        match self.entries.get_mut(&handle.into()) {
            Some(entry) if entry.context == context => Ok(&mut entry.object),
            _ => Err(no_such(H::NAME, handle.into())),
        }
    }

    /// For a handle that names what a new object is to use: the kernel says EINVAL there.
    pub fn argument(&mut self, context: ContextId, handle: H) -> Result<&mut T> {
        self.get(context, handle).map_err(Error::invalid)
    }

    #[inline]
    pub fn find(&mut self, handle: H) -> Option<(ContextId, &mut T)> {
        self.entries.get_mut(&handle.into()).map(|entry| (entry.context, &mut entry.object))
    }

    pub fn retain(&mut self, handle: H) {
        self.entries.entry(handle.into()).and_modify(|entry| entry.users += 1);
    }

    pub fn release(&mut self, handle: H) {
        self.entries.entry(handle.into()).and_modify(|entry| entry.users -= 1);
    }

    pub fn remove(&mut self, context: ContextId, handle: H) -> Result<T> {
        self.get(context, handle)?;
        match self.entries[&handle.into()].users {
            0 => Ok(self.entries.remove(&handle.into()).expect("just found").object),
            users => {
                let reason =
                    format_args!("the {} is still used by {users} other object(s); destroy them first", H::NAME);
                Err(Error::new(Errno::BUSY, reason))
            }
        }
    }

    /// How many objects a context has, or all of them have.
    pub fn count(&self, context: Option<ContextId>) -> usize {
        self.entries.values().filter(|entry| context.is_none_or(|context| entry.context == context)).count()
    }

    pub fn remove_context(&mut self, context: ContextId) {
        self.entries.retain(|_, entry| entry.context != context);
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (H, &mut T)> {
        self.entries.iter_mut().map(|(&handle, entry)| (handle.into(), &mut entry.object))
    }
}

impl<T> Table<ContextId, T> {
    /// A context belongs to itself.
    pub fn insert_own(&mut self, object: T) -> ContextId {
        self.insert(self.next_handle(), object)
    }
}

impl<H: Handle, T> Index<H> for Table<H, T> {
    type Output = T;
    #[inline]
    fn index(&self, handle: H) -> &T {
        &self.entries[&handle.into()].object
    }
}

impl<H: Handle, T> IndexMut<H> for Table<H, T> {
    #[inline]
    fn index_mut(&mut self, handle: H) -> &mut T {
        self.find(handle).expect("its user keeps it alive").1
    }
}
