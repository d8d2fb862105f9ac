//! The programs that the benchmark and the tests of the device's budgets share.

use std::path::Path;

use crate::CProgram;

/// tests/c/workload, whose main.c explains it. Flush needs a newer `rdma_core` than Debian 12's.
pub fn program(rdma_core: Option<&Path>) -> CProgram {
    let program = with_channel(CProgram::new("tests/c/workload")).flag("-O2");
    match rdma_core {
        Some(prefix) => program.rdma_core(prefix).flag("-DHAVE_FLUSH"),
        None => program,
    }
}

/// Adds the driver's TCP channel and reports, which tests/c/workload/peer.c builds on.
pub fn with_channel(program: CProgram) -> CProgram {
    program.with("tests/c/driver/channel.c").with("tests/c/driver/report.c")
}

/// `default_buffer PROGRAM...` denies larger receive buffers to a program and to the host service that it starts.
pub fn default_buffer() -> CProgram {
    const LINUX_DEFAULT: u32 = 212_992;
    let setting = std::fs::read_to_string("/proc/sys/net/core/rmem_default").expect("/proc is mounted");
    assert_eq!(setting.trim().parse(), Ok(LINUX_DEFAULT), "this needs net.core.rmem_default at Linux's default");
    CProgram::new("tests/c/default_buffer.c")
}

/// The number after `name=` in a program's output.
#[track_caller]
pub fn figure(output: &str, name: &str) -> f64 {
    let found = output.split_whitespace().find_map(|word| word.strip_prefix(name)?.strip_prefix('=')?.parse().ok());
    let Some(figure) = found else { panic!("the output has no `{name}`") };
    figure
}
