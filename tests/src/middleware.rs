//! What the tests of Debian's middleware and of other registries' have in common.

use std::path::Path;

use crate::{DEVICE, Finished, Host, Program, Testbed};

/// These programs can fall back to TCP or shared memory and still succeed.
#[track_caller]
pub fn assert_carried(bed: &Testbed, program: &Finished, bytes: u64) {
    bed.assert_link_used(program);
    assert!(program.counters()["sent_bytes"] >= bytes, "`{}` sent its data some other way", program.title);
    assert_eq!(program.explanations(), [""; 0], "{}", program.title);
}

/// [`Testbed::pair`] for a server that must have used the device. Returns the client.
pub fn pair(bed: &Testbed, port: u16, command: impl Fn(&Host) -> Program) -> Finished {
    let [client, server] = bed.pair(port, command);
    assert_carried(bed, &server, 1);
    client
}

/// Runs the `ucx_perftest` that is installed under `prefix`. Only its one-sided test gets `one_sided_variables`.
pub fn check_ucx(bed: &Testbed, prefix: &Path, one_sided_variables: &str) {
    for (variables, test, size) in [
        ("", format!("-d {DEVICE}:1 -x rc_verbs -t am_lat"), 8),
        ("", format!("-d {DEVICE}:1 -x ud_verbs -t am_lat"), 8),
        ("", "-t tag_bw".into(), 65536),
        (one_sided_variables, "-t ucp_get".into(), 65536),
    ] {
        let client = pair(bed, 13337, |host| {
            host.run(&format!("env UCX_TLS=rc_verbs,ud_verbs UCX_NET_DEVICES={DEVICE}:1 {variables}"))
                .arg(prefix.join("bin/ucx_perftest"))
                .args(format!("{test} -s {size} -n 100 -w 10").split(' '))
        });
        let result = client.stdout.lines().find_map(|line| line.strip_prefix("Final:"));
        assert_eq!(result.and_then(|row| row.split_whitespace().next()), Some("100"), "{test}");
        assert!(!client.stdout.contains("UCX  ERROR"), "{test}");
        assert_carried(bed, &client, 1);
        let counters = client.counters();
        assert!(counters["sent_bytes"] + counters["received_bytes"] >= 100 * size, "{test}");
    }
}
