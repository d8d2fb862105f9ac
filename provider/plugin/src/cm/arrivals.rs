//! The peer's moves in a handshake: from CM messages to the program's events.

use rustix::io::Errno;
use softverbs_engine::{Error, Result};
use softverbs_host::cm::News;
use softverbs_transport::cm::{Command, Connection, Event, Link, Opening, Role};
use softverbs_wire::Service;
use softverbs_wire::cm::{CommId, IpHeader, Rej, RejectReason, Req, SidrRep, SidrStatus};

use super::abi::{EventType, Plain, padded};
use super::address::{Address, Family};
use super::ids::{Cargo, Handle, Id, Stage, event};
use super::path::Path;
use super::{Cm, attach, explain};
use crate::sys::*;

impl Cm {
    pub(super) fn handle_news(&mut self, news: News) -> Result<()> {
        match news {
            News::Incoming { listener, id } => self.admit(listener, id),
            News::Event { id, event } => self.relay(id, &event),
            News::Traffic { envelope, message } => {
                attach(&mut self.attachment)?.capture(&envelope, &message);
                Ok(())
            }
        }
    }

    /// Gives a request its id and its event, or turns it away.
    fn admit(&mut self, listener: Option<Handle>, connection: CommId) -> Result<()> {
        let connection = *attach(&mut self.attachment)?.connection(connection)?;
        let Err(refusal) = listener.ok_or(Refusal::Later).and_then(|listener| self.offer(listener, &connection)) else {
            return Ok(());
        };
        let attachment = attach(&mut self.attachment)?;
        let Refusal::Never(reason, error) = refusal else { return attachment.command(connection.id, Command::Defer) };
        if connection.request().is_some() {
            // The peer may have withdrawn the request already.
            let _ = attachment.command(connection.id, Command::Reject(Rej { reason, ..Rej::default() }));
        }
        attachment.command(connection.id, Command::Release)?;
        explain("a connection request", &error);
        Ok(())
    }

    fn offer(&mut self, listener: Handle, connection: &Connection) -> Result<(), Refusal> {
        let view = attach(&mut self.attachment)?.view();
        let &mut Id { stage, source: Some(bound), channel, space, service, .. } = self.ids.get(listener)? else {
            return Err(Refusal::Later);
        };
        let Stage::Listening { backlog, waiting } = stage else { return Err(Refusal::Later) };
        if waiting >= backlog {
            return Err(Refusal::Later);
        }
        let (local, remote) = (connection.route.local, connection.route.remote);
        let never = |reason, why: &str| Refusal::Never(reason, Error::invalid(format_args!("{remote} {why}")));
        let asked = match connection.request().map(|req| req.transport) {
            Some(Req::UC) => Service::Uc,
            Some(_) => Service::Rc,
            None => Service::Ud,
        };
        if asked != service {
            let why = format!("asked for QP type {asked:?}, and the listener on {bound} has {service:?}");
            return Err(never(RejectReason::INVALID_TRANSPORT, &why));
        }

        let mut data = connection.opening.private_data();
        let (source, destination) = if bound.family == Family::Ib {
            (Address { host: Some(local), ..bound }, Address { host: Some(remote), port: 0, ..bound })
        } else {
            let header = IpHeader::parse(data).ok_or_else(|| never(RejectReason::CONSUMER, "sent no IP header"))?;
            data = &data[IpHeader::LEN..];
            (Address::ip(local, bound.port), Address::ip(remote, header.source_port))
        };

        let mut path = Path::new(local, remote, &view);
        let mut request = event(EventType::ConnectRequest, 0);
        match &connection.opening {
            Opening::Lookup(_) => request.param.ud = datagram_param(data),
            Opening::Connect(req) => {
                path = path.as_requested(req);
                if matches!(connection.route.link, Link::Network { .. }) && path.mtu > view.active_mtu() {
                    let (asked, most) = (path.mtu.bytes(), view.active_mtu().bytes());
                    let why =
                        format!("asked for a path MTU of {asked}, and ours is {most}; give both interfaces one MTU");
                    return Err(never(RejectReason::INVALID_MTU, &why));
                }
                request.ece = rdma_ucm_ece { vendor_id: req.ece_vendor, attr_mod: req.ece_options };
                request.param.conn =
                    rdma_ucm_conn_param { retry_count: req.retry_count, ..peer_param(connection, data) };
            }
        }

        let handle = self.ids.insert(Id {
            stage: Stage::Connection(connection.id),
            source: Some(source),
            destination: Some(destination),
            path: Some(path),
            ..Id::new(None, channel, space, service)
        })?;
        self.owners.insert(connection.id, handle);
        self.ids.get(listener)?.stage = Stage::Listening { backlog, waiting: waiting + 1 };
        self.ids.report(listener, request, Cargo::Id(handle));
        Ok(())
    }

    fn relay(&mut self, connection: CommId, happened: &Event) -> Result<()> {
        const TIMED_OUT: i32 = -libc::ETIMEDOUT;
        let Some(&handle) = self.owners.get(&connection) else { return Ok(()) };
        let (id, attachment) = (self.ids.get(handle)?, attach(&mut self.attachment)?);
        let connection = attachment.connection(connection)?;
        let problem = id.destination.and_then(|peer| problem(happened, connection.role, peer));
        let mut reported;
        match happened {
            Event::Accepted(rep) => {
                reported = event(EventType::ConnectResponse, 0);
                reported.ece = rdma_ucm_ece { vendor_id: rep.ece_vendor(), attr_mod: rep.ece_options };
                reported.param.conn = peer_param(connection, &rep.private_data);
            }
            Event::Rejected(rej) => {
                reported = event(EventType::Rejected, rej.reason.0.into());
                reported.param.conn = connected_param(&rej.private_data);
            }
            Event::LookupAnswered(rep @ SidrRep { status: SidrStatus::VALID, .. }) => {
                let ah_attr = id.path.map(|path| id.tune(path).address_vector(&attachment.view())).transpose();
                reported = match &ah_attr {
                    Ok(_) => event(EventType::Established, 0),
                    Err(error) => event(EventType::AddrError, -error.errno().raw_os_error()),
                };
                let (qp_num, qkey) = (rep.qpn.get(), rep.qkey.0);
                let ah_attr = ah_attr.ok().flatten().unwrap_or(Plain::zeroed());
                reported.param.ud = rdma_ucm_ud_param { qp_num, qkey, ah_attr, ..datagram_param(&rep.private_data) };
            }
            Event::LookupAnswered(rep) => {
                reported = event(EventType::Unreachable, rep.status.0.into());
                reported.param.ud = datagram_param(&rep.private_data);
            }
            Event::Established => reported = event(EventType::Established, 0),
            Event::Unreachable => reported = event(EventType::Unreachable, TIMED_OUT),
            Event::Disconnected { timed_out } => {
                // The program is about to flush its QP, and the peer's last ACK may lie unread.
                attachment.catch_up();
                reported = event(EventType::Disconnected, if *timed_out { TIMED_OUT } else { 0 });
            }
            Event::TimeWaitOver => reported = event(EventType::TimewaitExit, 0),
        }
        // First, since the event may well end the program.
        if let Some(problem) = problem {
            explain("a connection", &Error::new(Errno::CONNREFUSED, problem));
        }
        self.ids.report(handle, reported, Cargo::None);
        Ok(())
    }
}

/// Why a request gets no event.
enum Refusal {
    /// No room or no listener just now. As on Linux it gets no answer, and the peer's retry may do better.
    Later,
    Never(RejectReason, Error),
}

impl From<Error> for Refusal {
    fn from(_: Error) -> Refusal {
        Refusal::Later
    }
}

/// What to say about an event that neither program asked for.
fn problem(event: &Event, role: Role, peer: Address) -> Option<String> {
    const UNHEARD: &str = "start the server first, in the same --fabric, and with --netdev if it is on another host";
    match event {
        Event::Rejected(Rej { reason: RejectReason::INVALID_SERVICE_ID, .. })
        | Event::LookupAnswered(SidrRep { status: SidrStatus::UNSUPPORTED, .. }) => {
            Some(format!("nothing listens on {peer}; {UNHEARD}"))
        }
        Event::Rejected(Rej { reason: RejectReason::CONSUMER | RejectReason::TIMEOUT, .. }) => None,
        Event::Rejected(rej) => Some(format!("{peer} rejected it: {}", rej.reason)),
        Event::Unreachable if role == Role::Active => Some(format!(
            "{peer} did not answer; check that the server runs with --netdev, reads its events, and can be reached on \
             UDP port 4791"
        )),
        Event::Unreachable => Some(format!("{peer} never confirmed it")),
        _ => None,
    }
}

/// The peer's side of a REQ or REP, as this end should use it.
fn peer_param(connection: &Connection, data: &[u8]) -> rdma_ucm_conn_param {
    let mut param = connected_param(data);
    if let Some(terms) = connection.terms() {
        (param.qp_num, param.rnr_retry_count) = (terms.remote_qpn.get(), terms.rnr_retry_count);
        (param.responder_resources, param.initiator_depth) = (terms.responder_resources, terms.initiator_depth);
        (param.flow_control, param.srq) = (terms.remote_flow_control.into(), terms.remote_srq.into());
    }
    param
}

fn connected_param(data: &[u8]) -> rdma_ucm_conn_param {
    rdma_ucm_conn_param { private_data: padded(data), private_data_len: data.len() as u8, ..Plain::zeroed() }
}

fn datagram_param(data: &[u8]) -> rdma_ucm_ud_param {
    rdma_ucm_ud_param { private_data: padded(data), private_data_len: data.len() as u8, ..Plain::zeroed() }
}
