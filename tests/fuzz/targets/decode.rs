#![no_main]

use softverbs_fuzz::{decode, in_bounded_memory, sow};

libfuzzer_sys::fuzz_target!(init: sow(decode::seeds), |input: &[u8]| in_bounded_memory(decode::run, input));
