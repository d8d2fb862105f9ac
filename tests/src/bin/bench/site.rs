//! Where a job's two ends run.

use std::time::Duration;

use rustix::thread::{CpuSet, sched_getaffinity};
use softverbs_tests::{DEVICE, Finished, Host, Layout, NETDEV, Program, Testbed, workload};

use crate::guest;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Place {
    OneHost,
    Veth,
    VethWithoutOffload,
}

impl Place {
    pub fn name(self) -> &'static str {
        match self {
            Self::OneHost => "one host",
            Self::Veth => "veth",
            Self::VethWithoutOffload => "veth, no offload",
        }
    }
}

/// What carries the messages.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Stack {
    Softverbs,
    Rxe,
    UcxTcp,
    UcxSharedMemory,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Condition {
    Ordinary,
    /// Each run is the first on its host, and so has to start the host service.
    Fresh,
    /// Of 1% of the packets, in each direction.
    Loss,
    /// Sockets keep Linux's default receive buffer.
    DefaultBuffer,
    /// Everything shares this many.
    Cores(usize),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum End {
    Server,
    Client,
}

pub struct Site {
    pub place: Place,
    pub stack: Stack,
    pub condition: Condition,
    /// rxe works only in the first network namespace, so it has none.
    bed: Option<Testbed>,
    server: Host,
    client: Host,
}

impl Site {
    pub fn new(place: Place, stack: Stack, condition: Condition) -> Self {
        if stack == Stack::Rxe {
            let host = Host::outside("lo");
            if place != Place::OneHost {
                guest::add_rxe_veth(&host);
            }
            return Self { place, stack, condition, bed: None, server: host.clone(), client: host };
        }
        let bed = Testbed::new(if place == Place::OneHost { Layout::Ring } else { Layout::Veth });
        for host in [&bed.server, &bed.client] {
            if place == Place::VethWithoutOffload {
                host.disable_offloads();
            }
            if condition == Condition::Loss && place != Place::OneHost {
                let rule = "udp dport 4791 numgen random mod 100 0 drop";
                let table =
                    format!("table inet lossy {{ chain in {{ type filter hook input priority 0; {rule}; }}; }}");
                host.admin("nft").arg(table).succeed();
            }
        }
        if condition == Condition::DefaultBuffer {
            bed.server.compile(&workload::default_buffer());
        }
        Self { place, stack, condition, server: bed.server.clone(), client: bed.client.clone(), bed: Some(bed) }
    }

    pub fn host(&self, end: End) -> &Host {
        if end == End::Server { &self.server } else { &self.client }
    }

    /// The options that make perftest use this stack, where it could see several devices.
    pub fn device_options(&self, end: End) -> String {
        match self.stack {
            // GID 0 is rxe's link-local one.
            Stack::Rxe => format!("-d {} -x 1", guest::rxe_device(self.place, end)),
            _ => format!("-d {DEVICE}"),
        }
    }

    pub fn program(&self, end: End, command: &str, timeout: Duration) -> Program {
        let command = match self.condition {
            Condition::DefaultBuffer => format!("default_buffer {command}"),
            Condition::Cores(count) => format!("taskset --cpu-list {} {command}", first_cores(count)),
            _ => command.into(),
        };
        let (host, is_local) = (self.host(end), self.place == Place::OneHost);
        let ucx = |transports| {
            let program = host.plain(&command).env("UCX_TLS", transports);
            program.env("UCX_NET_DEVICES", if is_local { "lo" } else { NETDEV })
        };
        let program = match self.stack {
            // One end's faults strike both what it sends and what it receives.
            Stack::Softverbs if is_local && self.condition == Condition::Loss && end == End::Client => {
                host.run(&command).options("--fault loss=1%")
            }
            Stack::Softverbs => host.run(&command),
            Stack::Rxe => host.plain(&command),
            Stack::UcxTcp => ucx("tcp"),
            Stack::UcxSharedMemory => ucx("sm"),
        };
        program.timeout(timeout)
    }

    /// Runs a client, and checks that its packets went the way that this site is about.
    pub fn checking_path(&self, run: impl FnOnce() -> Finished) -> Finished {
        let crosses_rxe_veth = self.stack == Stack::Rxe && self.place != Place::OneHost;
        let before = crosses_rxe_veth.then(guest::rxe_veth_packets);
        let client = run();
        if let Some(before) = before {
            assert!(guest::rxe_veth_packets() >= before + 5, "rxe's packets did not cross the veth");
        } else if let Some(bed) = self.bed.as_ref().filter(|_| self.stack == Stack::Softverbs) {
            bed.assert_link_used(&client);
        }
        client
    }
}

fn first_cores(count: usize) -> String {
    let allowed = sched_getaffinity(None).expect("the affinity is readable");
    let cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).take(count);
    cores.map(|core| core.to_string()).collect::<Vec<_>>().join(",")
}
