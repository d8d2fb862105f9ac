//! The host service: one thread around epoll, which never waits for a client.

mod marks;
mod members;
mod membership;
mod outbox;
mod pool;
mod port;
mod qp1;
mod requests;
mod source;
mod steering;
mod vault;

use std::collections::{HashMap, HashSet};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::SocketFlags;
use rustix::process::{Resource, Rlimit};
use rustix::thread::CpuSet;
use softverbs_wire::Psn;

use self::members::Members;
use self::membership::Applicant;
use self::outbox::Outbox;
use self::port::Port;
use self::source::{ConnectionId, Source};
use crate::cm::Exchange;
use crate::poller::Poller;
use crate::protocol::{Counters, Greeting, VERSION};
use crate::{Block, Error, election, sys};

/// How long the service outlives its last member, and the port the last member that used it. A script's next command
/// then finds both ready.
const LINGER: Duration = Duration::from_secs(1);
/// How soon to try again what failed for a reason whose end epoll will not report.
const RETRY_INTERVAL: Duration = Duration::from_millis(20);
/// How often to look whether the processes that a predecessor's connections wait for are still alive.
const REVIEW_INTERVAL: Duration = Duration::from_millis(250);
/// How many connections are accepted before the loop attends to others.
const ACCEPT_BURST: usize = 64;

/// Serves until idle. Returns at once if this user already has a service in this network namespace.
pub fn run() -> Result<(), Error> {
    lift_inherited_limits();
    let Some(listener) = election::stand().map_err(Error::system("take the host service's name"))? else {
        return Ok(());
    };
    Service::new(listener).and_then(Service::serve).map_err(Error::system("wait for clients"))
}

/// Whoever happened to start the service does not speak for all of its clients. It can do without either change.
fn lift_inherited_limits() {
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    let mut cpus = CpuSet::new();
    (0..CpuSet::MAX_CPU).for_each(|cpu| cpus.set(cpu));
    let _ = rustix::thread::sched_setaffinity(None, &cpus);
}

pub struct Service {
    /// First, so that it is closed before the name is released to a successor.
    port: Option<Port>,
    listener: OwnedFd,
    poller: Poller<Source>,
    connections: HashMap<ConnectionId, Connection>,
    next_connection: ConnectionId,
    members: Members,
    /// Those whose admission waits for the port.
    applicants: Vec<Applicant>,
    exchange: Exchange,
    qp1_psn: Psn,
    counters: Counters,
    exit_at: Option<Instant>,
    close_port_at: Option<Instant>,
    retry_at: Option<Instant>,
    review_at: Option<Instant>,
}

struct Connection {
    /// The socket, on which requests also arrive.
    replies: Outbox,
    pid: u32,
    role: Role,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Visitor,
    /// Has asked to join.
    Applicant,
    Member(Block),
    /// Waits for an answer from this block's owner.
    Asker(Block),
}

impl Service {
    /// `listener` must not block.
    pub fn new(listener: OwnedFd) -> Result<Self, Errno> {
        let poller = Poller::new()?;
        poller.watch(&listener, Source::Listener)?;
        let (marks, mut exchange) = (marks::survey().unwrap_or_default(), Exchange::new(sys::random()));
        if marks.iter().any(|mark| mark.is_ours) {
            exchange.expect_resumptions();
        }
        Ok(Self {
            port: None,
            listener,
            poller,
            connections: HashMap::new(),
            // IDs serve as tickets, and a predecessor's may still be answered.
            next_connection: ConnectionId::from(sys::random()) << 16,
            members: Members::new(marks.iter().map(|mark| mark.block).collect()),
            applicants: Vec::new(),
            exchange,
            qp1_psn: Psn::default(),
            counters: Counters::default(),
            exit_at: None,
            close_port_at: None,
            retry_at: None,
            review_at: None,
        })
    }

    fn serve(mut self) -> Result<(), Errno> {
        while self.exit_at.is_none_or(|exit_at| Instant::now() < exit_at) {
            self.turn(None)?;
        }
        Ok(())
    }

    /// Waits for work, but no longer than `until`, and does it. Returns whether any socket was ready.
    pub fn turn(&mut self, until: Option<Instant>) -> Result<bool, Errno> {
        let now = Instant::now();
        self.set_timers(now);
        let deadline = self.next_deadline().into_iter().chain(until).min();
        let mut ready = Vec::new();
        self.poller.wait(deadline.map(|deadline| deadline.saturating_duration_since(now)), &mut ready)?;
        for &source in &ready {
            self.attend(source);
            self.deliver_cm();
        }
        self.run_timers(Instant::now());
        Ok(!ready.is_empty())
    }

    fn attend(&mut self, source: Source) {
        match source {
            Source::Listener => self.accept(),
            Source::Qp1 => self.receive_on_qp1(),
            Source::Discard => {
                if let Some(port) = &self.port {
                    port.receive(steering::DISCARD, |_, _| self.counters.discarded_packets += 1);
                }
            }
            Source::Requests(id) => self.read_request(id),
            Source::Events(id) => {
                if let Some(&Connection { role: Role::Member(block), .. }) = self.connections.get(&id)
                    && let Some(member) = self.members.get_mut(block)
                {
                    member.events.flush();
                }
            }
        }
    }

    /// Starts each timer whose condition has come about. Admitting a member stops the two that linger.
    fn set_timers(&mut self, now: Instant) {
        if self.members.iter().next().is_none() && self.applicants.is_empty() {
            self.exit_at.get_or_insert(now + LINGER);
        }
        if self.port.is_some() && self.members.iter().all(|member| member.seat.socket.is_none()) {
            self.close_port_at.get_or_insert(now + LINGER);
        }
        let unsent = self.members.iter().any(|member| member.events.is_stalled())
            || self.connections.values().any(|connection| !connection.replies.is_empty());
        if unsent || !self.applicants.is_empty() {
            self.retry_at.get_or_insert(now + RETRY_INTERVAL);
        }
        if self.exchange.awaits_peers() {
            self.review_at.get_or_insert(now + REVIEW_INTERVAL);
        }
    }

    fn next_deadline(&self) -> Option<Instant> {
        [self.exit_at, self.close_port_at, self.retry_at, self.review_at, self.exchange.deadline()]
            .into_iter()
            .flatten()
            .min()
    }

    fn run_timers(&mut self, now: Instant) {
        if self.review_at.take_if(|deadline| *deadline <= now).is_some() {
            let marked = marks::survey().map(|marks| marks.iter().map(|mark| mark.block).collect::<HashSet<_>>());
            let may_live = |block| marked.as_ref().is_none_or(|marked| marked.contains(&block));
            self.exchange.disconnect_from_the_dead(|block| self.members.get(block).is_none() && may_live(block));
        }
        self.deliver_cm();
        if self.close_port_at.take_if(|deadline| *deadline <= now).is_some()
            && let Some(port) = self.port.take()
        {
            port.close(&self.poller);
        }
        if self.retry_at.take_if(|deadline| *deadline <= now).is_some() {
            self.accept();
            self.members.flush_stalled();
            self.connections.values_mut().for_each(|connection| connection.replies.flush());
            self.consider_applicants(now);
        }
    }

    fn accept(&mut self) {
        for _ in 0..ACCEPT_BURST {
            match rustix::net::accept_with(&self.listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK) {
                Ok(socket) => self.greet(socket),
                Err(Errno::AGAIN) => return,
                Err(errno) => {
                    tracing::warn!(%errno, "cannot accept a connection yet");
                    self.retry_at.get_or_insert(Instant::now() + RETRY_INTERVAL);
                    return;
                }
            }
        }
        // No new edge will announce the rest.
        self.retry_at = Some(Instant::now());
    }

    fn greet(&mut self, socket: OwnedFd) {
        let Some(pid) = election::own_peer(&socket) else {
            self.counters.strangers_refused += 1;
            return;
        };
        let id = self.next_connection;
        self.next_connection += 1;
        let mut replies = Outbox::new(socket);
        // On failure the connection closes, and the client tries again.
        if self.poller.watch(&replies, Source::Requests(id)).is_ok()
            && replies.send(&Greeting { version: VERSION }, Vec::new()).is_ok()
        {
            self.connections.insert(id, Connection { replies, pid, role: Role::Visitor });
        }
    }

    fn disconnect(&mut self, id: ConnectionId) {
        match self.connections.remove(&id).map(|connection| connection.role) {
            Some(Role::Member(block)) => self.dismiss(block),
            Some(Role::Applicant) => self.applicants.retain(|applicant| applicant.connection != id),
            Some(Role::Visitor | Role::Asker(_)) | None => {}
        }
    }

    fn set_role(&mut self, id: ConnectionId, role: Role) {
        if let Some(connection) = self.connections.get_mut(&id) {
            connection.role = role;
        }
    }
}
