//! What each fuzz target does with an input, and what must hold meanwhile.
//!
//! Each module has `run`, and `seeds`, which turns a capture into inputs to start from.

pub mod cm;
pub mod decode;
pub mod host;
mod mad;
pub mod packet;
pub mod qp;
pub mod ring;

use std::path::Path;
use std::{env, fs};

use peak_alloc::PeakAlloc;
use serde::Serialize;
use serde::de::DeserializeOwned;

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

/// Half of it is the buffer of the library that reads captures.
const MOST_HEAP: usize = 16 << 20;

/// Adds the seeds from each file in `SOFTVERBS_FUZZ_CAPTURES` to `SOFTVERBS_FUZZ_CORPUS`. A replay sets neither.
pub fn sow(seeds: fn(&[u8]) -> Vec<Vec<u8>>) {
    let [Some(captures), Some(corpus)] = ["SOFTVERBS_FUZZ_CAPTURES", "SOFTVERBS_FUZZ_CORPUS"].map(env::var_os) else {
        return;
    };
    for capture in fs::read_dir(captures).unwrap().map(Result::unwrap) {
        for (index, seed) in seeds(&fs::read(capture.path()).unwrap()).iter().enumerate() {
            fs::write(Path::new(&corpus).join(format!("{}-{index}", capture.file_name().display())), seed).unwrap();
        }
    }
}

/// Fails a target that needs much memory for an input, or keeps any.
pub fn in_bounded_memory(target: fn(&[u8]), input: &[u8]) {
    let leaks = || {
        let before = HEAP.current_usage();
        HEAP.reset_peak_usage();
        target(input);
        assert!(HEAP.peak_usage() - before <= MOST_HEAP, "it took {} bytes", HEAP.peak_usage() - before);
        HEAP.current_usage() > before
    };
    // The first run may have filled a lazy static.
    assert!(!(leaks() && leaks()), "memory leaked");
}

/// Reads an input as a script. Bytes that start no step are skipped, so one mutation spoils few steps.
fn steps<Step: DeserializeOwned>(mut input: &[u8]) -> impl Iterator<Item = Step> {
    std::iter::from_fn(move || {
        loop {
            if let Ok((step, rest)) = postcard::take_from_bytes(input) {
                input = rest;
                return Some(step);
            }
            input = input.get(1..)?;
        }
    })
}

/// The input from which [`steps`] reads these.
fn script<Step: Serialize>(steps: impl IntoIterator<Item = Step>) -> Vec<u8> {
    steps.into_iter().fold(Vec::new(), |input, step| postcard::to_extend(&step, input).unwrap())
}
