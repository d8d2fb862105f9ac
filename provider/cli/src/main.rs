//! The `softverbs` command.

mod bundle;
mod cache;
mod decode;
mod doctor;
mod environment;
mod inject;
mod install;
mod manual;
mod options;
mod output;
mod program;
mod run;
mod selection;
mod stat;

use std::io;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

/// A RoCEv2 device in userspace: run RDMA programs with no hardware, kernel module or root
#[derive(Parser)]
#[command(name = "softverbs", version, args_override_self = true)]
#[command(override_usage = "softverbs run [OPTIONS] -- <PROGRAM>...\n       softverbs <COMMAND>")]
enum Command {
    /// Run a program with the device softverbs0
    Run(run::Args),
    /// Print the environment that `run` would set, for `eval` or a CI job
    Env(environment::Args),
    /// Register the device with the system's libibverbs, for use without LD_PRELOAD (needs root)
    Install,
    /// Undo `install` (needs root)
    Uninstall,
    /// Check this machine, send a message through the device, and say what to fix
    Doctor(doctor::Args),
    /// Show running processes with their QPs, states, rates and counters
    Stat(stat::Args),
    /// Make the device fail in running processes: port down or up, QP error, CQ overrun, device fatal
    Inject(inject::Args),
    /// Print each RoCEv2 packet of a capture with its ICRC verdict; fail if one is bad
    Decode(decode::Args),
    /// Print a shell's completion script
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    /// Print the man page
    Man,
    /// Serve the processes of this user and network namespace; they start it themselves
    #[command(hide = true)]
    Host,
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Run(args) => run::run(args),
        Command::Env(args) => environment::print(args),
        Command::Install => install::install(),
        Command::Uninstall => install::uninstall(),
        Command::Doctor(args) => doctor::run(args),
        Command::Stat(args) => stat::run(args),
        Command::Inject(args) => inject::run(args),
        Command::Decode(args) => decode::run(args),
        Command::Completions { shell } => manual::print_completions(Command::command(), shell),
        Command::Man => manual::print_man_page(Command::command()),
        Command::Host => softverbs_host::service::run().map_err(Into::into),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            output::complain(format_args!("{error:#}"));
            error.downcast_ref().map_or(ExitCode::FAILURE, run::NotStarted::exit_code)
        }
    }
}

/// A reader such as `head` has seen enough.
fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}
