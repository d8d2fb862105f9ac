//! QPs on a fake device, a fake clock and a network that the test controls.

#[path = "../../../../wire/tests/frames/mod.rs"]
mod frames;
mod hostile;
mod node;
mod replay;
mod simulation;
mod timelines;
mod tolerance;

/// How many seeded cases to run: `SOFTVERBS_SEEDS`, or a few seconds' worth.
fn seeds(default: u64) -> std::ops::Range<u64> {
    0..std::env::var("SOFTVERBS_SEEDS").map_or(default, |count| count.parse().expect("SOFTVERBS_SEEDS"))
}
