//! The interop matrix: softverbs on this machine against another RoCEv2 device, each side in each role.

mod matrix;
mod remote;
mod row;

use std::fs;
use std::net::IpAddr;
use std::panic;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use softverbs_tests::{CProgram, Host, attempt, driver, repository};

use remote::Remote;
use row::{Path, Row, Side};

/// Checks softverbs against another RoCEv2 device. Without --device, tests/interop supplies kernel rxe in a guest.
#[derive(Parser)]
#[command(bin_name = "tests/interop", after_help = EXAMPLE)]
struct Options {
    /// The local interface that leads to the remote
    #[arg(long, value_name = "IF")]
    netdev: String,
    /// The remote's RDMA device
    #[arg(long, value_name = "NAME")]
    device: String,
    /// An address of that device; give it twice for IPv4 and IPv6
    #[arg(long, required = true, value_name = "IP")]
    address: Vec<IpAddr>,
    /// Run only the rows whose name contains this; may be repeated
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    only: Vec<String>,
    /// Leave out the rows whose name contains this; may be repeated
    #[arg(long, value_name = "TEXT")]
    except: Vec<String>,
    /// Where to keep the capture and output of each failure [default: target/interop]
    #[arg(long, value_name = "FOLDER")]
    failures: Option<PathBuf>,
    /// The prefix on both machines of rdma-core 45 or later, which the flush cases need
    #[arg(long, value_name = "PREFIX")]
    rdma_core: Option<PathBuf>,
    /// The command that runs another on the remote, without asking for a password
    #[arg(last = true, required = true)]
    prefix: Vec<String>,
}

const EXAMPLE: &str = "Example: tests/interop --netdev eth1 --device mlx5_0 --address 192.0.2.7 -- ssh lab";

/// What stays the same from row to row.
struct Bench {
    netdev: String,
    programs: Vec<CProgram>,
    remote: Remote,
}

fn main() -> ExitCode {
    let options = Options::parse();
    // The harness reports by panicking; `attempt` turns that into a line of the table.
    panic::set_hook(Box::new(|_| {}));
    let host = Host::outside(&options.netdev);
    match attempt(|| run(&options, &host)) {
        Ok(true) => return ExitCode::SUCCESS,
        Ok(false) => {}
        Err(reason) => eprintln!("{}interop: {reason}", host.report()),
    }
    ExitCode::FAILURE
}

/// Prints the table. Returns whether every row passed.
fn run(options: &Options, host: &Host) -> bool {
    let programs = vec![driver::program(options.rdma_core.as_deref()), CProgram::new("tests/c/reject.c")];
    let remote = Remote::prepare(host, &options.prefix, &options.device, &programs);
    let bench = Bench { netdev: options.netdev.clone(), programs, remote };
    let paths: Vec<_> = options.address.iter().map(|&address| Path::to(address, &bench)).collect();

    let mut rows = matrix::rows(&paths);
    let named =
        |row: &Row, texts: &[String]| texts.iter().any(|text| row.name.to_lowercase().contains(&text.to_lowercase()));
    rows.retain(|row| named(row, &options.only) && !named(row, &options.except));
    assert!(!rows.is_empty(), "no row's name contains `{}`", options.only.join("` or `"));
    let width = rows.iter().map(|row| row.name.len()).max().unwrap_or_default();
    let failures = options.failures.clone().unwrap_or_else(|| repository().join("target/interop"));

    println!("{:width$}  {:22}  {} initiates", "", "softverbs initiates", options.device);
    let (mut passed, mut failed) = (0, 0);
    for row in &rows {
        let mut footnotes = Vec::new();
        let [ours, theirs] = [Side::Local, Side::Remote].map(|initiator| {
            let (started, host) = (Instant::now(), Host::outside(&bench.netdev));
            let verdict = match attempt(|| row.run(&bench, &host, initiator)) {
                Ok(pass) => {
                    passed += 1;
                    footnotes.extend(pass.notes);
                    pass.summary
                }
                Err(reason) => {
                    failed += 1;
                    let kept = keep_failure(&failures, row, initiator, &host, &reason);
                    footnotes.push(format!("FAILED, see {}.{{log,pcap}}", kept.display()));
                    footnotes.extend(fs::read_to_string(kept.with_extension("log")).iter().flat_map(|log| cause(log)));
                    "FAILED".into()
                }
            };
            format!("{verdict:14} {:5.1} s", started.elapsed().as_secs_f64())
        });
        println!("{:width$}  {ours}  {theirs}", row.name);
        footnotes.dedup();
        footnotes.iter().for_each(|note| println!("    {note}"));
    }
    println!("interop: {passed} passed, {failed} failed");
    failed == 0
}

/// The lines of a failure's log that most likely explain it.
fn cause(log: &str) -> Vec<String> {
    let telling = |line: &&str| line.starts_with("| FAIL ") && !line.ends_with("the peer has gone");
    log.lines().filter(telling).chain(log.lines().last()).map(|line| line.chars().take(200).collect()).collect()
}

/// Returns the path of what it kept, less the extension.
fn keep_failure(folder: &std::path::Path, row: &Row, initiator: Side, host: &Host, reason: &str) -> PathBuf {
    let name = format!("{} {initiator:?} initiates", row.name).to_lowercase();
    let words: Vec<_> = name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
    let stem = folder.join(words.join("-"));
    let keep = || {
        fs::create_dir_all(folder)?;
        fs::write(stem.with_extension("log"), format!("{}{reason}\n", host.report()))?;
        // A program that never opened the device leaves none.
        let capture = fs::read(host.home().join(row::CAPTURE)).unwrap_or_default();
        fs::write(stem.with_extension("pcap"), capture)
    };
    keep().unwrap_or_else(|error| panic!("cannot write to {}: {error}", folder.display()));
    stem
}
