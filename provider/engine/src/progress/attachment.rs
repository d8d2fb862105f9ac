//! The device's ties to the world outside the process. A forked child makes its own.

use std::sync::Arc;
use std::thread::JoinHandle;

use softverbs_host::client::Client;
use softverbs_host::interfaces::{PortView, Watcher};

use crate::device::Core;
use crate::link::{Inbox, Outlets, Poller, Source};
use crate::{AsyncEvent, Error, Result, Settings};

/// More in flight than this gains nothing, and costs cache and, after a loss, retransmissions.
const MOST_WINDOW_BYTES: usize = 2 << 20;

pub struct Attachment {
    pub client: Arc<Client>,
    pub poller: Arc<Poller>,
    pub inbox: Inbox,
    pub outlets: Outlets,
    pub watcher: Watcher,
    pub thread: Option<JoinHandle<()>>,
    /// The thread will not look again within a tick unless it is kicked.
    pub thread_is_parked: bool,
    /// How much of one peer's socket buffer our RC QPs may fill.
    pub window_bytes: u32,
    /// Whether the interface is up, as the program was last told.
    pub link_is_up: bool,
}

impl Attachment {
    pub fn new(settings: &'static Settings) -> Result<Attachment> {
        let failed = Error::system("set up the progress thread");
        // Before the survey, so that no change is missed.
        let watcher = Watcher::open()?;
        let port = Arc::new(PortView::survey(settings.profile.interface())?);
        let (client, receiver) = Client::join(&settings.profile)?;
        let (client, poller) = (Arc::new(client), Arc::new(Poller::new().map_err(failed)?));
        poller.watch(client.notice_fd(), Source::Notices).map_err(failed)?;
        poller.watch(&watcher, Source::Interfaces).map_err(failed)?;
        let mut inbox = Inbox::new(poller.clone(), settings);
        if let Some(receiver) = receiver {
            inbox.add_socket(None, receiver).map_err(failed)?;
        }
        Ok(Attachment {
            window_bytes: (inbox.buffer_size() / 8 * 7).min(MOST_WINDOW_BYTES) as u32,
            link_is_up: port.netdev.as_ref().is_none_or(|netdev| netdev.up),
            outlets: Outlets::new(port, client.clone(), poller.clone(), settings),
            client,
            poller,
            inbox,
            watcher,
            thread: None,
            thread_is_parked: false,
        })
    }

    pub fn port_is_active(&self) -> bool {
        self.link_is_up && !self.outlets.is_down
    }

    /// Makes a change to the port and raises the event that it calls for.
    pub fn change_port(&mut self, core: &mut Core, change: impl FnOnce(&mut Attachment)) {
        let (was_active, before) = (self.port_is_active(), self.outlets.port.clone());
        change(self);
        core.port_is_down = self.outlets.is_down;
        if self.outlets.port.gids != before.gids {
            core.resources.raise_everywhere(AsyncEvent::GidChange);
        }
        if self.port_is_active() != was_active {
            core.resources.raise_everywhere(if was_active { AsyncEvent::PortError } else { AsyncEvent::PortActive });
        }
    }

    /// An interface that is gone or has no address counts as down, and its last addresses stay in the table.
    pub fn adopt_survey(&mut self, core: &mut Core, survey: Option<PortView>) {
        self.change_port(core, |attachment| {
            attachment.link_is_up =
                survey.as_ref().is_some_and(|port| port.netdev.as_ref().is_none_or(|netdev| netdev.up));
            if let Some(port) = survey {
                if let (Some(trains), Some(netdev)) = (&mut attachment.outlets.trains, &port.netdev) {
                    trains.move_to(netdev.ifindex);
                }
                attachment.outlets.port = Arc::new(port);
            }
        });
    }

    pub fn add_ring(&mut self, core: &mut Core, file: std::os::fd::OwnedFd, bell: std::os::fd::OwnedFd) {
        if let Err(errno) = self.inbox.add_ring(file, bell) {
            core.observer.explainer.say(format_args!("the ring from another process cannot be opened: {errno}"));
        }
    }
}
