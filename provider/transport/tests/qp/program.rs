//! Random programs: the requests that one end posts, and the receives that its peer posts for them.

use std::collections::BTreeMap;

use fastrand::Rng;
use softverbs_transport::qp::*;
use softverbs_wire::*;

use crate::node::*;

const STEPS: usize = 20;
/// The peer's keys to a node's target: one for everything, one for reading, and some that it may invalidate.
const REGION: u32 = 1;
const READ_ONLY: u32 = 2;
const WINDOWS: std::ops::Range<u32> = 3..6;
/// A node binds these for nobody.
const OWN_WINDOWS: std::ops::Range<u32> = 6..8;
const NO_KEY: u32 = 8;

/// A node's memory: what it sends from, the target on which its peer works, and then a fresh range for each receive
/// and answer.
pub struct Layout {
    /// Of a message. The source and the target are twice as long.
    longest: usize,
    /// Where each node's unused memory begins.
    pub ends: [usize; 2],
}

impl Layout {
    pub fn new(rng: &mut Rng, service: Service) -> Layout {
        // A few messages outgrow the interval between ACKs, and fewer the pieces in which a READ is asked for.
        let longest = match rng.u8(..) {
            _ if service == Service::Ud => MTU,
            0 if service == Service::Rc => 300 * MTU,
            ..16 => 40 * MTU,
            _ => 6 * MTU,
        };
        Layout { longest, ends: [4 * longest + 8; 2] }
    }

    pub fn target(&self) -> std::ops::Range<usize> {
        2 * self.longest..4 * self.longest
    }

    pub fn keys(&self) -> BTreeMap<u32, Grant> {
        let grant = |access| Grant { address: self.target().start as u64, len: self.target().len() as u64, access };
        let windows = WINDOWS.map(|key| (key, grant(Access::all())));
        windows.chain([(REGION, grant(Access::all())), (READ_ONLY, grant(Access::REMOTE_READ))]).collect()
    }

    fn random_len(&self, rng: &mut Rng) -> usize {
        let any = rng.usize(..=self.longest);
        rng.choice([0, 1, MTU - 1, MTU, MTU + 1, 2 * MTU, any, any]).unwrap().min(self.longest)
    }

    /// Buffers on `side` that nothing else uses, with gaps between them.
    fn allot(&mut self, rng: &mut Rng, side: usize, len: usize) -> Vec<Sge> {
        let end = &mut self.ends[side];
        random_list(rng, len, |_, len| std::mem::replace(end, *end + len + 1))
    }
}

/// Cuts `len` bytes into up to four parts, some of them empty, each wherever `place` says.
fn random_list(rng: &mut Rng, len: usize, mut place: impl FnMut(&mut Rng, usize) -> usize) -> Vec<Sge> {
    let mut cuts: Vec<_> = (0..rng.usize(..4)).map(|_| rng.usize(..=len)).chain([0, len]).collect();
    cuts.sort_unstable();
    cuts.windows(2).map(|cut| sge(place(rng, cut[1] - cut[0]), cut[1] - cut[0])).collect()
}

#[derive(Debug)]
pub struct Step {
    pub work: Work,
    pub flags: SendFlags,
    pub list: Vec<Sge>,
    /// What the peer posts for it.
    pub receive: Option<Vec<Sge>>,
    /// How it must fail on an RC QP, if it has been spoiled.
    pub flaw: Option<Status>,
}

/// The program of the node on `side`. Its last request is signalled.
pub fn random(rng: &mut Rng, service: Service, layout: &mut Layout, side: usize) -> Vec<Step> {
    let mut keys = Keys { of_peer: WINDOWS.chain([REGION]).collect(), own: Vec::new() };
    let mut has_unfenced_read = false;
    let step = |_| {
        let len = layout.random_len(rng);
        let work = keys.random_work(rng, service, layout, len);
        let mut flags = SendFlags::from_bits_truncate(rng.u8(..)) - SendFlags::FENCE;
        flags.set(SendFlags::INLINE, len <= 600 && rng.u8(..4) == 0);
        // Only a fence keeps a later store or invalidation from affecting an earlier READ.
        let disturbs = matches!(
            work,
            Work::Write { .. } | Work::Atomic { .. } | Work::AtomicWrite { .. } | Work::Send(Trailer::Invalidate(_))
        );
        if has_unfenced_read && disturbs {
            (flags, has_unfenced_read) = (flags | SendFlags::FENCE, false);
        }
        has_unfenced_read |= matches!(work, Work::Read { .. });
        let list = match work {
            Work::Send(_) | Work::Write { .. } => random_list(rng, len, |rng, _| rng.usize(..layout.longest)),
            Work::Read { .. } => layout.allot(rng, side, len),
            Work::Atomic { .. } => layout.allot(rng, side, 8),
            _ => Vec::new(),
        };
        // After a loss, an unreliable message gets another's receive.
        let capacity = if service == Service::Rc { len + rng.usize(..2) } else { grh::LEN + layout.longest };
        let uses_receive = matches!(work, Work::Send(_) | Work::Write { immediate: Some(_), .. });
        Step { work, flags, list, receive: uses_receive.then(|| layout.allot(rng, 1 - side, capacity)), flaw: None }
    };
    let mut steps: Vec<_> = (0..STEPS).map(step).collect();
    steps[STEPS - 1].flags |= SendFlags::SIGNALED;
    steps
}

/// The keys that are valid at this point of a program.
struct Keys {
    of_peer: Vec<u32>,
    own: Vec<u32>,
}

impl Keys {
    fn random_work(&mut self, rng: &mut Rng, service: Service, layout: &Layout, len: usize) -> Work {
        let (rkey, target) = (*rng.choice(&self.of_peer).unwrap(), layout.target());
        let (first, last) = (target.start, target.end - len);
        let any = rng.usize(first..=last);
        let at = Remote { address: rng.choice([first, last, any, any]).unwrap() as u64, rkey };
        let word = Remote { address: (target.start + 8 * rng.usize(..4)) as u64, rkey };
        let immediate = rng.bool().then(|| rng.u32(..));
        let (small, other) = (rng.u64(..3), rng.u64(..3));
        let kinds = match service {
            Service::Rc => 13,
            Service::Uc => 5,
            Service::Ud => 2,
        };
        match rng.u8(..kinds) {
            0 | 1 => Work::Send(immediate.map_or(Trailer::None, Trailer::Immediate)),
            2 | 3 => Work::Write { to: at, immediate },
            4 => self.bind_or_invalidate(rng.u32(OWN_WINDOWS), small),
            5 => Work::Read { from: Remote { rkey: READ_ONLY, ..at } },
            6 | 7 => Work::Read { from: at },
            8 => Work::Atomic { at: word, operation: Atomic::FetchAdd(small) },
            9 => Work::Atomic { at: word, operation: Atomic::CompareSwap { compare: small, swap: other } },
            10 => Work::AtomicWrite { to: word, value: small.to_ne_bytes() },
            11 if rkey != REGION => {
                self.of_peer.retain(|&key| key != rkey);
                Work::Send(Trailer::Invalidate(rkey))
            }
            _ => Work::Flush { at, len: len as u32, how: Feth { selectivity: rng.u8(..2), placement: rng.u8(1..4) } },
        }
    }

    fn bind_or_invalidate(&mut self, rkey: u32, len: u64) -> Work {
        if self.own.extract_if(.., |key| *key == rkey).count() != 0 {
            return Work::Invalidate { rkey };
        }
        self.own.push(rkey);
        let grant = Grant { len, ..Grant::default() };
        Work::Bind(Bind { window_type: WindowType::Two, window: rkey, rkey, region: KEY, grant })
    }
}

impl Step {
    pub fn len(&self) -> usize {
        self.list.iter().map(|sge| sge.len as usize).sum()
    }

    pub fn trailer(&self) -> Trailer {
        match self.work {
            Work::Send(trailer) => trailer,
            Work::Write { immediate, .. } => immediate.map_or(Trailer::None, Trailer::Immediate),
            _ => Trailer::None,
        }
    }

    /// Makes it ask the peer for memory that it has no right to, if it is that kind of request.
    pub fn trespass(&mut self, rng: &mut Rng, layout: &Layout) {
        let listed = self.len();
        let (place, len, is_read) = match &mut self.work {
            Work::Read { from } => (from, listed, true),
            Work::Write { to, .. } => (to, listed, false),
            Work::Atomic { at, .. } | Work::AtomicWrite { to: at, .. } => (at, 8, false),
            Work::Flush { at, len, how: Feth { selectivity: 0, .. } } => (at, *len as usize, false),
            _ => return,
        };
        if len == 0 {
            return;
        }
        let (target, overhang) = (layout.target(), if len == 8 { 8 } else { 1 });
        match rng.u8(..5) {
            0 => place.address = (target.start - overhang) as u64,
            1 => place.address = (target.end - len + overhang) as u64,
            2 => place.rkey = NO_KEY,
            3 if !is_read => place.rkey = READ_ONLY,
            _ => place.rkey = KEY,
        }
        self.flaw = Some(Status::RemoteAccess);
    }

    /// Makes it fail in another way, if one applies.
    pub fn spoil(&mut self, rng: &mut Rng) {
        let len = self.len();
        let first_buffer = |list: &[Sge]| list.iter().position(|sge| sge.len != 0).unwrap();
        self.flaw = Some(match (&mut self.work, &mut self.receive, rng.u8(..3)) {
            _ if len == 0 => return,
            (Work::Atomic { at, .. }, _, 0) => {
                at.address += 4;
                Status::RemoteInvalidRequest
            }
            (Work::Send(_), Some(receive), 0) => {
                let mut room = len as u32 - 1;
                for sge in receive {
                    sge.len = sge.len.min(room);
                    room -= sge.len;
                }
                Status::RemoteInvalidRequest
            }
            (Work::Send(_), Some(receive), 1) => {
                let index = first_buffer(receive);
                receive[index].key = READ_ONLY;
                Status::RemoteOperation
            }
            _ => {
                self.flags -= SendFlags::INLINE;
                self.list.iter_mut().rfind(|sge| sge.len != 0).unwrap().key = NO_KEY;
                Status::LocalProtection
            }
        });
    }
}
