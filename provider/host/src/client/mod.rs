//! A process's membership of the host service, which outlasts the service itself.

mod admission;
mod descriptor;
mod launch;

use std::collections::{BTreeSet, VecDeque};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::RecvFlags;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime};
use softverbs_wire::Gid;

use self::descriptor::Descriptor;
use crate::channel::{self, Message};
pub use crate::held_acks::HeldAcks;
use crate::poller::Poller;
use crate::protocol::{Event, PATIENCE, Reply, Request, Seat};
pub use crate::protocol::{Introduction, Ticket};
use crate::udp::Receiver;
use crate::{Block, Error, Profile, cm, inspect, sys};

/// How long after a failed attempt to rejoin the next one is made.
const REJOIN_INTERVAL: Duration = Duration::from_secs(1);

/// Something that the service tells a process unasked.
#[derive(Debug)]
pub enum Notice {
    /// The owner of `from` has introduced itself.
    Ring { from: Block, ring: OwnedFd, bell: OwnedFd },
    /// To be answered with [`Client::answer`].
    Question { ticket: Ticket, question: Vec<u8> },
    /// The last result of [`Client::group_members`] for this group is stale.
    GroupChanged(Gid),
    /// For this process's [`cm::Session`].
    Cm(cm::Notice),
    /// The service died and a successor has taken this process back. Every result of `group_members` is stale.
    Rejoined,
    /// What the user should be told: a notice was lost, or the service died and no successor can be joined yet.
    Trouble(Error),
}

/// Owns a block of QPNs until it is dropped or the process ends. All methods may be called from any thread.
pub struct Client {
    profile: Profile,
    seat: Seat,
    executable: Option<PathBuf>,
    held_acks: HeldAcks,
    held_acks_file: Descriptor,
    /// Keeps all the sockets on port 4791 open, and so in their order, while there is no service.
    vault: Option<Descriptor>,
    requests: Descriptor,
    events: Descriptor,
    /// Runs while rejoining fails. Made in advance, since a shortage of descriptors may be why it does.
    retry_timer: OwnedFd,
    /// Watches `retry_timer`, and `events` while there is a service.
    readiness: Poller<()>,
    /// Locked from a request to its reply, and before `inbox`.
    session: Mutex<Session>,
    inbox: Mutex<Inbox>,
}

#[derive(Default)]
struct Session {
    /// Replies yet to be read. Between requests, those whose callers gave up waiting.
    replies_due: usize,
    groups: BTreeSet<Gid>,
}

#[derive(Default)]
struct Inbox {
    /// What a dead service had sent and nobody had read.
    salvaged: VecDeque<Notice>,
    /// There is no service, because rejoining failed.
    is_retrying: bool,
}

impl Client {
    /// Joins the service, starting `$SOFTVERBS_EXE host` (or else `softverbs host`) if none is running. A profile with
    /// an interface also gets the socket that receives this block's packets.
    pub fn join(profile: &Profile) -> Result<(Self, Option<Receiver>), Error> {
        let executable = launch::executable();
        let (held_acks, file) = HeldAcks::create().map_err(Error::system("share a page with the host service"))?;
        let readiness = Poller::new().map_err(Error::system("create an epoll set"))?;
        let retry_timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)
            .map_err(Error::system("create a timer"))?;
        let mut admission = admission::seek(executable.as_deref(), profile, None, &[file.as_fd()])?;
        let events = Descriptor::new(admission.fds.take()?);
        let (mut vault, mut receiver) = (None, None);
        if admission.seat.socket.is_some() {
            vault = Some(Descriptor::new(admission.fds.take()?));
            receiver = Some(Receiver::adopt(admission.fds.take()?).map_err(Error::system("use the UDP socket"))?);
        }
        let client = Self {
            profile: profile.clone(),
            seat: admission.seat,
            executable,
            held_acks,
            held_acks_file: Descriptor::new(file),
            vault,
            requests: Descriptor::new(admission.requests),
            events,
            retry_timer,
            readiness,
            session: Mutex::default(),
            inbox: Mutex::default(),
        };
        client.watch(client.events.get()?)?;
        client.watch(client.retry_timer.as_fd())?;
        Ok((client, receiver))
    }

    pub fn block(&self) -> Block {
        self.seat.block
    }

    pub fn held_acks(&self) -> &HeldAcks {
        &self.held_acks
    }

    /// Offers a ring and its bell to the owner of `to`. They are on their way, as a [`Notice::Ring`], when this returns
    /// [`Introduction::Ring`].
    pub fn introduce(&self, to: Block, ring: BorrowedFd, bell: BorrowedFd) -> Result<Introduction, Error> {
        match self.call(&mut *self.session()?, &Request::Introduce { to }, &[ring, bell])? {
            Reply::Introduced(introduction) => Ok(introduction),
            _ => Err(Error::Malformed),
        }
    }

    /// Readable when [`Self::next_notice`] has something to do. It stays the same file for life, so it suits both
    /// `poll` and `epoll`.
    pub fn notice_fd(&self) -> BorrowedFd<'_> {
        self.readiness.as_fd()
    }

    /// Never waits for a notice. If the service has died, this is also what starts and joins a successor.
    pub fn next_notice(&self) -> Option<Notice> {
        if let Ok(notice) = self.read_notice() {
            return notice;
        }
        let mut session = self.session().ok()?;
        // Another thread may have rejoined while this one waited for the session.
        self.read_notice().unwrap_or_else(|_| match self.rejoin(&mut session) {
            Ok(()) => self.read_notice().ok()?,
            Err(error) => Some(Notice::Trouble(Error::NotRejoined(error.into()))),
        })
    }

    /// Puts a question to the owner of `to`, holding up no other call. `None` if this fabric has no such process, or it
    /// does not answer within a second.
    pub fn ask(&self, to: Block, question: &[u8]) -> Result<Option<Vec<u8>>, Error> {
        self.requests.get()?;
        inspect::ask_as(Some(self.block()), to, question)
    }

    /// Answers a [`Notice::Question`], without waiting for the service.
    pub fn answer(&self, ticket: Ticket, answer: &[u8]) {
        let request = Request::Answer { ticket, answer: answer.to_vec() };
        if let Err(error) = self.requests.get().and_then(|socket| channel::send(socket, &request, &[], Instant::now()))
        {
            tracing::debug!(%error, "an answer was lost");
        }
    }

    /// Makes this process a member of a multicast group on this host. Joins are not counted: one leave undoes them all.
    pub fn join_group(&self, group: Gid) -> Result<(), Error> {
        let mut session = self.session()?;
        self.call(&mut session, &Request::JoinGroup(group), &[])?;
        session.groups.insert(group);
        Ok(())
    }

    pub fn leave_group(&self, group: Gid) {
        let Ok(mut session) = self.session() else { return };
        session.groups.remove(&group);
        // If the service is gone, so is the membership.
        let _ = self.exchange(&mut session, &Request::LeaveGroup(group), &[]);
    }

    /// The group's members in this fabric, including this process if it is one. When they next change, one
    /// [`Notice::GroupChanged`] follows.
    pub fn group_members(&self, group: Gid) -> Result<Vec<Block>, Error> {
        match self.call(&mut *self.session()?, &Request::GroupMembers(group), &[])? {
            Reply::Members(members) => Ok(members),
            _ => Err(Error::Malformed),
        }
    }

    pub(crate) fn call_cm(&self, request: &cm::Request) -> Result<cm::Reply, Error> {
        match self.call(&mut *self.session()?, &Request::Cm(request.clone()), &[])? {
            Reply::Cm(reply) => Ok(reply),
            _ => Err(Error::Malformed),
        }
    }

    /// For the child after `fork`: lets go of everything that would hide the parent's death or disturb it. It takes no
    /// lock and is async-signal-safe. Later calls give [`Error::Abandoned`] or do nothing.
    pub fn abandon_in_child(&self) {
        [&self.requests, &self.events, &self.held_acks_file].into_iter().chain(&self.vault).for_each(Descriptor::close);
        self.held_acks.unshare();
    }

    /// Checks for abandonment first: in a forked child the lock may be held by a thread that is not there.
    fn session(&self) -> Result<MutexGuard<'_, Session>, Error> {
        self.requests.get()?;
        Ok(self.session.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn inbox(&self) -> MutexGuard<'_, Inbox> {
        self.inbox.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes a request, of a successor if the service has died.
    fn call(&self, session: &mut Session, request: &Request, fds: &[BorrowedFd]) -> Result<Reply, Error> {
        match self.exchange(session, request, fds) {
            Err(Error::Disconnected) => self.rejoin(session).and_then(|()| self.exchange(session, request, fds)),
            result => result,
        }
    }

    fn exchange(&self, session: &mut Session, request: &Request, fds: &[BorrowedFd]) -> Result<Reply, Error> {
        let (socket, deadline) = (self.requests.get()?, Instant::now() + PATIENCE);
        channel::send(socket, request, fds, deadline)?;
        session.replies_due += 1;
        loop {
            let reply = channel::receive(socket, deadline);
            if matches!(reply, Err(Error::Unresponsive)) {
                return Err(Error::Unresponsive);
            }
            session.replies_due -= 1;
            if session.replies_due == 0 {
                return match reply?.body {
                    Reply::Refused(refusal) => Err(refusal.into()),
                    reply => Ok(reply),
                };
            }
        }
    }

    /// An error means that it is time to rejoin, or that the client was abandoned.
    fn read_notice(&self) -> Result<Option<Notice>, Error> {
        let events = self.events.get()?;
        let mut inbox = self.inbox();
        let is_due = || sys::wait(self.retry_timer.as_fd(), PollFlags::IN, Instant::now()) != Ok(false);
        match inbox.salvaged.pop_front() {
            Some(notice) => Ok(Some(notice)),
            None if !inbox.is_retrying => receive_notice(events),
            None if is_due() => Err(Error::Disconnected),
            None => Ok(None),
        }
    }

    fn rejoin(&self, session: &mut Session) -> Result<(), Error> {
        self.reclaim_seat(session).or_else(|error| self.retire_events(true).and(Err(error)))
    }

    fn reclaim_seat(&self, session: &mut Session) -> Result<(), Error> {
        // To be admitted and have no room for the new sockets would look like leaving, and free the seat.
        drop(sys::reserve_descriptors(&self.readiness, 2).map_err(Error::system("open a socket"))?);
        let fds = [&self.held_acks_file].into_iter().chain(&self.vault).map(Descriptor::get);
        let fds = fds.collect::<Result<Vec<_>, _>>()?;
        let mut admission = admission::seek(self.executable.as_deref(), &self.profile, Some(self.seat), &fds)?;
        let events = admission.fds.take()?;
        let inbox = self.retire_events(false)?;
        self.events.replace(events)?;
        // The successor's `Rejoined` keeps this readable until what was salvaged has been read.
        self.watch(self.events.get()?)?;
        drop(inbox);

        self.requests.replace(admission.requests)?;
        session.replies_due = 0;
        for group in session.groups.clone() {
            self.exchange(session, &Request::JoinGroup(group), &[])?;
        }
        Ok(())
    }

    fn watch(&self, fd: BorrowedFd) -> Result<(), Error> {
        self.readiness.watch(fd, ()).map_err(Error::system("watch for notices"))
    }

    /// Salvages a dead service's notices, stops watching its socket, which is always readable, and starts or stops the
    /// timer for the next attempt to rejoin.
    fn retire_events(&self, is_retrying: bool) -> Result<MutexGuard<'_, Inbox>, Error> {
        let (events, mut inbox) = (self.events.get()?, self.inbox());
        inbox.salvaged.extend(std::iter::from_fn(|| receive_notice(events).ok()?));
        self.readiness.unwatch(events);
        inbox.is_retrying = is_retrying;
        let interval = sys::timespec(if is_retrying { REJOIN_INTERVAL } else { Duration::ZERO });
        let setting = Itimerspec { it_interval: interval, it_value: interval };
        timerfd_settime(&self.retry_timer, TimerfdTimerFlags::empty(), &setting)
            .map_err(Error::system("set a timer"))?;
        Ok(inbox)
    }
}

fn receive_notice(events: BorrowedFd) -> Result<Option<Notice>, Error> {
    let notice = |Message { body, mut fds }| {
        Ok(match body {
            Event::Ring { from } => Notice::Ring { from, ring: fds.take()?, bell: fds.take()? },
            Event::Question { ticket, question } => Notice::Question { ticket, question },
            Event::GroupChanged(group) => Notice::GroupChanged(group),
            Event::Cm(notice) => Notice::Cm(notice),
            Event::Rejoined => Notice::Rejoined,
        })
    };
    match channel::try_receive(events, RecvFlags::empty()).and_then(|message| message.map(notice).transpose()) {
        // The message has been taken. The sender of a ring sees its bell close, and offers another.
        Err(error @ (Error::Malformed | Error::System { errno: Errno::MFILE, .. })) => {
            Ok(Some(Notice::Trouble(Error::NoticeLost(error.into()))))
        }
        Err(Error::Disconnected) => Err(Error::Disconnected),
        Err(error) => {
            tracing::warn!(%error, "cannot read from the host service");
            Ok(None)
        }
        notice => notice,
    }
}
