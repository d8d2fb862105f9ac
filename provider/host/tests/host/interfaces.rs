//! The GID table and the port's state.

use softverbs_host::Error;
use softverbs_host::interfaces::{GID_TABLE_LEN, PortView, Watcher};
use softverbs_wire::Mtu;

use crate::support::*;

fn table(netdev: Option<&str>) -> Vec<String> {
    PortView::survey(netdev).unwrap().gids.iter().map(|entry| format!("{} {}", entry.gid, entry.ifname)).collect()
}

/// Two joined interfaces, `a` and `b`, without automatic addresses.
fn add_pair() {
    ip("link add name b index 20 type veth peer name a index 10");
    for name in ["a", "b"] {
        ip(&format!("link set dev {name} addrgenmode none"));
        ip(&format!("link set dev {name} up"));
    }
}

#[test]
fn a_host_without_a_network_has_its_loopback_addresses() {
    isolated(|| {
        ip("address flush dev lo");
        ip("link set lo down");
        assert_eq!(table(None), ["127.0.0.1 lo", "127.0.0.1 lo", "::1 lo"]);
        let view = PortView::survey(None).unwrap();
        assert!(view.is_local(gid("127.9.9.9")) && view.is_local(gid("::1")) && !view.is_local(gid("10.0.0.1")));
        assert_eq!((view.active_mtu(), view.netdev), (Mtu::Bytes4096, None));
    });
}

#[test]
fn the_main_address_comes_twice_and_the_rest_follow() {
    isolated(|| {
        add_pair();
        for address in ["fe80::1/64 dev a", "fd00:a::1/64 dev a", "10.0.1.1/24 dev a", "10.0.1.2/24 dev a"] {
            ip(&format!("address add {address}"));
        }
        ip("address add 10.0.2.1 peer 10.0.2.2 dev b");
        let expected = ["10.0.1.1 a", "10.0.1.1 a", "10.0.1.2 a", "10.0.2.1 b", "fd00:a::1 a", "fe80::1 a"];
        assert_eq!(table(None), [&expected[..], &["127.0.0.1 lo", "::1 lo"]].concat());
        assert_eq!(table(Some("b"))[..3], ["10.0.2.1 b", "10.0.2.1 b", "10.0.1.1 a"]);
        assert_eq!(table(Some("lo"))[..4], ["127.0.0.1 lo", "127.0.0.1 lo", "::1 lo", "10.0.1.1 a"]);
        let view = PortView::survey(Some("b")).unwrap();
        assert!(view.is_local(gid("fd00:a::1")) && !view.is_local(gid("10.0.2.2")));
        ip("-4 address flush dev a");
        assert_eq!(table(Some("a"))[..3], ["fd00:a::1 a", "fd00:a::1 a", "fe80::1 a"]);
    });
}

#[test]
fn a_crowded_table_keeps_the_loopback_addresses_low() {
    isolated(|| {
        add_pair();
        (1..=80).for_each(|host| ip(&format!("address add 10.0.0.{host}/24 dev a")));
        let table = table(None);
        assert_eq!(table.len(), GID_TABLE_LEN);
        assert_eq!(table[13..17], ["10.0.0.13 a", "127.0.0.1 lo", "::1 lo", "10.0.0.14 a"]);
        assert!(PortView::survey(None).unwrap().is_local(gid("10.0.0.80")));
    });
}

#[test]
fn the_port_follows_its_interface() {
    isolated(|| {
        add_pair();
        let error = PortView::survey(Some("eht0")).unwrap_err().to_string();
        assert_eq!(error, "--netdev eht0: no such network interface; this host has lo, a, b");
        assert!(matches!(PortView::survey(Some("a")), Err(Error::NoAddress(_))));
        let watcher = Watcher::open().unwrap();
        for (change, up, mtu) in [
            ("address add 10.0.0.1/24 dev a", true, Mtu::Bytes1024),
            ("link set dev a mtu 9000", true, Mtu::Bytes4096),
            ("link set dev a mtu 1107", true, Mtu::Bytes512),
            ("link set dev b down", false, Mtu::Bytes512),
        ] {
            eventually("quiet", || {
                watcher.drain();
                !is_readable(&watcher)
            });
            ip(change);
            await_readable(&watcher);
            let view = PortView::survey(Some("a")).unwrap();
            assert_eq!((view.active_mtu(), view.netdev.unwrap().up), (mtu, up), "{change}");
        }
    });
}

#[test]
fn the_guid_belongs_to_the_namespace() {
    isolated(|| {
        let guid = || PortView::survey(None).unwrap().guid;
        let here = guid();
        add_pair();
        assert_eq!(guid(), here);
        // SAFETY: only the network namespace is unshared.
        unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWNET) }.unwrap();
        assert!(guid() != here && here != 0);
    });
}
