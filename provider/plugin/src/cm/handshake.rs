//! The program's moves in a handshake: from its parameters to CM messages.

use rustix::io::Errno;
use softverbs_engine::{Error, Result};
use softverbs_transport::cm::{Command, Opening, State, WrongState};
use softverbs_wire::cm::{IpHeader, Rej, RejectReason, Rep, Req, ServiceId, SidrRep, SidrReq, SidrStatus};
use softverbs_wire::{PKey, Qpn, Service};

use super::abi::padded;
use super::address::Family;
use super::ids::{Handle, Stage};
use super::path::RATE;
use super::{Cm, DATAGRAM_QKEY, attach};
use crate::sys::*;

/// Three bits hold a retry count. Linux lowers larger ones to this.
const MAX_RETRIES: u8 = 7;
/// How long this end may take to acknowledge a packet, as an exponent: 134 ms, as rxe says.
const ACK_DELAY: u8 = 15;

impl Cm {
    pub(super) fn connect(&mut self, command: &rdma_ucm_connect) -> Result<()> {
        let (id, param) = (self.ids.get(command.id)?, &command.conn_param);
        let (Stage::RouteResolved, Some(source), Some(destination), Some(path)) =
            (id.stage, id.source, id.destination, id.path)
        else {
            return Err(id.out_of_order("rdma_resolve_route"));
        };
        let (local, remote) = (source.target(), destination.target());
        if remote.is_multicast() {
            return Err(Error::invalid(format_args!("{remote} is a multicast group: join it instead")));
        }
        let attachment = attach(&mut self.attachment)?;
        let (view, path) = (attachment.view(), id.tune(path));
        let header = IpHeader { source: local, source_port: source.port, destination: remote }.to_bytes();
        let header = if source.family == Family::Ib { &[][..] } else { &header };
        let (service, pkey) = (ServiceId::new(id.space, destination.port), PKey::DEFAULT);
        let opening = match id.service {
            Service::Ud => Opening::Lookup(SidrReq {
                service,
                pkey,
                private_data: private_data(header, given(param))?,
                ..SidrReq::default()
            }),
            connected => Opening::Connect(Req {
                service,
                pkey,
                guid: view.guid,
                transport: if connected == Service::Uc { Req::UC } else { Req::RC },
                qpn: Qpn::new(param.qp_num),
                starting_psn: id.psn,
                responder_resources: param.responder_resources,
                initiator_depth: param.initiator_depth,
                flow_control: param.flow_control != 0,
                retry_count: param.retry_count.min(MAX_RETRIES),
                rnr_retry_count: param.rnr_retry_count.min(MAX_RETRIES),
                srq: param.srq != 0,
                path_mtu: path.mtu.code(),
                packet_rate: RATE,
                traffic_class: path.traffic_class,
                hop_limit: path.hop_limit,
                flow_label: path.flow_label,
                ack_timeout: path.ack_timeout,
                ece_vendor: command.ece.vendor_id,
                ece_options: command.ece.attr_mod,
                private_data: private_data(header, given(param))?,
                ..Req::default()
            }),
        };
        let connection = attachment.open(local, remote, opening)?;
        id.stage = Stage::Connection(connection);
        self.owners.insert(connection, command.id);
        Ok(())
    }

    /// With no parameters, this is the active side saying that its QP is ready.
    pub(super) fn accept(&mut self, command: &rdma_ucm_accept) -> Result<()> {
        let (id, param) = (self.ids.get(command.id)?, &command.conn_param);
        let attachment = attach(&mut self.attachment)?;
        if param.valid == 0 {
            return attachment.command(id.connection()?, Command::Confirm);
        }
        let answer = match id.service {
            Service::Ud => Command::AnswerLookup(SidrRep {
                status: SidrStatus::VALID,
                qpn: Qpn::new(param.qp_num),
                qkey: DATAGRAM_QKEY,
                private_data: private_data(&[], given(param))?,
                ..SidrRep::default()
            }),
            _ => {
                let mut rep = Rep {
                    guid: attachment.view().guid,
                    qpn: Qpn::new(param.qp_num),
                    starting_psn: id.psn,
                    responder_resources: param.responder_resources,
                    initiator_depth: param.initiator_depth,
                    target_ack_delay: ACK_DELAY,
                    flow_control: param.flow_control != 0,
                    rnr_retry_count: param.rnr_retry_count.min(MAX_RETRIES),
                    srq: param.srq != 0,
                    ece_options: command.ece.attr_mod,
                    private_data: private_data(&[], given(param))?,
                    ..Rep::default()
                };
                rep.set_ece_vendor(command.ece.vendor_id);
                Command::Accept(rep)
            }
        };
        attachment.command(id.connection()?, answer)?;
        id.uid = Some(command.uid);
        Ok(())
    }

    pub(super) fn reject(&mut self, command: &rdma_ucm_reject) -> Result<()> {
        let data = &command.private_data[..command.private_data_len.into()];
        let answer = match (self.ids.get(command.id)?.service, RejectReason(command.reason.into())) {
            (Service::Ud, _) => Command::AnswerLookup(SidrRep {
                status: SidrStatus::REJECTED,
                private_data: private_data(&[], data)?,
                ..SidrRep::default()
            }),
            (_, reason) => Command::Reject(Rej {
                reason: if reason == RejectReason::VENDOR_OPTION { reason } else { RejectReason::CONSUMER },
                private_data: private_data(&[], data)?,
                ..Rej::default()
            }),
        };
        self.command(command.id, answer)
    }

    pub(super) fn notify(&mut self, rdma_ucm_notify { id, event }: rdma_ucm_notify) -> Result<()> {
        if event != IBV_EVENT_COMM_EST {
            return Err(Error::invalid("the only event to pass on is IBV_EVENT_COMM_EST"));
        }
        let (connection, attachment) = (self.ids.get(id)?.connection()?, attach(&mut self.attachment)?);
        // The RTU may have reached the service, and its event not yet this process.
        let accepted = matches!(attachment.connection(connection)?.state, State::RepSent | State::Established);
        attachment.command(connection, Command::DataArrived).map_err(|error| match error.errno() {
            Errno::INVAL if accepted => Error::new(Errno::ISCONN, WrongState(State::Established)).harmless(),
            _ => error,
        })
    }

    pub(super) fn disconnect(&mut self, command: rdma_ucm_disconnect) -> Result<()> {
        self.command(command.id, Command::Disconnect)
    }

    fn command(&mut self, handle: Handle, command: Command) -> Result<()> {
        attach(&mut self.attachment)?.command(self.ids.get(handle)?.connection()?, command)
    }
}

fn given(param: &rdma_ucm_conn_param) -> &[u8] {
    &param.private_data[..param.private_data_len.into()]
}

fn private_data<const N: usize>(header: &[u8], data: &[u8]) -> Result<[u8; N]> {
    let room = N - header.len();
    if data.len() > room {
        return Err(Error::invalid(format_args!(
            "private_data_len is {}, and this message has room for {room}",
            data.len()
        )));
    }
    Ok(padded(&[header, data].concat()))
}
