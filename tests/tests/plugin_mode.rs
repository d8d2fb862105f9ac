//! `softverbs install`, in a mount namespace where the directories that it changes are scratch copies.

use std::process::Command;

use softverbs_tests::{CProgram, DEVICE, Host, Layout, Program, Testbed, newer_rdma_core, repository};

const CHANGED: &str = "/usr/local/lib /etc/libibverbs.d /dev";

fn testbed() -> Testbed {
    let bed = Testbed::new(Layout::Ring);
    let script = "
        scratch() { mount -t tmpfs -o mode=755 none $1; }
        scratch /mnt
        for node in null zero full urandom; do touch /mnt/$node; mount --bind /dev/$node /mnt/$node; done
        mount --rbind /mnt /dev
        for folder in /usr/local/lib /etc/libibverbs.d /etc/tmpfiles.d; do
            if test -d $folder; then scratch $folder; fi
        done";
    bed.server.admin("sh -ec").arg(script).succeed();
    bed.server.softverbs_path();
    bed
}

fn files(host: &Host) -> String {
    host.plain("sh -c").arg(format!("find {CHANGED} /etc/tmpfiles.d | sort")).succeed().stdout
}

/// A program with only what `env --plugin` prints.
fn in_plugin_mode(host: &Host, command_line: &str) -> Program {
    let script = "eval \"$(softverbs env --plugin)\"; test -z \"$LD_PRELOAD\"; exec \"$@\"";
    host.plain("sh -ec").args([script, "sh"]).args(command_line.split_whitespace())
}

#[test]
fn programs_find_the_device_without_a_preload() {
    let bed = testbed();
    bed.server.admin("softverbs install").succeed();

    let mut server = in_plugin_mode(&bed.server, "ibv_rc_pingpong -g 0 -e -n 50").spawn();
    server.await_tcp_port(18515);
    bed.assert_link_used(&bed.client.run("ibv_rc_pingpong -g 0 -e -n 50 127.0.0.1").succeed());
    assert!(server.succeed().stdout.contains("50 iters"));

    let mut server =
        in_plugin_mode(&bed.server, "rping -s -a 10.77.0.1 -C 3 -V").env("SOFTVERBS_LOG", "listen=info").spawn();
    server.await_cm_listener();
    assert!(in_plugin_mode(&bed.server, "rping -c -a 10.77.0.1 -C 3 -Vv").succeed().stdout.contains("rdma-ping-2"));
    server.succeed();

    let devices = bed.server.run("ibv_devices").succeed().stdout;
    assert_eq!(in_plugin_mode(&bed.server, "ibv_devices").succeed().stdout, devices);
    // The system's list of drivers is enough for the system's libibverbs.
    assert_eq!(in_plugin_mode(&bed.server, "env -u RDMAV_DRIVERS ibv_devices").succeed().stdout, devices);
    if let Some(prefix) = newer_rdma_core() {
        assert_eq!(in_plugin_mode(&bed.server, "").arg(prefix.join("bin/ibv_devices")).succeed().stdout, devices);
    }
    assert!(!bed.server.plain("ibv_devices").finish().stdout.contains(DEVICE), "nothing is set globally");

    bed.server.compile(&CProgram::new("tests/c/loading/late_load.c"));
    assert!(in_plugin_mode(&bed.server, "late_load deepbind").succeed().stdout.contains(DEVICE));
}

#[test]
fn uninstall_undoes_exactly_what_install_reports() {
    let bed = testbed();
    let before = files(&bed.server);
    let report = bed.server.admin("softverbs install").succeed().stdout;
    let created: Vec<_> = report.lines().filter_map(|line| line.strip_prefix("created ")).collect();
    let installed = files(&bed.server);
    let added = installed.lines().filter(|path| !before.lines().any(|old| old == *path));
    for path in added.filter(|path| !path.starts_with("/usr/local/lib/softverbs/")) {
        assert!(created.contains(&path), "{path} is not in: {report}");
    }

    bed.server.admin("softverbs install").succeed();
    assert_eq!(files(&bed.server), installed);
    bed.server.admin("softverbs uninstall").succeed();
    assert_eq!(files(&bed.server), before);
    assert!(bed.server.admin("softverbs uninstall").succeed().stdout.contains("Nothing is installed"));
}

#[test]
fn a_failed_install_changes_nothing() {
    let bed = testbed();
    bed.server.admin("mount -o remount,bind,ro /dev").succeed();
    let before = files(&bed.server);
    let failed = bed.server.admin("softverbs install").finish();
    assert!(!failed.status.success() && failed.stderr.contains("/dev/infiniband"), "{}", failed.stderr);
    assert_eq!(files(&bed.server), before);
}

#[test]
fn env_says_when_install_is_missing() {
    let bed = testbed();
    assert!(bed.server.softverbs("env --plugin").succeed().stderr.contains("softverbs install"));
}

#[test]
fn env_says_when_the_installed_plugin_is_from_another_build() {
    let bed = testbed();
    bed.server.admin("softverbs install").succeed();
    assert_eq!(bed.server.softverbs("env --plugin").succeed().stderr, "");
    bed.server.admin("sh -ec").arg("echo >>/usr/local/lib/softverbs/libsoftverbs.so").succeed();
    assert!(bed.server.softverbs("env --plugin").succeed().stderr.contains("`softverbs install` again"));
}

#[test]
fn install_says_how_to_get_root() {
    let bed = testbed();
    bed.server.admin("chmod 555 /usr/local/lib").succeed();
    let refused = bed.server.softverbs("install").finish();
    assert!(!refused.status.success() && refused.stderr.contains(r#"sudo "$(command -v softverbs)" install"#));
}

/// The guest has rxe0, and rxe holds port 4791.
#[test]
fn where_the_kernel_has_rdma_install_refuses_and_run_works() {
    let bed = Testbed::new(Layout::Ring);
    let (softverbs, example) =
        (bed.server.softverbs_path(), bed.server.compile(&CProgram::new("examples/rdma_write.c")));
    let script =
        r#"$0 install; ibv_devices; echo "under run:"; $0 run -- sh -c "ibv_devices; ls /sys/class/infiniband; $1""#;
    let rxe = repository().join("tests/rxe");
    let mut vm = Command::new(rxe.join("vm"));
    let output = vm.arg(rxe.join("guest")).args(["sh", "-c", script]).arg(softverbs).arg(example).output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    let (plain, under_run) = text.split_once("under run:").unwrap_or_else(|| panic!("{text}"));
    assert!(plain.contains("use `softverbs run`") && plain.contains("rxe0") && !plain.contains("created"), "{text}");
    assert!(under_run.matches(DEVICE).count() == 2 && !under_run.contains("rxe0"), "{text}");
    assert!(under_run.contains("with immediate 42"), "{text}");
}
