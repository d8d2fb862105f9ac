#![no_main]

use softverbs_fuzz::{in_bounded_memory, qp, sow};

libfuzzer_sys::fuzz_target!(init: sow(qp::seeds), |input: &[u8]| in_bounded_memory(qp::run, input));
