//! The cases of tests/c/scale: each at one size and at ten times the work, and the soak.
//!
//! With `SOFTVERBS_TEST_FULL=1` they run at full size, and CPU time is judged too.

use std::fs;
use std::time::{Duration, Instant};

use softverbs_tests::workload::{self, figure};
use softverbs_tests::{
    CProgram, Finished, Host, Layout, Program, Running, Testbed, footprint, is_full_size, on_every_layout,
};

const MIB: u64 = 1 << 20;
/// perftest's ACK timeout gives up after half a second, for which a loaded machine can stop a process.
const USUAL_TIMEOUT: u64 = 14;
const PATIENT_TIMEOUT: u64 = 19;

on_every_layout!(qps, regions, all_to_all, one_long_message);

fn testbed(layout: Layout) -> Testbed {
    let fixture = ["main", "check", "side", "work"].map(|file| format!("tests/c/verbs/{file}.c"));
    let bed = Testbed::new(layout);
    bed.server.compile(&fixture.iter().fold(CProgram::new("tests/c/scale"), CProgram::with));
    bed
}

/// One program for each of `hosts`, by rank.
fn team(hosts: &[&Host], command: &str, parameters: &[(&str, u64)]) -> Vec<Program> {
    let board = hosts[0].home().join("board");
    // The last team's, if there was one.
    let _ = fs::remove_file(&board);
    let common = [("RANKS", hosts.len() as u64), ("ACK_TIMEOUT", PATIENT_TIMEOUT)];
    let member = |(rank, host): (usize, &&Host)| {
        let program =
            host.run(command).timeout(Duration::from_secs(600)).env("BOARD", &board).env("RANK", rank.to_string());
        common.iter().chain(parameters).fold(program, |program, (name, value)| program.env(name, value.to_string()))
    };
    hosts.iter().enumerate().map(member).collect()
}

fn run_team(hosts: &[&Host], command: &str, parameters: &[(&str, u64)]) -> Vec<Finished> {
    let mut running: Vec<_> = team(hosts, command, parameters).into_iter().map(Program::spawn).collect();
    let mut finished = Vec::new();
    // In the order of their ends, since the others would wait long for one that has failed.
    while let Some(mut last) = running.pop() {
        last.await_until("any rank's end", |last| last.has_ended() || running.iter().any(Running::has_ended));
        running.push(last);
        finished.extend(running.extract_if(.., |member| member.has_ended()).map(Running::succeed));
    }
    finished
}

/// What a phase cost a whole team.
struct Cost {
    phase: String,
    cpu_ms: f64,
    kib: f64,
}

fn costs(team: &[Finished]) -> Vec<Cost> {
    let lines = || team.iter().flat_map(|member| member.stdout.lines());
    let phases = team[0].stdout.lines().filter_map(|line| line.strip_prefix("phase ")?.split(' ').next());
    let cost = |phase: &str| {
        let sum = |name| lines().filter(|line| line.split(' ').nth(1) == Some(phase)).map(|it| figure(it, name)).sum();
        Cost { phase: phase.into(), cpu_ms: sum("cpu-ms"), kib: sum("kib") }
    };
    phases.map(cost).collect()
}

/// Runs both sizes, whose work differs by `ratio`, and prints what they cost.
fn assert_linear(title: &str, sizes: [u64; 2], ratio: f64, run: impl Fn(u64) -> Vec<Finished>) {
    /// Tables grow by doubling, and a large one no longer fits in the processor's cache.
    const TOLERANCE: f64 = 3.0;
    /// Smaller figures are mostly noise.
    const LEAST_KIB: f64 = 64.0;
    const LEAST_CPU_MS: f64 = 1.0;

    let [small, large] = sizes.map(|size| costs(&run(size)));
    assert!(!small.is_empty() && small.len() == large.len());
    for (small, large) in small.iter().zip(&large) {
        println!(
            "{title} {sizes:?}, {}: {:.1} and {:.1} ms of CPU, {} and {} KiB",
            small.phase, small.cpu_ms, large.cpu_ms, small.kib, large.kib
        );
    }
    for (small, large) in small.iter().zip(&large) {
        let is_linear = |small: f64, large: f64, least: f64| large <= small.max(least) * ratio * TOLERANCE;
        assert!(is_linear(small.kib, large.kib, LEAST_KIB), "the memory of {}", small.phase);
        assert!(!is_full_size() || is_linear(small.cpu_ms, large.cpu_ms, LEAST_CPU_MS), "the time of {}", small.phase);
    }
}

fn objects(layout: Layout, case: &str, count: u64) {
    let bed = testbed(layout);
    assert_linear(&format!("{case} ({layout:?})"), [count / 10, count], 10.0, |size| {
        run_team(&[&bed.server], &format!("scale {case}"), &[("SIZE", size)])
    });
}

fn qps(layout: Layout) {
    objects(layout, "qps", 10_000);
}

fn regions(layout: Layout) {
    objects(layout, "regions", 100_000);
}

#[test]
fn cqs() {
    objects(Layout::Ring, "cqs", 20_000);
}

fn all_to_all(layout: Layout) {
    let bed = testbed(layout);
    let sizes = if is_full_size() { [20, 64] } else { [4, 12] };
    let [few, many] = sizes.map(|ranks| (ranks * (ranks - 1)) as f64);
    assert_linear(&format!("processes ({layout:?})"), sizes, many / few, |ranks| {
        let hosts: Vec<_> = [&bed.server, &bed.client].into_iter().cycle().take(ranks as usize).collect();
        run_team(&hosts, "scale mesh", &[])
    });
}

/// The receiver is on the server, and the senders are on the client.
fn gather(bed: &Testbed, command: &str, senders: u64, size: u64, message: u64) -> Vec<Finished> {
    let hosts = [vec![&bed.server], vec![&bed.client; senders as usize]].concat();
    let timeout = if is_full_size() { USUAL_TIMEOUT } else { PATIENT_TIMEOUT };
    let team = run_team(&hosts, command, &[("SIZE", size), ("MESSAGE", message), ("ACK_TIMEOUT", timeout)]);
    team.iter().for_each(|member| bed.assert_link_used(member));
    team
}

fn one_long_message(layout: Layout) {
    let bed = testbed(layout);
    let size = if is_full_size() { 2048 * MIB } else { 32 * MIB };
    assert_linear(&format!("bytes of one message ({layout:?})"), [size / 10, size], 10.0, |size| {
        gather(&bed, "scale gather", 1, size, size)
    });
}

fn many_senders(bed: &Testbed, title: &str, command: &str) {
    let size = if is_full_size() { 64 * MIB } else { 2 * MIB };
    assert_linear(title, [2, 16], 8.0, |senders| {
        let team = gather(bed, command, senders, size, 64 * 1024);
        let total = |name| team.iter().map(|member| member.counters()[name]).sum::<u64>();
        let [sent, repeated, lost] = ["sent_packets", "retransmits", "socket_overflows"].map(total);
        println!("{title} {senders}: {sent} packets, {repeated} retransmitted, {lost} overflows");
        team
    });
}

#[test]
fn sixteen_senders_into_one_receiver() {
    many_senders(&testbed(Layout::Veth), "senders", "scale gather");
}

#[test]
fn sixteen_senders_of_separate_packets_into_linuxs_default_buffer() {
    let bed = testbed(Layout::Veth);
    bed.server.compile(&workload::default_buffer());
    bed.server.disable_offloads();
    bed.client.disable_offloads();
    many_senders(&bed, "senders into a small buffer", "default_buffer scale gather");
}

/// What a process holds between two epochs of the soak.
#[derive(Clone, Copy, Debug)]
struct Holdings {
    private_kib: u64,
    descriptors: usize,
    rings: usize,
}

impl Holdings {
    fn of(pid: u32) -> Holdings {
        let (descriptors, private_kib) = footprint(pid);
        let mappings = fs::read_to_string(format!("/proc/{pid}/maps")).expect("the process is alive");
        Holdings { private_kib, descriptors, rings: mappings.matches("/memfd:").count() }
    }

    fn is_within(&self, earlier: &Holdings) -> bool {
        /// A queue may yet reach a depth that it had not needed before.
        const SLACK_KIB: u64 = 512;
        /// The socket that led to a visitor is closed when another is opened, at least a second later.
        const SLACK_SOCKETS: usize = 4;
        self.private_kib <= earlier.private_kib + SLACK_KIB
            && self.descriptors <= earlier.descriptors + SLACK_SOCKETS
            && self.rings <= earlier.rings
    }
}

/// Two ranks on each of two hosts, so that each has peers on a ring and over UDP.
#[test]
fn a_soak_under_faults_leaves_memory_and_descriptors_flat() {
    const FAULTS: &str = "--fault loss=1%,reorder=1%,duplicate=1%,corrupt=1%,delay=200us";
    /// Each rank's visitors have come from every rank by then.
    const CYCLE: usize = 4;
    let duration = Duration::from_secs(if is_full_size() { 20 * 60 } else { 0 });

    let bed = testbed(Layout::Veth);
    let hosts = [&bed.server, &bed.server, &bed.client, &bed.client];
    let start = |program: Program| program.options(FAULTS).timeout(duration + Duration::from_secs(300)).spawn();
    let mut ranks: Vec<_> =
        team(&hosts, "scale soak", &[("IS_LONG", is_full_size().into())]).into_iter().map(start).collect();
    let (began, mut epochs) = (Instant::now(), 0);
    let mut run_until = |ranks: &mut [Running], elapsed: Duration| {
        loop {
            for _ in 0..CYCLE {
                ranks.iter_mut().for_each(|rank| rank.write("\n"));
                let (first, others) = ranks.split_first_mut().expect("there are four");
                first.await_until("the epoch's end", |first| {
                    assert!(!others.iter().any(Running::has_ended), "a rank has failed");
                    first.output().contains(&format!("epoch {epochs} ended"))
                });
                epochs += 1;
            }
            if began.elapsed() >= elapsed {
                break epochs;
            }
        }
    };

    run_until(&mut ranks, duration / 20);
    let services = [&bed.server, &bed.client].map(|host| host.service_figure("pid") as u32);
    let pids: Vec<_> = ranks.iter().map(Running::pid).chain(services).collect();
    let survey = || pids.iter().map(|&pid| Holdings::of(pid)).collect::<Vec<_>>();
    let warm = survey();
    println!("four ranks and two host services, after {:.0?}: {warm:?}", began.elapsed());
    for tenths in if is_full_size() { 1..=10 } else { 10..=10 } {
        let epochs = run_until(&mut ranks, duration * tenths / 10);
        // A visitor's rings go only once its death has been noticed.
        let (deadline, mut now) = (Instant::now() + Duration::from_secs(30), survey());
        let is_flat = |now: &[Holdings]| now.iter().zip(&warm).all(|(now, warm)| now.is_within(warm));
        while !is_flat(&now) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(50));
            now = survey();
        }
        println!("after {:.0?} and {epochs} epochs: {now:?}", began.elapsed());
        assert!(is_flat(&now), "a process has grown");
    }

    for rank in ranks {
        let rank = rank.succeed();
        let messages = ["reliable", "unreliable"].map(|name| (name, figure(&rank.stdout, name) as u64));
        let packets = ["ring_sent_packets", "udp_sent_packets", "injected_faults", "retransmits"];
        let figures = [&messages[..], &packets.map(|name| (name, rank.counters()[name]))].concat();
        println!("{figures:?}");
        assert!(figures.iter().all(|&(_, count)| count > 0));
    }
}
