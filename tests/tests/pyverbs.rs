//! rdma-core's own test suite, unmodified, as Debian ships it.

use std::time::Duration;

use softverbs_tests::{DEVICE, Layout, Testbed};

const SUITE: &str = "/usr/share/doc/rdma-core/tests";
const LEAST_PASSES: usize = 130;

/// The only excuses for a skip: words from the test's name or the suite's reason.
const EXCUSES: &[&str] = &[
    // Another vendor's device
    "test_mlx5_",
    "test_efa",
    // What the machine may lack
    "huge pages",
    "CUDA",
    "by root",
    // What the device does not support
    "dmabuf",
    "XRC",
    "test_tag_matching",
    "Importing a device",
    "object imports",
];

#[test]
fn it_passes_on_rings() {
    run_suite(Layout::Ring);
}

#[test]
fn it_passes_over_udp() {
    run_suite(Layout::LocalUdp);
}

fn run_suite(layout: Layout) {
    let bed = Testbed::new(layout);
    bed.server.plain("sh -ec").arg(format!("cp -r {SUITE} suite; gunzip -rq suite")).succeed();
    // The suite provokes errors, whose explanations would land in the middle of its lines.
    let suite = bed.server.run(&format!("/usr/bin/python3 suite/run_tests.py --dev {DEVICE} -v")).options("--quiet");
    let report = suite.env("SOFTVERBS_LOG", "").timeout(Duration::from_secs(300)).succeed().stderr;

    // A test's name starts a line, and its verdict ends that line or a later one.
    let (mut name, mut skips) = ("", 0);
    for line in report.lines() {
        if line.starts_with("test_") {
            name = line;
        }
        if let Some((_, reason)) = line.split_once("skipped ") {
            let excused = EXCUSES.iter().any(|excuse| name.contains(excuse) || reason.contains(excuse));
            assert!(excused, "{name} was skipped: {reason}");
            skips += 1;
        }
    }
    assert!(report.ends_with(&format!("OK (skipped={skips})\n")), "{skips} skips were recognised");
    let ran = report.lines().find_map(|line| line.strip_prefix("Ran ")?.split(' ').next()?.parse::<usize>().ok());
    let passes = ran.expect("the report counts its tests") - skips;
    assert!(passes >= LEAST_PASSES, "only {passes} tests passed");
}
