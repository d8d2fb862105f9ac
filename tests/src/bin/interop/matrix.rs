//! The rows of the table.

use softverbs_tests::driver::{self, QpType};

use crate::row::{Loss, Path, Programs, Ready, Row, Work};

const LARGE: &str = "size=16777216";
const READ_PACKETS: u32 = 50;
/// Where ibverbs-utils and perftest exchange addresses.
const TCP: Ready = Ready::TcpPort(18515);

pub fn rows(paths: &[Path]) -> Vec<Row> {
    let mut rows = Vec::new();
    for &path in paths {
        rows.extend(data(path));
    }
    let first = paths[0];
    let driven = |name: &str, cases| Row::new(name, first, Work::Driver(cases));
    rows.push(driven("atomics and atomic write", driver::atomics()));
    rows.push(driven("memory windows", driver::windows()));
    rows.push(driven("flush", driver::flushes()));
    rows.push(driven("PSN wrap", driver::psn_wrap()));
    rows.extend(driver::errors().into_iter().map(|(name, cases)| driven(&format!("error: {name}"), cases)));
    for (percent, packets) in [(1, 500), (5, 100)] {
        let lossy = |name: &str, cases, inside_reads_of| Row {
            loss: Some(Loss { percent, inside_reads_of }),
            ..driven(&format!("{percent}% loss{name}"), cases)
        };
        rows.push(lossy("", driver::streams(packets), None));
        let reads =
            format!("op=read,timeout=15,mtu=1024,size={},count={}", READ_PACKETS * 1024, packets / READ_PACKETS);
        rows.push(lossy(" inside READ responses", vec![reads], Some(READ_PACKETS)));
    }
    for &path in paths {
        let stock = if path.is_ipv4() || paths.len() == 1 { [everywhere(), further()].concat() } else { everywhere() };
        let row = |(name, programs)| Row::new(format!("{name}, {}", path.family()), path, Work::Stock(programs));
        rows.extend(stock.into_iter().map(row));
    }
    rows
}

fn data(path: Path) -> Vec<Row> {
    let mut rows = Vec::new();
    for (mtu, gso) in [(1024, true), (1024, false), (4096, true), (4096, false)] {
        let setting = format!("{}, MTU {mtu}, GSO {}", path.family(), if gso { "on" } else { "off" });
        let row = |name: &str, cases| Row { gso, ..Row::new(format!("{name}, {setting}"), path, Work::Driver(cases)) };
        for qp_type in [QpType::Rc, QpType::Uc, QpType::Ud] {
            rows.push(row(&qp_type.name().to_uppercase(), driver::around_mtu(qp_type, mtu)));
        }
        // These are slow, and half of the settings hold every pair of family, MTU and GSO.
        if path.is_ipv4() == (gso == (mtu == 1024)) {
            rows.push(row("RC 16 MiB", driver::cases(&format!("mtu={mtu}"), &["send", "write", "read"], &[LARGE])));
        }
    }
    rows
}

type Named = (String, Programs);

fn pair(name: &str, target: &str, ready: Ready, initiator: &str, evidence: &'static str) -> Named {
    (name.into(), Programs::new(target, ready, initiator, evidence))
}

/// A program that is its own client when it is given an address.
fn symmetric(command: &str, options: &str, ready: Ready, address: &str, evidence: &'static str) -> Named {
    pair(command, &format!("{command} {options}"), ready, &format!("{command} {options} {address}"), evidence)
}

fn ping_pong(kind: &str) -> Named {
    symmetric(&format!("ibv_{kind}_pingpong"), "-d DEV -g GID -c -e -n 50", TCP, "TARGET", "50 iters in")
}

fn endless((name, programs): Named) -> Named {
    (name, Programs { endless: true, ..programs })
}

/// The stock programs that run over each IP family.
fn everywhere() -> Vec<Named> {
    // Something must be running on the target, or a host with softverbs does not answer at all.
    let (elsewhere, rejected) = ("rping -s -a OWN -p 7175", "RDMA_CM_EVENT_REJECTED, error 8");
    let nobody = Programs::new(elsewhere, Ready::CmListener, "rping -c -a TARGET -p 7174 -C 1", rejected);
    vec![
        pair("rping", "rping -s -a OWN -C 10 -V", Ready::CmListener, "rping -c -a TARGET -C 10 -V -v", "rdma-ping-9:"),
        ("CM reject: no listener".into(), Programs { endless: true, refused: true, ..nobody }),
        pair(
            "CM reject: by the program",
            "reject server OWN",
            Ready::CmListener,
            "reject client TARGET",
            "reason 28: not today",
        ),
        symmetric("udaddy", "-b OWN", Ready::CmListener, "-s TARGET", "return status 0"),
    ]
}

/// Those for which one family is enough.
fn further() -> Vec<Named> {
    let mut all = ["rc", "uc", "ud", "srq"].map(ping_pong).to_vec();
    for verb in ["send", "write", "read", "atomic"] {
        for (kind, evidence) in [("bw", "BW average"), ("lat", "t_typical")] {
            all.push(symmetric(&format!("ib_{verb}_{kind}"), "-d DEV -x GID -F -n 50", TCP, "TARGET", evidence));
        }
    }
    let mckey = "stdbuf -oL mckey -m 239.77.0.1 -b OWN";
    let qperf = "qperf TARGET -cm1 -t 1 rc_lat rc_rdma_read_lat";
    let qperf = Programs::new("qperf", Ready::TcpPort(19765), qperf, "rc_rdma_read_lat:\n    latency");
    all.extend([
        symmetric("ucmatose", "-b OWN", Ready::CmListener, "-s TARGET", "return status 0"),
        pair("rdma_server", "rdma_server -s OWN", Ready::CmListener, "rdma_client -s TARGET", "rdma_client: end 0"),
        endless(symmetric("cmtime", "-c 20", Ready::CmListener, "-s TARGET", "disconnect")),
        // The sender exits without waiting for its sends, so it must post more than the ten that are awaited.
        pair("mckey", mckey, Ready::Output("joined dgid"), &format!("{mckey} -s -C 2000"), "return status 0"),
        symmetric("rstream", "-T v -S 20000 -C 20", Ready::CmListener, "-s TARGET", "custom"),
        symmetric("riostream", "-T v -S 20000 -C 20", Ready::CmListener, "-s TARGET", "custom"),
        ("qperf".into(), Programs { endless: true, invites_early: true, ..qperf }),
        symmetric("fi_pingpong", "-p verbs -e msg -c -S 4096 -I 20", Ready::TcpPort(47592), "TARGET", "usec/xfer"),
    ]);
    all
}
