//! Debian's UCX, libfabric, Open MPI and fio, unmodified.

use std::fs;
use std::path::Path;
use std::process::Command;

use softverbs_tests::middleware::{assert_carried, check_ucx, pair};
use softverbs_tests::{CProgram, DEVICE, Layout, NETDEV, Testbed, on_one_host_and_two};

on_one_host_and_two!(ucx, libfabric, open_mpi_over_ucx, open_mpi_over_libfabric, fio);

fn ucx(bed: &Testbed) {
    check_ucx(bed, Path::new("/usr"), "");
}

fn libfabric(bed: &Testbed) {
    for (endpoint, sizes, largest) in [
        ("-p verbs -e msg", "64 256 1k 4k 64k 1m", 1 << 20),
        ("-p verbs;ofi_rxm -e rdm", "64 256 1k 4k 64k 1m", 1 << 20),
        ("-p verbs -e dgram", "64 256 1k 4k", 4096),
    ] {
        let client = pair(bed, 47592, |host| host.run(&format!("fi_pingpong {endpoint} -c -I 5")));
        let acknowledged = client.stdout.lines().filter(|row| row.contains(" =5 "));
        let measured: Vec<_> = acknowledged.filter_map(|row| row.split_whitespace().next()).collect();
        assert_eq!(measured.join(" "), sizes, "{endpoint}");
        assert_carried(bed, &client, 5 * largest);
    }
}

fn open_mpi_over_ucx(bed: &Testbed) {
    let choice = "--mca pml ucx --mca opal_common_ucx_tls any --mca opal_common_ucx_devices any";
    open_mpi(bed, &format!("{choice} -x UCX_TLS=rc_v,self -x UCX_NET_DEVICES={DEVICE}:1"));
}

fn open_mpi_over_libfabric(bed: &Testbed) {
    open_mpi(bed, "--mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include verbs;ofi_rxm");
}

fn open_mpi(bed: &Testbed, options: &str) {
    let flags = Command::new("mpicc").arg("--showme:compile").output();
    let flags = String::from_utf8(flags.expect("tests/install-packages installs mpicc").stdout).unwrap();
    let program = CProgram::new("tests/c/middleware/mpi_exchange.c").flag("-lmpi");
    bed.server.compile(&flags.split_whitespace().fold(program, CProgram::flag));

    let mut mpirun = bed.server.run(&format!("mpirun -np 4 --oversubscribe {options}"));
    let mut daemon = None;
    if bed.layout == Layout::Veth {
        // In place of ssh, the command for the other host goes through a pipe to a shell that waits there.
        let agent = bed.server.home().join("agent");
        fs::write(&agent, "#!/bin/sh\nshift\necho \"$*\" >commands\nexec cat finished\n").unwrap();
        bed.server.install(agent);
        bed.server.plain("mkfifo commands finished").succeed();
        bed.client.softverbs_path();
        let shell = "mkdir other; TMPDIR=$PWD/other sh commands; : >finished";
        daemon = Some(bed.client.plain("sh -ec").arg(shell).spawn());
        let hosts = format!("--host {}:2,{}:2", bed.server.address(), bed.client.address());
        // Each host believes that it has the processors to itself.
        let sharing = "--bind-to none --mca mpi_yield_when_idle 1";
        let launch = format!("{hosts} {sharing} --mca plm_rsh_agent agent --leave-session-attached");
        let orted = format!("softverbs run --netdev {NETDEV} -- orted");
        mpirun = mpirun.args(launch.split_whitespace()).args(["--launch-agent", &orted, "-x", "SOFTVERBS_LOG"]);
    }
    let job = mpirun.arg("mpi_exchange").succeed();
    if let Some(daemon) = daemon {
        daemon.succeed();
    }

    let mut lines: Vec<_> = job.stdout.lines().collect();
    lines.sort_unstable();
    assert_eq!(lines, [0, 1, 2, 3].map(|rank| format!("rank {rank} of 4 is right")));
    assert_eq!(job.explanations(), [""; 0]);
    // The last all-to-all alone moves 1 MiB from each rank to each other. Ranks on one host use a ring.
    let counters = job.counters();
    assert!(counters["sent_bytes"] >= 12 << 20);
    assert!(counters["ring_sent_packets"] > 0);
    assert_eq!(counters["udp_sent_packets"] > 0, bed.layout == Layout::Veth);
}

fn fio(bed: &Testbed) {
    let job = "fio --ioengine=rdma --port=8998 --bs=64k --size=16m";
    for (verb, threads) in [("write", ""), ("write", "--thread"), ("read", "--thread")] {
        let mut server = bed.server.run(&format!("{job} {threads} --name=s --rw=read --iodepth=16")).spawn();
        server.await_cm_listener();
        let target = format!("--hostname={} --verb={verb}", bed.server.address());
        let client = bed.client.run(&format!("{job} {threads} --name=c --rw=write {target}")).succeed();
        assert!(client.stdout.contains("io=16.0MiB"), "{verb}");
        let server = server.succeed();
        assert!(server.stdout.contains("err= 0") && client.stdout.contains("err= 0"), "{verb}");
        assert_eq!(server.explanations(), [""; 0], "{verb}");
        // A threaded job frees its CQ and PD before their users, which is refused and goes unexplained.
        assert_eq!(client.explanations(), [""; 0], "{verb}");
        // A forked one leaves by `_exit` with the device open, and so prints no counters.
        if !threads.is_empty() {
            bed.assert_link_used(&client);
            assert!(client.counters()[if verb == "read" { "received_bytes" } else { "sent_bytes" }] >= 16 << 20);
        }
    }
}
