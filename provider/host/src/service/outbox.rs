//! Sending to a client without ever waiting for it.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use serde::Serialize;

use crate::Refusal;
use crate::channel::Frame;

/// How much a stopped client may make the service hold: some 50,000 short messages, or 1,000 rings.
const CAPACITY: usize = 16 << 20;
const MESSAGE_COST: usize = 256;
const DESCRIPTOR_COST: usize = 8 << 10;

/// A socket, and the messages that it has had no room for.
pub(super) struct Outbox {
    socket: OwnedFd,
    backlog: VecDeque<Parcel>,
    cost: usize,
    /// The last send failed for a reason whose end epoll will not report.
    stalled: bool,
}

struct Parcel {
    frame: Frame,
    fds: Vec<OwnedFd>,
}

impl Parcel {
    fn cost(&self) -> usize {
        MESSAGE_COST + self.frame.body_len() + self.fds.len() * DESCRIPTOR_COST
    }
}

impl Outbox {
    pub fn new(socket: OwnedFd) -> Self {
        Self { socket, backlog: VecDeque::new(), cost: 0, stalled: false }
    }

    pub fn send(&mut self, body: &impl Serialize, fds: Vec<OwnedFd>) -> Result<(), Refusal> {
        if self.cost >= CAPACITY {
            return Err(Refusal::Backlogged);
        }
        let frame = Frame::new(body).map_err(|error| Refusal::system("encode a message")(error.errno()))?;
        let parcel = Parcel { frame, fds };
        self.cost += parcel.cost();
        self.backlog.push_back(parcel);
        self.flush();
        Ok(())
    }

    pub fn flush(&mut self) {
        self.stalled = false;
        while let Some(parcel) = self.backlog.front() {
            let fds: Vec<_> = parcel.fds.iter().map(AsFd::as_fd).collect();
            match parcel.frame.try_send(self.socket.as_fd(), &fds) {
                Err(errno @ (Errno::AGAIN | Errno::TOOMANYREFS | Errno::NOBUFS | Errno::NOMEM)) => {
                    self.stalled = errno != Errno::AGAIN;
                    return;
                }
                // Any other error means that the client has gone, which reading its requests will show.
                Ok(()) | Err(_) => self.cost -= parcel.cost(),
            }
            self.backlog.pop_front();
        }
    }

    pub fn is_stalled(&self) -> bool {
        self.stalled
    }

    pub fn is_empty(&self) -> bool {
        self.backlog.is_empty()
    }
}

impl AsFd for Outbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
