//! Namespaces, child processes and packets for the tests.

use std::io::{Read, Write};
use std::net::{IpAddr, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::{Pid, PidfdFlags, Signal, WaitOptions, kill_process, pidfd_open, waitpid};
use softverbs_host::client::{Client, Introduction, Notice};
use softverbs_host::udp::{MAX_TRAIN_LEN, Receiver, Train};
use softverbs_host::{Block, Error, Profile, inspect};
use softverbs_wire::{Gid, UDP_PORT};

/// Only a failing test waits this long.
const PATIENCE: Duration = Duration::from_secs(30);
const INSIDE: &str = "SOFTVERBS_TEST_ISOLATED";

/// Makes this executable stand in for `softverbs host`, before the test harness would take `host` for a filter.
#[used]
#[unsafe(link_section = ".init_array")]
static SERVE_IF_LAUNCHED: extern "C" fn() = {
    extern "C" fn serve_if_launched() {
        if std::env::args().skip(1).eq(["host"]) && std::env::vars_os().next().is_none() {
            softverbs_host::service::run().unwrap();
            std::process::exit(0);
        }
    }
    serve_if_launched
};

/// Runs the calling test again, alone in a new process and network namespace, where it calls `test`.
pub fn isolated(test: impl FnOnce()) {
    if std::env::var_os(INSIDE).is_some() {
        ip("link set lo up");
        return test();
    }
    let executable = std::env::current_exe().unwrap();
    let output = Command::new("unshare")
        .args(if rustix::process::geteuid().is_root() { &["--net"][..] } else { &["--net", "--map-root-user"] })
        .arg(&executable)
        .args(["--exact", "--nocapture", std::thread::current().name().unwrap()])
        .envs([(INSIDE, "1".as_ref()), ("SOFTVERBS_EXE", executable.as_os_str())])
        .output()
        .expect("install util-linux, for unshare");
    let (stdout, stderr) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success() && stdout.contains("1 passed"), "{stdout}{stderr}");
}

pub fn set_env(name: &str, value: impl AsRef<std::ffi::OsStr>) {
    // SAFETY: an isolated test is the only thread that runs.
    unsafe { std::env::set_var(name, value) };
}

pub fn ip(arguments: &str) {
    let path = format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap_or_default());
    let status = Command::new("ip").env("PATH", path).args(arguments.split(' ')).status().expect("install iproute2");
    assert!(status.success(), "ip {arguments}");
}

/// A forked copy of the test, killed on drop.
pub struct Child {
    pub pid: Pid,
    line: UnixStream,
}

impl Child {
    /// `body` talks to the parent with [`tell`] and [`hear`]. What it returns lives until the child is killed.
    pub fn fork<T>(body: impl FnOnce(&UnixStream) -> T) -> Self {
        let (line, childs_line) = UnixStream::pair().unwrap();
        // SAFETY: the harness's only other thread waits for this one and holds no lock.
        if let Some(pid) = Pid::from_raw(unsafe { libc::fork() }) {
            line.set_read_timeout(Some(PATIENCE)).unwrap();
            return Self { pid, line };
        }
        drop(line);
        let kept = catch_unwind(AssertUnwindSafe(|| body(&childs_line)));
        if kept.is_ok() {
            let _ = (&childs_line).read(&mut [0]);
        }
        // SAFETY: ends the child without returning into the harness.
        unsafe { libc::_exit(1) }
    }

    /// A child that has joined and does nothing more.
    pub fn member(profile: &Profile) -> (Self, Block) {
        let child = Self::fork(|line| {
            let joined = Client::join(profile).unwrap();
            tell(line, joined.0.block().into());
            joined
        });
        let block = child.hear().try_into().unwrap();
        (child, block)
    }

    pub fn tell(&self, value: u16) {
        tell(&self.line, value);
    }

    pub fn hear(&self) -> u16 {
        hear(&self.line)
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        kill_process(self.pid, Signal::KILL).unwrap();
        waitpid(Some(self.pid), WaitOptions::empty()).unwrap();
    }
}

pub fn tell(mut line: &UnixStream, value: u16) {
    line.write_all(&value.to_ne_bytes()).unwrap();
}

pub fn hear(mut line: &UnixStream) -> u16 {
    let mut value = [0; 2];
    line.read_exact(&mut value).expect("the other process failed");
    u16::from_ne_bytes(value)
}

pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "never happened: {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

pub fn is_readable(fd: impl AsFd) -> bool {
    poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&Timespec::default())).unwrap() == 1
}

pub fn await_readable(fd: impl AsFd) {
    let ready = poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&PATIENCE.try_into().unwrap())).unwrap();
    assert_eq!(ready, 1, "nothing arrived");
}

pub fn on(netdev: &str) -> Profile {
    Profile { netdev: Some(netdev.into()), ..Profile::default() }
}

pub fn join() -> Client {
    Client::join(&Profile::default()).unwrap().0
}

pub fn join_on_loopback() -> (Client, Receiver) {
    let (client, receiver) = Client::join(&on("lo")).unwrap();
    (client, receiver.unwrap())
}

pub fn join_error(profile: &Profile) -> Error {
    Client::join(profile).err().expect("joining should fail")
}

pub fn notice(client: &Client) -> Notice {
    loop {
        await_readable(client.notice_fd());
        if let Some(notice) = client.next_notice() {
            return notice;
        }
    }
}

/// Introduces with descriptors of no importance.
pub fn introduce(client: &Client, to: Block) -> Result<Introduction, Error> {
    let (ring, bell) = UnixStream::pair().unwrap();
    client.introduce(to, ring.as_fd(), bell.as_fd())
}

pub fn status() -> inspect::Status {
    inspect::status().unwrap().expect("no service is running")
}

pub fn await_departure(block: Block) {
    eventually("departure", || status().processes.iter().all(|process| process.block != block));
}

/// A pidfd of this namespace's service, which is readable once that has ended.
pub fn service() -> OwnedFd {
    pidfd_open(Pid::from_raw(status().pid as i32).unwrap(), PidfdFlags::empty()).unwrap()
}

pub fn kill_service() {
    let service = service();
    rustix::process::pidfd_send_signal(&service, Signal::KILL).unwrap();
    await_readable(service);
}

pub fn service_name(number: u32) -> SocketAddrUnix {
    SocketAddrUnix::new_abstract_name(format!("softverbs-host-{number}").as_bytes()).unwrap()
}

pub fn seqpacket() -> OwnedFd {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None).unwrap()
}

pub fn gid(address: &str) -> Gid {
    address.parse::<IpAddr>().unwrap().into()
}

/// A BTH for `qpn`, then `tag`.
pub fn packet(qpn: u32, tag: u8) -> Vec<u8> {
    [&[4, 0, 0xff, 0xff][..], &qpn.to_be_bytes(), &[0; 4], &[tag]].concat()
}

/// Sends from a new port each time, so that nothing arrives merely because of how a flow hashes.
pub fn send(address: &str, datagram: &[u8]) {
    UdpSocket::bind((address, 0)).unwrap().send_to(datagram, (address, UDP_PORT)).unwrap();
}

pub fn receive(receiver: &Receiver) -> (Train, Vec<u8>) {
    await_readable(receiver);
    let mut buffer = vec![0; MAX_TRAIN_LEN];
    let train = receiver.receive(&mut buffer).unwrap().unwrap();
    buffer.truncate(train.len);
    (train, buffer)
}

/// Checks that the next thing `receiver` gets is a packet now sent to the last QPN of `block`.
pub fn assert_steered(block: Block, receiver: &Receiver) {
    for address in ["127.0.0.1", "::1"] {
        let sent = packet(block.first_qpn().get() + Block::QPNS - 1, 0x5e);
        send(address, &sent);
        assert_eq!(receive(receiver).1, sent);
    }
}
