//! The rules of the verbs, one case each in tests/c/verbs, with one test here for each of its files.

use softverbs_tests::{CProgram, Finished, Host, Layout, Testbed, newer_rdma_core};

/// Optimising it would take longer than running it.
fn program() -> CProgram {
    CProgram::new("tests/c/verbs").flag("-O0")
}

struct Case {
    topic: String,
    name: String,
    /// As `struct test_case` describes it.
    kind: String,
}

/// Compiles the program for `host` and lists its cases.
fn install(host: &Host, program: &CProgram) -> Vec<Case> {
    host.compile(program);
    let list = host.plain("verbs").succeed().stdout;
    let parse = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
        [file, name, kind] => Case { topic: file.replace(".c", ""), name: name.into(), kind: kind.into() },
        _ => panic!("{line}"),
    };
    list.lines().map(parse).collect()
}

/// Runs the cases that `wanted` picks, and reports all that fail. `calls` is "classic" or "extended".
fn run_cases(layout: Layout, program: &CProgram, calls: &str, wanted: impl Fn(&Case) -> bool) {
    run_cases_under("", layout, program, calls, wanted);
}

/// `tool` is the start of each case's command line.
fn run_cases_under(tool: &str, layout: Layout, program: &CProgram, calls: &str, wanted: impl Fn(&Case) -> bool) {
    let bed = Testbed::new(layout);
    let cases: Vec<_> = install(&bed.server, program).into_iter().filter(|case| case.kind != "guided").collect();
    let run = |case: &Case| {
        let finished = bed.server.run(tool).args(["verbs", &case.name, calls]).finish();
        if finished.status.success() && case.kind == "traffic" {
            bed.assert_link_used(&finished);
        }
        finished
    };
    let results: Vec<_> = cases.iter().filter(|case| wanted(case)).map(run).collect();
    assert!(!results.is_empty(), "no case was picked");
    let describe = |failed: &Finished| {
        let findings: String = failed.stderr.split_inclusive('\n').filter(|line| line.starts_with("==")).collect();
        format!("{}: {}\n{}{findings}", failed.title, failed.status, failed.stdout)
    };
    let failures: String = results.iter().filter(|finished| !finished.status.success()).map(describe).collect();
    // The transcripts of the cases that passed would bury these.
    drop(bed);
    assert!(failures.is_empty(), "\n{failures}");
}

macro_rules! topics {
    ($($topic:ident),+) => {
        const TOPICS: &[&str] = &[$(stringify!($topic)),+];
        $(mod $topic {
            use super::*;

            fn has_traffic(case: &Case) -> bool {
                case.topic == stringify!($topic) && case.kind == "traffic"
            }

            #[test]
            fn ring() {
                run_cases(Layout::Ring, &program(), "classic", |case| case.topic == stringify!($topic));
            }

            #[test]
            fn udp() {
                run_cases(Layout::LocalUdp, &program(), "classic", has_traffic);
            }

            #[test]
            fn extended_calls() {
                run_cases(Layout::Ring, &program(), "extended", has_traffic);
            }
        })+
    };
}

topics!(
    completions,
    datagrams,
    device,
    errors,
    events,
    extended,
    limits,
    lost_memory,
    objects,
    posting,
    regions,
    resting,
    signals,
    srq,
    states,
    threads,
    undefined,
    windows,
    withdrawal
);

#[test]
fn every_case_has_a_test_and_a_name_of_its_own() {
    let cases = install(&Testbed::new(Layout::Ring).server, &program());
    for Case { topic, name, .. } in &cases {
        assert!(TOPICS.contains(&topic.as_str()), "no test runs {topic}.c");
        assert_eq!(cases.iter().filter(|case| case.name == *name).count(), 1, "{name}");
    }
}

/// It runs one thread at a time, and without fair turns a poller would starve the others.
const VALGRIND: &str = "valgrind --quiet --error-exitcode=9 --fair-sched=yes --read-inline-info=no";

#[test]
fn threads_under_valgrind() {
    run_cases_under(VALGRIND, Layout::Ring, &program(), "classic", |case| case.topic == "threads");
}

/// Over UDP each packet passes through a system call, where valgrind checks that all its bytes are defined.
#[test]
fn sends_under_valgrind() {
    for calls in ["classic", "extended"] {
        run_cases_under(VALGRIND, Layout::LocalUdp, &program(), calls, |case| case.topic == "undefined");
    }
}

/// Only its headers have flush, and the topics here are those where the library itself does most.
#[test]
fn with_a_newer_rdma_core() {
    let Some(prefix) = newer_rdma_core() else { return };
    let program = program().rdma_core(&prefix).flag("-DNEWER_RDMA_CORE");
    let topics = ["device", "extended", "flush", "objects", "regions"];
    run_cases(Layout::Ring, &program, "extended", |case| topics.contains(&case.topic.as_str()));
    run_cases(Layout::LocalUdp, &program, "extended", |case| case.topic == "flush" && case.kind == "traffic");
}

/// These cases print a command for the host's administrator at each step, and go on when they read a line.
#[test]
fn while_the_network_changes() {
    let cases = install(&Testbed::new(Layout::Ring).server, &program());
    for case in cases.iter().filter(|case| case.kind == "guided") {
        let bed = Testbed::new(Layout::Veth);
        bed.server.compile(&program());
        let mut running = bed.server.run("verbs").arg(&case.name).spawn();
        for step in 0.. {
            let mut command = None;
            running.await_until("a step or the end", |running| {
                command =
                    running.output().lines().filter_map(|line| line.strip_prefix("step: ")).nth(step).map(String::from);
                command.is_some() || running.has_ended()
            });
            let Some(command) = command else { break };
            bed.server.admin("sh -ec").arg(command).succeed();
            running.write("\n");
        }
        running.succeed();
    }
}
