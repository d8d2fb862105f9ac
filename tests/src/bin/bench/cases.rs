//! What is measured, and against what.

use clap::ValueEnum;

use crate::site::{Condition, Place, Stack};
use crate::tool::{Metric, Tool};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
const BOTH_LINKS: [Place; 2] = [Place::OneHost, Place::Veth];

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Suite {
    /// Against kernel rxe, both inside one guest
    Rxe,
    /// Against UCX over TCP and shared memory
    Ucx,
    /// Every size, QP type and interface, and the budgets
    Width,
}

impl Suite {
    pub fn name(self) -> &'static str {
        match self {
            Self::Rxe => "rxe",
            Self::Ucx => "ucx",
            Self::Width => "width",
        }
    }

    /// The length of a run with which the suite takes about three minutes at most.
    pub fn seconds(self) -> f64 {
        match self {
            Self::Rxe => 0.4,
            Self::Ucx => 0.5,
            Self::Width => 0.15,
        }
    }

    pub fn cases(self) -> Vec<Case> {
        match self {
            Self::Rxe => against_rxe(),
            Self::Ucx => against_ucx(),
            Self::Width => {
                let jobs = [sizes(), queues(), interfaces(), crowds()].concat();
                let on_both = |(name, job): (String, Job)| BOTH_LINKS.map(|place| Case::new(&name, place, job.clone()));
                jobs.into_iter().flat_map(on_both).chain(hardships()).chain(budgets()).collect()
            }
        }
    }
}

/// One figure's source.
#[derive(Clone)]
pub struct Job {
    pub stack: Stack,
    pub condition: Condition,
    pub tool: Tool,
    pub metric: Metric,
}

impl Job {
    fn new(tool: Tool, metric: Metric) -> Self {
        Self { stack: Stack::Softverbs, condition: Condition::Ordinary, tool, metric }
    }

    fn on(self, stack: Stack) -> Self {
        Self { stack, ..self }
    }

    fn under(self, condition: Condition) -> Self {
        Self { condition, ..self }
    }
}

#[derive(Clone, Copy)]
pub enum Target {
    /// At least this many times as good as the rival.
    Ratio(f64),
    Below(f64),
    Zero,
}

pub struct Case {
    pub name: String,
    pub place: Place,
    pub ours: Job,
    pub rival: Option<(&'static str, Job)>,
    pub target: Option<Target>,
}

impl Case {
    fn new(name: &str, place: Place, ours: Job) -> Self {
        Self { name: name.into(), place, ours, rival: None, target: None }
    }

    fn against(self, name: &'static str, rival: Job, ratio: Option<f64>) -> Self {
        Self { rival: Some((name, rival)), target: ratio.map(Target::Ratio), ..self }
    }

    fn within(self, target: Target) -> Self {
        Self { target: Some(target), ..self }
    }

    /// Whether it is a figure and nothing more.
    pub fn is_plain(&self) -> bool {
        self.rival.is_none() && self.target.is_none()
    }
}

fn bytes(size: u64) -> String {
    let (unit, name) = [(GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")].into_iter().find(|unit| size >= unit.0).unzip();
    format!("{} {}", size / unit.unwrap_or(1), name.unwrap_or("B"))
}

/// Small messages are counted, and large ones weighed.
fn throughput(size: u64) -> Metric {
    if size < KIB { Metric::Rate } else { Metric::Bandwidth(size) }
}

/// `command` is a program of perftest, with any options.
fn perftest(command: &str, size: u64) -> (String, Job) {
    let metric = if command.contains("_lat") { Metric::Latency } else { throughput(size) };
    (format!("`{command}`, {}", bytes(size)), Job::new(Tool::Perftest { command: command.into(), size }, metric))
}

fn workload(words: &str, size: u64, pairs: u16) -> Job {
    let metric = if words.starts_with("stream") { throughput(size) } else { Metric::Latency };
    Job::new(Tool::Workload { words: format!("{words} size={size}"), pairs }, metric)
}

fn stream(title: &str, keys: &str, size: u64) -> (String, Job) {
    (format!("{title} stream, {}", bytes(size)), workload(&format!("stream {keys}"), size, 1))
}

fn latency(title: &str, keys: &str, size: u64) -> (String, Job) {
    (format!("{title} latency, {}", bytes(size)), workload(&format!("latency {keys}"), size, 1))
}

fn against_rxe() -> Vec<Case> {
    let mut cases = Vec::new();
    for (place, ratio) in [(Place::OneHost, 5.0), (Place::Veth, 2.0)] {
        for verb in ["send", "write", "read"] {
            // A message that fits one packet is the same at either MTU.
            for (test, size) in [("lat", 8), ("bw", 64), ("bw -m 1024", 64 * KIB), ("bw -m 4096", 64 * KIB)] {
                let (name, job) = perftest(&format!("ib_{verb}_{test}"), size);
                cases.push(Case::new(&name, place, job.clone()).against("rxe", job.on(Stack::Rxe), Some(ratio)));
            }
        }
    }
    cases
}

fn against_ucx() -> Vec<Case> {
    let (tcp, memory) = (("UCX, TCP", Stack::UcxTcp), ("UCX, shared memory", Stack::UcxSharedMemory));
    let mut cases = Vec::new();
    for (place, (rival, stack), ratios) in [
        (Place::OneHost, tcp, [Some(5.0), None, Some(20.0)]),
        (Place::OneHost, memory, [None, Some(1.5), None]),
        (Place::Veth, tcp, [Some(1.0), Some(1.5), Some(10.0)]),
        (Place::VethWithoutOffload, tcp, [None; 3]),
    ] {
        for ((test, size), ratio) in [("lat", 8), ("bw", 64 * KIB), ("bw", 64)].into_iter().zip(ratios) {
            let (name, ours) = perftest(&format!("ib_send_{test}"), size);
            let theirs = Job::new(Tool::Ucx { size }, ours.metric).on(stack);
            cases.push(Case::new(&name, place, ours).against(rival, theirs, ratio));
        }
    }
    cases
}

fn sizes() -> Vec<(String, Job)> {
    let mut jobs = Vec::new();
    jobs.extend([1, 4 * KIB, 64 * KIB, MIB].map(|size| latency("SEND", "op=send", size)));
    jobs.extend([1, 64, 4 * KIB, 64 * KIB, MIB].map(|size| stream("SEND", "op=send", size)));
    jobs.extend([64, KIB, 8 * KIB, 64 * KIB, MIB, 32 * MIB, GIB].map(|size| stream("WRITE", "op=write", size)));
    jobs.extend([64, 4 * KIB, 64 * KIB, MIB].map(|size| stream("READ", "op=read", size)));
    jobs
}

fn queues() -> Vec<(String, Job)> {
    vec![
        perftest("ib_write_lat", 8),
        perftest("ib_read_lat", 8),
        perftest("ib_atomic_lat", 8),
        perftest("ib_atomic_bw", 8),
        perftest("ib_write_bw -q 1", 4 * KIB),
        perftest("ib_write_bw -q 16", 4 * KIB),
        perftest("ib_write_bw -q 1024", 4 * KIB),
        perftest("ib_send_bw -b", 64 * KIB),
        perftest("ib_write_bw -b", 64 * KIB),
        perftest("ib_send_bw --use-srq -q 16", 64),
        perftest("ib_send_lat -e", 8),
        perftest("ib_send_bw -e", 64),
        perftest("ib_send_lat -c UC", 8),
        perftest("ib_send_lat -c UD", 8),
        // perftest's server would wait for ever for a message that was lost.
        stream("UC SEND", "qp=uc", 64),
        stream("UC SEND", "qp=uc", 64 * KIB),
        stream("UD SEND", "qp=ud", 64),
        stream("UD SEND", "qp=ud", 4 * KIB),
        stream("32-SGE SEND", "sges=32", 4 * KIB),
        stream("32-SGE SEND", "sges=32", 64 * KIB),
    ]
}

fn interfaces() -> Vec<(String, Job)> {
    let rstream = |name: &str, size, metric| (format!("`rstream` {name}"), Job::new(Tool::Rstream { size }, metric));
    vec![
        latency("Inline SEND", "inline=1", 64),
        stream("Inline SEND", "inline=1", 64),
        latency("`ibv_wr_*` SEND", "verbs=extended", 8),
        stream("`ibv_wr_*` SEND", "verbs=extended", 64),
        stream("`ibv_wr_*` inline WRITE", "verbs=extended op=write inline=1", 64),
        stream("`ibv_wr_*` READ", "verbs=extended op=read", 64 * KIB),
        latency("Bind and SEND with invalidate", "op=send-inv", 64),
        ("Window bind and invalidate stream".into(), workload("stream op=bind", 8, 1)),
        latency("Atomic write", "op=atomic-write", 8),
        stream("Atomic write", "op=atomic-write", 8),
        latency("Flush", "op=flush", 4 * KIB),
        rstream("round trips, 64 B", 64, Metric::Rate),
        rstream("stream, 64 KiB", 64 * KIB, Metric::Bandwidth(64 * KIB)),
        ("`cmtime` connections".into(), Job::new(Tool::Cmtime, Metric::Rate)),
    ]
}

fn crowds() -> Vec<(String, Job)> {
    let eight = |title: &str, words, size| {
        let name = format!("8 processes on two cores, {title}, {}", bytes(size));
        (name, workload(words, size, 4).under(Condition::Cores(2)))
    };
    let two = |(name, job): (String, Job)| (format!("2 processes on one core, {name}"), job.under(Condition::Cores(1)));
    vec![
        stream("2-thread SEND", "threads=2", 64),
        stream("4-thread WRITE", "op=write threads=4", 64),
        stream("4-thread WRITE", "op=write threads=4", 64 * KIB),
        eight("SEND latency", "latency", 8),
        eight("SEND stream", "stream", 64 * KIB),
        two(latency("SEND", "op=send", 8)),
        two(stream("SEND", "op=send", 64 * KIB)),
        two(perftest("ib_write_lat", 8)),
    ]
}

/// A veth without offloads loses and queues single packets, where another would treat a train as one.
fn hardships() -> Vec<Case> {
    let mut cases = Vec::new();
    for place in [Place::OneHost, Place::VethWithoutOffload] {
        for ((name, job), ratio) in [
            (stream("SEND", "op=send", 64 * KIB), Some(0.25)),
            (stream("WRITE", "op=write", 64 * KIB), Some(0.25)),
            (stream("READ", "op=read", 64 * KIB), Some(0.25)),
            (latency("SEND", "op=send", 8), None),
        ] {
            let lossy = Case::new(&format!("1% loss, {name}"), place, job.clone().under(Condition::Loss));
            cases.push(lossy.against("no loss", job, ratio));
        }
    }
    for place in [Place::Veth, Place::VethWithoutOffload] {
        let (name, job) = stream("WRITE", "op=write", 64 * KIB);
        let cramped = job.clone().under(Condition::DefaultBuffer);
        let overflows = Job { metric: Metric::Overflows, ..cramped.clone() };
        cases.push(Case::new(&format!("212,992 B buffer, {name}"), place, cramped).against("`rmem_max`", job, None));
        cases.push(Case::new("212,992 B buffer, overflows", place, overflows).within(Target::Zero));
    }
    cases
}

fn budgets() -> Vec<Case> {
    let alone = |name: &str, words: &str, metric| {
        Case::new(name, Place::OneHost, Job::new(Tool::Workload { words: words.into(), pairs: 0 }, metric))
    };
    let registration =
        |size| alone(&format!("`ibv_reg_mr`, {}", bytes(size)), &format!("reg-mr size={size}"), Metric::Latency);
    let idle = |name, unit| Job::new(Tool::Workload { words: "idle size=4096".into(), pairs: 1 }, amount(name, unit));
    let startup = Job::new(Tool::Startup, amount("ms", "ms")).under(Condition::Fresh);

    let mut cases = Vec::from([4 * KIB, 2 * MIB, GIB].map(registration));
    cases.push(Case::new("`softverbs run -- ibv_devinfo`", Place::OneHost, startup).within(Target::Below(50.0)));
    for place in BOTH_LINKS {
        let crowded = workload("stream idle-qps=10000 idle-mrs=100000", 64, 1);
        let (name, job) = stream("SEND", "op=send", 64);
        let name = format!("10,000 idle QPs and 100,000 MRs, {name}");
        cases.extend([
            Case::new(&name, place, crowded).against("none idle", job, Some(0.9)),
            Case::new("Idle device, share of a core", place, idle("cpu-percent", "%")).within(Target::Below(0.1)),
            Case::new("Idle device, memory", place, idle("resident-mib", "MiB")).within(Target::Below(16.0)),
        ]);
    }
    cases.extend([
        alone("Idle QP, memory", "qp-memory count=10000", amount("kib", "KiB")).within(Target::Below(4.0)),
        alone("64 processes all-to-all, rings", "mesh count=64", amount("mib", "MiB")).within(Target::Below(1024.0)),
    ]);
    cases
}

fn amount(name: &'static str, unit: &'static str) -> Metric {
    Metric::Amount { name, unit }
}
