//! Attaching UD QPs to multicast groups.

use softverbs_host::udp::Receiver;
use softverbs_wire::{Gid, Qpn, Service};

use super::{Context, queue_pair};
use crate::objects::ensure_room;
use crate::{Error, Result, device};

impl Context {
    /// Attaching twice is the same as once.
    pub fn attach_mcast(self, handle: u32, group: Gid) -> Result<()> {
        self.device.attached(|attachment, core| {
            let qp = core.qps.get(self.id, handle)?;
            if qp.transport.service() != Service::Ud {
                return Err(Error::invalid("only a UD QP can be attached to a multicast group"));
            } else if !group.is_multicast() {
                return Err(Error::invalid(format_args!("{group} is not a multicast address")));
            } else if qp.is_inherited {
                return Err(queue_pair::inherited());
            }
            let members = core.groups.get(&group).map_or(&[][..], Vec::as_slice);
            if members.contains(&qp.home.qpn) {
                return Ok(());
            }
            ensure_room(members.len(), "max_mcast_qp_attach", self.limits().max_mcast_qp_attach)?;
            if members.is_empty() {
                ensure_room(core.groups.len(), "max_mcast_grp", self.limits().max_mcast_grp)?;
                if let Some(netdev) = &attachment.outlets.port.netdev {
                    Receiver::join_group(group, netdev.ifindex)
                        .and_then(|receiver| attachment.inbox.add_socket(Some(group), receiver))
                        .map_err(Error::system("join the multicast group"))?;
                }
                attachment.client.join_group(group).inspect_err(|_| attachment.inbox.remove_group(group))?;
                attachment.outlets.members.remove(&group);
            }
            core.groups.entry(group).or_default().push(qp.home.qpn);
            Ok(())
        })
    }

    pub fn detach_mcast(self, handle: u32, group: Gid) -> Result<()> {
        let mut state = self.device.lock();
        let qp = state.core.qps.get(self.id, handle)?;
        let (qpn, is_inherited) = (qp.home.qpn, qp.is_inherited);
        if state.detach(qpn, group) || is_inherited {
            return Ok(());
        }
        Err(Error::invalid(format_args!("the QP is not attached to {group}")))
    }
}

impl device::State {
    /// Returns false if it was not attached.
    fn detach(&mut self, qpn: Qpn, group: Gid) -> bool {
        let (core, attachment) = self.parts();
        let Some(members) = core.groups.get_mut(&group).filter(|members| members.contains(&qpn)) else { return false };
        members.retain(|member| *member != qpn);
        if members.is_empty() {
            core.groups.remove(&group);
            if let Some(attachment) = attachment {
                attachment.client.leave_group(group);
                attachment.inbox.remove_group(group);
                attachment.outlets.members.remove(&group);
            }
        }
        true
    }

    pub(crate) fn detach_from_all_groups(&mut self, qpn: Qpn) {
        for group in self.core.groups.keys().copied().collect::<Vec<_>>() {
            self.detach(qpn, group);
        }
    }
}
