//! One item of `--fail`.

use rustix::io::Errno;

use super::{choose, number};
use crate::Verb;

const ERRNOS: [(&str, Errno); 18] = [
    ("EACCES", Errno::ACCESS),
    ("EAGAIN", Errno::AGAIN),
    ("EBUSY", Errno::BUSY),
    ("EFAULT", Errno::FAULT),
    ("EHOSTUNREACH", Errno::HOSTUNREACH),
    ("EINTR", Errno::INTR),
    ("EINVAL", Errno::INVAL),
    ("EIO", Errno::IO),
    ("EMFILE", Errno::MFILE),
    ("ENETUNREACH", Errno::NETUNREACH),
    ("ENODEV", Errno::NODEV),
    ("ENOENT", Errno::NOENT),
    ("ENOMEM", Errno::NOMEM),
    ("ENOSPC", Errno::NOSPC),
    ("ENOSYS", Errno::NOSYS),
    ("EOPNOTSUPP", Errno::OPNOTSUPP),
    ("EPERM", Errno::PERM),
    ("ETIMEDOUT", Errno::TIMEDOUT),
];

/// Call number `call` of `verb`, counting from 1 in each process, fails with `errno` and has no effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FailRule {
    pub verb: Verb,
    pub call: u64,
    pub errno: Errno,
}

impl FailRule {
    pub(super) fn parse(item: &str) -> Result<FailRule, String> {
        const FORM: &str = "expected VERB@N=ERRNO, such as reg_mr@3=ENOMEM";
        let (verb, rest) = item.split_once('@').ok_or(FORM)?;
        let (call, errno) = rest.split_once('=').ok_or(FORM)?;
        let verb = verb.trim().to_ascii_lowercase();
        let verbs: Vec<_> = Verb::ALL.iter().map(|&verb| (verb.name(), verb)).collect();
        Ok(FailRule {
            verb: choose(verb.trim_start_matches("ibv_").trim_end_matches("_ex"), &verbs)?,
            call: number(call).filter(|&call| call > 0).ok_or("calls are counted from 1")?,
            errno: match number(errno) {
                Some(code @ 1..4096) => Errno::from_raw_os_error(code as i32),
                _ => choose(errno, &ERRNOS).map_err(|problem| problem + ", or a number")?,
            },
        })
    }
}
