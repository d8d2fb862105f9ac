//! Runs a case's jobs in turn, long enough to mean something, and takes medians.

use std::collections::HashMap;
use std::time::Duration;

use softverbs_tests::attempt;

use crate::cases::{Case, Job};
use crate::line::{Figure, Line};
use crate::site::{Condition, End, Place, Site, Stack};
use crate::tool::{Metric, Run, Sample, Tool};

/// A run that lasts less than this share of the time asked for only tells how many messages the next one needs.
const LONG_ENOUGH: f64 = 0.5;
const MOST_TRIES: u32 = 5;
/// What a program may take beyond the time asked for, before it counts as hung.
const GRACE: Duration = Duration::from_secs(20);

#[derive(Clone, Copy)]
pub struct Effort {
    pub repetitions: u16,
    pub seconds: f64,
}

/// The sites made so far. Each serves until something fails on it.
pub struct Sites {
    made: HashMap<(Place, Stack, Condition), Site>,
    in_guest: bool,
}

impl Sites {
    pub fn new(in_guest: bool) -> Self {
        Self { made: HashMap::new(), in_guest }
    }

    /// After a failure, says why and shows what the last two programs wrote.
    fn with<T>(&mut self, place: Place, job: &Job, work: impl FnOnce(&Site) -> T) -> Option<T> {
        let key = (place, job.stack, job.condition);
        let made = &mut self.made;
        let result = attempt(|| work(made.entry(key).or_insert_with(|| Site::new(place, job.stack, job.condition))));
        let spent = if result.is_err() || job.condition == Condition::Fresh { made.remove(&key) } else { None };
        if let Err(reason) = &result {
            let report = spent.map(|site| site.host(End::Server).report()).unwrap_or_default();
            let start = report.rmatch_indices("==== ").nth(1).map_or(0, |(start, _)| start);
            report[start..].lines().chain([reason.as_str()]).for_each(|line| eprintln!("    {line}"));
        }
        result.ok()
    }
}

/// One job's runs so far.
struct Series<'a> {
    job: &'a Job,
    /// For a tool that cannot be given a time.
    count: f64,
    /// `None` once a run has failed.
    samples: Option<Vec<Sample>>,
}

impl Series<'_> {
    fn sample(&mut self, site: &Site, seconds: f64) -> Sample {
        let timeout = GRACE + Duration::from_secs_f64(4.0 * seconds);
        for _ in 0..MOST_TRIES {
            let run = Run { site, metric: self.job.metric, count: self.count.ceil() as u64, seconds, timeout };
            let sample = run.of(&self.job.tool);
            let Some(lasted) = sample.seconds else { return sample };
            // perftest prints 0 or infinity when its own measurement of the clock was disturbed.
            if lasted.is_normal() {
                self.count *= (seconds / lasted).min(100.0);
                if lasted >= LONG_ENOUGH * seconds {
                    return sample;
                }
            }
        }
        panic!("{MOST_TRIES} runs in a row were too short or gave no figure")
    }

    fn figure(self) -> Option<Figure> {
        let samples = self.samples?;
        let values = sorted(samples.iter().map(|sample| sample.value));
        let tails = sorted(samples.iter().filter_map(|sample| sample.p99));
        let (least, most) = (values[0], values[values.len() - 1]);
        // One overflow is one too many, whichever run it was in.
        let value = if self.job.metric == Metric::Overflows { most } else { median(&values)? };
        Some(Figure { metric: self.job.metric, value, spread: (most - least) / 2.0 / value, p99: median(&tails) })
    }
}

fn sorted(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values
}

fn median(sorted: &[f64]) -> Option<f64> {
    Some((sorted.get(sorted.len() / 2)? + sorted[(sorted.len() - 1) / 2]) / 2.0)
}

/// A guess at the seconds that a message takes. It only sets the first run's count, and a poor one costs another run.
fn first_guess(job: &Job, place: Place, in_guest: bool) -> f64 {
    let in_memory = place == Place::OneHost && job.stack != Stack::UcxTcp;
    // A round trip and a small message in microseconds, and bytes in a microsecond.
    let (round_trip, message, bandwidth) = match (job.stack, in_guest, in_memory) {
        (Stack::Rxe, ..) => (50.0, 13.0, 130.0),
        (_, true, true) => (5.0, 1.5, 1_500.0),
        (_, true, false) => (25.0, 3.0, 300.0),
        (_, false, true) => (0.6, 0.08, 20_000.0),
        (Stack::UcxTcp, false, false) => (7.0, 3.0, 4_000.0),
        (_, false, false) => (7.0, 0.3, 4_000.0),
    };
    let microseconds = match (&job.tool, job.metric) {
        // A program that spins on memory gives up the core only at the end of its time slice.
        _ if job.condition == Condition::Cores(1) => 1_000.0,
        // With events, both ends sleep.
        (Tool::Perftest { command, .. }, Metric::Latency) if command.ends_with("-e") => 30.0,
        (_, Metric::Latency) | (Tool::Rstream { .. }, Metric::Rate) => round_trip,
        (_, Metric::Bandwidth(size)) => message + size as f64 / bandwidth,
        _ => message,
    };
    microseconds * 1e-6
}

pub fn case(case: &Case, effort: Effort, sites: &mut Sites) -> Line {
    let start = |job| {
        let count = effort.seconds / first_guess(job, case.place, sites.in_guest);
        Series { job, count, samples: Some(Vec::new()) }
    };
    let (mut ours, mut theirs) = (start(&case.ours), case.rival.as_ref().map(|(_, job)| start(job)));
    for _ in 0..effort.repetitions {
        for series in [&mut ours].into_iter().chain(&mut theirs) {
            let Some(mut samples) = series.samples.take() else { continue };
            if let Some(sample) = sites.with(case.place, series.job, |site| series.sample(site, effort.seconds)) {
                samples.push(sample);
                series.samples = Some(samples);
            }
        }
    }
    Line::new(case, ours.figure(), theirs.and_then(Series::figure))
}
