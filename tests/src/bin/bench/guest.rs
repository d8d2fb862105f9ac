//! The guest that has kernel rxe. A copy of the benchmark runs inside it, and so times both devices there.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::{env, fs};

use softverbs_tests::{Host, repository};

use crate::line::Line;
use crate::measure::Effort;
use crate::site::{End, Place};

/// Starts the line in which the guest describes itself.
const KERNEL: &str = "guest kernel: ";

/// rxe works only in the first network namespace, so both ends of its veth are there, each with a device. Packets
/// cross it because each device sends on its own interface.
const RXE_VETH: &str = "
    [ ! -e /sys/class/net/server ] || exit 0
    ip link add server mtu 4200 type veth peer client mtu 4200
    number=1
    for end in server client; do
        sysctl -qw net.ipv6.conf.$end.disable_ipv6=1 net.ipv4.conf.$end.accept_local=1
        ip address add 10.78.0.$number/24 dev $end
        ip link set $end up
        rdma link add rxe_$end type rxe netdev $end
        until grep -qs ffff:0a4e /sys/class/infiniband/rxe_$end/ports/1/gids/1; do sleep 0.1; done
        number=2
    done";

pub fn add_rxe_veth(host: &Host) {
    host.as_caller(&["sh", "-ec", RXE_VETH].map(String::from)).succeed();
}

pub fn rxe_device(place: Place, end: End) -> &'static str {
    match (place, end) {
        (Place::OneHost, _) => "rxe0",
        (_, End::Server) => "rxe_server",
        (_, End::Client) => "rxe_client",
    }
}

pub fn rxe_veth_packets() -> u64 {
    let count = fs::read_to_string("/sys/class/net/client/statistics/tx_packets").expect("the veth exists");
    count.trim().parse().expect("a count is a number")
}

pub fn introduce_itself() {
    println!("{KERNEL}{}", crate::sysctl("kernel/osrelease"));
}

/// Boots the guest and passes on what it prints. Returns its results, and words about it for a caption.
pub fn measure(only: &[String], effort: Effort, cases: usize) -> (Vec<Line>, String) {
    let binary = env::var("SOFTVERBS_TEST_BINARY").expect("run this as tests/bench, which builds softverbs");
    let mut vm = Command::new(repository().join("tests/rxe/vm"));
    // Only a guest whose kernel has hung takes this long: it ends each program that does.
    let limit = 180.0 + cases as f64 * f64::from(effort.repetitions) * (10.0 + 8.0 * effort.seconds);
    vm.args(["timeout", "--foreground", &limit.to_string()]);
    vm.arg(repository().join("tests/rxe/guest")).args(["env", &format!("SOFTVERBS_TEST_BINARY={binary}")]);
    vm.arg(env::current_exe().expect("the running executable has a path")).args(["rxe", "--in-guest"]);
    vm.args([format!("--repetitions={}", effort.repetitions), format!("--seconds={}", effort.seconds)]);
    vm.args(only.iter().map(|text| format!("--only={text}")));
    // The guest's command is cut off when its input ends, so that stays open.
    let mut vm = vm.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().expect("tests/rxe/vm can be run");

    let (mut lines, mut caption) = (Vec::new(), String::new());
    for text in BufReader::new(vm.stdout.take().expect("it is piped")).lines().map_while(Result::ok) {
        if let Some(release) = text.strip_prefix(KERNEL) {
            caption = format!("; a QEMU guest with two cores and Linux {release}");
        } else {
            println!("{text}");
            lines.extend(Line::parse(&text));
        }
    }
    let status = vm.wait().expect("it is our child");
    if lines.len() < cases {
        eprintln!("    the guest ended or hung after {} of {cases} cases ({status})", lines.len());
    }
    (lines, caption)
}
