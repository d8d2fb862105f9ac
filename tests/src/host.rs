//! A place to run programs.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::build::not_checked;
use crate::namespace::{Namespace, Privilege, other_user};
use crate::program::Program;
use crate::scratch::Scratch;
use crate::{CProgram, NETDEV};

/// One end of a [`Testbed`](crate::Testbed).
///
/// Command lines are split at white space, with no shell; [`Program::arg`] adds anything else.
#[derive(Clone)]
pub struct Host {
    pub(crate) name: &'static str,
    pub(crate) namespace: Option<Arc<Namespace>>,
    pub(crate) scratch: Arc<Scratch>,
    pub(crate) addresses: (Ipv4Addr, Ipv6Addr),
    /// The options of `softverbs run` that select the testbed's link.
    pub(crate) link_options: Vec<String>,
    /// Of the programs that are not started as its administrator.
    pub(crate) privilege: Privilege,
}

impl Host {
    /// The network that the caller is on, to reach a peer through `netdev`. Its addresses are the loopback ones.
    pub fn outside(netdev: &str) -> Self {
        Self {
            name: "local",
            namespace: None,
            scratch: Arc::new(Scratch::new()),
            addresses: (Ipv4Addr::LOCALHOST, Ipv6Addr::LOCALHOST),
            link_options: vec!["--netdev".into(), netdev.into()],
            privilege: Privilege::None,
        }
    }

    /// Where a server on this host is reached.
    pub fn address(&self) -> String {
        self.addresses.0.to_string()
    }

    pub fn address6(&self) -> String {
        self.addresses.1.to_string()
    }

    /// The same host, on which programs get no `--netdev` or `--link`.
    pub fn without_link_options(&self) -> Self {
        Self { link_options: Vec::new(), ..self.clone() }
    }

    /// The same host for a second user, who has another home. Only root has one, so for others this gives `None`.
    pub fn stranger(&self) -> Option<Self> {
        if other_user().is_none() {
            not_checked("what another user can do", "the tests do not run as root");
        }
        other_user().map(|_| Self { name: "stranger", privilege: Privilege::Stranger, ..self.clone() })
    }

    /// The folder in /proc of a process that only holds this host's namespaces open.
    pub fn proc(&self) -> PathBuf {
        format!("/proc/{}", self.namespace.as_ref().expect("the host is private").pid()).into()
    }

    /// Programs' working and home folder, which both ends share.
    pub fn home(&self) -> PathBuf {
        self.scratch.home()
    }

    /// Copies a file to a folder on programs' `PATH`, where they can read and run it.
    pub fn install(&self, file: impl AsRef<Path>) -> PathBuf {
        self.scratch.install(file.as_ref())
    }

    /// Compiles a program and puts it on the `PATH` of both ends, named after its source.
    pub fn compile(&self, program: &CProgram) -> PathBuf {
        self.install(program.build())
    }

    /// `softverbs run LINK_OPTIONS -- COMMAND_LINE`.
    pub fn run(&self, command_line: &str) -> Program {
        self.plain(command_line).under_softverbs(self.link_options.clone())
    }

    /// `softverbs ARGUMENTS`.
    pub fn softverbs(&self, arguments: &str) -> Program {
        self.plain("").arg(self.softverbs_path()).args(arguments.split_whitespace())
    }

    /// The `softverbs` command, which is on programs' `PATH` from then on.
    pub fn softverbs_path(&self) -> &Path {
        self.scratch.softverbs()
    }

    /// A program without the device.
    pub fn plain(&self, command_line: &str) -> Program {
        Program::new(self.clone(), self.privilege).args(command_line.split_whitespace())
    }

    /// A program that may configure this host's network and mounts, or capture its packets.
    pub fn admin(&self, command_line: &str) -> Program {
        assert!(self.namespace.is_some(), "only a private host may be reconfigured");
        Program::new(self.clone(), Privilege::Admin).args(command_line.split_whitespace())
    }

    /// A program that keeps our user, environment and working folder, as `ssh` needs.
    pub fn as_caller(&self, command: &[String]) -> Program {
        Program::new(self.clone(), Privilege::Caller).args(command)
    }

    /// Makes this host's interface carry separate packets, as a cable does, where a veth passes whole trains.
    pub fn disable_offloads(&self) {
        self.admin(&format!("ethtool -K {NETDEV} tx-udp-segmentation off gso off tx off")).succeed();
    }

    /// What every program of the testbed has written so far.
    pub fn report(&self) -> String {
        self.scratch.report()
    }
}
