//! Whatever a forked child does, its parent's connections go on.

use softverbs_tests::{CProgram, Layout, Testbed, on_every_layout};

on_every_layout!(the_parent_is_unharmed);

fn the_parent_is_unharmed(layout: Layout) {
    let bed = Testbed::new(layout);
    bed.server.compile(&CProgram::new("tests/c/fork.c"));
    for child in ["exit", "exec", "reopen", "query", "destroy", "linger"] {
        let parent = bed.server.run("fork").arg(child).succeed();
        assert!(parent.stdout.ends_with("the parent went on\n"), "{child}");
        assert!(parent.counters()["received_packets"] > 0);
    }
}
