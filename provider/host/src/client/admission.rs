//! Becoming a member: finding the service, or starting one, until one admits us.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::{Duration, Instant};

use super::launch::Candidate;
use crate::channel::{self, Fds, Message};
use crate::protocol::{self, PATIENCE, Reply, Request, Seat};
use crate::{Advised, Error, Profile, sys};

/// Candidates withdraw in silence when they meet. This many in a row means that the command is not softverbs.
const MAX_CANDIDATES: u32 = 20;
const FIRST_PAUSE: Duration = Duration::from_micros(500);
const LONGEST_PAUSE: Duration = Duration::from_millis(20);

pub(super) struct Admission {
    pub seat: Seat,
    pub requests: OwnedFd,
    /// As listed at [`Reply::Joined`].
    pub fds: Fds,
}

/// `fds` are as listed at [`Request::Join`].
pub(super) fn seek(
    executable: Option<&Path>,
    profile: &Profile,
    former: Option<Seat>,
    fds: &[BorrowedFd],
) -> Result<Admission, Error> {
    let request = Request::Join { profile: profile.clone(), former };
    let deadline = Instant::now() + PATIENCE;
    let mut starter = Starter { executable, candidate: None, started: 0 };
    let mut pause = FIRST_PAUSE;
    while Instant::now() < deadline {
        match apply(&request, fds, deadline) {
            Ok(Some(admission)) => return Ok(admission),
            Ok(None) => starter.advance(pause)?,
            // That service was leaving, or withdrew from the election.
            Err(Error::Disconnected) => sys::pause(pause),
            Err(error) => return Err(error),
        }
        pause = LONGEST_PAUSE.min(pause * 3 / 2);
    }
    Err(Error::Unresponsive)
}

fn apply(request: &Request, fds: &[BorrowedFd], deadline: Instant) -> Result<Option<Admission>, Error> {
    let Some(requests) = protocol::connect(deadline)? else { return Ok(None) };
    channel::send(requests.as_fd(), request, fds, deadline)?;
    match channel::receive(requests.as_fd(), deadline)? {
        Message { body: Reply::Joined(seat), fds } => Ok(Some(Admission { seat, requests, fds })),
        Message { body: Reply::Refused(refusal), .. } => Err(refusal.into()),
        _ => Err(Error::Malformed),
    }
}

/// Keeps one candidate standing.
struct Starter<'a> {
    executable: Option<&'a Path>,
    candidate: Option<Candidate>,
    started: u32,
}

impl Starter<'_> {
    /// Starts a candidate if there is none, and gives it `pause` to get elected.
    fn advance(&mut self, pause: Duration) -> Result<(), Error> {
        let executable = self.executable.ok_or(Error::NoExecutable)?;
        let failed = |reason| Error::Launch { executable: executable.into(), reason };
        let candidate = match self.candidate.take() {
            Some(candidate) => candidate,
            None if self.started == MAX_CANDIDATES => return Err(failed("it exits at once".into())),
            None => {
                self.started += 1;
                Candidate::start(executable).map_err(|errno| failed(Advised(errno).to_string()))?
            }
        };
        match candidate.last_words(Instant::now() + pause) {
            None => self.candidate = Some(candidate),
            Some(words) if words.is_empty() => {}
            Some(words) => return Err(failed(words)),
        }
        Ok(())
    }
}
