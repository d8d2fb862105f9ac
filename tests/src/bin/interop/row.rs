//! One line of the table: a pair of programs, run once with each side as the initiator.

use std::net::{IpAddr, SocketAddr, UdpSocket};

use softverbs_tests::{CProgram, DEVICE, Finished, Host, Running, driver, is_rpings_race_at_exit, workload};

use crate::Bench;
use crate::remote::{Job, quote};

/// The local side's packets, in its home folder.
pub const CAPTURE: &str = "capture.pcap";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Local,
    Remote,
}

/// The addresses of one IP family at both ends, with their GID indexes.
#[derive(Clone, Copy)]
pub struct Path {
    local: (IpAddr, u32),
    remote: (IpAddr, u32),
}

impl Path {
    pub fn to(remote: IpAddr, bench: &Bench) -> Self {
        // Connecting a UDP socket picks the source address and sends nothing.
        let any = if remote.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" };
        let route = UdpSocket::bind(any).and_then(|socket| {
            socket.connect(SocketAddr::new(remote, 1))?;
            socket.local_addr()
        });
        let local = route.unwrap_or_else(|error| panic!("cannot reach {remote}: {error}")).ip();

        let host = Host::outside(&bench.netdev);
        host.compile(&bench.programs[0]);
        let ours = host.run(&format!("driver gid-index {local}")).succeed().stdout;
        let theirs =
            bench.remote.ask(&format!("driver -d {} gid-index {remote}", quote(&bench.remote.device)), "gid-index");
        let index =
            |text: &str| text.trim_start_matches("gid-index").trim().parse().expect("the driver prints a number");
        Self { local: (local, index(&ours)), remote: (remote, index(&theirs)) }
    }

    pub fn family(&self) -> &'static str {
        if self.is_ipv4() { "IPv4" } else { "IPv6" }
    }

    pub fn is_ipv4(&self) -> bool {
        self.remote.0.is_ipv4()
    }

    fn end(&self, side: Side) -> (IpAddr, u32) {
        if side == Side::Local { self.local } else { self.remote }
    }
}

/// How to tell that a target is ready for its initiator.
#[derive(Clone, Copy)]
pub enum Ready {
    TcpPort(u16),
    CmListener,
    Output(&'static str),
}

/// Two stock programs. In their command lines DEV, GID and OWN stand for that side's device, GID index and address,
/// and TARGET for the target's address.
#[derive(Clone)]
pub struct Programs {
    pub target: String,
    pub ready: Ready,
    pub initiator: String,
    /// What one of them must print, since some exit with 0 after an error.
    pub evidence: &'static str,
    /// The target serves until it is stopped.
    pub endless: bool,
    /// The initiator is to fail.
    pub refused: bool,
    /// The target tells the initiator to connect before it listens, and an emulated one is too slow to win that race.
    pub invites_early: bool,
}

impl Programs {
    pub fn new(target: &str, ready: Ready, initiator: &str, evidence: &'static str) -> Self {
        Self {
            target: target.into(),
            ready,
            initiator: initiator.into(),
            evidence,
            endless: false,
            refused: false,
            invites_early: false,
        }
    }
}

pub enum Work {
    Driver(Vec<String>),
    Stock(Programs),
}

pub struct Row {
    pub name: String,
    pub path: Path,
    pub work: Work,
    pub gso: bool,
    pub loss: Option<Loss>,
}

/// Packets that the local side loses, in both directions.
#[derive(Clone, Copy)]
pub struct Loss {
    pub percent: u32,
    /// For a row of nothing but READs of this many packets: a response must lose one that is neither first nor last.
    pub inside_reads_of: Option<u32>,
}

impl Loss {
    fn assert_happened(self, local: &Finished) {
        assert!(local.counters()["injected_faults"] > 0, "no packet was lost");
        if let Some(packets) = self.inside_reads_of {
            let responses = local.stderr.lines().filter(|line| line.contains("response=true"));
            let mut places = responses.map(|line| workload::figure(line, "place") as u32 % packets);
            assert!(places.any(|place| (1..packets - 1).contains(&place)), "no loss fell inside a READ response");
        }
    }
}

pub struct Pass {
    pub summary: String,
    pub notes: Vec<String>,
}

enum Started {
    Local(Running),
    Remote(Job),
}

/// What both programs of a run have left.
#[derive(Default)]
struct Results {
    output: String,
    local: Option<Finished>,
}

impl Results {
    fn collect(&mut self, started: Started, expected: bool) {
        let (succeeded, output) = match started {
            Started::Local(running) => {
                let finished = self.local.insert(running.finish());
                (finished.status.success(), format!("{}{}", finished.stdout, finished.stderr))
            }
            Started::Remote(job) => job.finish(),
        };
        self.output += &output;
        let succeeded = succeeded || is_rpings_race_at_exit(&output);
        assert!(succeeded == expected, "a program {}", if expected { "failed" } else { "should have failed" });
    }
}

impl Row {
    pub fn new(name: impl Into<String>, path: Path, work: Work) -> Self {
        Self { name: name.into(), path, work, gso: true, loss: None }
    }

    /// Panics if it fails.
    pub fn run(&self, bench: &Bench, host: &Host, initiator: Side) -> Pass {
        bench.programs.iter().for_each(|program| drop(host.compile(program)));
        match &self.work {
            Work::Stock(programs) => {
                self.run_programs(bench, host, initiator, programs);
                Pass { summary: "ok".into(), notes: Vec::new() }
            }
            Work::Driver(cases) => {
                // How a foreign target reports to its own program is not ours to judge.
                let leniency = if initiator == Side::Local { ",lenient=1" } else { "" };
                let words: String = cases.iter().map(|case| format!(" {case}{leniency}")).collect();
                let initiate = format!("driver -d DEV initiator TARGET{words}");
                let programs = Programs::new("driver -d DEV target", Ready::Output(driver::READY), &initiate, "");
                summarise(&self.run_programs(bench, host, initiator, &programs), cases.len())
            }
        }
    }

    /// Returns the output of both.
    fn run_programs(&self, bench: &Bench, host: &Host, initiator: Side, programs: &Programs) -> String {
        let target_side = if initiator == Side::Local { Side::Remote } else { Side::Local };
        let start = |side, command: &str, ready| {
            let (own, gid_index) = self.path.end(side);
            let command = command.replace("TARGET", &self.path.end(target_side).0.to_string());
            let command = command.replace("OWN", &own.to_string()).replace("GID", &gid_index.to_string());
            match side {
                Side::Local => self.start_local(host, &command.replace("DEV", DEVICE), ready),
                Side::Remote => start_remote(bench, host, &command.replace("DEV", &quote(&bench.remote.device)), ready),
            }
        };
        let target = start(target_side, &programs.target, Some(programs.ready));
        let mut results = Results::default();
        results.collect(start(initiator, &programs.initiator, None), !programs.refused);
        if !programs.endless {
            results.collect(target, true);
        }
        assert!(results.output.contains(programs.evidence), "nobody printed `{}`", programs.evidence);
        if let (Some(local), Some(loss)) = (&results.local, self.loss) {
            loss.assert_happened(local);
        }
        results.output
    }

    fn start_local(&self, host: &Host, command: &str, ready: Option<Ready>) -> Started {
        let mut program = host.run(command).options(&format!("--pcap {CAPTURE}"));
        if ready.is_none() && matches!(self.work, Work::Stock(Programs { invites_early: true, .. })) {
            let pause = host.compile(&CProgram::new("tests/c/late_connect.c").flag("-shared").flag("-fPIC"));
            program = program.env("LD_PRELOAD", pause);
        }
        if !self.gso {
            program = program.env("SOFTVERBS_GSO", "off");
        }
        if let Some(Loss { percent, .. }) = self.loss {
            program = program.options(&format!("--fault loss={percent}% --seed 1")).log("faults=debug");
        }
        let mut running = program.spawn();
        match ready {
            Some(Ready::TcpPort(port)) => running.await_tcp_port(port),
            Some(Ready::CmListener) => running.await_cm_listener(),
            Some(Ready::Output(text)) => running.await_output(text),
            None => {}
        }
        Started::Local(running)
    }
}

fn start_remote(bench: &Bench, host: &Host, command: &str, ready: Option<Ready>) -> Started {
    let condition = match ready {
        Some(Ready::TcpPort(port)) => Some(format!("ss -Hltn | grep -q ':{port} '")),
        Some(Ready::CmListener) => Some(r#"rdma resource show cm_id | grep -q "LISTEN.* pid $pid ""#.into()),
        Some(Ready::Output(_)) | None => None,
    };
    let mut job = bench.remote.spawn(host, command, condition.as_deref());
    if let Some(Ready::Output(text)) = ready {
        job.shell.await_output(text);
    }
    Started::Remote(job)
}

/// Both drivers report every case.
fn summarise(output: &str, cases: usize) -> Pass {
    let remarks = |verdict: &'static str| {
        output.lines().filter_map(move |line| Some(line.strip_prefix(verdict)?.split_once(": ")?.1))
    };
    let (passed, skipped) = (driver::passed(output) / 2, remarks("skip ").count() / 2);
    assert_eq!(passed + skipped, cases, "some cases went unreported");

    let skips = remarks("skip ").map(|reason| format!("skipped: {reason}"));
    let mut notes: Vec<_> = skips.chain(remarks("note ").map(|note| format!("with a remote target: {note}"))).collect();
    notes.sort();
    notes.dedup();
    let summary = if passed == 0 { "skipped".into() } else { format!("ok {passed}/{cases}") };
    Pass { summary, notes }
}
