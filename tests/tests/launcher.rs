//! `softverbs run` and `softverbs env`: the program's world stays its own, and the binary needs nothing else.

use std::os::unix::process::ExitStatusExt;

use softverbs_tests::{DEVICE, Finished, Host, Layout, Signal, Testbed};

#[track_caller]
fn assert_sees_device(finished: &Finished) {
    assert!(finished.stdout.contains(DEVICE) && finished.stdout.contains("PORT_ACTIVE"), "{}", finished.stdout);
}

fn shell(host: &Host, script: &str) -> Finished {
    host.softverbs_path();
    host.plain("sh -ec").arg(script).succeed()
}

#[test]
fn the_program_keeps_its_pid_arguments_and_status() {
    let bed = Testbed::new(Layout::Ring);
    let running = bed.server.run("sh -c").args(["printf '%s|' $$ \"$@\"; exit 7", "sh", "a b", "--quiet", ""]).spawn();
    let pid = running.pid();
    let finished = running.finish();
    assert_eq!((finished.stdout, finished.status.code()), (format!("{pid}|a b|--quiet||"), Some(7)));
    assert_eq!(finished.stderr, "");

    let killed = bed.server.run("sh -c").arg("kill -TERM $$").finish();
    assert_eq!(killed.status.signal(), Some(Signal::TERM.as_raw()));
    assert_eq!(bed.server.softverbs("run echo --help me").succeed().stdout, "--help me\n");
}

#[test]
fn the_program_inherits_signal_settings_and_umask() {
    let bed = Testbed::new(Layout::Ring);
    let show = "grep -E 'SigIgn|SigBlk|Umask' /proc/self/status";
    for setup in ["umask 077; trap '' PIPE", "umask 002"] {
        let direct = shell(&bed.server, &format!("{setup}; {show}"));
        assert_eq!(shell(&bed.server, &format!("{setup}; softverbs run -- {show}")).stdout, direct.stdout);
    }
}

#[test]
fn a_child_that_ignores_the_device_is_left_alone() {
    let bed = Testbed::new(Layout::Ring);
    let script = "ls /proc/$$/fd /proc/$$/task -1U >listing; grep -vc / listing";
    let under = bed.server.run("sh -c").arg(script).env("SOFTVERBS_LOG", "trace").succeed();
    assert_eq!((under.stdout, under.stderr), (shell(&bed.server, script).stdout, String::new()));
}

#[test]
fn a_program_that_cannot_start_is_reported_as_shells_do() {
    let bed = Testbed::new(Layout::Ring);
    for (program, code, cause) in [
        ("no-such-program", 127, "No such file"),
        ("/etc/passwd", 126, "Permission denied"),
        ("ibv_devinfo -v", 127, "separate words"),
        ("delay=2ms", 127, "commas"),
    ] {
        let finished = bed.server.run("").arg(program).finish();
        assert_eq!(finished.status.code(), Some(code));
        assert!(finished.stderr.contains(program) && finished.stderr.contains(cause), "{}", finished.stderr);
    }
}

#[test]
fn a_missing_run_is_shown_the_usage() {
    let bed = Testbed::new(Layout::Ring);
    for arguments in ["ibv_devinfo", "-- ibv_devinfo", "--check run ibv_devinfo"] {
        let finished = bed.server.softverbs(arguments).finish();
        assert!(!finished.status.success() && finished.stderr.contains("softverbs run [OPTIONS] --"), "{arguments}");
    }
}

/// A wrapper script or a cargo runner gives options, and its user adds more.
#[test]
fn a_repeated_option_replaces_its_value_or_adds_to_its_list() {
    let bed = Testbed::new(Layout::Ring);
    let options = "--check --check --fabric a --fabric=b --limit max_qp=1 --limit=max_cq=2";
    let printed = bed.server.run("printenv SOFTVERBS_CHECK SOFTVERBS_FABRIC SOFTVERBS_LIMIT").options(options);
    assert_eq!(printed.succeed().stdout, "1\nb\nmax_qp=1,max_cq=2\n");
}

#[test]
fn output_that_cannot_be_written_changes_no_status() {
    let bed = Testbed::new(Layout::Ring);
    // Descriptor 3 is a pipe whose reader has gone.
    shell(&bed.server, "mkfifo pipe");
    for (command, status) in [
        ("run --fault loss=1% -- sh -c 'exit 7' 2>/dev/full", 7),
        ("run -- no-such-program 2>/dev/full", 127),
        ("doctor --netdev absent0 >&3", 1),
        ("man >&3", 0),
        ("stat --watch >&3", 0),
    ] {
        let script = format!("exec 4<>pipe 3>pipe 4<&-; softverbs {command}");
        assert_eq!(bed.server.plain("sh -c").arg(script).finish().status.code(), Some(status), "{command}");
    }
}

#[test]
fn static_and_setuid_programs_are_told_why_they_see_nothing() {
    let bed = Testbed::new(Layout::Ring);
    for (command, reason) in [("busybox true", "statically linked"), ("mount --version", "setuid")] {
        let stderr = bed.server.run(command).succeed().stderr;
        assert!(stderr.contains("cannot see the device") && stderr.contains(reason), "{stderr}");
    }
}

#[test]
fn env_gives_the_device_to_a_shell_and_keeps_text_as_text() {
    let bed = Testbed::new(Layout::Ring);
    assert_sees_device(&shell(&bed.server, "eval \"$(softverbs env)\"; ibv_devinfo"));
    assert_sees_device(&shell(&bed.server, "env $(softverbs env --format plain) ibv_devinfo"));

    let name = "it's a $(touch x) `file`;\n.pcap";
    let script = "eval \"$(softverbs env --pcap \"$1\")\"; printf %s \"$SOFTVERBS_PCAP\"; test ! -e x";
    let printed = bed.server.plain("sh -ec").args([script, "sh", name]).succeed().stdout;
    assert_eq!(printed, bed.server.home().join(name).to_str().unwrap());
}

#[test]
fn other_preloads_and_nested_runs_work() {
    let bed = Testbed::new(Layout::Ring);
    bed.server.softverbs_path();
    let nested = bed.server.run("softverbs run -- sh -c").arg("echo $LD_PRELOAD; ibv_devinfo");
    let finished = nested.env("LD_PRELOAD", "libm.so.6").env("SYSFS_PATH", "/nowhere").succeed();
    assert_sees_device(&finished);
    assert!(finished.stdout.starts_with("libm.so.6:/"));
    assert_eq!(finished.stdout.matches("libsoftverbs.so").count(), 1);
}

#[test]
fn parallel_first_runs_share_one_copy() {
    let bed = Testbed::new(Layout::Ring);
    let runs: Vec<_> = (0..8).map(|_| bed.server.run("ibv_devinfo").spawn()).collect();
    runs.into_iter().for_each(|run| assert_sees_device(&run.succeed()));
    assert_eq!(shell(&bed.server, "find .cache -name libsoftverbs.so").stdout.lines().count(), 1);
    assert_eq!(shell(&bed.server, "find .cache/softverbs ! -type l -perm /022").stdout, "");
}

#[test]
fn a_damaged_copy_is_replaced() {
    let bed = Testbed::new(Layout::Ring);
    bed.server.run("true").succeed();
    for damage in ["truncate -s 100 .cache/softverbs/*/libsoftverbs.so", "rm -r .cache/softverbs/*/sys/class"] {
        shell(&bed.server, damage);
        assert_sees_device(&bed.server.run("ibv_devinfo").succeed());
    }
}

#[test]
fn unpacking_removes_long_unused_and_unfinished_copies() {
    let bed = Testbed::new(Layout::Ring);
    let script = "mkdir -p .cache/softverbs; cd .cache/softverbs; mkdir old recent .unpacking-x
                  touch -d '31 days ago' old/libsoftverbs.so recent/libsoftverbs.so
                  touch -a -d '29 days ago' recent/libsoftverbs.so
                  softverbs run -- true; ls -A | grep -v '^[0-9]'";
    assert_eq!(shell(&bed.server, &format!("umask 022; {script}")).stdout, "lock\nrecent\n");

    // `env` loads nothing, and still counts as a use.
    let script = "set .cache/softverbs/[0-9]*/libsoftverbs.so; touch -a -d '31 days ago' $1
                  softverbs env >/dev/null; find $1 -atime +1";
    assert_eq!(shell(&bed.server, script).stdout, "");
}

#[test]
fn another_user_can_neither_block_nor_supply_the_copy_in_a_shared_directory() {
    let bed = Testbed::new(Layout::Ring);
    let uid = shell(&bed.server, "softverbs run -- true; umask 022; cp -a .cache/softverbs bait; id -u").stdout;
    // Each of the first names leads to a complete copy. Only root has a second user to give one to.
    let script = "mkdir -m 1777 shared; cd shared; name=softverbs-$0
                  ln -s ../bait $name-0; touch $name-1; cp -a ../bait $name-2; chmod 777 $name-2
                  for n in 3 4 5; do cp -a ../bait $name-$n; chown 4242 $name-$n || chmod 775 $name-$n; done";
    bed.server.admin("sh -ec").args([script, uid.trim()]).succeed();

    let shared = bed.server.home().join("shared");
    let program = bed.server.run("sh -c").arg("echo $LD_PRELOAD; ibv_devinfo");
    let finished = program.env("HOME", "/proc/no-home").env("TMPDIR", &shared).succeed();
    assert_sees_device(&finished);
    let expected = format!("{}/softverbs-{}-6/", shared.display(), uid.trim());
    assert!(finished.stdout.starts_with(&expected), "{}", finished.stdout);
}

/// Gives the host empty /var/tmp and /dev/shm, and makes /tmp noexec. The command then has to run from elsewhere.
fn harden(host: &Host, var_tmp_options: &str) -> &'static str {
    let script = format!(
        "mount -t tmpfs -o mode=755 none /mnt; cp {} /mnt; mount -t tmpfs -o noexec none /dev/shm
         mount -t tmpfs -o {var_tmp_options} none /var/tmp; mount -t tmpfs -o ro none /srv
         mount --bind /tmp /tmp; mount -o remount,bind,noexec,ro /tmp",
        host.softverbs_path().display()
    );
    host.admin("sh -ec").arg(script).succeed();
    "/mnt/softverbs"
}

#[test]
fn a_read_only_home_and_a_noexec_tmp_do_not_matter() {
    for (var_tmp_options, place) in [("exec", "/var/tmp/softverbs-"), ("noexec", "/proc/")] {
        let bed = Testbed::new(Layout::Ring);
        let softverbs = harden(&bed.server, var_tmp_options);
        let program = bed.server.plain(&format!("{softverbs} run -- sh -c")).arg("echo $LD_PRELOAD; ibv_devinfo; true");
        let finished = program.env("HOME", "/srv").succeed();
        assert_sees_device(&finished);
        assert!(finished.stdout.starts_with(place), "{}", finished.stdout);
    }
}

#[test]
fn unsafe_and_unusable_places_are_passed_over() {
    let bed = Testbed::new(Layout::Ring);
    shell(&bed.server, "mkdir -m 777 open; mkdir 'with space'");
    for place in ["open", "with space"] {
        let program = bed.server.run("sh -c").arg("echo $LD_PRELOAD; ibv_devinfo");
        let finished = program.env("XDG_CACHE_HOME", bed.server.home().join(place)).succeed();
        assert_sees_device(&finished);
        assert!(finished.stdout.starts_with(bed.server.home().join(".cache").to_str().unwrap()));
    }
    assert_eq!(shell(&bed.server, "find open 'with space' -mindepth 1").stdout, "");
}

#[test]
fn completions_and_the_man_page_know_the_options() {
    let bed = Testbed::new(Layout::Ring);
    let script = "source <(softverbs completions bash); COMP_WORDS=(softverbs run --net); COMP_CWORD=2
                  _softverbs softverbs --net run; echo ${COMPREPLY[@]}";
    bed.server.softverbs_path();
    assert_eq!(bed.server.plain("bash -ec").arg(script).succeed().stdout, "--netdev\n");
    let page = bed.server.softverbs("man").succeed().stdout;
    assert!(page.contains(".TH softverbs 1") && page.contains(r"\-\-netdev") && !page.contains("SOFTVERBS HOST"));
}
