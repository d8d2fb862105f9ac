//! A refused call: the `errno` for the program, and the reason for its author.

use rustix::io::Errno;
use softverbs_transport::qp::Refusal;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{}", .0.1)]
pub struct Error(Box<(Errno, String)>);

impl Error {
    #[cold]
    pub fn new(errno: Errno, reason: impl ToString) -> Error {
        Error(Box::new((errno, reason.to_string())))
    }

    pub fn invalid(reason: impl ToString) -> Error {
        Error::new(Errno::INVAL, reason)
    }

    pub fn unsupported(what: impl std::fmt::Display) -> Error {
        Error::new(Errno::OPNOTSUPP, format_args!("{what} is not supported"))
    }

    /// For `map_err`: `action` completes "cannot ...".
    pub fn system(action: &'static str) -> impl Fn(Errno) -> Error + Copy {
        move |errno| Error::new(errno, format_args!("cannot {action}: {}", softverbs_host::Advised(errno)))
    }

    pub fn errno(&self) -> Errno {
        self.0.0
    }
}

impl From<Refusal> for Error {
    #[cold]
    fn from(refusal: Refusal) -> Error {
        let errno = match refusal {
            Refusal::SendQueueFull { .. } | Refusal::ReceiveQueueFull { .. } => Errno::NOMEM,
            Refusal::InlineUnreadable => Errno::FAULT,
            _ => Errno::INVAL,
        };
        Error::new(errno, refusal)
    }
}

impl From<softverbs_host::Error> for Error {
    fn from(error: softverbs_host::Error) -> Error {
        Error::new(error.errno(), error)
    }
}
