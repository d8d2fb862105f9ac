//! Drives tests/c/cm/node.c, which describes the commands.

use std::time::Duration;

use softverbs_tests::{CProgram, Host, Layout, Program, Running, Testbed, is_full_size};

pub const PORT: u16 = 7000;

pub fn testbed(layout: Layout) -> Testbed {
    let bed = Testbed::new(layout);
    bed.server.compile(&CProgram::new("tests/c/cm"));
    bed
}

/// A testbed with one connection, and the nodes at its server and client ends.
pub fn connected(layout: Layout) -> (Testbed, Node, Node) {
    let bed = testbed(layout);
    let server = Node::listening(&bed.server, PORT);
    let client = Node::connected(&bed.client, &bed.server.address());
    (bed, server, client)
}

/// How many connections are in each state, or have been.
#[derive(Clone, Copy, Debug)]
pub struct Status {
    pub open: u32,
    pub flowing: u32,
    pub established: u32,
    pub ended: u32,
    pub refused: u32,
}

pub struct Node {
    pub program: Running,
    commands: usize,
}

impl Node {
    pub fn start(host: &Host) -> Node {
        Node::spawn(host.run("cm node"))
    }

    pub fn spawn(program: Program) -> Node {
        let program = if is_full_size() { program.timeout(Duration::from_secs(3600)) } else { program };
        Node { program: program.spawn(), commands: 0 }
    }

    pub fn listening(host: &Host, port: u16) -> Node {
        let mut node = Node::start(host);
        node.run(&format!("listen {port}"));
        node
    }

    pub fn connected(host: &Host, address: &str) -> Node {
        let mut node = Node::start(host);
        node.connect(address);
        node
    }

    /// Gives a command without waiting for its answer.
    pub fn tell(&mut self, command: &str) {
        self.commands += command.lines().count();
        self.program.write(&format!("{command}\n"));
    }

    #[track_caller]
    pub fn run(&mut self, command: &str) -> Status {
        self.tell(command);
        let mut status = None;
        self.program.await_until(&format!("the answer to {command:?}"), |program| {
            status = answer(program, self.commands);
            status.is_some()
        });
        status.unwrap()
    }

    #[track_caller]
    pub fn await_status(&mut self, mut condition: impl FnMut(Status) -> bool) -> Status {
        loop {
            let status = self.run("status");
            if condition(status) {
                return status;
            }
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    /// Makes one more connection to [`PORT`], at the first try.
    #[track_caller]
    pub fn connect(&mut self, address: &str) {
        let open = self.run(&format!("dial {address} {PORT}")).open;
        self.assert_flowing(open);
    }

    /// Waits until `count` connections have carried more messages, and fails if any is lost meanwhile.
    #[track_caller]
    pub fn assert_flowing(&mut self, count: u32) {
        self.run("mark");
        let status = self.await_status(|status| status.flowing >= count || status.open < count);
        assert!(status.flowing >= count, "a connection was lost: {status:?}");
    }

    /// Checks that its one connection works, and that it has never lost another.
    #[track_caller]
    pub fn assert_undisturbed(&mut self) {
        self.assert_flowing(1);
        let Status { open, ended, refused, .. } = self.run("status");
        assert_eq!([open, ended, refused], [1, 0, 0]);
    }

    /// Waits for one of softverbs' messages to have all of `parts`.
    #[track_caller]
    pub fn await_explanation(&mut self, parts: &[&str]) {
        let explains = |line: &str| line.starts_with("softverbs:") && parts.iter().all(|part| line.contains(part));
        self.program.await_until(&format!("{parts:?}"), |program| program.output().lines().any(explains));
    }
}

/// The answer to the `number`th command, once it is complete.
fn answer(program: &Running, number: usize) -> Option<Status> {
    let output = program.output();
    let line = output.split_inclusive('\n').filter_map(|line| line.strip_prefix("> ")).nth(number - 1)?;
    let figures = line.strip_suffix('\n')?.split(' ').map(|field| field.split_once('=')?.1.parse().ok());
    let [open, flowing, established, ended, refused] = figures.collect::<Option<Vec<_>>>()?.try_into().ok()?;
    Some(Status { open, flowing, established, ended, refused })
}
