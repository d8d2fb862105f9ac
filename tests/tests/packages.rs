//! The .deb and the tarball, used as by someone who has no checkout, and the examples that go with them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use softverbs_tests::{DEVICE, Host, Layout, Testbed, repository};

/// The main job, with whichever `softverbs` is on the `PATH` under `prefix`.
fn assert_it_works(bed: &Testbed, prefix: &Path) {
    let run = |command_line: &str| {
        let path = format!("{}/bin:/usr/bin:/bin", prefix.display());
        let program = bed.server.plain("env softverbs run --").args(command_line.split_whitespace());
        program.env("PATH", path).env("SOFTVERBS_LOG", "counters=info,listen=info")
    };
    let command = run("printenv SOFTVERBS_EXE").succeed().stdout;
    assert_eq!(Path::new(command.trim_end()), prefix.join("bin/softverbs"));

    let rping = format!("rping -a {} -C 3 -V -v", bed.server.address());
    let mut server = run(&rping).arg("-s").spawn();
    server.await_cm_listener();
    let client = run(&rping).arg("-c").succeed();
    assert!(client.stdout.contains("rdma-ping-2"));
    bed.assert_link_used(&client);
    server.succeed();

    let read = |file: &str| bed.server.plain("zcat --force").arg(prefix.join("share").join(file)).succeed().stdout;
    assert!(read("man/man1/softverbs.1.gz").contains(".SH SOFTVERBS RUN"));
    assert!(read("bash-completion/completions/softverbs").contains("--netdev"));
    assert!(read("doc/softverbs/copyright").contains("Apache License"));
}

fn build_packages(host: &Host) -> [PathBuf; 2] {
    let mut build = Command::new(repository().join("packaging/build"));
    let output = build.arg("--binary").arg(host.softverbs_path()).arg(host.home().join("a folder")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let paths: Vec<_> = String::from_utf8(output.stdout).unwrap().lines().map(PathBuf::from).collect();
    paths.try_into().expect("a .deb and a tarball")
}

#[test]
fn each_package_runs_the_main_job() {
    let bed = Testbed::new(Layout::Ring);
    let host = &bed.server;
    let [deb, tarball] = build_packages(host);

    host.plain("mkdir unpacked").succeed();
    host.plain("tar --extract --strip-components=1 --directory unpacked --file").arg(tarball).succeed();
    assert_it_works(&bed, &host.home().join("unpacked"));

    // dpkg checks the dependencies against this machine's packages, but installs in a file system of our own.
    let install = r#"
        mount -t tmpfs -o mode=755 none /mnt
        install -D /var/lib/dpkg/status /mnt/var/lib/dpkg/status
        test "$(id -u)" = 0 || as_root='unshare --map-root-user'
        $as_root dpkg --root /mnt --log /dev/null --no-triggers --install "$0""#;
    host.admin("sh -ec").arg(install).arg(deb).succeed();
    host.plain("rm -r .cache unpacked").succeed();
    assert_it_works(&bed, Path::new("/mnt/usr"));
}

#[test]
fn the_pyverbs_example_runs() {
    let bed = Testbed::new(Layout::Ring);
    bed.server.install(repository().join("examples/pyverbs_send.py"));
    let example = bed.server.run("pyverbs_send.py").succeed();
    assert_eq!(example.stdout, "received \"Hello from Python\"\n");
    assert_eq!(example.explanations(), [""; 0]);
    assert!(example.counters()["received_packets"] > 0);
}

#[test]
fn the_cargo_runner_gives_a_program_the_device() {
    let bed = Testbed::new(Layout::Ring);
    let project = bed.server.home().join("project");
    let config = fs::read_to_string(repository().join("examples/cargo-config.toml")).unwrap();
    let program = r#"fn main() { std::process::Command::new("ibv_devices").status().unwrap(); }"#;
    let manifest = "[package]\nname = 'project'\nedition = '2024'";
    for (file, text) in [(".cargo/config.toml", &*config), ("src/main.rs", program), ("Cargo.toml", manifest)] {
        fs::create_dir_all(project.join(file).parent().unwrap()).unwrap();
        fs::write(project.join(file), text).unwrap();
    }
    // As the caller, because the toolchain may be closed to other users.
    let script = r#"cd "$1"; PATH=${2%/*}:$PATH; exec "$0" run --offline --target-dir target"#;
    let cargo = bed.server.as_caller(&["sh", "-ec", script, env!("CARGO")].map(String::from));
    let cargo = cargo.arg(&project).arg(bed.server.softverbs_path()).env("XDG_CACHE_HOME", &project);
    assert!(cargo.succeed().stdout.contains(DEVICE));
}
