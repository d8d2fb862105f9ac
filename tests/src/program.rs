//! Starting a program, waiting for it, and reading its results.

use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, kill_process_group, waitid};

use crate::counters::{self, Counters};
use crate::host::Host;
use crate::namespace::{Privilege, confine};
use crate::scratch::Transcript;

/// Long enough for a loaded machine: it only ends a program that hangs.
const TIMEOUT: Duration = Duration::from_secs(120);
const POLL_INTERVAL: Duration = Duration::from_millis(5);
const SYSTEM_PATH: &str = "/usr/sbin:/usr/bin:/sbin:/bin";
const LOG: &str = "counters=info,listen=info";
/// What the `listen` log target says once `rdma_listen` has succeeded.
const LISTENING: &str = "listening on";

/// A command that has not started. Its environment holds only `PATH`, `HOME`, `TMPDIR` and, under `softverbs run`,
/// `SOFTVERBS_LOG`.
#[must_use]
#[derive(Clone)]
pub struct Program {
    host: Host,
    privilege: Privilege,
    words: Vec<OsString>,
    /// Present if it runs under `softverbs run`.
    options: Option<Vec<String>>,
    environment: Vec<(OsString, OsString)>,
    timeout: Duration,
    title: Option<String>,
}

impl Program {
    pub(crate) fn new(host: Host, privilege: Privilege) -> Self {
        Self {
            host,
            privilege,
            words: Vec::new(),
            options: None,
            environment: Vec::new(),
            timeout: TIMEOUT,
            title: None,
        }
    }

    pub(crate) fn under_softverbs(self, options: Vec<String>) -> Self {
        Self { options: Some(options), ..self }.env("SOFTVERBS_LOG", LOG)
    }

    pub fn arg(self, argument: impl AsRef<OsStr>) -> Self {
        self.args([argument])
    }

    pub fn args(mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.words.extend(arguments.into_iter().map(|argument| argument.as_ref().to_owned()));
        self
    }

    /// Adds options of `softverbs run`, such as `--caps clamp`.
    pub fn options(mut self, options: &str) -> Self {
        let all = self.options.as_mut().expect("only `Host::run` takes options");
        all.extend(options.split_whitespace().map(String::from));
        self
    }

    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.environment.push((name.into(), value.into()));
        self
    }

    /// Has the device log `filter` as well as what the harness needs.
    pub fn log(self, filter: &str) -> Self {
        self.env("SOFTVERBS_LOG", format!("{LOG},{filter}"))
    }

    /// How long it may live.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// What reports call it, in place of its command line.
    pub fn titled(self, title: String) -> Self {
        Self { title: Some(title), ..self }
    }

    /// Starts it. It is killed when the result is dropped or the calling thread ends.
    #[track_caller]
    pub fn spawn(self) -> Running {
        let mut words = Vec::new();
        if let Some(options) = &self.options {
            words.extend([self.host.softverbs_path().into(), "run".into()]);
            words.extend(options.iter().map(OsString::from).chain(["--".into()]));
        }
        words.extend(self.words);
        let scratch = &self.host.scratch;
        let mut title =
            self.title.unwrap_or_else(|| format!("{}: {}", self.host.name, words.join(" ".as_ref()).display()));
        title.truncate(title.floor_char_boundary(160));
        let transcript = scratch.new_transcript(title);

        let mut command = Command::new(&words[0]);
        let mut folder = PathBuf::from(".");
        if self.privilege != Privilege::Caller {
            folder = if self.privilege == Privilege::Stranger { scratch.strangers_home() } else { scratch.home() };
            command.env_clear().env("PATH", format!("{}:{SYSTEM_PATH}", scratch.bin().display()));
            command.env("HOME", &folder).env("TMPDIR", &folder);
        }
        command.args(&words[1..]).envs(self.environment);
        command.stdin(Stdio::piped()).stdout(transcript.stdout.create()).stderr(transcript.stderr.create());
        confine(command.process_group(0), self.host.namespace.as_deref(), self.privilege, &folder);
        match command.spawn() {
            Ok(child) => {
                Running { child, transcript, deadline: Instant::now() + self.timeout, reaped: false, _host: self.host }
            }
            Err(error) => panic!("{}: {error}; tests/install-packages installs what the tests run", transcript.title),
        }
    }

    /// Runs it to its end, whatever its status.
    #[track_caller]
    pub fn finish(self) -> Finished {
        self.spawn().finish()
    }

    /// Runs it to its end, which must be a success.
    #[track_caller]
    pub fn succeed(self) -> Finished {
        self.spawn().succeed()
    }
}

/// A program that has started. Dropping it kills its process group.
pub struct Running {
    child: Child,
    transcript: Transcript,
    deadline: Instant,
    reaped: bool,
    _host: Host,
}

impl Running {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).expect("an unreaped child can be signalled");
    }

    /// Stops it, and waits until all its threads have stopped, which the signal alone does not.
    #[track_caller]
    pub fn stop(&mut self) {
        self.signal(Signal::STOP);
        self.await_until("it to stop", |running| running.is_in_state(WaitIdOptions::STOPPED));
    }

    /// Writes to its standard input, which stays open until [`finish`](Self::finish).
    #[track_caller]
    pub fn write(&mut self, text: &str) {
        let input = self.child.stdin.as_mut().expect("the input is open");
        input.write_all(text.as_bytes()).expect("the program reads its input");
    }

    /// Its standard output so far, and then its standard error.
    pub fn output(&self) -> String {
        self.transcript.stdout.read() + &self.transcript.stderr.read()
    }

    /// Leaves it unreaped, so that its process group's id cannot be reused before we drop it.
    pub fn has_ended(&self) -> bool {
        self.is_in_state(WaitIdOptions::EXITED)
    }

    fn is_in_state(&self, state: WaitIdOptions) -> bool {
        let options = state | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        waitid(WaitId::Pid(Pid::from_child(&self.child)), options).expect("it is our child").is_some()
    }

    /// Waits for `condition`, and fails if the program ends or runs out of time first.
    #[track_caller]
    pub fn await_until(&mut self, what: &str, mut condition: impl FnMut(&Self) -> bool) {
        loop {
            let ended = self.has_ended();
            if condition(self) {
                return;
            }
            assert!(!ended, "`{}` ended while we waited for {what}", self.transcript.title);
            assert!(Instant::now() < self.deadline, "timed out waiting for {what} of `{}`", self.transcript.title);
            thread::sleep(POLL_INTERVAL);
        }
    }

    /// Waits for `text` on either stream. A C program holds back its standard output unless run by `stdbuf -oL`.
    #[track_caller]
    pub fn await_output(&mut self, text: &str) {
        self.await_until(&format!("the output {text:?}"), |running| running.output().contains(text));
    }

    /// Waits until it has called `rdma_listen`.
    #[track_caller]
    pub fn await_cm_listener(&mut self) {
        self.await_output(LISTENING);
    }

    /// Waits until something on its host listens on a TCP port.
    #[track_caller]
    pub fn await_tcp_port(&mut self, port: u16) {
        const LISTEN: &str = "0A";
        let suffix = format!(":{port:04X}");
        let listens = |socket: &str| {
            let fields: Vec<_> = socket.split_whitespace().collect();
            matches!(fields[..], [_, local, _, LISTEN, ..] if local.ends_with(&suffix))
        };
        self.await_until(&format!("TCP port {port}"), |running| {
            let sockets = |table| fs::read_to_string(format!("/proc/{}/net/{table}", running.pid()));
            ["tcp", "tcp6"].into_iter().flat_map(sockets).any(|table| table.lines().any(listens))
        });
    }

    /// Closes its input and waits for its end, whatever its status.
    #[track_caller]
    pub fn finish(mut self) -> Finished {
        drop(self.child.stdin.take());
        self.await_until("the end", Self::has_ended);
        let status = self.reap();
        let Transcript { title, stdout, stderr } = &self.transcript;
        Finished { title: title.clone(), status, stdout: stdout.read(), stderr: stderr.read() }
    }

    /// Closes its input and waits for its end, which must be a success.
    #[track_caller]
    pub fn succeed(self) -> Finished {
        let finished = self.finish();
        let succeeded = finished.status.success() || is_rpings_race_at_exit(&finished.stderr);
        assert!(succeeded, "`{}` failed: {}", finished.title, finished.status);
        finished
    }

    fn reap(&mut self) -> ExitStatus {
        // This fails if nothing in the group is left to kill.
        let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        self.reaped = true;
        self.child.wait().expect("it is our child")
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if !self.reaped {
            self.reap();
        }
    }
}

/// Before rdma-core 59, rping frees its event channel without stopping the thread that reads it. On any device, that
/// thread can then fail a run that has finished.
pub fn is_rpings_race_at_exit(output: &str) -> bool {
    output
        .split_once(" DISCONNECT EVENT...")
        .is_some_and(|(_, rest)| rest.contains("rdma_get_cm_event: Bad file descriptor"))
}

/// A program that has ended.
#[derive(Debug)]
pub struct Finished {
    pub title: String,
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    /// The device's counters, which it prints when it closes or the process exits.
    #[track_caller]
    pub fn counters(&self) -> Counters {
        let Some(counters) = Counters::parse(&self.stderr) else { panic!("`{}` printed no counters", self.title) };
        counters
    }

    /// What softverbs said, apart from what the harness asked it to log.
    pub fn explanations(&self) -> Vec<&str> {
        let asked_for = |line: &str| line.contains(counters::PREFIX) || line.contains(LISTENING);
        self.stderr.lines().filter(|line| line.starts_with("softverbs:") && !asked_for(line)).collect()
    }
}
