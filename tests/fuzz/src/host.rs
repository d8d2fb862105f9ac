//! The host service, on real sockets, between clients that send anything and a network that sends QP1 anything.
//!
//! The service takes its turns on this thread, so a run does not depend on scheduling.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv4Addr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Instant;
use std::{env, fs};

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::net::{
    self, AddressFamily, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags,
    SocketType,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use softverbs_host::channel::{self, Message};
use softverbs_host::cm::{self, Claim, Scope, Sharing};
use softverbs_host::protocol::{Event, Greeting, Reply, Request, Seat, Ticket};
use softverbs_host::service::Service;
use softverbs_host::{Block, Error, LinkChoice, Profile};
use softverbs_transport::cm::{Connection, Link, Role, Route, State};
use softverbs_wire::cm::{CommId, Mad, Rep, carrier};
use softverbs_wire::{Envelope, Gid, Psn, UDP_PORT, icrc};

use crate::mad::Sketch;

const CLIENTS: usize = 4;
/// More than a message may carry.
const MOST_DESCRIPTORS: usize = 12;
const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// Starts this program again in a network namespace of its own, where all that the service sends stays.
pub fn isolate() {
    const INSIDE: &str = "SOFTVERBS_FUZZ_ISOLATED";
    if env::var_os(INSIDE).is_none() {
        let mut again = Command::new("unshare");
        again.args(["--net", "--map-root-user", "sh", "-ec", r#"PATH=$PATH:/sbin ip link set lo up; exec "$@""#, "sh"]);
        panic!("cannot run unshare: {}", again.args(env::args_os()).env(INSIDE, "1").exec());
    }
}

#[derive(Serialize, Deserialize)]
enum Step {
    /// The later steps are this client's.
    Become(u8),
    Join {
        on_network: bool,
    },
    Close,
    /// Block numbers below [`CLIENTS`] stand for those clients' blocks.
    Ask(Request, Vec<Descriptor>),
    Junk(Vec<u8>, Vec<Descriptor>),
    Open {
        same_host: bool,
        opening: Sketch,
    },
    Obey {
        connection: u8,
        command: Sketch,
    },
    Resume {
        same_host: bool,
        role: Role,
        state: State,
        opening: Sketch,
    },
    /// To QP1, for a connection or as it is.
    Arrive {
        connection: Option<u8>,
        message: Sketch,
    },
    /// Another service takes over. The members remember their seats.
    Replace,
}

#[derive(Serialize, Deserialize)]
enum Descriptor {
    /// With these contents, repeated.
    File(Vec<u8>, u8),
    Socket,
    /// One that the service has given out.
    Received(u8),
}

pub fn seeds(capture: &[u8]) -> Vec<Vec<u8>> {
    let messages = Sketch::all_in(capture);
    let Some(service) = messages.first().and_then(Sketch::opening).map(|opening| opening.service()) else {
        return Vec::new();
    };
    let ask_cm = |request| Step::Ask(Request::Cm(request), Vec::new());
    let join = |client, on_network| {
        let register = cm::Request::Register { epoch: 0, capture: Some("file".into()) };
        [Step::Become(client), Step::Join { on_network }, ask_cm(register)]
    };
    let conversation = |same_host: bool| {
        let (space, port) = (service.space().unwrap(), service.port());
        let claim = Claim { space, scope: Scope::Any, port, sharing: Sharing::Listening };
        let mut steps = Vec::from(join(0, !same_host));
        steps.push(ask_cm(cm::Request::Claim { handle: 1, claim }));
        steps.extend(join(1, !same_host));
        steps.push(Step::Open { same_host, opening: messages[0].clone() });
        for (index, command) in (0..).zip(messages.iter().skip(1).take(3).cloned()) {
            steps.extend([Step::Become(index % 2), Step::Obey { connection: 0, command }]);
        }
        steps.push(Step::Arrive { connection: None, message: messages[0].clone() });
        steps.extend([Step::Replace, Step::Join { on_network: !same_host }]);
        crate::script(steps)
    };
    vec![conversation(true), conversation(false), other_requests()]
}

/// What no capture shows: a held ACK, a ring, a multicast group and a question.
fn other_requests() -> Vec<u8> {
    let (first, group) = (Block::try_from(0).unwrap(), Gid([0xff; 16]));
    let profile = Profile { link: LinkChoice::Udp, ..Profile::default() };
    let ask = |request| Step::Ask(request, Vec::new());
    crate::script([
        Step::Ask(Request::Join { profile, former: None }, vec![Descriptor::File(1u64.to_ne_bytes().into(), u8::MAX)]),
        ask(Request::GroupMembers(group)),
        Step::Become(1),
        Step::Join { on_network: true },
        ask(Request::JoinGroup(group)),
        Step::Ask(Request::Introduce { to: first }, vec![Descriptor::Socket, Descriptor::Socket]),
        Step::Become(2),
        ask(Request::Ask { from: None, to: first, question: vec![1] }),
        Step::Become(0),
        ask(Request::Answer { ticket: Ticket(0), answer: vec![2] }),
    ])
}

#[derive(Default)]
struct Client {
    socket: Option<OwnedFd>,
    events: Option<OwnedFd>,
    seat: Option<Seat>,
    vault: Option<OwnedFd>,
    ticket: Option<Ticket>,
    connections: Vec<CommId>,
}

struct Bench {
    service: Option<Service>,
    clients: [Client; CLIENTS],
    current: usize,
    received: Vec<OwnedFd>,
}

pub fn run(input: &[u8]) {
    let open_descriptors = || fs::read_dir("/proc/self/fd").unwrap().count();
    let before = open_descriptors();
    let mut bench = Bench { service: Some(start()), clients: Default::default(), current: 0, received: Vec::new() };
    for step in crate::steps(input).take(48) {
        bench.take(step);
        bench.settle();
    }

    // Whatever the clients did, nothing of them remains, and a newcomer is served.
    (bench.clients, bench.received) = Default::default();
    bench.settle();
    let newcomer = bench.connect();
    send(newcomer.as_fd(), &encode(&Request::Status), &[]);
    bench.settle();
    let Reply::Status(status) = receive(&newcomer).unwrap().unwrap().body else { panic!("it got no status") };
    assert_eq!((status.processes.len(), status.counters.cm_ports), (0, 0));
    drop((bench, newcomer));
    assert_eq!(open_descriptors(), before, "a descriptor leaked");
}

impl Bench {
    /// `None` if the step means nothing now.
    fn take(&mut self, step: Step) -> Option<()> {
        let client = &mut self.clients[self.current];
        let pick = |place: u8| client.connections.iter().rev().nth(place.into()).copied();
        let address = Gid::from(LOOPBACK);
        match step {
            Step::Become(index) => self.current = usize::from(index) % CLIENTS,
            Step::Join { on_network } => {
                let link = if on_network { LinkChoice::Udp } else { LinkChoice::Auto };
                let join = Request::Join { profile: Profile { link, ..Profile::default() }, former: client.seat };
                let fds = [file(&[])].into_iter().chain(client.vault.as_ref().map(|vault| vault.try_clone().unwrap()));
                let fds: Vec<_> = fds.collect();
                self.send(&encode(&join), &fds);
            }
            Step::Close => *client = Client::default(),
            Step::Ask(mut request, descriptors) => {
                self.fill_in(&mut request);
                self.send(&encode(&request), &self.open(&descriptors));
            }
            Step::Junk(bytes, descriptors) => self.send(&bytes, &self.open(&descriptors)),
            Step::Open { same_host, opening } => {
                let opening = Box::new(opening.opening()?);
                self.ask_cm(cm::Request::Open { local: address, remote: address, same_host, opening });
            }
            Step::Obey { connection, command } => {
                let request = cm::Request::Command { id: pick(connection)?, command: Box::new(command.command()?) };
                self.ask_cm(request);
            }
            Step::Resume { same_host, role, state, opening } => {
                let link = if same_host { Link::Host { fabric: 0 } } else { Link::Network { ifindex: 0 } };
                let (id, route) = (pick(0).unwrap_or(CommId(1)), Route { link, local: address, remote: address });
                let reply = (!matches!(state, State::ReqSent | State::ReqReceived)).then(Rep::default);
                let connection = Connection { id, route, role, state, opening: opening.opening()?, reply };
                client.connections.push(id);
                self.ask_cm(cm::Request::Resume(Box::new(connection)));
            }
            Step::Arrive { connection: None, message } => send_to_qp1(&message.mad()),
            Step::Arrive { connection: Some(place), message } => {
                send_to_qp1(&message.mad_between(CommId(0), pick(place)?));
            }
            Step::Replace => {
                self.service = None;
                self.service = Some(start());
            }
        }
        Some(())
    }

    /// Puts in the numbers that the service drew at random.
    fn fill_in(&self, request: &mut Request) {
        let fill_in = |block: &mut Block| {
            *block = self.clients.get(block.index()).and_then(|client| client.seat).map_or(*block, |seat| seat.block);
        };
        match request {
            Request::Join { former: Some(Seat { block, .. }), .. } | Request::Introduce { to: block } => fill_in(block),
            Request::Ask { from, to, .. } => from.iter_mut().chain([to]).for_each(fill_in),
            Request::Answer { ticket, .. } => *ticket = self.clients[self.current].ticket.unwrap_or(*ticket),
            _ => {}
        }
    }

    fn open(&self, descriptors: &[Descriptor]) -> Vec<OwnedFd> {
        let open = |descriptor: &Descriptor| match descriptor {
            Descriptor::File(bytes, repeats) => {
                Some(file(&bytes[..bytes.len().min(256)].repeat(1 + *repeats as usize)))
            }
            Descriptor::Socket => Some(socket()),
            Descriptor::Received(place) => Some(self.received.get(usize::from(*place))?.try_clone().unwrap()),
        };
        descriptors.iter().take(MOST_DESCRIPTORS).filter_map(open).collect()
    }

    fn ask_cm(&mut self, request: cm::Request) {
        self.send(&encode(&Request::Cm(request)), &[]);
    }

    fn send(&mut self, datagram: &[u8], fds: &[OwnedFd]) {
        let socket = self.clients[self.current].socket.take().unwrap_or_else(|| self.connect());
        send(socket.as_fd(), datagram, fds);
        self.clients[self.current].socket = Some(socket);
    }

    fn connect(&mut self) -> OwnedFd {
        let socket = socket();
        net::connect(&socket, &name()).unwrap();
        self.settle();
        receive::<Greeting>(&socket).unwrap().expect("a newcomer is greeted");
        socket
    }

    /// Lets the service do all that it has to, and the clients read all that it says.
    fn settle(&mut self) {
        let mut turns = 0;
        while self.service.as_mut().unwrap().turn(Some(Instant::now())).unwrap() {
            turns += 1;
            assert!(turns < 1000, "the service spins");
        }
        for client in &mut self.clients {
            client.read_replies(&mut self.received);
            client.read_events(&mut self.received);
        }
    }
}

impl Client {
    fn read_replies(&mut self, received: &mut Vec<OwnedFd>) {
        while let Some(Message { body, mut fds }) = next(&mut self.socket) {
            match body {
                Reply::Joined(seat) => {
                    assert!(seat.block.is_assignable());
                    (self.seat, self.events) = (Some(seat), Some(fds.take().unwrap()));
                    if let Ok(vault) = fds.take() {
                        received.push(vault.try_clone().unwrap());
                        self.vault = Some(vault);
                    }
                }
                Reply::Cm(cm::Reply::Opened(connection)) => self.connections.push(connection.id),
                _ => {}
            }
            received.extend(fds.take());
        }
    }

    fn read_events(&mut self, received: &mut Vec<OwnedFd>) {
        while let Some(Message { body, mut fds }) = next(&mut self.events) {
            match body {
                Event::Question { ticket, .. } => self.ticket = Some(ticket),
                Event::Cm(notice) => self.connections.extend(incoming(notice)),
                _ => {}
            }
            received.extend(fds.take());
        }
    }
}

/// The new connection that a notice announces to a session whose epoch is 0.
fn incoming(notice: cm::Notice) -> Option<CommId> {
    match cm::Session::default().handle_notice(notice)? {
        cm::News::Incoming { id, .. } => Some(id),
        _ => None,
    }
}

fn start() -> Service {
    let listener = socket();
    net::bind(&listener, &name()).unwrap();
    net::listen(&listener, 16).unwrap();
    Service::new(listener).unwrap()
}

fn name() -> SocketAddrUnix {
    SocketAddrUnix::new_abstract_name(b"softverbs-fuzz").unwrap()
}

fn socket() -> OwnedFd {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None).unwrap()
}

fn file(contents: &[u8]) -> OwnedFd {
    let file = memfd_create("softverbs-fuzz", MemfdFlags::CLOEXEC).unwrap();
    rustix::io::write(&file, contents).unwrap();
    file
}

/// The first byte says that the body follows.
fn encode(request: &Request) -> Vec<u8> {
    postcard::to_extend(request, vec![0]).unwrap()
}

fn send(socket: BorrowedFd, datagram: &[u8], fds: &[OwnedFd]) {
    let fds: Vec<_> = fds.iter().map(AsFd::as_fd).collect();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_DESCRIPTORS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    assert!(control.push(SendAncillaryMessage::ScmRights(&fds)));
    net::sendmsg(socket, &[IoSlice::new(datagram)], &mut control, SendFlags::NOSIGNAL).unwrap();
}

fn receive<T: DeserializeOwned>(socket: &OwnedFd) -> Result<Option<Message<T>>, Error> {
    channel::try_receive(socket.as_fd(), RecvFlags::empty())
}

/// The service may hang up, but all that it says must make sense.
fn next<T: DeserializeOwned>(socket: &mut Option<OwnedFd>) -> Option<Message<T>> {
    match receive(socket.as_ref()?) {
        Err(Error::Disconnected) => {
            *socket = None;
            None
        }
        result => result.unwrap(),
    }
}

fn send_to_qp1(mad: &Mad) {
    let socket = UdpSocket::bind((LOOPBACK, 0)).unwrap();
    let (address, source_port) = (Gid::from(LOOPBACK), socket.local_addr().unwrap().port());
    let envelope = Envelope { source: address, destination: address, source_port, ..Envelope::default() };
    let mut datagram = [&carrier(mad, Psn::default())[..], &[0; icrc::LEN]].concat();
    icrc::seal(&envelope, 0, &mut datagram);
    socket.send_to(&datagram, (LOOPBACK, UDP_PORT)).unwrap();
}
