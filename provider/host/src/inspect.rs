//! Looking at the host from outside, for the command line. Nothing here starts a service or keeps one alive.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use crate::protocol::{self, PATIENCE, Reply, Request};
pub use crate::protocol::{Counters, Process, Status};
use crate::{Block, Error, channel};

/// How long a process gets to answer a question.
const ANSWER_TIME: Duration = Duration::from_secs(1);

/// `None` if no service is running.
pub fn status() -> Result<Option<Status>, Error> {
    match consult(&Request::Status, PATIENCE)? {
        Some(Reply::Status(status)) => Ok(Some(status)),
        Some(_) => Err(Error::Malformed),
        None => Ok(None),
    }
}

/// This user's processes that have the device open, in every fabric.
pub fn processes() -> Result<Vec<Process>, Error> {
    Ok(status()?.map(|status| status.processes).unwrap_or_default())
}

/// Puts a question to the owner of `block`. `None` if there is no owner, or it does not answer within a second.
pub fn ask(block: Block, question: &[u8]) -> Result<Option<Vec<u8>>, Error> {
    ask_as(None, block, question)
}

pub(crate) fn ask_as(from: Option<Block>, to: Block, question: &[u8]) -> Result<Option<Vec<u8>>, Error> {
    match consult(&Request::Ask { from, to, question: question.to_vec() }, ANSWER_TIME) {
        Ok(Some(Reply::Answer(answer))) => Ok(answer),
        Ok(Some(_)) => Err(Error::Malformed),
        Ok(None) | Err(Error::Unresponsive) => Ok(None),
        Err(error) => Err(error),
    }
}

/// Makes one request on a connection of its own.
fn consult(request: &Request, patience: Duration) -> Result<Option<Reply>, Error> {
    let deadline = Instant::now() + patience;
    let exchange = || {
        let Some(socket) = protocol::connect(deadline)? else { return Ok(None) };
        channel::send(socket.as_fd(), request, &[], deadline)?;
        Ok(Some(channel::receive(socket.as_fd(), deadline)?.body))
    };
    match exchange() {
        // The service was just leaving.
        Err(Error::Disconnected) => Ok(None),
        result => result,
    }
}
