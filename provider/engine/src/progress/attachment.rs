//! The device's ties to the world outside the process. A forked child makes its own.

use std::sync::Arc;
use std::thread::JoinHandle;

use softverbs_host::client::Client;
use softverbs_host::interfaces::{GidEntry, PortView, Watcher};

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
    /// How much of one peer's socket buffer our RC QPs may fill. Their probes may add a third to that.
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
            window_bytes: (inbox.buffer_size() / 4 * 3).min(MOST_WINDOW_BYTES) as u32,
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
            if let Some(mut port) = survey {
                port.gids = keep_indexes(&attachment.outlets.port.gids, &port.gids);
                if let (Some(trains), Some(netdev)) = (&mut attachment.outlets.trains, &port.netdev) {
                    // An interface that is deleted and made again has a new index.
                    trains.ifindex = netdev.ifindex;
                }
                attachment.outlets.port = Arc::new(port);
            }
        });
    }

    pub fn add_ring(&mut self, core: &mut Core, file: std::os::fd::OwnedFd, bell: std::os::fd::OwnedFd) {
        let _shield = crate::Uncancellable::begin();
        if let Err(errno) = self.inbox.add_ring(file, bell) {
            core.observer.explainer.say(format_args!("the ring from another process cannot be opened: {errno}"));
        }
    }
}

/// The `new` GID table, with each address at the index that it had in the `old` one, since programs remember indexes.
/// The main address stays at 0 and 1, and fills any gap.
fn keep_indexes(old: &[GidEntry], new: &[GidEntry]) -> Vec<GidEntry> {
    let ((main, others), old) = (new.split_at(2), &old[2..]);
    let mut added = others.iter().filter(|entry| !old.contains(entry));
    let mut slots: Vec<_> =
        old.iter().map(|entry| if others.contains(entry) { Some(entry) } else { added.next() }).collect();
    slots.extend(added.map(Some));
    while slots.pop_if(|slot| slot.is_none()).is_some() {}
    main.iter().chain(slots.into_iter().map(|slot| slot.unwrap_or(&main[0]))).cloned().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(addresses: &[u8]) -> Vec<GidEntry> {
        let entry =
            |&last| GidEntry { gid: std::net::IpAddr::from([10, 0, 0, last]).into(), ifindex: 2, ifname: "a".into() };
        addresses.iter().map(entry).collect()
    }

    #[test]
    fn an_address_keeps_its_index_while_others_come_and_go() {
        let old = table(&[1, 1, 2, 3, 4]);
        for (surveyed, kept) in [
            (&[1, 1, 9, 2, 3, 4][..], &[1, 1, 2, 3, 4, 9][..]),
            (&[1, 1, 3, 4], &[1, 1, 1, 3, 4]),
            (&[1, 1, 3, 4, 9], &[1, 1, 9, 3, 4]),
            (&[1, 1, 2], &[1, 1, 2]),
        ] {
            assert_eq!(keep_indexes(&old, &table(surveyed)), table(kept));
        }
    }
}
