//! `softverbs doctor`, on machines with something wrong.

use softverbs_tests::{Finished, Layout, NETDEV, Testbed, newer_rdma_core};

use crate::assert_mentions;

/// Checks the mark and the text of one subject.
#[track_caller]
fn assert_verdict(doctor: &Finished, mark: &str, subject: &str, parts: &[&str]) {
    let head = format!("{mark:<4}  {subject}");
    let mut lines = doctor.stdout.lines().skip_while(|line| !line.starts_with(&head));
    let Some(first) = lines.next() else { panic!("no {head:?} in:\n{}", doctor.stdout) };
    let text = [first].into_iter().chain(lines.take_while(|line| line.starts_with(' '))).collect::<Vec<_>>().join("\n");
    println!("{text}");
    assert_mentions(&text, parts);
    assert_eq!(doctor.status.success(), !doctor.stdout.contains("FAIL"));
}

#[test]
fn a_healthy_machine_carries_a_message_on_both_links() {
    let bed = Testbed::new(Layout::Ring);
    for arguments in ["doctor".into(), format!("doctor --netdev {NETDEV}")] {
        let doctor = bed.client.softverbs(&arguments).env("SOFTVERBS_FAULT", "loss=100%").succeed();
        assert_verdict(&doctor, "ok", "libibverbs", &["rdma-core"]);
        assert_verdict(&doctor, "ok", "environment", &["SOFTVERBS_FAULT=loss=100%"]);
        assert_verdict(&doctor, "ok", "interfaces", &[&bed.client.address(), NETDEV]);
        assert_verdict(&doctor, "ok", "shared memory", &["arrived intact"]);
        assert_verdict(&doctor, "ok", "UDP port 4791", &["arrived intact"]);
    }
}

#[test]
fn it_uses_the_libibverbs_that_a_program_would() {
    let bed = Testbed::new(Layout::Ring);
    bed.client.plain("sh -c").arg("mkdir broken && : >broken/libibverbs.so.1").succeed();
    let doctor = bed.client.softverbs("doctor").env("LD_LIBRARY_PATH", "broken").finish();
    assert_verdict(&doctor, "FAIL", "libibverbs", &["broken/libibverbs.so.1", "install libibverbs1"]);

    let Some(prefix) = newer_rdma_core() else { return };
    let doctor = bed.client.softverbs("doctor").env("LD_LIBRARY_PATH", prefix.join("lib")).succeed();
    assert_verdict(&doctor, "ok", "libibverbs", &[prefix.canonicalize().unwrap().to_str().unwrap()]);
    assert_verdict(&doctor, "ok", "shared memory", &["arrived intact"]);
}

#[test]
fn a_taken_port_is_a_failure_only_for_netdev() {
    let bed = Testbed::new(Layout::Ring);
    let script = "import socket; s = socket.socket(type=socket.SOCK_DGRAM); s.bind(('', 4791)); input('bound')";
    let mut squatter = bed.client.plain("/usr/bin/python3 -u -c").arg(script).spawn();
    squatter.await_output("bound");
    let doctor = bed.client.softverbs("doctor").succeed();
    assert_verdict(&doctor, "ok", "shared memory", &["arrived intact"]);
    assert_verdict(&doctor, "warn", "UDP port 4791", &["is held by", "only --netdev and --link udp"]);
    let doctor = bed.client.softverbs(&format!("doctor --netdev {NETDEV}")).finish();
    assert_verdict(&doctor, "FAIL", "UDP port 4791", &["is held by"]);
}

#[test]
fn a_firewall_shows_because_the_message_is_really_sent() {
    let bed = Testbed::new(Layout::Ring);
    let rules = "add table inet t; add chain inet t c { type filter hook input priority 0; }; \
                 add rule inet t c udp dport 4791 drop";
    bed.client.admin("nft").arg(rules).succeed();
    assert_verdict(&bed.client.softverbs("doctor").succeed(), "warn", "UDP port 4791", &["not delivered", "firewall"]);
}

#[test]
fn it_says_what_to_fix() {
    let bed = Testbed::new(Layout::Ring);
    let doctor = bed.client.plain("prlimit --nofile=200").arg(bed.client.softverbs_path()).arg("doctor");
    let doctor = doctor.env("SOFTVERBS_CAPS", "lax").args(["--netdev", "eth9"]).finish();
    assert_verdict(&doctor, "warn", "descriptors", &["200", "ulimit -n"]);
    assert_verdict(&doctor, "FAIL", "environment", &["SOFTVERBS_CAPS", "strict, clamp"]);
    assert_verdict(&doctor, "FAIL", "interfaces", &["eth9", NETDEV]);

    bed.client.admin(&format!("ip link set {NETDEV} down")).succeed();
    bed.client.admin("ip link set lo down").succeed();
    assert_verdict(&bed.client.softverbs("doctor").succeed(), "warn", "UDP port 4791", &["interface lo is down"]);
    let doctor = bed.client.softverbs(&format!("doctor --netdev {NETDEV}")).finish();
    assert_verdict(&doctor, "FAIL", "interfaces", &[&format!("ip link set {NETDEV} up")]);
}
