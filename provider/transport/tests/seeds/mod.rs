//! Running a test for many seeds.

use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;

/// Runs `case` for as many seeds as `SOFTVERBS_SEEDS` says, which may also be a range such as `70..71`.
pub fn for_each(usual_count: u64, mut case: impl FnMut(&mut Rng)) {
    let seeds = std::env::var("SOFTVERBS_SEEDS").map_or(0..usual_count, |text| {
        let (first, end) = text.split_once("..").unwrap_or(("0", &text));
        let number = |text: &str| text.parse().expect("SOFTVERBS_SEEDS is a count or a range");
        number(first)..number(end)
    });
    for seed in seeds {
        let outcome = catch_unwind(AssertUnwindSafe(|| case(&mut Rng::with_seed(seed))));
        assert!(outcome.is_ok(), "SOFTVERBS_SEEDS={seed}..{} repeats this failure", seed + 1);
    }
}
