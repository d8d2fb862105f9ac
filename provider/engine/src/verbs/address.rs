//! Address vectors and handles.

use softverbs_host::interfaces::PortView;
use softverbs_transport::qp::AddressVector;
use softverbs_wire::{Envelope, Gid};

use super::Context;
use crate::objects::AddressHandle;
use crate::{Ah, Error, Pd, Result};

pub const PORT: u8 = 1;
const DEFAULT_HOP_LIMIT: u8 = 64;

pub fn check_port(field: &str, port: u32) -> Result<()> {
    if port == PORT.into() {
        return Ok(());
    }
    Err(Error::invalid(format_args!("{field} is {port}, but the only port is {PORT}")))
}

/// Checks an address vector and fills in its source.
pub(super) fn resolve(address: &AddressVector, port: &PortView) -> Result<Envelope> {
    let AddressVector { envelope, gid_index, .. } = *address;
    check_port("ah_attr.port_num", address.port.into())?;
    if !address.is_global {
        return Err(Error::invalid(
            "ah_attr.is_global is 0, but RoCE has no LIDs; set it, with the peer's GID in grh.dgid (many programs do \
             that when given a GID index, such as `-g 0`)",
        ));
    }
    let source = port.gids.get(usize::from(gid_index)).map(|entry| entry.gid).ok_or_else(|| {
        let reason = format_args!("grh.sgid_index is {gid_index}, but only 0 to {} hold a GID", port.gids.len() - 1);
        Error::invalid(reason)
    })?;
    if envelope.destination == Gid::ZERO {
        return Err(Error::invalid("grh.dgid is all zeros; it must be the peer's GID"));
    }
    // IP has no hop limit of 0. On InfiniBand it means "this subnet", and programs leave it so.
    let hop_limit = if envelope.hop_limit == 0 { DEFAULT_HOP_LIMIT } else { envelope.hop_limit };
    Ok(Envelope { source, source_port: 0, hop_limit, flow_label: envelope.flow_label & 0xf_ffff, ..envelope })
}

impl Context {
    pub fn create_ah(self, pd: Pd, address: &AddressVector) -> Result<Ah> {
        self.device.attached(|attachment, core| {
            let (resources, port) = (&mut core.resources, &attachment.outlets.port);
            let domain = resources.domain(self.id, pd)?;
            resources.addresses.ensure_room("max_ah", self.limits().max_ah)?;
            let mut address = *address;
            // The datagram half of rsockets reaches its own QP this way, which kernel RoCE refuses.
            if !address.is_global && resources.domains[domain].datagram_qps != 0 {
                core.observer
                    .misuse("an address handle has is_global = 0, which real RoCE devices refuse; give it a GRH");
                (address.is_global, address.gid_index, address.envelope.destination) = (true, 0, port.gids[0].gid);
            }
            let envelope = resolve(&address, port)?;
            if envelope.source.is_ipv4() != envelope.destination.is_ipv4() {
                core.observer.misuse(format_args!(
                    "an address handle leads from {} to {}, and real RoCE devices refuse to mix IPv4 and IPv6; pick \
                     another sgid_index",
                    envelope.source, envelope.destination
                ));
            }
            resources.domains.retain(pd);
            Ok(resources.addresses.insert(self.id, AddressHandle { pd, domain, envelope }))
        })
    }

    pub fn destroy_ah(self, ah: Ah) -> Result<()> {
        let resources = &mut self.device.lock().core.resources;
        let pd = resources.addresses.remove(self.id, ah)?.pd;
        resources.domains.release(pd);
        Ok(())
    }
}
