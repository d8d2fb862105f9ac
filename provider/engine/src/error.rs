//! A refused call: the `errno` for the program, and the reason for its author.

use rustix::io::Errno;
use softverbs_transport::qp::Refusal;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{}", .0.reason)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug)]
struct Details {
    errno: Errno,
    reason: String,
    is_harmless: bool,
}

impl Error {
    #[cold]
    pub fn new(errno: Errno, reason: impl ToString) -> Error {
        Error(Box::new(Details { errno, reason: reason.to_string(), is_harmless: false }))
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

    /// For a failure that a correct program cannot avoid and that costs it nothing, so that there is nothing to explain.
    pub fn harmless(mut self) -> Error {
        self.0.is_harmless = true;
        self
    }

    pub fn is_harmless(&self) -> bool {
        self.0.is_harmless
    }

    pub fn errno(&self) -> Errno {
        self.0.errno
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
