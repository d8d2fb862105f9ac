#![no_main]

use softverbs_fuzz::{cm, in_bounded_memory, sow};

libfuzzer_sys::fuzz_target!(init: sow(cm::seeds), |input: &[u8]| in_bounded_memory(cm::run, input));
