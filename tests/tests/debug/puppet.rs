//! Drives tests/c/debug/puppet.c, which describes the commands.

use softverbs_tests::{CProgram, Finished, Host, Program, Running, Testbed};

/// Values of `ibv_wc_status`.
pub mod status {
    pub const SUCCESS: u32 = 0;
    pub const LOC_PROT_ERR: u32 = 4;
    pub const WR_FLUSH_ERR: u32 = 5;
    pub const REM_INV_REQ_ERR: u32 = 9;
    pub const REM_ACCESS_ERR: u32 = 10;
    pub const REM_OP_ERR: u32 = 11;
    pub const RETRY_EXC_ERR: u32 = 12;
    pub const RNR_RETRY_EXC_ERR: u32 = 13;
}

/// Arguments of `rts` with which a silent peer is given up at once.
pub const IMPATIENT: &str = "timeout=12 retry_cnt=2";

pub struct Puppet {
    pub program: Running,
    pub address: String,
    /// Of its latest QP, as messages write it.
    pub qpn: String,
    /// The arguments with which a peer names its buffer.
    pub region: String,
    commands: usize,
}

/// The value of `name=` in a reply.
pub fn field<'a>(reply: &'a str, name: &str) -> &'a str {
    reply.split(' ').find_map(|word| word.strip_prefix(name)?.strip_prefix('=')).expect("the reply has the field")
}

impl Puppet {
    pub fn program(host: &Host) -> Program {
        host.compile(&CProgram::new("tests/c/debug/puppet.c"));
        host.run("puppet")
    }

    /// It has a registered buffer and a CQ.
    pub fn start(host: &Host, options: &str) -> Puppet {
        Self::spawn(host, Self::program(host).options(options))
    }

    pub fn spawn(host: &Host, program: Program) -> Puppet {
        let (qpn, region) = Default::default();
        let mut puppet = Puppet { program: program.spawn(), address: host.address(), qpn, region, commands: 0 };
        puppet.region = puppet.run("reg; cq");
        puppet
    }

    /// A client and a server, both with these options, each with a QP of type `kind` in INIT.
    pub fn pair(bed: &Testbed, options: &str, kind: &str) -> [Puppet; 2] {
        [&bed.client, &bed.server].map(|host| Puppet::start(host, options).with_qp(&format!("type={kind}")))
    }

    /// Like [`Puppet::pair`], in RTS.
    pub fn connected(bed: &Testbed, options: &str, kind: &str) -> [Puppet; 2] {
        let [mut client, mut server] = Self::pair(bed, options, kind);
        client.connect(&server, "");
        server.connect(&client, "");
        [client, server]
    }

    pub fn with_qp(mut self, arguments: &str) -> Puppet {
        self.create_qp(arguments);
        self
    }

    pub fn create_qp(&mut self, arguments: &str) {
        self.qpn = field(&self.run(&format!("qp {arguments}; init")), "qpn").into();
    }

    /// The arguments with which a peer names its QP.
    pub fn name(&self) -> String {
        format!("gid={} qpn={}", self.address, self.qpn)
    }

    /// The first of two arguments with one name counts, so `arguments` can override the peer's.
    pub fn connect(&mut self, peer: &Puppet, arguments: &str) {
        self.run(&format!("rtr {arguments} {}; rts {arguments}", peer.name()));
    }

    /// Gives commands, separated by semicolons, and returns their replies.
    #[track_caller]
    pub fn replies(&mut self, commands: &str) -> Vec<String> {
        let earlier = self.commands;
        self.commands += commands.split(';').count();
        self.program.write(&(commands.replace(';', "\n") + "\n"));
        let mut replies = Vec::new();
        self.program.await_until(&format!("the replies to {commands:?}"), |program| {
            let output = program.output();
            replies =
                output.lines().filter_map(|line| line.strip_prefix("> ")).skip(earlier).map(String::from).collect();
            earlier + replies.len() == self.commands
        });
        replies
    }

    /// The commands must succeed. Returns what they found.
    #[track_caller]
    pub fn run(&mut self, commands: &str) -> String {
        let replies = self.replies(commands);
        let found: Option<String> = replies.iter().map(|reply| reply.strip_suffix("ok")).collect();
        let Some(found) = found else { panic!("{commands:?} gave {replies:?}") };
        found.trim_end().into()
    }

    #[track_caller]
    pub fn fail(&mut self, command: &str, errno: &str) {
        assert_eq!(self.replies(command), [errno]);
    }

    /// Runs `commands`, and then polls for completions with these statuses.
    #[track_caller]
    pub fn complete(&mut self, commands: &str, statuses: &[u32]) {
        self.run(commands);
        self.expect(statuses);
    }

    #[track_caller]
    pub fn expect(&mut self, statuses: &[u32]) {
        let found = self.run(&format!("poll count={}", statuses.len()));
        assert_eq!(found.split(' ').map(|status| status.parse().unwrap()).collect::<Vec<u32>>(), statuses);
    }

    #[track_caller]
    pub fn finish(self) -> Finished {
        self.program.succeed()
    }
}
