//! What requests do to memory and keys, with no packets in between.

use std::collections::BTreeMap;
use std::ops::Range;

use softverbs_transport::qp::*;

use crate::node::{Device, apply_atomic};
use crate::program::Step;

#[derive(Clone)]
pub struct Model {
    pub memory: Vec<u8>,
    pub windows: BTreeMap<u32, Grant>,
}

impl Model {
    pub fn of(device: &Device) -> Model {
        Model { memory: device.memory.clone(), windows: device.windows.clone() }
    }

    /// Runs one of this node's requests.
    pub fn run(&mut self, step: &Step, peer: &mut Model) {
        match step.work {
            Work::Send(_) => peer.receive(step, &gather(&self.memory, &step.list)),
            Work::Write { to, .. } => {
                peer.memory[range(to.address, step.len())].copy_from_slice(&gather(&self.memory, &step.list));
            }
            Work::Read { from } => self.scatter(&step.list, &peer.memory[range(from.address, step.len())]),
            Work::Atomic { at, operation } => {
                let original = apply_atomic(&mut peer.memory[range(at.address, 8)], operation);
                self.scatter(&step.list, &original.to_ne_bytes());
            }
            Work::AtomicWrite { to, value } => peer.memory[range(to.address, 8)].copy_from_slice(&value),
            Work::Flush { .. } => {}
            Work::Bind(bind) => _ = self.windows.insert(bind.rkey, bind.grant),
            Work::Invalidate { rkey } => _ = self.windows.remove(&rkey),
        }
    }

    fn receive(&mut self, step: &Step, bytes: &[u8]) {
        self.scatter(step.receive.as_ref().unwrap(), bytes);
        if let Trailer::Invalidate(rkey) = step.trailer() {
            self.windows.remove(&rkey);
        }
    }

    /// Takes these buffers as the device has them, since their contents are undefined.
    pub fn concede(&mut self, list: &[Sge], device: &Device) {
        self.scatter(list, &gather(&device.memory, list));
    }

    fn scatter(&mut self, list: &[Sge], mut bytes: &[u8]) {
        for sge in list {
            let part = bytes.split_off(..bytes.len().min(sge.len as usize)).unwrap();
            self.memory[range(sge.address, part.len())].copy_from_slice(part);
        }
    }
}

/// What a request changes in its peer's target.
pub fn footprint(step: &Step) -> Option<Sge> {
    let (place, len) = match step.work {
        Work::Write { to, .. } => (to, step.len() as u32),
        Work::Atomic { at, .. } | Work::AtomicWrite { to: at, .. } => (at, 8),
        _ => return None,
    };
    Some(Sge { address: place.address, len, key: place.rkey })
}

pub fn gather(memory: &[u8], list: &[Sge]) -> Vec<u8> {
    list.iter().map(|sge| &memory[range(sge.address, sge.len as usize)]).collect::<Vec<_>>().concat()
}

pub fn range(address: u64, len: usize) -> Range<usize> {
    address as usize..address as usize + len
}
