//! A case's result as a row of a Markdown table. The terminal shows it, the guest reports it and the docs keep it.

use std::fmt;

use crate::cases::{Case, Target};
use crate::tool::Metric;

pub const HEADINGS: [&str; 8] = ["Case", "Where", "softverbs", "Against", "Its figure", "Ratio", "Target", "Verdict"];
const WIDTHS: [usize; 8] = [54, 16, 26, 18, 26, 6, 10, 7];

pub const MET: &str = "met";
pub const MISSED: &str = "missed";
pub const FAILED: &str = "failed";

#[derive(Clone, Copy)]
pub struct Figure {
    pub metric: Metric,
    pub value: f64,
    /// Half the range of the runs, as a share of the value.
    pub spread: f64,
    pub p99: Option<f64>,
}

/// To three significant digits, where the whole part has fewer.
fn rounded(value: f64) -> String {
    let decimals = if value == 0.0 { 0 } else { (2.0 - value.log10().floor()).clamp(0.0, 3.0) as usize };
    format!("{value:.decimals$}")
}

fn with_unit(value: f64, metric: Metric) -> String {
    let (scale, unit) = match metric {
        Metric::Latency => (1.0, "µs"),
        Metric::Rate if value < 1e6 => (1e3, "k/s"),
        Metric::Rate => (1e6, "M/s"),
        Metric::Bandwidth(_) if value < 1e9 => (1e6, "MB/s"),
        Metric::Bandwidth(_) => (1e9, "GB/s"),
        Metric::Overflows => return format!("{value:.0}"),
        Metric::Amount { unit, .. } => (1.0, unit),
    };
    format!("{} {unit}", rounded(value / scale))
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&with_unit(self.value, self.metric))?;
        if self.spread.is_finite() && self.spread >= 0.005 {
            write!(f, " ±{:.0}%", self.spread * 100.0)?;
        }
        self.p99.map_or(Ok(()), |p99| write!(f, ", p99 {}", rounded(p99)))
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Line {
    pub case: String,
    pub place: String,
    pub ours: String,
    pub rival: String,
    pub theirs: String,
    pub ratio: String,
    pub target: String,
    pub verdict: String,
}

impl Line {
    /// A job that failed has no figure.
    pub fn new(case: &Case, ours: Option<Figure>, theirs: Option<Figure>) -> Self {
        let metric = case.ours.metric;
        let ratio = ours.zip(theirs).map(|(ours, theirs)| match metric {
            Metric::Latency => theirs.value / ours.value,
            _ => ours.value / theirs.value,
        });
        let value = ours.map(|figure| figure.value);
        let (target, is_met) = match case.target {
            Some(Target::Ratio(least)) => (format!("{least}×"), ratio.map(|ratio| ratio >= least)),
            Some(Target::Below(limit)) => (format!("< {}", with_unit(limit, metric)), value.map(|value| value < limit)),
            Some(Target::Zero) => ("0".into(), value.map(|value| value == 0.0)),
            None => (String::new(), None),
        };
        let has_failed = ours.is_none() || case.rival.is_some() && theirs.is_none();
        let show = |figure: Option<Figure>| figure.map_or(FAILED.into(), |figure| figure.to_string());
        Self {
            ours: show(ours),
            theirs: case.rival.as_ref().map(|_| show(theirs)).unwrap_or_default(),
            ratio: ratio.map(|ratio| format!("{}×", rounded(ratio))).unwrap_or_default(),
            target,
            verdict: if has_failed { FAILED } else { is_met.map_or("", |is_met| if is_met { MET } else { MISSED }) }
                .into(),
            ..Self::blank(case)
        }
    }

    pub fn blank(case: &Case) -> Self {
        let rival = case.rival.as_ref().map_or("", |(name, _)| name).into();
        Self { case: case.name.clone(), place: case.place.name().into(), rival, ..Self::default() }
    }

    pub fn is_about(&self, case: &Case) -> bool {
        let other = Self::blank(case);
        (&self.case, &self.place, &self.rival) == (&other.case, &other.place, &other.rival)
    }

    pub fn cells(&self) -> [&str; 8] {
        let Self { case, place, ours, rival, theirs, ratio, target, verdict } = self;
        [case, place, ours, rival, theirs, ratio, target, verdict].map(String::as_str)
    }

    pub fn parse(row: &str) -> Option<Self> {
        let [case, place, ours, rival, theirs, ratio, target, verdict] = cells_of(row)?;
        Some(Self { case, place, ours, rival, theirs, ratio, target, verdict })
    }
}

/// The cells of a table's row, if it has `N`.
pub fn cells_of<const N: usize>(row: &str) -> Option<[String; N]> {
    let cells = row.strip_prefix('|')?.strip_suffix('|')?.split('|');
    cells.map(|cell| cell.trim().to_owned()).collect::<Vec<_>>().try_into().ok()
}

pub fn row(cells: impl IntoIterator<Item = impl fmt::Display>) -> String {
    cells.into_iter().map(|cell| format!("| {cell} ")).collect::<String>() + "|"
}

pub fn aligned(cells: [&str; 8]) -> String {
    row(cells.into_iter().zip(WIDTHS).map(|(cell, width)| format!("{cell:width$}")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cases::Suite;

    fn judge(case: &Case, ours: Option<f64>, theirs: f64) -> Line {
        let figure = |value| Figure { metric: case.ours.metric, value, spread: 0.0, p99: None };
        Line::new(case, ours.map(figure), Some(figure(theirs)))
    }

    #[test]
    fn a_higher_ratio_is_better_for_every_metric() {
        let [latency, rate, ..] = &Suite::Rxe.cases()[..] else { panic!("too few cases") };
        assert_eq!(judge(latency, Some(4.0), 24.0).cells()[2..], ["4.00 µs", "rxe", "24.0 µs", "6.00×", "5×", MET]);
        assert_eq!(judge(rate, Some(4e5), 1e5).cells()[2..], ["400 k/s", "rxe", "100 k/s", "4.00×", "5×", MISSED]);
        assert_eq!(judge(rate, None, 1e5).cells()[2..], [FAILED, "rxe", "100 k/s", "", "5×", FAILED]);
    }
}
