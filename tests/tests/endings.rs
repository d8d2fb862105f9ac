//! What the device holds back for speed still leaves when the program makes no further call, or ends.

use std::os::unix::process::ExitStatusExt;

use softverbs_tests::workload::{self, figure};
use softverbs_tests::{CProgram, Finished, Layout, Signal, Testbed, driver, on_every_layout};

/// Whether anything is being held at the last moment depends on timing, so each case gets several chances.
const TRIES: usize = 4;

on_every_layout!(
    a_receiver_that_ends_at_once_does_not_fail_its_peer,
    a_target_that_sees_a_write_and_exits_does_not_fail_its_peer,
    the_last_ack_leaves_without_another_call,
    a_burst_leaves_without_another_call,
);

fn testbed(layout: Layout) -> Testbed {
    let bed = Testbed::new(layout);
    let program = CProgram::new("tests/c/last_call.c").with("tests/c/workload/peer.c");
    bed.server.compile(&workload::with_channel(program));
    bed
}

/// Returns the client and the server. A server that has not ended by itself outlives the client.
fn converse(bed: &Testbed, last: &str, ending: &str) -> (Finished, Finished) {
    let mut server = bed.server.run("last_call").arg(last).arg(ending).spawn();
    server.await_output(driver::READY);
    let client = bed.client.run("last_call").arg(last).arg(ending).arg(bed.server.address()).succeed();
    bed.assert_link_used(&client);
    assert_eq!(figure(&client.stdout, "completed"), 301.0, "{ending}");
    assert_eq!(client.explanations(), [""; 0], "{ending}");
    (client, server.finish())
}

fn a_receiver_that_ends_at_once_does_not_fail_its_peer(layout: Layout) {
    let bed = testbed(layout);
    for ending in ["exit", "_exit", "exec", "kill"].repeat(TRIES) {
        let status = converse(&bed, "send", ending).1.status;
        let expected = if ending == "kill" { (None, Some(Signal::KILL.as_raw())) } else { (Some(0), None) };
        assert_eq!((status.code(), status.signal()), expected, "{ending}");
    }
}

fn a_target_that_sees_a_write_and_exits_does_not_fail_its_peer(layout: Layout) {
    let bed = testbed(layout);
    for _ in 0..TRIES {
        assert!(converse(&bed, "write", "exit").1.status.success());
    }
}

fn the_last_ack_leaves_without_another_call(layout: Layout) {
    let bed = testbed(layout);
    for _ in 0..TRIES {
        assert!(converse(&bed, "send", "wait").1.status.success());
    }
}

fn a_burst_leaves_without_another_call(layout: Layout) {
    let bed = testbed(layout);
    for _ in 0..TRIES {
        let (client, server) = converse(&bed, "send", "burst");
        assert_eq!(figure(&client.stdout, "received"), 320.0);
        assert!(server.status.success());
    }
}
