//! The networks that tests run on.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use crate::counters::Counters;
use crate::host::Host;
use crate::namespace::{Namespace, Privilege};
use crate::program::{Finished, Program, is_rpings_race_at_exit};
use crate::scratch::Scratch;

/// Every host's one interface besides loopback.
pub const NETDEV: &str = "veth0";
/// Leaves room for the headers around a 4096-byte payload.
const NETDEV_MTU: u32 = 4200;

/// Where the two ends are, and so which link joins them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// One host, with no options.
    Ring,
    /// One host, with `--link udp`. Its addresses are the loopback ones.
    LocalUdp,
    /// Two hosts joined by a veth, each with `--netdev`.
    Veth,
}

/// For each `fn TEST`, defines a module with one test for each `NAME = ARGUMENT`, which calls it with that argument.
#[macro_export]
macro_rules! test_with {
    ($arguments:tt for $($test:ident),+ $(,)?) => {
        $($crate::test_with!($test: $arguments);)+
    };
    ($test:ident: [$($name:ident = $argument:expr),+]) => {
        mod $test {$(
            #[test]
            fn $name() {
                super::$test($argument);
            }
        )+}
    };
}

/// Tests each `fn TEST(Layout)` with every layout.
#[macro_export]
macro_rules! on_every_layout {
    ($($tests:tt)+) => {
        $crate::test_with!(
            [ring = $crate::Layout::Ring, local_udp = $crate::Layout::LocalUdp, veth = $crate::Layout::Veth]
            for $($tests)+
        );
    };
}

/// Tests each `fn TEST(Layout)` with one layout for each link.
#[macro_export]
macro_rules! on_both_links {
    ($($tests:tt)+) => {
        $crate::test_with!([ring = $crate::Layout::Ring, udp = $crate::Layout::LocalUdp] for $($tests)+);
    };
}

/// Tests each `fn TEST(&Testbed)` on one host with no options and between two hosts. It is for programs that ignore
/// loopback, to which [`Layout::LocalUdp`] is of no use.
#[macro_export]
macro_rules! on_one_host_and_two {
    ($($tests:tt)+) => {
        $crate::test_with!(
            [one_host = &$crate::Testbed::new($crate::Layout::Ring), two_hosts = &$crate::Testbed::new($crate::Layout::Veth)]
            for $($tests)+
        );
    };
}

/// A network of its own, with no route out and its own host services.
pub struct Testbed {
    pub layout: Layout,
    pub server: Host,
    pub client: Host,
}

impl Testbed {
    pub fn new(layout: Layout) -> Self {
        let scratch = Arc::new(Scratch::new());
        let new_host = |name, number: u8, namespace| Host {
            name,
            namespace: Some(Arc::new(namespace)),
            scratch: scratch.clone(),
            addresses: (Ipv4Addr::new(10, 77, 0, number), Ipv6Addr::new(0xfd77, 0, 0, 0, 0, 0, 0, number.into())),
            link_options: Vec::new(),
            privilege: Privilege::None,
        };
        let mut server = new_host("server", 1, Namespace::new(None));
        // With different indexes at the two ends, the kernel reports a change of carrier without delay.
        let add_veth = format!("ip link add {NETDEV} index 2 mtu {NETDEV_MTU} type veth peer mtu {NETDEV_MTU} index 3");

        if layout == Layout::Veth {
            let namespace = Namespace::new(server.namespace.as_deref());
            script(&server, &format!("{add_veth} name {NETDEV} netns {}", namespace.pid()));
            let mut client = new_host("client", 2, namespace);
            for host in [&mut server, &mut client] {
                bring_up(host);
                host.link_options = vec!["--netdev".into(), NETDEV.into()];
            }
            [&server, &client].into_iter().for_each(await_carrier);
            return Self { layout, server, client };
        }

        // Some programs ignore loopback, and not every kernel has dummy links: this is a veth that leads nowhere.
        script(&server, &format!("{add_veth} name stub; ip link set stub addrgenmode none; ip link set stub up"));
        bring_up(&server);
        await_carrier(&server);
        if layout == Layout::LocalUdp {
            server.addresses = (Ipv4Addr::LOCALHOST, Ipv6Addr::LOCALHOST);
            server.link_options = vec!["--link".into(), "udp".into()];
        }
        Self { layout, client: Host { name: "client", ..server.clone() }, server }
    }

    /// Runs a command as a server on a TCP port and, with the server's address added, as its client. Both must succeed.
    /// Returns the client and the server.
    #[track_caller]
    pub fn pair(&self, port: u16, command: impl Fn(&Host) -> Program) -> [Finished; 2] {
        let mut server = command(&self.server).spawn();
        server.await_tcp_port(port);
        [command(&self.client).arg(self.server.address()).succeed(), server.succeed()]
    }

    /// Checks that a program sent packets through the device, all of them on this testbed's link.
    #[track_caller]
    pub fn assert_link_used(&self, program: &Finished) {
        // Two threads that exit at once can leave no time for the counters.
        if is_rpings_race_at_exit(&program.stderr) && Counters::parse(&program.stderr).is_none() {
            return;
        }
        let counters = program.counters();
        let (ring, udp) = (counters["ring_sent_packets"], counters["udp_sent_packets"]);
        let (used, unused) = if self.layout == Layout::Ring { (ring, udp) } else { (udp, ring) };
        assert!(used > 0 && unused == 0, "`{}` sent {ring} packets on rings and {udp} over UDP", program.title);
    }
}

fn script(host: &Host, text: &str) {
    host.admin("sh -ec").arg(text).succeed();
}

fn bring_up(host: &Host) {
    let (address, address6) = host.addresses;
    let commands = [
        // Duplicate detection would add the link-local address a second later, in the middle of a test.
        format!("echo 0 >/proc/sys/net/ipv6/conf/{NETDEV}/accept_dad"),
        format!("ip address add {address}/24 dev {NETDEV}"),
        format!("ip address add {address6}/64 dev {NETDEV} nodad"),
        format!("ip link set lo up; ip link set {NETDEV} up"),
        format!("ip route add 224.0.0.0/4 dev {NETDEV}"),
    ];
    script(host, &commands.join("; "));
}

/// The link-local address is the last thing to appear on a link that has come up.
fn await_carrier(host: &Host) {
    script(host, &format!("until ip address show {NETDEV} scope link -tentative | grep -q inet6; do sleep 0.01; done"));
}
