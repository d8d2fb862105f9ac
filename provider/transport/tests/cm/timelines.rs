//! One manager against a scripted peer.

use std::time::Duration;

use softverbs_transport::Time;
use softverbs_transport::cm::{
    Command, Connection, Event, HALF_OPEN_LIMIT, Ignored, LINGER_LIMIT, Link, Manager, Opening, Output, Route, State,
    WrongState,
};
use softverbs_wire::cm::{CommId, Drep, Dreq, Message, Mra, Rej, RejectReason, Rep, Req, Rtu, Subject};

use crate::world::{rejection, reply, request, route};

struct Bench {
    manager: Manager<()>,
    now: Time,
}

impl Bench {
    fn new() -> Bench {
        Bench { manager: Manager::new(1), now: Time(0) }
    }

    fn outputs(&mut self) -> Vec<Output<()>> {
        std::iter::from_fn(|| self.manager.poll_output()).collect()
    }

    fn receive_by(&mut self, route: Route, message: impl Into<Message>) -> Result<Vec<Output<()>>, Ignored> {
        self.manager.handle_message(self.now, route, &message.into(), |_| Some(()))?;
        Ok(self.outputs())
    }

    fn receive(&mut self, message: impl Into<Message>) -> Vec<Output<()>> {
        self.receive_by(route(), message).unwrap()
    }

    fn obey(&mut self, id: CommId, command: Command) -> Vec<Output<()>> {
        self.manager.handle_command(self.now, id, &command).unwrap();
        self.outputs()
    }

    fn incoming(&mut self, req: Req) -> CommId {
        match &self.receive(req)[..] {
            [Output::Incoming { connection, .. }] => connection.id,
            other => panic!("{other:?}"),
        }
    }

    fn established(&mut self, req: Req) -> CommId {
        let id = self.incoming(req);
        self.obey(id, Command::Accept(reply(1)));
        assert_eq!(events(&self.receive(rtu(req, id))), [Event::Established]);
        id
    }

    fn open(&mut self, qpn: u32) -> Connection {
        self.manager.open(self.now, (), route(), Opening::Connect(request(qpn)))
    }
}

/// The peer's nth request.
fn peer_request(number: u32) -> Req {
    Req { local_id: CommId(0x1000 + number), ..request(number) }
}

fn rtu(req: Req, id: CommId) -> Rtu {
    Rtu { local_id: req.local_id, remote_id: id, ..Rtu::default() }
}

fn sent(outputs: &[Output<()>]) -> Vec<Message> {
    outputs
        .iter()
        .filter_map(|output| if let Output::Send { message, .. } = output { Some(*message) } else { None })
        .collect()
}

fn events(outputs: &[Output<()>]) -> Vec<Event> {
    outputs
        .iter()
        .filter_map(|output| if let Output::Event { event, .. } = output { Some(*event) } else { None })
        .collect()
}

fn reason(message: &Message) -> RejectReason {
    let Message::Rej(rej) = message else { panic!("{message:?} is not a REJ") };
    rej.reason
}

#[test]
fn a_silent_peer_gets_sixteen_requests_and_is_then_unreachable() {
    let mut bench = Bench::new();
    let req = *bench.open(1).request().unwrap();
    while let Some(deadline) = bench.manager.poll_deadline() {
        bench.now = deadline;
        bench.manager.handle_timeout(deadline);
    }
    let outputs = bench.outputs();
    assert_eq!(sent(&outputs)[..16], [req.into(); 16]);
    assert_eq!(sent(&outputs)[16..].iter().map(reason).collect::<Vec<_>>(), [RejectReason::TIMEOUT]);
    assert_eq!((events(&outputs), (bench.now - Time(0)).as_secs()), (vec![Event::Unreachable], 17));
}

#[test]
fn a_request_for_a_connected_qp_ends_the_stale_connection() {
    let mut bench = Bench::new();
    let old = bench.established(peer_request(1));
    let again = Req { local_id: CommId(77), ..peer_request(1) };
    let [Message::Dreq(dreq), rej] = sent(&bench.receive(again))[..] else { panic!("expected a DREQ and a REJ") };
    assert_eq!((dreq.local_id, dreq.remote_qpn, reason(&rej)), (old, again.qpn, RejectReason::STALE_CONNECTION));
    let drep = Drep { local_id: dreq.remote_id, remote_id: old, ..Drep::default() };
    assert_eq!(events(&bench.receive(drep)), [Event::Disconnected { timed_out: false }]);
    bench.established(again);
}

#[test]
fn a_reply_from_a_connected_qp_is_stale_too() {
    let mut bench = Bench::new();
    let (first, second) = (bench.open(1).id, bench.open(2).id);
    bench.receive(Rep { local_id: CommId(50), remote_id: first, ..reply(9) });
    bench.obey(first, Command::Confirm);
    let outputs = bench.receive(Rep { local_id: CommId(51), remote_id: second, ..reply(9) });
    let [Message::Dreq(dreq), Message::Rej(rej)] = sent(&outputs)[..] else { panic!("{outputs:?}") };
    assert_eq!((dreq.local_id, rej.remote_id, rej.reason), (first, CommId(51), RejectReason::STALE_CONNECTION));
    assert!(matches!(events(&outputs)[..], [Event::Rejected(Rej { reason: RejectReason::STALE_CONNECTION, .. })]));
}

#[test]
fn only_a_slow_client_asks_for_time() {
    let mut bench = Bench::new();
    let rep = Rep { local_id: CommId(50), remote_id: bench.open(1).id, ..reply(9) };
    bench.receive(rep);
    assert_eq!(bench.receive_by(route(), rep), Err(Ignored::Unexpected(State::RepReceived)));
    bench.now = bench.now + Duration::from_secs(1);
    assert!(matches!(sent(&bench.receive(rep))[..], [Message::Mra(_)]));
}

#[test]
fn data_may_stand_in_for_the_rtu() {
    let mut bench = Bench::new();
    let id = bench.incoming(peer_request(1));
    bench.obey(id, Command::Accept(reply(1)));
    assert_eq!(events(&bench.obey(id, Command::DataArrived)), [Event::Established]);
    assert_eq!(bench.manager.poll_deadline(), None, "the REP is no longer repeated");
    assert_eq!(bench.receive_by(route(), rtu(peer_request(1), id)), Err(Ignored::Unexpected(State::Established)));
    let again = bench.manager.handle_command(bench.now, id, &Command::DataArrived);
    assert_eq!(again, Err(WrongState(State::Established)));
}

#[test]
fn the_drep_waits_for_the_owner_and_repeats_the_transaction() {
    let mut bench = Bench::new();
    let id = bench.established(peer_request(1));
    let dreq = Dreq { transaction: 99, local_id: peer_request(1).local_id, remote_id: id, ..Dreq::default() };
    assert_eq!(sent(&bench.receive(dreq)), []);
    let drep = Drep { transaction: 99, local_id: id, remote_id: dreq.local_id, ..Drep::default() };
    assert_eq!(sent(&bench.obey(id, Command::Disconnect)), [drep.into()]);
}

#[test]
fn only_the_peer_can_end_a_connection() {
    let mut bench = Bench::new();
    let id = bench.established(peer_request(1));
    let dreq = Dreq { local_id: peer_request(1).local_id, remote_id: id, ..Dreq::default() };
    for (route, dreq) in [
        (Route { link: Link::Host { fabric: 0 }, ..route() }, dreq),
        (Route { remote: route().local, ..route() }, dreq),
        (route(), Dreq { local_id: CommId(5), ..dreq }),
    ] {
        assert_eq!(events(&bench.receive_by(route, dreq).unwrap()), []);
    }
}

#[test]
fn unusable_requests_are_refused_without_being_held() {
    let mut bench = Bench::new();
    assert_eq!(reason(&sent(&bench.receive(Req { transport: 2, ..request(1) }))[0]), RejectReason::INVALID_TRANSPORT);
    assert_eq!(reason(&sent(&bench.receive(Req { path_mtu: 6, ..request(1) }))[0]), RejectReason::INVALID_MTU);
    assert_eq!(bench.manager.held(), 0);
}

#[test]
fn a_deferred_request_comes_again_as_new() {
    let mut bench = Bench::new();
    let id = bench.incoming(peer_request(1));
    assert_eq!((bench.obey(id, Command::Defer), bench.manager.held()), (vec![], 0));
    bench.established(peer_request(1));
}

#[test]
fn nothing_is_declared_absent_while_owners_may_still_resume() {
    let mut bench = Bench::new();
    bench.manager.expect_resumptions(bench.now);
    let dreq = Dreq { local_id: CommId(1), remote_id: CommId(2), ..Dreq::default() };
    assert_eq!(bench.receive_by(route(), dreq), Err(Ignored::NoConnection));
    bench.now = bench.now + Duration::from_secs(3);
    assert!(matches!(sent(&bench.receive(dreq))[..], [Message::Drep(_)]));
}

#[test]
fn a_stale_request_is_refused_even_while_owners_may_still_resume() {
    let mut bench = Bench::new();
    bench.manager.expect_resumptions(bench.now);
    bench.established(peer_request(1));
    let answers = sent(&bench.receive(Req { local_id: CommId(77), ..peer_request(1) }));
    assert_eq!(reason(&answers[1]), RejectReason::STALE_CONNECTION);
}

#[test]
fn a_copy_in_an_impossible_state_is_not_resumed() {
    let mut bench = Bench::new();
    let real = Connection { id: CommId(9), ..bench.open(1) };
    // Accepting this one would replace the peer's QP behind the manager's back.
    let reply = Some(Rep { guid: request(5).guid, ..reply(5) });
    for copy in [
        Connection { state: State::ReqReceived, reply, ..real },
        Connection { state: State::Established, ..real },
        Connection { id: CommId(0), ..real },
    ] {
        if bench.manager.resume(bench.now, (), copy) {
            let _ = bench.manager.handle_command(bench.now, copy.id, &Command::Accept(Rep::default()));
            bench.obey(copy.id, Command::Release);
            bench.manager.handle_timeout(bench.now + Duration::from_secs(1000));
            bench.incoming(peer_request(5));
        }
        assert_eq!(bench.manager.held(), 1, "{copy:?}");
    }
    assert!(bench.manager.resume(bench.now, (), real));
}

#[test]
fn a_peer_cannot_keep_a_released_connection_waiting() {
    let mut bench = Bench::new();
    let id = bench.established(peer_request(1));
    bench.obey(id, Command::Release);
    let local_id = peer_request(1).local_id;
    let mra = Mra { local_id, remote_id: id, subject: Subject::OTHER, service_timeout: 31, ..Mra::default() };
    assert_eq!(bench.receive_by(route(), mra), Err(Ignored::Unexpected(State::DreqSent)));
}

#[test]
fn floods_use_bounded_memory_and_spare_other_links() {
    let mut bench = Bench::new();
    let mut admitted = Vec::new();
    for number in 0..3 * HALF_OPEN_LIMIT as u32 {
        let req = peer_request(number);
        if let Ok([Output::Incoming { connection, .. }]) = bench.receive_by(route(), req).as_deref() {
            admitted.push(connection.id);
            // Withdrawing a request must not make room while its owner has yet to hear of it.
            bench.receive(Rej { local_id: req.local_id, ..rejection() });
        }
    }
    assert_eq!((admitted.len(), bench.manager.held()), (HALF_OPEN_LIMIT, HALF_OPEN_LIMIT));
    let same_host = Route { link: Link::Host { fabric: 0 }, ..route() };
    assert!(matches!(bench.receive_by(same_host, request(1)).as_deref(), Ok([Output::Incoming { .. }])));

    bench.manager.release_all(bench.now, |()| true);
    bench.outputs();
    assert_eq!(bench.manager.held(), LINGER_LIMIT);
    bench.established(peer_request(1 << 20));
}

#[test]
fn arbitrary_messages_and_commands_leave_nothing_behind() {
    let mut rng = fastrand::Rng::with_seed(5);
    for _ in 0..300 {
        let mut bench = Bench::new();
        for _ in 0..200 {
            // Few IDs and QPNs, so that they collide.
            let (local_id, remote_id, qpn) = (CommId(rng.u32(..4)), CommId(rng.u32(..8)), rng.u32(..3));
            let mut mad = Message::from(Req { local_id, ..request(qpn) }).to_bytes();
            mad[17] = rng.u8(0x10..=0x18);
            mad[28..32].copy_from_slice(&remote_id.0.to_be_bytes());
            let _ = bench.receive_by(route(), Message::parse(&mad).unwrap());
            let commands = [
                Command::Accept(reply(qpn)),
                Command::Confirm,
                Command::Reject(rejection()),
                Command::DataArrived,
                Command::Disconnect,
                Command::Release,
                Command::Defer,
            ];
            let _ = bench.manager.handle_command(bench.now, CommId(rng.u32(..16)), &rng.choice(commands).unwrap());
            if rng.u8(..40) == 0 {
                bench.open(qpn);
            }
            bench.now = bench.now + Duration::from_millis(rng.u64(..300));
            bench.manager.handle_timeout(bench.now);
        }
        bench.manager.release_all(bench.now, |()| true);
        while let Some(deadline) = bench.manager.poll_deadline() {
            bench.manager.handle_timeout(deadline);
        }
        assert_eq!(bench.manager.held(), 0);
    }
}
