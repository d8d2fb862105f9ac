#![no_main]

use softverbs_fuzz::{in_bounded_memory, packet, sow};

libfuzzer_sys::fuzz_target!(init: sow(packet::seeds), |input: &[u8]| in_bounded_memory(packet::run, input));
