//! `softverbs run`: becomes the program, so its pid, signals and exit status are its own.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{io, ptr};

use anyhow::Result;
use clap::ValueHint;

use crate::options::Options;
use crate::output::complain;
use crate::{environment, program};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: Options,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM", value_hint = ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot run {program:?}: {cause}{}", self.hint())]
pub struct NotStarted {
    program: OsString,
    cause: io::Error,
}

impl NotStarted {
    /// As shells and `env` report it.
    pub fn exit_code(&self) -> ExitCode {
        ExitCode::from(if self.is_missing() { 127 } else { 126 })
    }

    fn is_missing(&self) -> bool {
        self.cause.kind() == io::ErrorKind::NotFound
    }

    /// For a word that was probably not meant as a program's name.
    fn hint(&self) -> &'static str {
        match self.program.as_encoded_bytes() {
            _ if !self.is_missing() => "",
            name if name.contains(&b' ') => "; give the program and its arguments as separate words, or use `sh -c`",
            name if name.contains(&b'=') => {
                "; join an option's values with commas and no spaces, and set variables before `softverbs`"
            }
            _ => "",
        }
    }
}

pub fn run(args: Args) -> Result<()> {
    let variables = environment::for_exec(args.options)?;
    let (program, arguments) = args.command.split_first().expect("clap requires a program");
    // It may be a launcher, whose children do get the device, so it still runs.
    if let Some(obstacle) = program::obstacle(program) {
        complain(format_args!("{} cannot see the device: {obstacle}", program.display()));
    }
    let mut command = Command::new(program);
    command.args(arguments).envs(variables);
    // SAFETY: `signal` is async-signal-safe, and the disposition is one that survived an exec, so it is no function.
    unsafe {
        command.pre_exec(|| {
            libc::signal(libc::SIGPIPE, INHERITED_SIGPIPE.load(Ordering::Relaxed));
            Ok(())
        })
    };
    Err(NotStarted { cause: command.exec(), program: program.clone() }.into())
}

/// Rust ignores SIGPIPE before `main` and resets it before `exec`, losing what our parent chose for the program.
static INHERITED_SIGPIPE: AtomicUsize = AtomicUsize::new(libc::SIG_DFL);

#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = {
    extern "C" fn note_sigpipe() {
        // SAFETY: a zeroed `sigaction` is valid, and the call only fills it in.
        let action = unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(libc::SIGPIPE, ptr::null(), &mut action);
            action
        };
        INHERITED_SIGPIPE.store(action.sa_sigaction, Ordering::Relaxed);
    }
    note_sigpipe
};
