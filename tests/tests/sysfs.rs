//! The device under /sys/class/infiniband and /dev/infiniband, for programs that look there themselves.

use softverbs_tests::{CProgram, Host, Layout, Testbed};

const OWN_GID: &str = "0000:0000:0000:0000:0000:ffff:0a4d:0001";

fn shell(host: &Host, script: &str) -> String {
    host.run("bash -ec").arg(format!("D=/sys/class/infiniband/softverbs0; {script}")).succeed().stdout
}

#[test]
fn shell_tools_see_the_device() {
    let bed = Testbed::new(Layout::Ring);
    for (script, expected) in [
        ("ls /sys/class/infiniband", "softverbs0"),
        ("echo /sys/class/infiniband/*/ports/*", "/sys/class/infiniband/softverbs0/ports/1"),
        ("cat $D/ports/1/{state,phys_state,link_layer}", "4: ACTIVE\n5: LinkUp\nEthernet"),
        ("cat $D/ports/1/gids/0", OWN_GID),
        ("cat $D/ports/1/gid_attrs/{types,ndevs}/1", "RoCE v2\nveth0"),
        ("read -r name <$D/ports/1/gid_attrs/ndevs/0; echo $name", "veth0"),
        ("cd $D/ports/1; cat gids/0", OWN_GID),
        ("cd $D/ports/1/gids; grep -rh 0a4d:0001 . | sort -u", OWN_GID),
        ("find $D/ -name rate -exec cat {} +", "100 Gb/sec (4X EDR)"),
        ("ls $D/device/net/; cat $D/device/net/*/mtu", "veth0\n4200"),
        ("readlink -f $D/device", "/sys/devices/virtual/softverbs"),
        ("basename $(readlink $D/device/driver)", "softverbs"),
        ("test -c /dev/infiniband/$(ls $D/device/infiniband_verbs) && echo node", "node"),
        ("test -e /sys/class/infiniband/mlx5_0 || echo absent", "absent"),
    ] {
        assert_eq!(shell(&bed.server, script).trim_end(), expected, "{script}");
    }
}

#[test]
fn libc_and_python_see_the_device() {
    let bed = Testbed::new(Layout::Ring);
    bed.server.compile(&CProgram::new("tests/c/loading/walk_sysfs.c"));
    let device = "/sys/devices/virtual/softverbs";
    assert_eq!(
        bed.server.run("walk_sysfs").succeed().stdout.lines().collect::<Vec<_>>(),
        ["/sys/class/infiniband/softverbs0/device/net/veth0", "softverbs0", device, device, "veth0", OWN_GID]
    );
    let script = "import pathlib\nfor f in pathlib.Path('/sys/class/infiniband').glob('*/ports/1/gids/0'): \
                  print(f.resolve().read_text(), end='')";
    assert_eq!(bed.server.run("python3 -c").arg(script).succeed().stdout.trim_end(), OWN_GID);
}

#[test]
fn it_agrees_with_the_verbs() {
    let bed = Testbed::new(Layout::Ring);
    let listing = bed.server.run("ibv_devinfo -v").succeed().stdout;
    let guid = shell(&bed.server, "cat $D/node_guid");
    assert!(guid.contains(|digit| !"0:\n".contains(digit)));
    assert!(listing.lines().any(|line| line.contains("node_guid") && line.ends_with(guid.trim_end())), "{guid}");

    // As with the kernel, an empty slot has a zero GID, and reading its type fails.
    let script = "cd $D/ports/1; cat gid_attrs/types/* 2>/dev/null | wc -l; cat gids/* | grep -c '[1-9a-f]'";
    let used = listing.matches("GID[").count();
    assert_eq!(shell(&bed.server, script), format!("{used}\n{used}\n"));
}

#[test]
fn it_follows_the_interface() {
    let bed = Testbed::new(Layout::Veth);
    let script = "cat $D/ports/1/state; cat $D/ports/1/gids/* | grep -c ffff:0a4d:0009 || true";
    assert_eq!(shell(&bed.server, script), "4: ACTIVE\n0\n");
    bed.server.admin("ip address add 10.77.0.9/24 dev veth0").succeed();
    assert_eq!(shell(&bed.server, script), "4: ACTIVE\n1\n");
    bed.server.admin("ip link set veth0 down").succeed();
    assert!(shell(&bed.server, script).starts_with("1: DOWN\n"));
}

#[test]
fn counters_show_the_traffic_of_live_processes() {
    let bed = Testbed::new(Layout::Ring);
    let read = || -> Vec<u64> {
        let script = "cd $D/ports/1; cat counters/port_xmit_packets counters/port_rcv_data hw_counters/bad_icrc";
        shell(&bed.server, script).lines().map(|line| line.parse().unwrap()).collect()
    };
    assert_eq!(read(), [0, 0, 0]);
    let endless = "ibv_rc_pingpong -g 0 -e -n 1000000000";
    let mut server = bed.server.run(endless).spawn();
    server.await_tcp_port(18515);
    let _client = bed.client.run(endless).arg("127.0.0.1").spawn();
    server.await_until("traffic in the counters", |_| matches!(read()[..], [(1..), (1024..), 0]));
}

#[test]
fn a_run_leaves_no_files() {
    let bed = Testbed::new(Layout::Ring);
    let files = || bed.server.plain("find . -printf %p:%s:%T@\\n").succeed().stdout;
    bed.server.run("true").succeed();
    let unpacked = files();
    shell(&bed.server, "ibv_devinfo; cat $D/ports/1/gids/0; ! echo changed >$D/node_desc");
    assert_eq!(files(), unpacked);
}
