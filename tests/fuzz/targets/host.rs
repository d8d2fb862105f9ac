#![no_main]

use softverbs_fuzz::{host, in_bounded_memory, sow};

libfuzzer_sys::fuzz_target!(
    init: {
        host::isolate();
        sow(host::seeds);
    },
    |input: &[u8]| in_bounded_memory(host::run, input)
);
