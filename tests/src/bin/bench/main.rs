//! The benchmark. docs/performance.md describes its method.

mod cases;
mod chart;
mod document;
mod guest;
mod line;
mod measure;
mod site;
mod tool;

use std::process::ExitCode;
use std::time::Instant;
use std::{fs, panic, thread};

use clap::{Parser, ValueEnum};
use softverbs_tests::attempt;

use cases::{Case, Suite};
use line::Line;
use measure::{Effort, Sites};

/// Times softverbs against kernel rxe, against UCX, and across its features.
///
/// Fails if a case cannot be measured. A missed target is reported, and is no failure.
#[derive(Parser)]
#[command(bin_name = "tests/bench", after_help = "Example: tests/bench ucx --only '64 KiB' --only 'one host' -r 5")]
struct Options {
    /// The suites to run [default: all]
    #[arg(value_name = "SUITE")]
    suites: Vec<Suite>,
    /// Run only the cases whose name or place contains this; if repeated, all must match
    #[arg(long, value_name = "TEXT")]
    only: Vec<String>,
    /// How many runs each median is taken from
    #[arg(short, long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    repetitions: u16,
    /// How long one run should last [default: 0.4 against rxe, 0.5 against UCX, otherwise 0.15]
    #[arg(short, long, value_parser = parse_seconds)]
    seconds: Option<f64>,
    /// Put the results into docs/performance.md and its chart, keeping the rows that were not run
    #[arg(long)]
    write_docs: bool,
    /// Print the cases without running them
    #[arg(long)]
    list: bool,
    /// This is the copy inside the guest.
    #[arg(long, hide = true)]
    in_guest: bool,
}

fn parse_seconds(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|seconds| (0.001..=60.0).contains(seconds)).ok_or("expected a number from 0.001 to 60")
}

impl Options {
    fn selects(&self, case: &Case) -> bool {
        let title = format!("{}, {}", case.name, case.place.name()).to_lowercase();
        self.only.iter().all(|text| title.contains(&text.to_lowercase()))
    }

    fn effort(&self, suite: Suite) -> Effort {
        Effort { repetitions: self.repetitions, seconds: self.seconds.unwrap_or(suite.seconds()) }
    }
}

fn main() -> ExitCode {
    let options = Options::parse();
    // The harness reports by panicking; `attempt` turns that into a message.
    panic::set_hook(Box::new(|_| {}));
    match attempt(|| run(&options)) {
        Ok(0) => return ExitCode::SUCCESS,
        Ok(_) => {}
        Err(reason) => eprintln!("bench: {reason}"),
    }
    ExitCode::FAILURE
}

/// Returns how many cases failed.
fn run(options: &Options) -> usize {
    let (mut selected, mut failed) = (0, 0);
    for &suite in Suite::value_variants() {
        let mut cases = suite.cases();
        cases.retain(|case| options.selects(case));
        if cases.is_empty() || !options.suites.is_empty() && !options.suites.contains(&suite) {
            continue;
        }
        selected += cases.len();
        if options.list {
            cases.iter().for_each(|case| println!("{:5}  {}, {}", suite.name(), case.name, case.place.name()));
        } else if options.in_guest {
            guest::introduce_itself();
            measure_here(&cases, options.effort(suite), true);
        } else {
            failed += run_suite(suite, &cases, options);
        }
    }
    assert!(selected > 0, "no case matches; --list shows them");
    failed
}

fn run_suite(suite: Suite, cases: &[Case], options: &Options) -> usize {
    let (started, effort) = (Instant::now(), options.effort(suite));
    println!("\n{}", line::aligned(line::HEADINGS));
    let (lines, peer) = match suite {
        Suite::Rxe => guest::measure(&options.only, effort, cases.len()),
        Suite::Ucx => (measure_here(cases, effort, false), tool::ucx_version()),
        Suite::Width => (measure_here(cases, effort, false), String::new()),
    };
    let count = |verdict| lines.iter().filter(|line| line.verdict == verdict).count();
    // A guest that dies reports nothing of its remaining cases.
    let failed = count(line::FAILED) + cases.len() - lines.len();
    let (met, missed, seconds) = (count(line::MET), count(line::MISSED), started.elapsed().as_secs());
    println!("{}: {met} targets met, {missed} missed, {failed} cases failed, in {seconds} s", suite.name());
    if options.write_docs {
        let Effort { repetitions, seconds } = effort;
        let caption = format!("{}{peer}. Medians of {repetitions} runs of about {seconds} s.", machine());
        document::merge(suite, &lines, &caption);
    }
    failed
}

fn measure_here(cases: &[Case], effort: Effort, in_guest: bool) -> Vec<Line> {
    let mut sites = Sites::new(in_guest);
    let measure = |case| {
        let line = measure::case(case, effort, &mut sites);
        println!("{}", line::aligned(line.cells()));
        line
    };
    cases.iter().map(measure).collect()
}

fn machine() -> String {
    let processors = fs::read_to_string("/proc/cpuinfo").expect("/proc is mounted");
    let model = processors.lines().find_map(|line| Some(line.strip_prefix("model name")?.split_once(": ")?.1));
    let cores = thread::available_parallelism().expect("the affinity is readable");
    format!("{}, {cores} cores, Linux {}", model.unwrap_or(std::env::consts::ARCH), sysctl("kernel/osrelease"))
}

fn sysctl(name: &str) -> String {
    fs::read_to_string(format!("/proc/sys/{name}")).expect("/proc is mounted").trim().into()
}
