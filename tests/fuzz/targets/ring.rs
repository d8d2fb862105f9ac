#![no_main]

use softverbs_fuzz::{in_bounded_memory, ring, sow};

libfuzzer_sys::fuzz_target!(init: sow(ring::seeds), |input: &[u8]| in_bounded_memory(ring::run, input));
