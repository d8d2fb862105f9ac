//! Learns the private layout of a libibverbs by experiment.
//!
//! The private ABI number does not fix it: releases 59 to 63 share a number but not a layout. So we open a scratch
//! device whose every op is a distinct stub. Most stubs then show up in the public context structs, whose offsets
//! never change. For the others we call the public function and see which stub runs.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::mem::{offset_of, zeroed};
use std::{ptr, slice};

use super::Error;
use super::abi::{DeviceOps, OP_SLOTS, OpTable, QP_IS_EXTENDED, QP_WORDS, VerbsDevice};
use super::library::{Library, function};
use crate::sys::{ibv_context, ibv_device, ibv_port_attr, ibv_qp, ibv_qp_ex, verbs_context};

const WORD: usize = size_of::<usize>();
/// More than any release's `struct verbs_context` needs.
const SCRATCH_WORDS: usize = 512;

/// How an op is recognised.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Op {
    /// By the offset of its copy in our own `verbs_context`.
    Mirrored(usize),
    QueryPort,
    QueryPortSpeed,
    CreateCqEx,
    FreeContext,
}

#[derive(Debug)]
pub struct Layout {
    /// The offset of the `ibv_context` that ends the library's `verbs_context`.
    pub context_offset: usize,
    /// The offset of `comp_mask`, which follows the library's `ibv_qp_ex`.
    pub qp_mask_offset: usize,
    slots: BTreeMap<Op, usize>,
}

impl Layout {
    pub fn probe(library: &Library) -> Result<Layout, Error> {
        let scratch = Scratch::open(library)?;
        let mut slots = scratch.mirrored_slots();
        slots.extend(scratch.hidden_slots()?);
        Ok(Layout { context_offset: scratch.context_offset, qp_mask_offset: qp_mask_offset(library)?, slots })
    }

    /// Puts each function in its op's slot, leaving out those that are newer than the library.
    pub fn arrange(&self, ops: &[(Op, *const ())]) -> Result<OpTable, Error> {
        let mut table = [0; OP_SLOTS];
        for &(op, function) in ops {
            match self.slots.get(&op) {
                Some(&slot) if table[slot] == 0 => table[slot] = function as usize,
                None if self.may_lack(op) => {}
                _ => return Err(Error::Layout(format!("{op:?} has no slot of its own"))),
            }
        }
        Ok(table)
    }

    fn may_lack(&self, op: Op) -> bool {
        match op {
            // `verbs_context` grows at the front.
            Op::Mirrored(offset) => offset + self.context_offset < offset_of!(verbs_context, context),
            Op::QueryPortSpeed => true,
            Op::QueryPort | Op::CreateCqEx | Op::FreeContext => false,
        }
    }
}

thread_local! {
    static LAST_STUB: Cell<Option<usize>> = const { Cell::new(None) };
}

/// Stands in for any op: it ignores its arguments, and zero is a valid result of each.
extern "C" fn stub<const SLOT: usize>() -> usize {
    LAST_STUB.set(Some(SLOT));
    0
}

fn stubs() -> OpTable {
    macro_rules! square {
        ($($n:literal)*) => { square!(@rows [$($n)*] $($n)*) };
        (@rows $columns:tt $($row:literal)*) => { [$(square!(@row $row $columns)),*] };
        (@row $row:literal [$($column:literal)*]) => { [$(stub::<{ $row * 16 + $column }> as *const ()),*] };
    }
    let rows = square!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
    std::array::from_fn(|slot| rows[slot / 16][slot % 16] as usize)
}

fn slot_called_by<T>(call: impl FnOnce() -> T) -> Option<usize> {
    LAST_STUB.set(None);
    call();
    LAST_STUB.take()
}

/// An open context whose ops are all stubs.
struct Scratch<'a> {
    library: &'a Library,
    _device: Box<VerbsDevice>,
    block: *mut usize,
    context: *mut ibv_context,
    context_offset: usize,
}

thread_local! {
    /// Passes the library into `Scratch::alloc_context` and the block out of it.
    static OPENING: Cell<(*const Library, *mut c_void)> = const { Cell::new((ptr::null(), ptr::null_mut())) };
}

impl<'a> Scratch<'a> {
    fn open(library: &'a Library) -> Result<Self, Error> {
        static OPS: DeviceOps = DeviceOps::new(Scratch::alloc_context);
        let mut device = Box::new(VerbsDevice::zeroed());
        device.ops = &OPS;
        device.refcount = 1;
        OPENING.set((library, ptr::null_mut()));
        // SAFETY: a device without a sysfs record may be opened from release 37 on, which `Library` requires.
        let context = unsafe { (library.open_device)((&raw mut *device).cast()) };
        let block = OPENING.get().1.cast::<usize>();
        let context_offset = (context as usize).wrapping_sub(block as usize);
        let size = context_offset.wrapping_add(size_of::<ibv_context>());
        // SAFETY: the word is read only if it lies in the block. It is the `sz` that precedes the `ibv_context`.
        let sized = (WORD..SCRATCH_WORDS * WORD / 2).contains(&context_offset)
            && !block.is_null()
            && unsafe { context.cast::<usize>().sub(1).read() } == size;
        if !sized {
            return Err(Error::Layout("a scratch context has not the size that it states".into()));
        }
        Ok(Scratch { library, _device: device, block, context, context_offset })
    }

    unsafe extern "C" fn alloc_context(device: *mut ibv_device, fd: c_int, _private: *mut c_void) -> *mut c_void {
        let (library, _) = OPENING.get();
        // SAFETY: only `open` leads here, and it holds a reference to the library.
        unsafe {
            let block = ((*library).init_and_alloc_context)(device, fd, SCRATCH_WORDS * WORD, 0, 0);
            if !block.is_null() {
                ((*library).set_ops)(block, &stubs());
            }
            OPENING.set((library, block));
            block
        }
    }

    fn mirrored_slots(&self) -> BTreeMap<Op, usize> {
        let stubs = stubs();
        // SAFETY: the block has this many zero-initialised words.
        let words = unsafe { slice::from_raw_parts(self.block, SCRATCH_WORDS) };
        let slots = words.iter().enumerate().filter_map(|(index, word)| {
            let offset = (index * WORD + offset_of!(verbs_context, context)).checked_sub(self.context_offset)?;
            Some((Op::Mirrored(offset), stubs.iter().position(|stub| stub == word)?))
        });
        slots.collect()
    }

    fn hidden_slots(&self) -> Result<impl Iterator<Item = (Op, usize)>, Error> {
        type QueryPort = unsafe extern "C" fn(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
        type QueryPortSpeed = unsafe extern "C" fn(*mut ibv_context, u32, *mut u64) -> c_int;
        type Close = unsafe extern "C" fn(*mut ibv_context) -> c_int;
        let (object, context) = (&self.library.object, self.context);
        // SAFETY: the signatures are those of verbs.h, and each function only hands its zeroed arguments to a stub.
        // `create_cq_ex` is in every release's `verbs_context`.
        let slots = unsafe {
            let query_port: QueryPort = function(object, c"ibv_query_port")?;
            let query_speed: Option<QueryPortSpeed> = function(object, c"ibv_query_port_speed").ok();
            let close: Close = function(object, c"ibv_close_device")?;
            let extended = context.wrapping_byte_sub(offset_of!(verbs_context, context)).cast::<verbs_context>();
            let create_cq_ex = (*extended).create_cq_ex;
            [
                (Op::QueryPort, slot_called_by(|| query_port(context, 1, &mut zeroed()))),
                (Op::QueryPortSpeed, slot_called_by(|| query_speed.map(|query| query(context, 1, &mut 0)))),
                (Op::CreateCqEx, slot_called_by(|| create_cq_ex.map(|create| create(context, &mut zeroed())))),
                (Op::FreeContext, slot_called_by(|| close(context))),
            ]
        };
        Ok(slots.into_iter().filter_map(|(op, slot)| Some((op, slot?))))
    }
}

impl Drop for Scratch<'_> {
    fn drop(&mut self) {
        // SAFETY: the block came from the library's calloc, and the stub for `free_context` left it alone.
        unsafe {
            (self.library.uninit_context)(self.block.cast());
            libc::free(self.block.cast());
        }
    }
}

fn qp_mask_offset(library: &Library) -> Result<usize, Error> {
    type ToExtended = unsafe extern "C" fn(*mut ibv_qp) -> *mut ibv_qp_ex;
    // SAFETY: the signature is that of verbs.h.
    let to_extended: ToExtended = unsafe { function(&library.object, c"ibv_qp_to_qp_ex") }?;
    let word = (0..QP_WORDS).find(|&word| {
        let mut qp = [0; QP_WORDS];
        qp[word] = QP_IS_EXTENDED;
        // SAFETY: the function reads one 32-bit word of a `verbs_qp`, which is smaller than the buffer.
        !unsafe { to_extended(qp.as_mut_ptr().cast()) }.is_null()
    });
    word.map(|word| word * size_of::<u32>()).ok_or_else(|| Error::Layout("ibv_qp_to_qp_ex never succeeds".into()))
}
