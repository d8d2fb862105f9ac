//! The counters that the device prints when it closes.

use std::collections::BTreeMap;
use std::ops::Index;

pub(crate) const PREFIX: &str = "softverbs: counters";

/// Counters by name, summed over every report in a program's output.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Counters(BTreeMap<String, u64>);

impl Counters {
    /// `None` if `output` holds no report.
    pub fn parse(output: &str) -> Option<Self> {
        let mut reports = output.lines().filter_map(|line| Some(line.split_once(PREFIX)?.1)).peekable();
        reports.peek()?;
        let mut counters = BTreeMap::new();
        for field in reports.flat_map(str::split_whitespace) {
            let parsed = field.split_once('=').and_then(|(name, value)| Some((name, value.parse::<u64>().ok()?)));
            let (name, value) = parsed.unwrap_or_else(|| panic!("`{field}` is not a counter"));
            *counters.entry(name.to_owned()).or_default() += value;
        }
        Some(Self(counters))
    }
}

impl Index<&str> for Counters {
    type Output = u64;

    #[track_caller]
    fn index(&self, name: &str) -> &u64 {
        let Some(value) = self.0.get(name) else { panic!("there is no counter named {name}") };
        value
    }
}
