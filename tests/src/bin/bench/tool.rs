//! Running each measuring program once, and reading what it prints.

use std::process::Command;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use softverbs_tests::workload::{self, figure};
use softverbs_tests::{Finished, Running, driver, newer_rdma_core};

use crate::site::{End, Site};

const PERFTEST_PORT: u16 = 18515;
const UCX_PORT: u16 = 13337;
/// As many as cmtime's listener lets wait.
const CONNECTIONS: u32 = 500;

#[derive(Clone)]
pub enum Tool {
    Perftest {
        command: String,
        size: u64,
    },
    /// `tag_lat` or `tag_bw`, as the metric asks.
    Ucx {
        size: u64,
    },
    /// tests/c/workload, as so many pairs of programs at once. With 0, it is one program.
    Workload {
        words: String,
        pairs: u16,
    },
    /// Round trips for a rate, and a one-way stream for a bandwidth.
    Rstream {
        size: u64,
    },
    Cmtime,
    Startup,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Metric {
    /// In microseconds.
    Latency,
    /// Messages a second.
    Rate,
    /// Bytes a second, in messages of this size.
    Bandwidth(u64),
    /// Trains that the server's socket had no room for.
    Overflows,
    /// A figure that the workload prints under this name.
    Amount { name: &'static str, unit: &'static str },
}

#[derive(Clone, Copy)]
pub struct Sample {
    pub value: f64,
    pub p99: Option<f64>,
    /// How long the timed part lasted, if the tool was given a count and not a time.
    pub seconds: Option<f64>,
}

impl Sample {
    fn of(value: f64) -> Self {
        Self { value, p99: None, seconds: None }
    }

    fn of_latency(median: f64, p99: f64) -> Self {
        Self { p99: Some(p99), ..Self::of(median) }
    }

    fn of_rate(rate: f64, metric: Metric) -> Self {
        Self::of(if let Metric::Bandwidth(size) = metric { rate * size as f64 } else { rate })
    }

    fn lasting(self, seconds: f64) -> Self {
        Self { seconds: Some(seconds), ..self }
    }
}

/// One run of a tool. It takes whichever of `count` and `seconds` it can.
pub struct Run<'a> {
    pub site: &'a Site,
    pub metric: Metric,
    pub count: u64,
    pub seconds: f64,
    pub timeout: Duration,
}

impl Run<'_> {
    pub fn of(&self, tool: &Tool) -> Sample {
        match tool {
            Tool::Perftest { command, size } => self.perftest(command, *size),
            Tool::Ucx { size } => self.ucx(*size),
            Tool::Workload { words, pairs } => self.workload(words, *pairs),
            Tool::Rstream { size } => self.rstream(*size),
            Tool::Cmtime => self.cmtime(),
            Tool::Startup => self.startup(),
        }
    }

    fn start(&self, end: End, command: &str) -> Running {
        self.site.program(end, command, self.timeout).spawn()
    }

    /// Sleeps until it has ended: the harness's polling would take the core from a program that is being timed.
    fn succeed(&self, program: Running) -> Finished {
        let pid = Pid::from_raw(program.pid() as i32).expect("a pid is positive");
        let process = pidfd_open(pid, PidfdFlags::empty()).expect("it is our unreaped child");
        let timeout = Timespec::try_from(self.timeout).expect("the timeout is short");
        poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&timeout)).expect("no signal has a handler");
        program.succeed()
    }

    fn client(&self, command: &str) -> Finished {
        self.site.checking_path(|| self.succeed(self.start(End::Client, command)))
    }

    fn address(&self) -> String {
        self.site.host(End::Server).address()
    }

    fn perftest(&self, command: &str, size: u64) -> Sample {
        let qps = command.split_once("-q ").and_then(|(_, count)| count.parse().ok()).unwrap_or(1);
        let count = (self.count / qps).clamp(5, 100_000_000);
        // It counts completions by the hundred, and with several QPs can wait for ever if the last hundred is short.
        let count = if count > 100 { count.next_multiple_of(100) } else { count };
        let mut command = format!("{command} -F -n {count}");
        if !command.starts_with("ib_atomic") {
            command += &format!(" -s {size}");
        }
        if self.metric != Metric::Latency {
            // The search for the peak takes time quadratic in the count.
            command += " -N";
        }
        let mut server = self.start(End::Server, &format!("{command} {}", self.site.device_options(End::Server)));
        server.await_tcp_port(PERFTEST_PORT);
        let client = self.client(&format!("{command} {} {}", self.site.device_options(End::Client), self.address()));
        self.succeed(server);

        match numbers(&client.stdout)[..] {
            [_, count, _, _, median, mean, _, p99, _] => {
                let is_halved = command.starts_with("ib_send") || command.starts_with("ib_write");
                Sample::of_latency(median, p99).lasting(count * mean * if is_halved { 2e-6 } else { 1e-6 })
            }
            [_, count, _, _, millions] => Sample::of_rate(millions * 1e6, self.metric).lasting(count / millions / 1e6),
            _ => panic!("perftest printed no results"),
        }
    }

    fn ucx(&self, size: u64) -> Sample {
        // A run reports only one percentile.
        let run = |test: &str, rank: u32| {
            let mut server = self.start(End::Server, "ucx_perftest");
            server.await_tcp_port(UCX_PORT);
            let (count, address) = (self.count, self.address());
            let options = format!("-t {test} -s {size} -n {count} -w {} -R {rank} -f -v", count / 20);
            let client = self.client(&format!("ucx_perftest {address} {options}"));
            self.succeed(server);
            let [_, percentile, .., rate] = numbers(&client.stdout)[..] else {
                panic!("ucx_perftest printed no results")
            };
            (percentile, rate)
        };
        if self.metric == Metric::Latency {
            let (median, halves_a_second) = run("tag_lat", 50);
            Sample::of_latency(median, run("tag_lat", 99).0).lasting(2.0 * self.count as f64 / halves_a_second)
        } else {
            let rate = run("tag_bw", 50).1;
            Sample::of_rate(rate, self.metric).lasting(self.count as f64 / rate)
        }
    }

    fn workload(&self, words: &str, pairs: u16) -> Sample {
        let prefix = words.contains("op=flush").then(|| {
            newer_rdma_core().expect("flush needs SOFTVERBS_TEST_RDMA_CORE, the prefix of rdma-core 45 or later")
        });
        self.site.host(End::Server).compile(&workload::program(prefix.as_deref()));
        let command = format!("workload {words} seconds={}", self.seconds);
        let (clients, servers) = match pairs {
            0 => (vec![self.succeed(self.start(End::Client, &command))], Vec::new()),
            _ => self.workload_pairs(&command, pairs),
        };
        let each = |name| clients.iter().map(move |client| figure(&client.stdout, name));
        let worst = |name| each(name).fold(0.0, f64::max);
        match self.metric {
            Metric::Latency => Sample::of_latency(worst("p50"), worst("p99")),
            Metric::Rate | Metric::Bandwidth(_) => Sample::of_rate(each("rate").sum(), self.metric),
            Metric::Overflows => Sample::of(servers.iter().map(|end| end.counters()["socket_overflows"] as f64).sum()),
            Metric::Amount { name, .. } => Sample::of(worst(name)),
        }
    }

    /// Returns the clients and the servers.
    fn workload_pairs(&self, command: &str, pairs: u16) -> (Vec<Finished>, Vec<Finished>) {
        let connect = |pair| {
            let command = format!("{command} gated=1 port={}", PERFTEST_PORT + pair);
            let mut server = self.start(End::Server, &command);
            server.await_output(driver::READY);
            let mut client = self.start(End::Client, &format!("{command} {}", self.address()));
            client.await_output("connected");
            (client, server)
        };
        let (mut clients, servers): (Vec<_>, Vec<_>) = (0..pairs).map(connect).unzip();
        clients.iter_mut().for_each(|client| client.write("\n"));
        let clients = clients.into_iter().map(|client| self.site.checking_path(|| self.succeed(client))).collect();
        (clients, servers.into_iter().map(|server| self.succeed(server)).collect())
    }

    fn rstream(&self, size: u64) -> Sample {
        // It sends -C messages one way and as many back, -I times.
        let is_stream = self.metric != Metric::Rate;
        let count = self.count.div_ceil(2);
        let command = format!("rstream -S {size} {} {count}", if is_stream { "-I 1 -C" } else { "-C 1 -I" });
        let mut server = self.start(End::Server, &command);
        server.await_cm_listener();
        let client = self.client(&format!("{command} -s {}", self.address()));
        self.succeed(server);
        let last = client.stdout.split_whitespace().last().and_then(|word| word.parse::<f64>().ok());
        let seconds = last.expect("rstream printed no results") * 2e-6 * count as f64;
        Sample::of_rate(if is_stream { 2 * count } else { count } as f64 / seconds, self.metric).lasting(seconds)
    }

    /// From creating an id to destroying it after the disconnection.
    fn cmtime(&self) -> Sample {
        // This server never ends by itself.
        let mut server = self.start(End::Server, "cmtime");
        server.await_cm_listener();
        let client = self.succeed(self.start(End::Client, &format!("cmtime -c {CONNECTIONS} -s {}", self.address())));
        assert!(!client.stdout.contains("error"), "some connections failed");
        let total = |line: &str| line.split_once(':')?.1.split_whitespace().next()?.parse::<f64>().ok();
        let milliseconds: f64 = client.stdout.lines().filter_map(total).sum();
        Sample::of(f64::from(CONNECTIONS) / milliseconds * 1e3)
    }

    fn startup(&self) -> Sample {
        // Only a user's very first run unpacks the plugin.
        self.succeed(self.start(End::Client, "true"));
        let started = Instant::now();
        self.succeed(self.start(End::Client, "ibv_devinfo"));
        Sample::of(started.elapsed().as_secs_f64() * 1e3)
    }
}

/// The last line of `output` that holds nothing but numbers.
fn numbers(output: &str) -> Vec<f64> {
    let row = |line: &str| -> Option<Vec<f64>> {
        line.split([' ', '\t', ',']).filter(|field| !field.is_empty()).map(|field| field.parse().ok()).collect()
    };
    output.lines().filter_map(row).rfind(|row| !row.is_empty()).unwrap_or_default()
}

/// For the caption of the UCX table.
pub fn ucx_version() -> String {
    let output = Command::new("ucx_info").arg("-v").output().expect("ucx-utils is installed").stdout;
    let output = String::from_utf8_lossy(&output);
    let version = output.split([' ', '=', '\n']).find(|word| word.starts_with(|c: char| c.is_ascii_digit()));
    format!("; UCX {}, with TCP's {}", version.unwrap_or("?"), crate::sysctl("net/ipv4/tcp_congestion_control"))
}
