//! The networks that tests run on.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use crate::host::Host;
use crate::namespace::Namespace;
use crate::program::Finished;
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

/// Defines a module of three tests, which call `fn NAME(Layout)` with each layout.
#[macro_export]
macro_rules! on_every_layout {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            #[test]
            fn ring() {
                super::$test($crate::Layout::Ring);
            }

            #[test]
            fn local_udp() {
                super::$test($crate::Layout::LocalUdp);
            }

            #[test]
            fn veth() {
                super::$test($crate::Layout::Veth);
            }
        }
    )+};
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

    /// Checks that a program sent packets through the device, all of them on this testbed's link.
    #[track_caller]
    pub fn assert_link_used(&self, program: &Finished) {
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
