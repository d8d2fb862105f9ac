//! What can go wrong, in words that say what to change.

use std::fmt;
use std::path::PathBuf;

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action}: {}", Advised(*.errno))]
    System { action: &'static str, errno: Errno },
    #[error("--netdev {name}: no such network interface; this host has {}", .known.join(", "))]
    NoSuchInterface { name: String, known: Vec<String> },
    #[error("--netdev {0}: the interface has no IP address; bring it up and give it one")]
    NoAddress(String),
    #[error("cannot find the softverbs command, which runs the host service; put it on PATH or set SOFTVERBS_EXE")]
    NoExecutable,
    #[error("cannot start the host service, `{} host`: {reason}", .executable.display())]
    Launch { executable: PathBuf, reason: String },
    #[error(
        "programs started with another version of softverbs are running (its host protocol is {theirs}, this one's is \
         {ours}); use that version, or end them and try again in two seconds"
    )]
    Incompatible { ours: u32, theirs: u32 },
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("the connection to the host service was lost")]
    Disconnected,
    #[error("the host service has ended, and no new connections can be made until another is joined: {0}")]
    NotRejoined(Box<Error>),
    #[error("a peer on this host cannot reach this process for now: {0}")]
    NoticeLost(Box<Error>),
    #[error("the host service (`softverbs host`) does not answer; if it is stopped, continue or kill it")]
    Unresponsive,
    #[error("a message to or from the host service is malformed or too large")]
    Malformed,
    #[error("this device was opened before fork and belongs to the parent; open it again in the child")]
    Abandoned,
}

/// Why the service turned a request down.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum Refusal {
    #[error("--fabric is private to this host, so it cannot be combined with --netdev or --link udp")]
    FabricOnNetwork,
    #[error(
        "UDP port 4791, which --netdev and --link udp need, is held by the kernel's rxe, another user or another \
         program (see `ss -ulpn sport = 4791`); free it, or drop those options to stay on this host"
    )]
    PortTaken,
    #[error("too many processes have the device open; the limit is {}", crate::Block::COUNT - 2)]
    NoFreeBlock,
    #[error("the host service was restarted and has given this process's QP numbers to another; restart the program")]
    Superseded,
    #[error("the peer process has stopped reading its messages from the host service")]
    Backlogged,
    #[error(
        "the host service has run out of file descriptors: it has the hard limit of the program that started it; end \
         some programs, or all of them and start again with a higher `ulimit -Hn`"
    )]
    OutOfDescriptors,
    #[error("the host service cannot {action}: {}", Errno::from_raw_os_error(*.errno))]
    System { action: String, errno: i32 },
}

/// Shows an `errno` of this process with what to do about it, where that is always the same.
pub struct Advised(pub Errno);

impl fmt::Display for Advised {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let advice = if matches!(self.0, Errno::MFILE | Errno::TOOMANYREFS) { "; raise `ulimit -n`" } else { "" };
        write!(formatter, "{}{advice}", self.0)
    }
}

impl Error {
    /// The nearest `errno`, for callers that can report nothing else.
    pub fn errno(&self) -> Errno {
        match self {
            Self::System { errno, .. } => *errno,
            Self::NotRejoined(cause) | Self::NoticeLost(cause) => cause.errno(),
            Self::NoSuchInterface { .. } => Errno::NODEV,
            Self::NoAddress(_) => Errno::ADDRNOTAVAIL,
            Self::NoExecutable => Errno::NOENT,
            Self::Incompatible { .. } | Self::Malformed => Errno::PROTO,
            Self::Unresponsive => Errno::TIMEDOUT,
            Self::Launch { .. } | Self::Disconnected | Self::Abandoned | Self::Refused(Refusal::Superseded) => {
                Errno::IO
            }
            Self::Refused(Refusal::FabricOnNetwork) => Errno::INVAL,
            Self::Refused(Refusal::PortTaken) => Errno::ADDRINUSE,
            Self::Refused(Refusal::NoFreeBlock) => Errno::USERS,
            Self::Refused(Refusal::OutOfDescriptors) => Errno::NFILE,
            Self::Refused(Refusal::Backlogged) => Errno::NOBUFS,
            Self::Refused(Refusal::System { errno, .. }) => Errno::from_raw_os_error(*errno),
        }
    }

    /// For `map_err`: `action` completes "cannot ...".
    pub(crate) fn system(action: &'static str) -> impl Fn(Errno) -> Self + Copy {
        move |errno| Self::System { action, errno }
    }
}

impl Refusal {
    /// For `map_err`: `action` completes "cannot ...".
    pub(crate) fn system(action: &'static str) -> impl Fn(Errno) -> Self + Copy {
        move |errno| match errno {
            Errno::MFILE => Self::OutOfDescriptors,
            errno => Self::System { action: action.into(), errno: errno.raw_os_error() },
        }
    }
}
