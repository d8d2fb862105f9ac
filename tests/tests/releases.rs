//! One binary serves every rdma-core release from 37 on. The other tests use the system's.

use std::path::{Path, PathBuf};

use softverbs_tests::{DEVICE, Layout, Program, Testbed, newer_rdma_core, optional_input};

/// `SOFTVERBS_TEST_OLDER_RDMA_CORES` names a folder with a prefix for each release.
fn older(release: &str) -> Option<PathBuf> {
    Some(optional_input("SOFTVERBS_TEST_OLDER_RDMA_CORES", &format!("rdma-core {release}"))?.join(release))
}

fn program(bed: &Testbed, prefix: &Path, name: &str) -> Program {
    bed.server.run("").arg(prefix.join("bin").join(name))
}

fn talks_to_the_systems_release(prefix: Option<PathBuf>) {
    let Some(prefix) = prefix else { return };
    let bed = Testbed::new(Layout::Ring);
    let listing = program(&bed, &prefix, "ibv_devinfo").arg("-v").succeed();
    assert!(listing.stdout.contains(DEVICE) && listing.stdout.contains("10.77.0.1, RoCE v2"), "{}", listing.stdout);
    assert_eq!(listing.explanations(), [""; 0]);

    for (kind, flags) in [("rc", "-N -t -j"), ("rc", "-e -o"), ("uc", "-c"), ("ud", "-c"), ("srq", "-e -q 2")] {
        let (name, arguments) = (format!("ibv_{kind}_pingpong"), format!("-g 0 -n 20 {flags}"));
        let mut server = program(&bed, &prefix, &name).args(arguments.split(' ')).spawn();
        server.await_tcp_port(18515);
        let client = bed.client.run(&format!("{name} {arguments} 127.0.0.1")).succeed();
        let server = server.succeed();
        assert!(client.stdout.contains("20 iters") && server.stdout.contains("20 iters"));
        bed.assert_link_used(&server);
    }
}

#[test]
fn release_53_is_served() {
    talks_to_the_systems_release(older("53"));
}

#[test]
fn release_59_is_served() {
    talks_to_the_systems_release(older("59"));
}

#[test]
fn the_newest_release_is_served() {
    talks_to_the_systems_release(newer_rdma_core());
}

#[test]
fn release_28_is_told_why_it_is_not() {
    let Some(prefix) = older("28.9") else { return };
    let listing = program(&Testbed::new(Layout::Ring), &prefix, "ibv_devices").finish();
    assert!(!listing.stdout.contains(DEVICE));
    assert!(listing.stderr.contains("older than rdma-core 37"), "{}", listing.stderr);
}

/// Python wheels bundle a libibverbs of their own, which then meets the system's in one process.
#[test]
fn two_releases_share_a_process() {
    let Some(prefix) = newer_rdma_core() else { return };
    let script = "
import ctypes, sys
for path in ('libibverbs.so.1', sys.argv[1]):
    verbs = ctypes.CDLL(path)
    verbs.ibv_get_device_list.restype = ctypes.POINTER(ctypes.c_void_p)
    verbs.ibv_open_device.restype = verbs.ibv_alloc_pd.restype = ctypes.c_void_p
    context = verbs.ibv_open_device(ctypes.c_void_p(verbs.ibv_get_device_list(None)[0]))
    print(verbs.ibv_dealloc_pd(ctypes.c_void_p(verbs.ibv_alloc_pd(ctypes.c_void_p(context)))))";
    let bed = Testbed::new(Layout::Ring);
    let python = bed.server.run("python3 -c").arg(script).arg(prefix.join("lib/libibverbs.so.1"));
    let finished = python.env("SOFTVERBS_LOG", "debug").succeed();
    assert_eq!((finished.stdout.as_str(), finished.stderr.matches("attached to libibverbs").count()), ("0\n0\n", 2));
}
