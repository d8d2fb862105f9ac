//! Starting the service leaves no trace in the program, and passes on nothing of it.

use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::process::{Pid, Resource, Rlimit, WaitOptions, getrlimit, setrlimit};
use softverbs_host::{Errno, Error, Profile};

use crate::support::*;

static DISTURBANCES: AtomicUsize = AtomicUsize::new(0);

extern "C" fn on_fork() {
    DISTURBANCES.fetch_add(1, Ordering::Relaxed);
}

extern "C" fn on_signal(_: i32) {
    on_fork();
}

#[test]
fn the_program_sees_no_child_signal_fork_or_errno() {
    isolated(|| {
        // SAFETY: the handlers only count, and `errno` is this thread's.
        unsafe {
            libc::signal(libc::SIGCHLD, on_signal as *const () as usize);
            libc::pthread_atfork(Some(on_fork), Some(on_fork), Some(on_fork));
            *libc::__errno_location() = libc::EDOM;
        }
        let (_client, receiver) = join_on_loopback();
        assert_eq!(receiver.receive(&mut []), Ok(None));
        assert_eq!(std::io::Error::last_os_error().raw_os_error(), Some(libc::EDOM));
        kill_service();
        // SAFETY: a null status is allowed.
        assert_eq!(unsafe { libc::waitpid(-1, std::ptr::null_mut(), libc::WNOHANG | libc::__WALL) }, -1);
        assert_eq!(DISTURBANCES.load(Ordering::Relaxed), 0);
    });
}

#[test]
fn a_subreaper_does_not_adopt_the_service() {
    isolated(|| {
        rustix::process::set_child_subreaper(Some(Pid::INIT)).unwrap();
        let _client = join();
        assert_eq!(rustix::process::wait(WaitOptions::NOHANG).err(), Some(Errno::CHILD));
        assert!(rustix::process::child_subreaper().unwrap().is_some());
    });
}

#[test]
fn the_service_inherits_nothing() {
    isolated(|| {
        let (reader, writer) = rustix::pipe::pipe().unwrap();
        let maximum = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: Some(64), maximum }).unwrap();
        set_env("LD_PRELOAD", "/no/such/library.so");
        // SAFETY: the set is initialised, and nothing here relies on either signal.
        unsafe {
            let mut blocked = std::mem::zeroed();
            libc::sigaddset(&mut blocked, libc::SIGTERM);
            libc::pthread_sigmask(libc::SIG_BLOCK, &blocked, std::ptr::null_mut());
            libc::signal(libc::SIGINT, libc::SIG_IGN);
        }
        let signal_mask = || {
            let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
            status.lines().find(|line| line.starts_with("SigBlk")).unwrap().to_owned()
        };
        let mask_before = signal_mask();
        let _client = join();
        assert_eq!(signal_mask(), mask_before);

        let pid = status().pid;
        let read = |file| std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
        let link = |path: String| std::fs::read_link(path).unwrap();
        drop(writer);
        assert!(is_readable(reader), "the service holds our pipe");
        assert_ne!(link(format!("/proc/{pid}/fd/1")), link("/proc/self/fd/1".into()));
        assert_eq!(link(format!("/proc/{pid}/cwd")).as_os_str(), "/");
        assert_eq!(read("environ"), "");
        assert!(read("status").contains("SigBlk:\t0000000000000000\nSigIgn:\t0000000000000000"));
        // SAFETY: it only reads. Ours is 0 when its leader is outside this PID namespace, which rustix cannot say.
        let session = |pid| unsafe { libc::getsid(pid) };
        assert!(session(pid as i32) > 0);
        assert_ne!(session(pid as i32), session(0));
        let limits = read("limits");
        let files: Vec<_> =
            limits.lines().find(|line| line.contains("open files")).unwrap().split_whitespace().collect();
        assert_eq!(files[3], files[4]);
    });
}

#[test]
fn a_program_with_its_standard_descriptors_closed_can_start_it() {
    isolated(|| {
        let child = Child::fork(|line| {
            // SAFETY: this child uses none of them.
            (0..3).for_each(|fd| unsafe { rustix::io::close(fd) });
            let client = join();
            tell(line, client.block().into());
            client
        });
        assert_eq!(child.hear(), status().processes[0].block.into());
    });
}

#[test]
fn the_command_is_found_on_the_path_and_its_failures_are_reported() {
    isolated(|| {
        let folder = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("launch {}", std::process::id()));
        let command = folder.join("softverbs");
        std::fs::create_dir_all(&folder).unwrap();
        let failure = || join_error(&Profile::default()).to_string();

        set_env("SOFTVERBS_EXE", &command);
        assert!(failure().contains("No such file"), "{}", failure());
        set_env("SOFTVERBS_EXE", "");
        set_env("PATH", &folder);
        assert!(matches!(join_error(&Profile::default()), Error::NoExecutable));
        for (script, expected) in [("echo out of luck >&2", "out of luck"), ("exit 0", "exits at once")] {
            std::fs::write(&command, format!("#!/bin/sh\n{script}\n")).unwrap();
            std::fs::set_permissions(&command, PermissionsExt::from_mode(0o755)).unwrap();
            assert!(failure().contains(expected), "{}", failure());
        }
        std::fs::remove_file(&command).unwrap();
        std::os::unix::fs::symlink(std::env::current_exe().unwrap(), &command).unwrap();
        join();
        std::fs::remove_dir_all(folder).unwrap();
    });
}
