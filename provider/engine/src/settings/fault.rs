//! The value of `--fault`.

use std::time::Duration;

use super::{choose, items};

const LONGEST_DELAY: Duration = Duration::from_secs(10);

/// The share of packets that each fault hits, and the delay of all that are sent.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct FaultRates {
    pub loss: f64,
    pub reorder: f64,
    pub duplicate: f64,
    pub corrupt: f64,
    pub delay: Duration,
}

impl FaultRates {
    pub(super) fn parse(list: &str) -> Result<FaultRates, String> {
        type Setter = fn(&mut FaultRates, &str) -> Result<(), String>;
        let setters: [(&str, Setter); 5] = [
            ("loss", |rates, text| share(text).map(|value| rates.loss = value)),
            ("reorder", |rates, text| share(text).map(|value| rates.reorder = value)),
            ("duplicate", |rates, text| share(text).map(|value| rates.duplicate = value)),
            ("corrupt", |rates, text| share(text).map(|value| rates.corrupt = value)),
            ("delay", |rates, text| delay(text).map(|value| rates.delay = value)),
        ];
        let mut rates = FaultRates::default();
        for item in items(list) {
            let (name, value) = item.split_once('=').ok_or("expected a list such as loss=0.5%,delay=2ms")?;
            choose(name, &setters)?(&mut rates, &value.trim().to_lowercase())?;
        }
        if rates.loss + rates.reorder + rates.duplicate + rates.corrupt > 1.0 + 1e-9 {
            return Err("a packet meets at most one fault, so the shares may add up to at most 100%".into());
        }
        Ok(rates)
    }
}

fn share(text: &str) -> Result<f64, String> {
    let value = match text.strip_suffix('%') {
        Some(percent) => percent.trim().parse().map(|percent: f64| percent / 100.0),
        None => text.parse(),
    };
    match value {
        // A bare 1 may mean 1% or all.
        Ok(value) if (1.0..=100.0).contains(&value) && !text.ends_with('%') => {
            Err(format!("write a percentage with its sign, as {text}%, or a fraction below 1"))
        }
        Ok(value) if (0.0..=1.0).contains(&value) => Ok(value),
        _ => Err(format!("{text:?} is not a share from 0% to 100%, such as 1% or 0.01")),
    }
}

fn delay(text: &str) -> Result<Duration, String> {
    let units = [("ms", 1e-3), ("us", 1e-6), ("µs", 1e-6), ("μs", 1e-6), ("ns", 1e-9), ("s", 1.0)];
    let seconds =
        units.iter().find_map(|(unit, scale)| Some(text.strip_suffix(unit)?.trim().parse::<f64>().ok()? * scale));
    seconds
        .or((text == "0").then_some(0.0))
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .filter(|delay| *delay <= LONGEST_DELAY)
        .ok_or_else(|| {
            format!("{text:?} is not a time up to {LONGEST_DELAY:?} with its unit, such as 2ms, 500us or 1s")
        })
}
