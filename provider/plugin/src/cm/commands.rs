//! Dispatch of librdmacm's commands, and the life of an id.

use std::os::fd::RawFd;

use softverbs_engine::{Error, Result};
use softverbs_transport::cm::Command;
use softverbs_wire::Service;
use softverbs_wire::cm::PortSpace;

use super::abi::{EventType, RDMA_USER_CM_CMD_WRITE_CM_EVENT, Request, WrittenEvent};
use super::address::Address;
use super::ids::{Cargo, Handle, Id, Stage, event};
use super::{Cm, explain};
use crate::sys::*;

type Handler = fn(&mut Cm, RawFd, &Request) -> Result<()>;

impl Cm {
    /// Carries out any command but the one that waits for an event, and explains it if it fails.
    pub(super) fn execute(&mut self, channel: RawFd, request: &Request) -> Result<()> {
        let (call, handler) = handler(request.command);
        let result = handler(self, channel, request);
        tracing::trace!(target: "cm", call, channel, ?result);
        result.inspect_err(|error| explain(call, error))
    }

    fn create(&mut self, channel: RawFd, request: &Request) -> Result<()> {
        let rdma_ucm_create_id { uid, ps, qp_type, .. } = request.body();
        let space = PortSpace::from_code(ps.into());
        let space = space.ok_or(Error::invalid(format_args!("{ps:#x} is not an RDMA_PS_ port space")))?;
        let service = match (space, u32::from(qp_type)) {
            (PortSpace::Tcp, _) | (PortSpace::Ib, 0 | IBV_QPT_RC) => Service::Rc,
            (PortSpace::Ib, IBV_QPT_UC) => Service::Uc,
            (PortSpace::Udp | PortSpace::Ipoib, _) | (PortSpace::Ib, IBV_QPT_UD) => Service::Ud,
            (PortSpace::Ib, other) => return Err(Error::unsupported(format_args!("QP type {other}"))),
        };
        request.reply(&self.ids.insert(Id::new(Some(uid), channel, space, service))?)
    }

    /// Returns how many of its events were read.
    pub(super) fn destroy(&mut self, handle: Handle) -> Result<u32> {
        let (id, unseen) = self.ids.remove(handle)?;
        if let Some(attachment) = &mut self.attachment {
            attachment.unclaim(handle);
            if let Stage::Connection(connection) = id.stage {
                self.owners.remove(&connection);
                // This fails only if the service is out of reach, and its successor will not hear of the connection.
                let _ = attachment.command(connection, Command::Release);
            }
        }
        for handle in unseen {
            self.destroy(handle)?;
        }
        Ok(id.events_read)
    }

    /// Destroys its ids too. Returns false, and leaves the descriptor open, if it is not one of this process's.
    pub(super) fn close_channel(&mut self, channel: RawFd) -> bool {
        for handle in self.ids.on_channel(channel) {
            // A listener takes its unread requests with it, so some are gone by their turn.
            let _ = self.destroy(handle);
        }
        self.ids.close_channel(channel)
    }

    fn migrate(&mut self, channel: RawFd, request: &Request) -> Result<()> {
        let rdma_ucm_migrate_id { id, .. } = request.body();
        self.ids.migrate(id, channel)?;
        request.reply(&self.ids.get(id)?.events_read)
    }

    /// `rdma_write_cm_event`, with which the library also reports the end of a name look-up.
    fn write_event(&mut self, _: RawFd, request: &Request) -> Result<()> {
        let written: WrittenEvent = request.body();
        let kind = [EventType::User, EventType::Internal].into_iter().find(|&kind| kind as u32 == written.event);
        let mut event = event(kind.ok_or(Error::invalid("only user events can be written"))?, written.status as i32);
        event.param.ud = written.param;
        self.ids.get(written.id)?;
        self.ids.report(written.id, event, Cargo::None);
        Ok(())
    }
}

/// The call behind a command, as the program knows it, and what to do.
fn handler(command: u32) -> (&'static str, Handler) {
    match command {
        RDMA_USER_CM_CMD_CREATE_ID => ("rdma_create_id", Cm::create),
        RDMA_USER_CM_CMD_DESTROY_ID => {
            ("rdma_destroy_id", |cm, _, request| request.reply(&cm.destroy(request.body::<rdma_ucm_destroy_id>().id)?))
        }
        RDMA_USER_CM_CMD_MIGRATE_ID => ("rdma_migrate_id", Cm::migrate),
        RDMA_USER_CM_CMD_WRITE_CM_EVENT => ("rdma_write_cm_event", Cm::write_event),
        RDMA_USER_CM_CMD_SET_OPTION => ("rdma_set_option", |cm, _, request| cm.set_option(request)),
        RDMA_USER_CM_CMD_BIND => ("rdma_bind_addr", |cm, _, request| {
            let rdma_ucm_bind { id, addr, .. } = request.body();
            cm.bind(id, Address::parse(addr)?)
        }),
        RDMA_USER_CM_CMD_LISTEN => ("rdma_listen", |cm, _, request| cm.listen(request.body())),
        RDMA_USER_CM_CMD_RESOLVE_ADDR => ("rdma_resolve_addr", |cm, _, request| {
            let rdma_ucm_resolve_addr { id, src_size, src_addr, dst_addr, .. } = request.body();
            cm.resolve_address(id, (src_size != 0).then_some(src_addr), dst_addr)
        }),
        RDMA_USER_CM_CMD_RESOLVE_ROUTE => {
            ("rdma_resolve_route", |cm, _, request| cm.resolve_route(request.body::<rdma_ucm_resolve_route>().id, None))
        }
        RDMA_USER_CM_CMD_JOIN_MCAST => ("rdma_join_multicast", |cm, _, request| {
            let rdma_ucm_join_mcast { id, uid, addr, .. } = request.body();
            request.reply(&cm.join(id, uid, addr)?)
        }),
        RDMA_USER_CM_CMD_LEAVE_MCAST => ("rdma_leave_multicast", |cm, _, request| {
            request.reply(&cm.ids.leave(request.body::<rdma_ucm_destroy_id>().id)?)
        }),
        RDMA_USER_CM_CMD_QUERY => ("an rdma_cm query", |cm, _, request| cm.query(request)),
        RDMA_USER_CM_CMD_INIT_QP_ATTR => {
            ("rdma_init_qp_attr", |cm, _, request| request.reply(&cm.qp_attributes(request.body())?))
        }
        RDMA_USER_CM_CMD_CONNECT => ("rdma_connect", |cm, _, request| cm.connect(&request.body())),
        RDMA_USER_CM_CMD_ACCEPT => ("rdma_accept", |cm, _, request| cm.accept(&request.body())),
        RDMA_USER_CM_CMD_REJECT => ("rdma_reject", |cm, _, request| cm.reject(&request.body())),
        RDMA_USER_CM_CMD_NOTIFY => ("rdma_notify", |cm, _, request| cm.notify(request.body())),
        RDMA_USER_CM_CMD_DISCONNECT => ("rdma_disconnect", |cm, _, request| cm.disconnect(request.body())),
        RDMA_USER_CM_CMD_BIND_IP => ("rdma_bind_addr", |cm, _, request| cm.bind_ip(request.body())),
        RDMA_USER_CM_CMD_RESOLVE_IP => ("rdma_resolve_addr", |cm, _, request| cm.resolve_ip(request.body())),
        RDMA_USER_CM_CMD_JOIN_IP_MCAST => ("rdma_join_multicast", |cm, _, request| cm.join_ip(request)),
        RDMA_USER_CM_CMD_QUERY_ROUTE => ("an rdma_cm query", |cm, _, request| cm.query_route(request)),
        _ => ("an rdma_cm call", |_, _, request| Err(Error::unsupported(format_args!("command {}", request.command)))),
    }
}
