//! Cases for the verbs driver in tests/c/driver, which both the end-to-end tests and the interop matrix run.

use std::path::Path;

use crate::{CProgram, Finished, Program, Testbed};

pub const MTUS: [u32; 5] = [256, 512, 1024, 2048, 4096];
/// What a target prints once an initiator can connect.
pub const READY: &str = "waiting for the initiator";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpType {
    Rc,
    Uc,
    Ud,
}

impl QpType {
    pub fn name(self) -> &'static str {
        match self {
            Self::Rc => "rc",
            Self::Uc => "uc",
            Self::Ud => "ud",
        }
    }

    /// The operations that carry a message of any size.
    pub fn operations(self) -> &'static [&'static str] {
        match self {
            Self::Rc => &["send", "send-imm", "send-inv", "write", "write-imm", "read"],
            Self::Uc => &["send", "send-imm", "write", "write-imm"],
            Self::Ud => &["send", "send-imm"],
        }
    }
}

/// The driver. Flush needs rdma-core 45, so only a build against a newer `rdma_core` than Debian 12's has it.
pub fn program(rdma_core: Option<&Path>) -> CProgram {
    let program = CProgram::new("tests/c/driver");
    match rdma_core {
        Some(prefix) => program.rdma_core(prefix).flag("-DHAVE_FLUSH"),
        None => program,
    }
}

/// One case for each of `operations` with each of `variants`, all with the `common` keys.
pub fn cases(common: &str, operations: &[&str], variants: &[impl AsRef<str>]) -> Vec<String> {
    let of = |operation| variants.iter().map(move |variant| format!("op={operation},{common},{}", variant.as_ref()));
    operations.iter().flat_map(of).collect()
}

/// Every operation at the sizes around a packet's, also unaligned, scattered and inline.
pub fn around_mtu(qp_type: QpType, mtu: u32) -> Vec<String> {
    let (sizes, scattered) = match qp_type {
        QpType::Ud => (vec![0, 1, mtu - 1, mtu], mtu - 2),
        _ => (vec![0, 1, mtu - 1, mtu, mtu + 1, 2 * mtu], 5 * mtu + 2),
    };
    let mut variants: Vec<_> = sizes.iter().map(|size| format!("size={size}")).collect();
    variants.push(format!("size={scattered},offset=4093,sges=7"));
    let common = format!("qp={},mtu={mtu}", qp_type.name());
    let mut all = cases(&common, qp_type.operations(), &variants);
    all.extend(cases(&common, &["send"], &["size=61,offset=1,sges=2,inline=1"]));
    all
}

/// Enough of each atomic operation to fill the read depth more than once.
pub fn atomics() -> Vec<String> {
    cases("qp=rc", &["compare-swap", "fetch-add", "atomic-write"], &["count=1", "count=40"])
}

pub fn windows() -> Vec<String> {
    let mut all = cases("size=3000,offset=5", &["write", "read"], &["window=1", "window=2"]);
    all.extend(cases("qp=rc", &["fetch-add"], &["window=1", "window=2"]));
    all
}

pub fn flushes() -> Vec<String> {
    cases("count=3", &["flush"], &["size=1", "size=3000"])
}

/// Messages whose packets straddle the end of the PSN space.
pub fn psn_wrap() -> Vec<String> {
    let variants = ["psn=0xffffff", "psn=0xfffff6"];
    let mut all = cases("size=3000,count=8", &["send", "write-imm", "read"], &variants);
    all.extend(cases("count=20", &["fetch-add"], &variants));
    all.extend(cases("qp=uc,size=3000,count=8", &["send", "write"], &variants));
    all
}

/// Things that go wrong, by name. The driver knows what each end must see.
pub fn errors() -> Vec<(&'static str, Vec<String>)> {
    let sizes = ["size=8", "size=3000"];
    let refused =
        |fault| [cases(fault, &["write", "read"], &sizes), cases(fault, &["fetch-add"], &sizes[..1])].concat();
    vec![
        ("RNR, retries used up", cases("fault=no-receive", &["send", "write-imm"], &sizes)),
        ("RNR, then a receive", cases("fault=late-receive,count=3", &["send", "write-imm"], &sizes)),
        ("bad rkey", refused("fault=bad-rkey,count=2")),
        ("out of bounds", refused("fault=out-of-bounds")),
        ("receive too small", cases("fault=short-receive", &["send"], &sizes)),
        ("wrong Q_Key", cases("qp=ud,fault=wrong-qkey", &["send"], &["size=8"])),
    ]
}

/// Streams of about `packets` packets each, for a link that loses some. Each must arrive exactly once and in order.
pub fn streams(packets: u32) -> Vec<String> {
    // 134 ms: a lost last packet costs one such wait, and a busy machine must not use up the seven retries.
    let common = "timeout=15";
    let shapes = [format!("size=200,count={packets}"), format!("size=20000,count={}", packets / 20)];
    let mut all = cases(common, &["send-imm", "write-imm", "read"], &shapes);
    all.extend(cases(common, &["fetch-add", "compare-swap"], &[format!("count={packets}")]));
    all
}

/// How many cases a driver reported as passed.
pub fn passed(output: &str) -> usize {
    output.lines().filter(|line| line.starts_with("ok ")).count()
}

/// The two ends of a run in which every case passed.
pub struct Outcome {
    pub initiator: Finished,
    pub target: Finished,
}

/// A run of the driver from a testbed's client to its server.
pub struct Session<'a> {
    bed: &'a Testbed,
    address: String,
    initiator: Program,
    target: Program,
}

impl<'a> Session<'a> {
    pub fn new(bed: &'a Testbed) -> Self {
        Self::of_build(bed, &program(None))
    }

    pub fn of_build(bed: &'a Testbed, driver: &CProgram) -> Self {
        bed.server.compile(driver);
        let (initiator, target) = (bed.client.run("driver initiator"), bed.server.run("driver target"));
        Self { bed, address: bed.server.address(), initiator, target }
    }

    pub fn over_ipv6(self) -> Self {
        Self { address: self.bed.server.address6(), ..self }
    }

    /// Changes how both ends are started.
    pub fn with(self, change: impl Fn(Program) -> Program) -> Self {
        Self { initiator: change(self.initiator), target: change(self.target), ..self }
    }

    /// Every case must pass, on the testbed's link.
    #[track_caller]
    pub fn run(self, cases: &[String]) -> Outcome {
        let mut target = self.target.spawn();
        target.await_output(READY);
        let initiator = self.initiator.arg(&self.address).args(cases).succeed();
        let target = target.succeed();
        assert_eq!([passed(&initiator.stdout), passed(&target.stdout)], [cases.len(); 2], "some cases were skipped");
        self.bed.assert_link_used(&initiator);
        Outcome { initiator, target }
    }
}
