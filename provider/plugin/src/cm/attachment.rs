//! rdma_cm's hold on the device and on the host service.

use std::sync::Arc;

use softverbs_engine::{Context, Device, Error, Result};
use softverbs_host::Advised;
use softverbs_host::client::Client;
use softverbs_host::cm::{self, Claim, News, Notice, Session};
use softverbs_host::interfaces::PortView;
use softverbs_transport::cm::{Command, Connection, Opening, WrongState};
use softverbs_wire::cm::{CommId, Message, carrier};
use softverbs_wire::{Envelope, Gid, Psn};

use super::ids::Handle;

pub struct Attachment {
    /// Never closed, like the one that librdmacm itself keeps.
    context: Context,
    client: Arc<Client>,
    session: Session,
    view: Arc<PortView>,
}

/// Opens the device if this is the first use, and takes a fresh look at the port.
pub fn attach(attachment: &mut Option<Attachment>) -> Result<&mut Attachment> {
    if let Some(attachment) = attachment {
        attachment.view = attachment.context.port()?.view;
        return Ok(attachment);
    }
    let device = Device::get()?;
    device.on_host_notice(super::on_host_notice);
    let context = device.open()?;
    let (client, session) = (device.host()?, Session::new(device.settings().pcap.clone()));
    // The library is about to open it too, and would report this as "no such device".
    if let Err(errno) = rustix::io::fcntl_dupfd_cloexec(client.notice_fd(), 0) {
        device.explain(format_args!("librdmacm has no descriptor left to open the device: {}", Advised(errno)));
    }
    Ok(attachment.insert(Attachment { context, client, session, view: context.port()?.view }))
}

impl Attachment {
    pub fn view(&self) -> Arc<PortView> {
        self.view.clone()
    }

    pub fn claim(&mut self, handle: Handle, claim: Claim) -> Result<u16> {
        self.session.claim(&self.client, handle, claim).map_err(convert)
    }

    pub fn unclaim(&mut self, handle: Handle) {
        self.session.unclaim(&self.client, handle);
    }

    pub fn open(&mut self, local: Gid, remote: Gid, opening: Opening) -> Result<CommId> {
        self.session.open(&self.client, (local, remote), self.view.is_local(remote), opening).map_err(convert)
    }

    pub fn command(&mut self, connection: CommId, command: Command) -> Result<()> {
        self.session.command(&self.client, connection, command).map_err(|error| match error {
            cm::Error::WrongState(WrongState(state)) if command.is_moot_in(state) => convert(error).harmless(),
            _ => convert(error),
        })
    }

    pub fn connection(&self, id: CommId) -> Result<&Connection> {
        self.session.connection(id).ok_or(Error::invalid("the connection is gone"))
    }

    pub fn read(&mut self, notice: Notice) -> Option<News> {
        self.session.handle_notice(notice)
    }

    pub fn restore(&mut self) -> Result<()> {
        self.session.handle_rejoin(&self.client).map_err(convert)
    }

    pub fn catch_up(&self) {
        self.context.device().catch_up();
    }

    pub fn capture(&self, envelope: &Envelope, message: &Message) {
        self.context.device().capture(envelope, &carrier(&message.to_bytes(), Psn::default()));
    }
}

fn convert(error: cm::Error) -> Error {
    Error::new(error.errno(), error)
}
