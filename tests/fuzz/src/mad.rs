//! CM messages in a form that mutates well.

use serde::{Deserialize, Serialize};
use softverbs_transport::cm::{Command, Opening};
use softverbs_wire::cm::{self, CommId, MAD_LEN, Mad, Message, Req};
use softverbs_wire::{Mtu, Packet, icrc};

use crate::decode::datagrams;

/// Where a MAD holds the low byte of its attribute, and most messages the sender's and the receiver's IDs.
const ATTRIBUTE: usize = 17;
const IDS: usize = 24;

/// A message, as the bytes in which it differs from the plainest good one of its kind.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Sketch {
    kind: u8,
    changes: Vec<(u8, u8)>,
}

impl Sketch {
    /// The CM messages in a capture.
    pub fn all_in(capture: &[u8]) -> Vec<Sketch> {
        let sketch = |datagram: &Vec<u8>| {
            let packet = Packet::parse(datagram.split_last_chunk::<{ icrc::LEN }>()?.0).ok()?;
            let mad = cm::carried(&packet).ok()?;
            let mut sketch = Sketch { kind: mad[ATTRIBUTE] % 0x10, changes: Vec::new() };
            let plain = sketch.mad();
            let bytes = (0..=u8::MAX).zip(*mad);
            sketch.changes.extend(bytes.filter(|&(at, byte)| byte != plain[usize::from(at)]));
            Some(sketch)
        };
        datagrams(capture).iter().filter_map(sketch).collect()
    }

    pub fn mad(&self) -> Mad {
        let mut mad = Message::from(Req { path_mtu: Mtu::MAX.code(), ..Req::default() }).to_bytes();
        if !self.kind.is_multiple_of(9) {
            mad[ATTRIBUTE] += self.kind % 9;
            mad[IDS..MAD_LEN].fill(0);
        }
        self.changes.iter().for_each(|&(at, byte)| mad[usize::from(at)] = byte);
        mad
    }

    /// With IDs that a mutation would hardly guess.
    pub fn mad_between(&self, sender: CommId, receiver: CommId) -> Mad {
        let mut mad = self.mad();
        let is_lookup_answer = matches!(Message::parse(&mad), Ok(Message::SidrRep(_)));
        let ids = if is_lookup_answer { vec![receiver] } else { vec![sender, receiver] };
        for (field, id) in mad[IDS..].chunks_mut(4).zip(ids) {
            field.copy_from_slice(&id.0.to_be_bytes());
        }
        mad
    }

    pub fn message(&self) -> Option<Message> {
        Message::parse(&self.mad()).ok()
    }

    pub fn opening(&self) -> Option<Opening> {
        Opening::of(&self.message()?)
    }

    /// The command that sends this message. The other commands take the places of messages that none sends.
    pub fn command(&self) -> Option<Command> {
        Some(match self.message()? {
            Message::Rep(rep) => Command::Accept(rep),
            Message::Rtu(_) => Command::Confirm,
            Message::Rej(rej) => Command::Reject(rej),
            Message::SidrRep(rep) => Command::AnswerLookup(rep),
            Message::Dreq(_) | Message::Drep(_) => Command::Disconnect,
            Message::Req(_) => Command::Release,
            Message::Mra(_) => Command::Defer,
            Message::SidrReq(_) => Command::DataArrived,
        })
    }
}
