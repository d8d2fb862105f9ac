//! Runs the programs that `tests/more-software` installs, on one host and between two.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Parser, ValueEnum};
use softverbs_tests::middleware::{assert_carried, check_ucx, pair};
use softverbs_tests::{DEVICE, Host, Layout, Signal, Testbed, attempt};

#[derive(Parser)]
struct Args {
    /// Holds a folder for each package
    folder: PathBuf,
    #[arg(required = true)]
    packages: Vec<Package>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Package {
    Ucx,
    Mooncake,
    Ibverbs,
    Sideway,
}

fn main() -> ExitCode {
    let Args { folder, packages } = Args::parse();
    let mut status = ExitCode::SUCCESS;
    for package in packages {
        let both = &[Layout::Ring, Layout::Veth][..];
        let (name, check, layouts): (_, fn(&Testbed, &Path), _) = match package {
            Package::Ucx => ("ucx", check_newer_ucx, both),
            Package::Mooncake => ("mooncake", check_mooncake, both),
            Package::Ibverbs => ("ibverbs", check_ibverbs, &[Layout::Ring]),
            Package::Sideway => ("sideway", check_sideway, both),
        };
        for &layout in layouts {
            let passed = attempt(|| check(&Testbed::new(layout), &folder.join(name))).is_ok();
            let hosts = if layout == Layout::Veth { "two hosts" } else { "one host" };
            println!("{name} on {hosts}: {}", if passed { "passes" } else { "FAILS" });
            if !passed {
                status = ExitCode::FAILURE;
            }
        }
    }
    status
}

/// Its default fence reads with a key that only its mlx5 code makes valid.
fn check_newer_ucx(bed: &Testbed, prefix: &Path) {
    check_ucx(bed, prefix, "UCX_FENCE_MODE=weak");
}

fn check_mooncake(bed: &Testbed, prefix: &Path) {
    // Its default metadata server and segment are addresses on somebody's network, so both ends get their own.
    let bench = |host: &Host, mode: &str, segment: &str| {
        let options = format!(
            "--mode={mode} --protocol=rdma --device_name={DEVICE} --metadata_server=P2PHANDSHAKE \
             --local_server_name={}:12345 --segment_id={segment} --buffer_size=134217728 --threads=1 --duration=1",
            host.address()
        );
        host.run("").arg(prefix.join("mooncake/transfer_engine_bench")).args(options.split(' '))
    };
    let mut target = bench(&bed.server, "target", &bed.server.address()).spawn();
    // Registering its buffer is the last step of its start, and it announces nothing then.
    target.await_until("its buffer", |_| bed.server.softverbs("stat --json").succeed().stdout.contains(r#""mr": 1"#));
    let log = target.output();
    let segment = log.split_once("listening on ").and_then(|(_, rest)| rest.lines().next()).expect("it names its port");

    for (operation, counter) in [("read", "received_bytes"), ("write", "sent_bytes")] {
        let initiator = bench(&bed.client, "initiator", segment).arg(format!("--operation={operation}")).succeed();
        assert!(initiator.stderr.contains("Test completed"), "{operation}");
        assert_carried(bed, &initiator, 1);
        assert!(initiator.counters()[counter] >= 128 * 65536, "less than one batch of {operation}s");
    }
    target.signal(Signal::TERM);
    assert_carried(bed, &target.succeed(), 128 * 65536);
}

/// The crate's one example talks to itself.
fn check_ibverbs(bed: &Testbed, prefix: &Path) {
    let example = bed.server.run("").arg(prefix.join("bin/loopback")).succeed();
    let mut lines: Vec<_> = example.stdout.lines().collect();
    lines.sort_unstable();
    assert_eq!(lines, ["received", "sent"]);
    assert_carried(bed, &example, 8);
}

fn check_sideway(bed: &Testbed, prefix: &Path) {
    for timestamps in [None, Some("-t")] {
        let example = |host: &Host| host.run("").arg(prefix.join("bin/rc_pingpong")).args(["-n", "100"]);
        let client = pair(bed, 18515, |host| example(host).args(timestamps));
        assert!(client.stdout.contains("100 iters in"));
        assert_carried(bed, &client, 100 * 1024);
    }
}
