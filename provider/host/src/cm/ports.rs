//! Who holds which port, and who listens on it.

use std::collections::{BTreeMap, HashMap};
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use softverbs_wire::Gid;
use softverbs_wire::cm::PortSpace;

use crate::Block;

/// Linux's default range.
const EPHEMERAL: RangeInclusive<u16> = 32768..=60999;

/// The addresses that a claim covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scope {
    Any,
    AnyIpv4,
    AnyIpv6,
    Only(Gid),
}

impl Scope {
    fn covers(self, address: Gid) -> bool {
        match self {
            Scope::Any => true,
            Scope::AnyIpv4 => address.is_ipv4(),
            Scope::AnyIpv6 => !address.is_ipv4(),
            Scope::Only(only) => only == address,
        }
    }

    fn overlaps(self, other: Scope) -> bool {
        match (self, other) {
            (Scope::Only(address), scope) | (scope, Scope::Only(address)) => scope.covers(address),
            _ => self == other || self == Scope::Any || other == Scope::Any,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Sharing {
    Exclusive,
    /// `REUSEADDR`: may overlap others that are shared too.
    Shared,
    /// Always exclusive.
    Listening,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    pub space: PortSpace,
    pub scope: Scope,
    /// Zero asks for any free port.
    pub port: u16,
    pub sharing: Sharing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum PortError {
    #[error("rdma_cm port {port} is in use by process {pid}")]
    InUse { port: u16, pid: u32 },
    #[error("every ephemeral rdma_cm port is in use")]
    Exhausted,
}

/// A process, and its own name for a claim.
pub(super) type Holder = (Block, u32);
/// Each fabric has its own port spaces.
pub(super) type Port = (u64, PortSpace, u16);

pub(super) struct Ports {
    claims: HashMap<Port, Vec<(Holder, Claim)>>,
    held: BTreeMap<Holder, Port>,
    /// Moves on cyclically, so that a port is not reused at once.
    last_ephemeral: u16,
}

impl Ports {
    pub fn new(seed: u16) -> Ports {
        let last_ephemeral = EPHEMERAL.start() + seed % EPHEMERAL.len() as u16;
        Ports { claims: HashMap::new(), held: BTreeMap::new(), last_ephemeral }
    }

    /// Replaces the holder's earlier claim, which stands if this one fails. Returns the port.
    pub fn claim(
        &mut self,
        fabric: u64,
        holder: Holder,
        mut claim: Claim,
        pid_of: impl FnOnce(Block) -> u32,
    ) -> Result<u16, PortError> {
        if claim.port == 0 {
            let (first, last) = EPHEMERAL.into_inner();
            let mut cycle = (self.last_ephemeral + 1..=last).chain(first..=self.last_ephemeral);
            let free = cycle.find(|&port| !self.claims.contains_key(&(fabric, claim.space, port)));
            self.last_ephemeral = free.ok_or(PortError::Exhausted)?;
            claim.port = self.last_ephemeral;
        }
        let port = (fabric, claim.space, claim.port);
        let conflicts = |(other, theirs): &&(Holder, Claim)| {
            let shared = claim.sharing == Sharing::Shared && theirs.sharing == Sharing::Shared;
            *other != holder && !shared && claim.scope.overlaps(theirs.scope)
        };
        if let Some(&((block, _), _)) = self.claims.get(&port).into_iter().flatten().find(conflicts) {
            return Err(PortError::InUse { port: claim.port, pid: pid_of(block) });
        }
        self.release(holder);
        self.claims.entry(port).or_default().push((holder, claim));
        self.held.insert(holder, port);
        Ok(claim.port)
    }

    pub fn release(&mut self, holder: Holder) {
        let Some(port) = self.held.remove(&holder) else { return };
        let mut claims = self.claims.remove(&port).unwrap_or_default();
        claims.retain(|&(other, _)| other != holder);
        if !claims.is_empty() {
            self.claims.insert(port, claims);
        }
    }

    pub fn release_all(&mut self, block: Block) {
        while let Some((&holder, _)) = self.held.range((block, 0)..=(block, u32::MAX)).next() {
            self.release(holder);
        }
    }

    pub fn listener(&self, port: Port, address: Gid) -> Option<Holder> {
        let listens = |claim: &Claim| claim.sharing == Sharing::Listening && claim.scope.covers(address);
        self.claims.get(&port)?.iter().find(|(_, claim)| listens(claim)).map(|&(holder, _)| holder)
    }

    /// The processes that have bound `port` for `address`, whether or not they listen.
    pub fn binders(&self, port: Port, address: Gid) -> impl Iterator<Item = Block> {
        let claims = self.claims.get(&port).into_iter().flatten();
        claims.filter(move |(_, claim)| claim.scope.covers(address)).map(|&((block, _), _)| block)
    }

    /// The port on which `holder` listens.
    pub fn listening(&self, holder: Holder) -> Option<Port> {
        let port = self.held.get(&holder)?;
        let listens = |&(other, claim): &(Holder, Claim)| other == holder && claim.sharing == Sharing::Listening;
        self.claims[port].iter().any(listens).then_some(*port)
    }

    pub fn len(&self) -> usize {
        self.held.len()
    }
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use super::*;

    fn gid(text: &str) -> Gid {
        text.parse::<IpAddr>().unwrap().into()
    }

    fn holder(number: u32) -> Holder {
        (Block::try_from(1).unwrap(), number)
    }

    fn tcp(scope: Scope, port: u16, sharing: Sharing) -> Claim {
        Claim { space: PortSpace::Tcp, scope, port, sharing }
    }

    #[test]
    fn claims_conflict_where_their_addresses_overlap() {
        use Scope::*;
        let (one, two, six) = (Only(gid("10.0.0.1")), Only(gid("10.0.0.2")), Only(gid("fd00::1")));
        for (first, second, coexist) in [
            (one, one, false),
            (one, two, true),
            (one, AnyIpv4, false),
            (one, AnyIpv6, true),
            (six, AnyIpv6, false),
            (AnyIpv4, AnyIpv6, true),
            (AnyIpv4, Any, false),
        ] {
            for pair in [[first, second], [second, first]] {
                let mut ports = Ports::new(0);
                ports.claim(0, holder(1), tcp(pair[0], 7, Sharing::Exclusive), |_| 1).unwrap();
                let second = ports.claim(0, holder(2), tcp(pair[1], 7, Sharing::Exclusive), |_| 1);
                assert_eq!(second.is_ok(), coexist, "{pair:?}");
            }
        }
    }

    #[test]
    fn a_shared_port_has_no_room_for_a_listener() {
        let mut ports = Ports::new(0);
        let mut claim = |number, sharing| ports.claim(0, holder(number), tcp(Scope::Any, 7, sharing), |_| 42);
        assert_eq!([claim(1, Sharing::Shared), claim(2, Sharing::Shared)], [Ok(7); 2]);
        assert_eq!(claim(1, Sharing::Listening), Err(PortError::InUse { port: 7, pid: 42 }));
        ports.release(holder(2));
        assert_eq!(ports.listener((0, PortSpace::Tcp, 7), gid("::1")), None);
        ports.claim(0, holder(1), tcp(Scope::Any, 7, Sharing::Listening), |_| 42).unwrap();
        assert_eq!(ports.listener((0, PortSpace::Tcp, 7), gid("::1")), Some(holder(1)));
        assert_eq!(ports.listener((1, PortSpace::Tcp, 7), gid("::1")), None, "another fabric");
        assert_eq!(ports.listener((0, PortSpace::Udp, 7), gid("::1")), None);
    }

    #[test]
    fn ephemeral_ports_run_out_and_come_back() {
        let mut ports = Ports::new(12345);
        let any = tcp(Scope::Any, 0, Sharing::Exclusive);
        let mut given: Vec<_> = EPHEMERAL.map(|n| ports.claim(0, holder(n.into()), any, |_| 1).unwrap()).collect();
        given.sort_unstable();
        assert!(given.into_iter().eq(EPHEMERAL));
        assert_eq!(ports.claim(0, holder(0), any, |_| 1), Err(PortError::Exhausted));
        ports.release_all(holder(0).0);
        assert_eq!((ports.len(), ports.claims.len()), (0, 0));
    }
}
