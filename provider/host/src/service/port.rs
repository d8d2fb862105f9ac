//! The service's own traffic on port 4791: QP1, strays, and packets sent for members.

use std::os::fd::AsFd;

use rustix::io::Errno;
use softverbs_wire::{Envelope, icrc};

use super::pool::Pool;
use super::source::Source;
use super::steering::{DISCARD, QP1};
use crate::poller::Poller;
use crate::udp::{MAX_TRAIN_LEN, Senders, Train};

/// How many trains are read from a socket before the loop attends to others, so that a flood starves nobody.
const BURST: usize = 64;

/// Open only while some member has an interface, and a moment longer.
pub(super) struct Port {
    pub pool: Pool,
    senders: Senders,
}

impl Port {
    pub fn open(pool: Pool, poller: &Poller<Source>) -> Result<Self, Errno> {
        poller.watch(pool.receiver(QP1), Source::Qp1)?;
        poller.watch(pool.receiver(DISCARD), Source::Discard).inspect_err(|_| poller.unwatch(pool.receiver(QP1)))?;
        Ok(Self { pool, senders: Senders::default() })
    }

    pub fn close(self, poller: &Poller<Source>) {
        poller.unwatch(self.pool.receiver(QP1));
        poller.unwatch(self.pool.receiver(DISCARD));
    }

    /// Reads a burst from the socket at `index`. `handle` gets each datagram, unchecked and with its ICRC.
    pub fn receive(&self, index: usize, mut handle: impl FnMut(&Train, &[u8])) {
        let mut buffer = [0; MAX_TRAIN_LEN];
        for _ in 0..BURST {
            let Ok(Some(train)) = self.pool.receiver(index).receive(&mut buffer) else { return };
            train.datagrams(&buffer).for_each(|datagram| handle(&train, datagram));
        }
    }

    /// The index that the interface has now. It changes if the interface is deleted and made again.
    pub fn ifindex(&self, interface: &str) -> Result<u32, Errno> {
        rustix::net::netdevice::name_to_index(self.pool.receiver(QP1).as_fd(), interface)
    }

    pub fn ifname(&self, ifindex: u32) -> Result<String, Errno> {
        rustix::net::netdevice::index_to_name(self.pool.receiver(QP1).as_fd(), ifindex)
    }

    /// Sends `packet`, which runs from the BTH through the padding, from the service's own source port and with an ICRC.
    pub fn send(&mut self, ifindex: u32, envelope: &Envelope, packet: &[u8]) -> Result<(), Errno> {
        let sender = self.senders.get(ifindex, 0, envelope)?;
        let envelope = Envelope { source_port: sender.port(), ..*envelope };
        let mut datagram = [packet, &[0; icrc::LEN]].concat();
        icrc::seal(&envelope, 0, &mut datagram);
        sender.send(&envelope, &datagram, datagram.len())
    }
}
