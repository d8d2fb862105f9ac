//! The device as a guest in programs that have ways of their own, and under the tools that people debug with.

use softverbs_tests::{CProgram, Layout, Testbed};

/// What examples/rdma_write.c prints when its message has arrived.
const ARRIVED: &str = "with immediate 42";

fn output_of(source: &str, name: &str) -> String {
    let bed = Testbed::new(Layout::Ring);
    bed.server.compile(&CProgram::new(source));
    bed.server.run(name).succeed().stdout
}

#[test]
fn libibverbs_may_be_loaded_late_and_again() {
    assert_eq!(output_of("tests/c/loading/late_load.c", "late_load"), "softverbs0: RoCE v2\n".repeat(2));
}

#[test]
fn allocator_hooks_may_deregister() {
    assert_eq!(output_of("tests/c/loading/allocator_hooks.c", "allocator_hooks"), "no deadlock\n");
}

#[test]
fn a_daemon_keeps_its_descriptors_and_signals() {
    assert_eq!(output_of("tests/c/loading/daemon.c", "daemon"), "served\n");
}

#[test]
fn address_sanitizer_finds_nothing() {
    let bed = Testbed::new(Layout::Ring);
    bed.server.compile(&CProgram::new("examples/rdma_write.c").flag("-fsanitize=address"));
    let finished = bed.server.run("rdma_write").succeed();
    assert!(finished.stdout.contains(ARRIVED) && !finished.stderr.contains("Sanitizer"), "{}", finished.stderr);
}

#[test]
fn debuggers_and_tracers_work() {
    for tool in [
        "strace -f -o /dev/null",
        "gdb -batch -nx -return-child-result -ex run --args",
        "valgrind --quiet --error-exitcode=9 --leak-check=full --errors-for-leak-kinds=definite",
    ] {
        // On a host of its own, so that it has to start the service.
        let bed = Testbed::new(Layout::Ring);
        bed.server.compile(&CProgram::new("examples/rdma_write.c"));
        let finished = bed.server.run(&format!("{tool} rdma_write")).succeed();
        assert!(finished.stdout.contains(ARRIVED), "{tool}");
        assert_eq!(finished.explanations(), [""; 0], "{tool}");
    }
}

#[test]
fn paths_may_have_spaces() {
    let bed = Testbed::new(Layout::Ring);
    let (softverbs, program) =
        (bed.server.softverbs_path(), bed.server.compile(&CProgram::new("examples/rdma_write.c")));
    let script = "mkdir 'a b'; cp \"$1\" 'a b/soft verbs'; cp \"$2\" 'a b/rdma write'
                  HOME=\"$PWD/a b\" 'a b/soft verbs' run -- 'a b/rdma write'";
    let finished = bed.server.plain("sh -ec").args([script, "sh"]).arg(softverbs).arg(program).succeed();
    assert!(finished.stdout.contains(ARRIVED));
}
