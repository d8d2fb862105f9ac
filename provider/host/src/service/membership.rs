//! Admitting processes, and cleaning up after them.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::io::fcntl_dupfd_cloexec;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};

use super::members::Member;
use super::outbox::Outbox;
use super::pool::{OpenError, Pool};
use super::port::Port;
use super::source::{ConnectionId, Source};
use super::{Role, Service, marks};
use crate::protocol::{Event, Reply, Seat};
use crate::{Block, Profile, Refusal, held_acks, sys};

/// How long a newcomer waits for the members of a dead service to bring its vault.
const VAULT_WAIT: Duration = Duration::from_secs(2);
/// The descriptors that admitting a member must leave free: enough to pass a ring on while turning a newcomer away.
const HEADROOM: usize = 4;

/// A process that has asked to join.
pub(super) struct Applicant {
    pub connection: ConnectionId,
    profile: Profile,
    former: Option<Seat>,
    held_acks: OwnedFd,
    vault: Option<OwnedFd>,
    deadline: Instant,
}

impl Service {
    pub(super) fn apply(
        &mut self,
        connection: ConnectionId,
        profile: Profile,
        former: Option<Seat>,
        held_acks: OwnedFd,
        vault: Option<OwnedFd>,
    ) {
        let now = Instant::now();
        self.set_role(connection, Role::Applicant);
        self.consider(Applicant { connection, profile, former, held_acks, vault, deadline: now + VAULT_WAIT }, now);
    }

    pub(super) fn consider_applicants(&mut self, now: Instant) {
        std::mem::take(&mut self.applicants).into_iter().for_each(|applicant| self.consider(applicant, now));
    }

    /// Admits the applicant, refuses it, or leaves it waiting for the port.
    fn consider(&mut self, mut applicant: Applicant, now: Instant) {
        let id = applicant.connection;
        let admitted = match self.open_port_for(&mut applicant) {
            Ok(()) => self.admit(applicant),
            Err(OpenError::Orphaned) if now < applicant.deadline => {
                self.exit_at = None;
                return self.applicants.push(applicant);
            }
            Err(OpenError::Orphaned) => Err(Refusal::PortTaken),
            Err(OpenError::Refused(refusal)) => Err(refusal),
        };
        match admitted {
            Ok((seat, fds)) => {
                self.set_role(id, Role::Member(seat.block));
                self.reply(id, &Reply::Joined(seat), fds);
            }
            Err(refusal) => {
                self.set_role(id, Role::Visitor);
                self.reply(id, &Reply::Refused(refusal), Vec::new());
            }
        }
    }

    fn open_port_for(&mut self, applicant: &mut Applicant) -> Result<(), OpenError> {
        if applicant.profile.interface().is_none() {
            return Ok(());
        }
        if applicant.profile.fabric.is_some() {
            return Err(OpenError::Refused(Refusal::FabricOnNetwork));
        }
        if self.port.is_none() {
            let failed = |errno| OpenError::Refused(Refusal::system("take over UDP port 4791")(errno));
            let pool = applicant.vault.take().map_or_else(Pool::open, |vault| Pool::inherit(vault).map_err(failed))?;
            self.port = Some(Port::open(pool, &self.poller).map_err(failed)?);
        }
        Ok(())
    }

    /// Returns the contents of [`Reply::Joined`].
    fn admit(&mut self, applicant: Applicant) -> Result<(Seat, Vec<OwnedFd>), Refusal> {
        let Applicant { connection, profile, former, held_acks, .. } = applicant;
        let failed = Refusal::system("open a socket for notices");
        let _headroom = sys::reserve_descriptors(&self.listener, HEADROOM).map_err(failed)?;
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let (ours, theirs) = socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None).map_err(failed)?;
        self.poller.watch(&ours, Source::Events(connection)).map_err(failed)?;
        let (mut events, mut fds) = (Outbox::new(ours), vec![theirs]);

        let seat = match former {
            Some(seat) => events.send(&Event::Rejoined, Vec::new()).and_then(|()| self.reclaim_seat(seat, &profile))?,
            None => self.new_seat(&profile, &mut fds)?,
        };
        if let Err(errno) = marks::mark(&fds[0], seat.block) {
            tracing::warn!(%errno, "a successor will not know of this member until it rejoins");
        }
        if former.is_some() {
            self.exchange.welcome_back(seat.block);
        }
        self.exit_at = None;
        if seat.socket.is_some() {
            self.close_port_at = None;
        }
        let pid = self.connections.get(&connection).map_or(0, |connection| connection.pid);
        tracing::debug!(pid, block = %seat.block, ?profile, "joined");
        let (groups, watched_groups) = (BTreeSet::new(), BTreeSet::new());
        self.members.insert(Member { pid, profile, seat, held_acks, events, groups, watched_groups });
        Ok((seat, fds))
    }

    /// Appends the vault and the seat's socket to `fds`, if it has one.
    fn new_seat(&mut self, profile: &Profile, fds: &mut Vec<OwnedFd>) -> Result<Seat, Refusal> {
        let is_reserved = |block| self.port.as_ref().is_some_and(|port| port.pool.serves(block));
        let block = self.members.next_free_block(is_reserved).ok_or(Refusal::NoFreeBlock)?;
        let (Some(_), Some(Port { pool, .. })) = (profile.interface(), &mut self.port) else {
            return Ok(Seat { block, socket: None });
        };
        let failed = Refusal::system("open another socket on UDP port 4791");
        fds.push(fcntl_dupfd_cloexec(pool.vault(), 0).map_err(failed)?);
        let index = pool.assign(block).map_err(failed)?;
        fds.push(fcntl_dupfd_cloexec(pool.receiver(index), 0).inspect_err(|_| pool.release(index)).map_err(failed)?);
        Ok(Seat { block, socket: Some(index as u16) })
    }

    fn reclaim_seat(&mut self, seat: Seat, profile: &Profile) -> Result<Seat, Refusal> {
        let available = seat.block.is_assignable()
            && self.members.get(seat.block).is_none()
            && match (seat.socket, profile.interface(), &mut self.port) {
                (Some(index), Some(_), Some(port)) => {
                    port.pool.reclaim(index.into(), seat.block).map_err(Refusal::system("steer packets"))?
                }
                (None, None, _) => true,
                _ => false,
            };
        if available { Ok(seat) } else { Err(Refusal::Superseded) }
    }

    /// The owner of `block` has left or died.
    pub(super) fn dismiss(&mut self, block: Block) {
        let Some(member) = self.members.remove(block) else { return };
        tracing::debug!(pid = member.pid, %block, "left");
        // First, or a peer that hears of the death would fail a request that was in fact delivered.
        self.send_held_acks(&member);
        self.exchange.dismiss(block);
        if let (Some(index), Some(port)) = (member.seat.socket, &mut self.port) {
            port.pool.release(index.into());
        }
        let askers = self.connections.iter().filter(|(_, connection)| connection.role == Role::Asker(block));
        for asker in askers.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.relay_answer(asker, None);
        }
    }

    fn send_held_acks(&mut self, member: &Member) {
        let (Some(interface), Some(port)) = (member.profile.interface(), &mut self.port) else { return };
        for (envelope, ack) in held_acks::left_behind(member.held_acks.as_fd()) {
            match port.ifindex(interface).and_then(|ifindex| port.send(ifindex, &envelope, &ack)) {
                Ok(()) => self.counters.held_acks_sent += 1,
                Err(errno) => tracing::warn!(%errno, "cannot send a departed process's ACK"),
            }
        }
    }
}
