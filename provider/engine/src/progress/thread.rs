//! The progress thread. It serves peers while the program does something else, and sleeps when there is nothing to do.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::Duration;

use softverbs_host::client::{Client, Notice};
use softverbs_host::interfaces::PortView;
use softverbs_transport::Time;

use super::Attachment;
use super::shift::{Next, Shift, TICK};
use crate::device::Core;
use crate::link::{Poller, Source};
use crate::{Device, Error, Result, clock, inspect};

/// The pumps and packets in a tick that renew the program's lease.
const BUSY_FROM: u64 = 24;
/// So that a flood of connection requests does not stop the data.
const NOTICES_AT_ONCE: usize = 16;
const SURVEY_RETRY: Duration = Duration::from_millis(100);

pub fn spawn(device: &'static Device, poller: Arc<Poller>, client: Arc<Client>) -> Result<JoinHandle<()>> {
    let worker = Worker {
        device,
        poller,
        client,
        activity: 0,
        next_review: Time(0),
        is_busy: false,
        last_work: Time(0),
        survey_due: None,
    };
    let builder = std::thread::Builder::new().name("softverbs".into()).stack_size(512 * 1024);
    with_signals_blocked(|| builder.spawn(|| worker.run())).map_err(|error| {
        let errno = rustix::io::Errno::from_io_error(&error).unwrap_or(rustix::io::Errno::AGAIN);
        Error::system("start the progress thread")(errno)
    })
}

/// A new thread inherits the mask. The program's signals must go to its own threads, but a fault in our copies has
/// to reach its handler.
fn with_signals_blocked<T>(spawn: impl FnOnce() -> T) -> T {
    // SAFETY: the sets are initialised before they are read, and the mask is put back.
    unsafe {
        let (mut blocked, mut earlier) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut blocked);
        libc::sigdelset(&mut blocked, libc::SIGSEGV);
        libc::sigdelset(&mut blocked, libc::SIGBUS);
        libc::pthread_sigmask(libc::SIG_SETMASK, &blocked, &mut earlier);
        let result = spawn();
        libc::pthread_sigmask(libc::SIG_SETMASK, &earlier, std::ptr::null_mut());
        result
    }
}

/// From Linux 6.12 a thread with a short time slice takes the core as soon as it wakes, even from a program that is
/// spinning on memory for the very WRITE that it is about to deliver. Older kernels ignore the request.
fn ask_for_short_slices() {
    const KEEP_POLICY: u64 = 0x08;
    // SAFETY: zeros are valid attributes, and each call knows their size.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        libc::syscall(libc::SYS_sched_getattr, 0, &mut attributes, size_of::<libc::sched_attr>(), 0);
        (attributes.sched_flags, attributes.sched_runtime) = (KEEP_POLICY, 100_000);
        libc::syscall(libc::SYS_sched_setattr, 0, &attributes, 0);
    }
}

struct Worker {
    device: &'static Device,
    poller: Arc<Poller>,
    client: Arc<Client>,
    /// The program's activity count at the last review.
    activity: u64,
    next_review: Time,
    /// Whether the program was polling then.
    is_busy: bool,
    last_work: Time,
    /// When to look at the interfaces, which have changed.
    survey_due: Option<Time>,
}

/// The device has been closed.
struct Detached;

impl Worker {
    fn run(mut self) {
        ask_for_short_slices();
        let mut ready = Vec::new();
        let mut timeout = Some(Duration::ZERO);
        // Waiting fails only if the program closed our descriptor.
        while self.poller.wait(timeout, &mut ready).is_ok() {
            match self.handle(&ready).and_then(|()| self.work()) {
                Ok(next) => timeout = next.into_iter().chain(self.survey_due.and(Some(SURVEY_RETRY))).min(),
                Err(Detached) => return,
            }
        }
    }

    fn locked<T>(&self, body: impl FnOnce(&mut Attachment, &mut Core) -> T) -> Result<T, Detached> {
        let mut state = self.device.lock();
        let (core, attachment) = state.parts();
        let attachment = attachment.filter(|attachment| Arc::ptr_eq(&attachment.poller, &self.poller));
        Ok(body(attachment.ok_or(Detached)?, core))
    }

    fn handle(&mut self, ready: &[Source]) -> Result<(), Detached> {
        for &source in ready {
            match source {
                Source::Socket => {}
                Source::Kick => self.locked(|_, _| ())?,
                Source::Inbound(serial) => self.locked(|attachment, _| attachment.inbox.hear_bell(serial))?,
                Source::Outbound(index) => {
                    self.locked(|attachment, _| attachment.outlets.neighbours.hear_bell(index))?
                }
                Source::Interfaces => {
                    self.locked(|attachment, _| attachment.watcher.drain())?;
                    self.survey_due = Some(Time(0));
                }
                Source::Notices => {
                    for notice in std::iter::from_fn(|| self.client.next_notice()).take(NOTICES_AT_ONCE) {
                        self.take_notice(notice)?;
                    }
                }
            }
        }
        if self.survey_due.is_some_and(|due| clock::now() >= due) { self.survey() } else { Ok(()) }
    }

    fn survey(&mut self) -> Result<(), Detached> {
        match PortView::survey(self.device.settings().profile.interface()) {
            // A shortage, of descriptors say, tells nothing of the link.
            Err(error @ softverbs_host::Error::System { .. }) => {
                self.device.explain(error);
                self.survey_due = Some(clock::now() + SURVEY_RETRY);
                Ok(())
            }
            survey => {
                self.survey_due = None;
                self.locked(|attachment, core| attachment.adopt_survey(core, survey.ok()))
            }
        }
    }

    fn take_notice(&self, notice: Notice) -> Result<(), Detached> {
        match notice {
            Notice::Ring { from, ring, bell } => self.locked(|attachment, core| {
                attachment.outlets.neighbours.reconsider(from);
                attachment.add_ring(core, ring, bell);
            })?,
            Notice::Question { ticket, question } => {
                let answer = self.locked(|attachment, core| inspect::answer(attachment, core, &question))?;
                self.client.answer(ticket, &answer);
            }
            Notice::Trouble(error) => self.device.explain(error),
            Notice::GroupChanged(group) => {
                self.locked(|attachment, _| drop(attachment.outlets.members.remove(&group)))?
            }
            other => {
                if matches!(other, Notice::Rejoined) {
                    self.locked(|attachment, _| attachment.outlets.members.clear())?;
                }
                self.device.pass_on(other);
            }
        }
        Ok(())
    }

    /// Does what the program is not doing, and returns how long to sleep.
    fn work(&mut self) -> Result<Option<Duration>, Detached> {
        let pulse = &self.device.pulse;
        let start = clock::now();
        if start >= self.next_review {
            let activity = pulse.activity.load(Relaxed);
            self.is_busy = activity - std::mem::replace(&mut self.activity, activity) >= BUSY_FROM;
            self.next_review = start + TICK / 2;
        }
        if pulse.is_leased.load(Relaxed) {
            // One long pump counts for nothing until it ends.
            if self.is_busy || self.device.try_lock().is_none() {
                return Ok(Some(TICK));
            }
            self.locked(|_, core| take_over(core, self.device, start))?;
        }

        let mut shift = Shift::begin(start, self.last_work);
        loop {
            match self.locked(|attachment, core| shift.round(attachment, core, pulse))? {
                Next::Sleep(timeout) => {
                    self.last_work = shift.last_work;
                    return Ok(timeout);
                }
                Next::Yield => self.device.yield_core(),
                Next::Round if pulse.is_contended() => self.device.yield_core(),
                Next::Round => {}
            }
        }
    }
}

/// Ends the lease of a program that has stopped polling.
fn take_over(core: &mut Core, device: &Device, now: Time) {
    device.pulse.is_leased.store(false, Relaxed);
    device.pulse.empty_polls.store(0, Relaxed);
    if core.habits.batch.0 != 0 {
        core.habits.polls_after_burst.fail(now);
    }
    if std::mem::take(&mut core.habits.waits_in_our_read) {
        core.habits.event_comes_soon.fail(now);
    }
    if !core.schedule.held_acks.is_empty() {
        core.habits.answers_again.fail(now);
    }
}
