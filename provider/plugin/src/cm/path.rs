//! A resolved route, in the forms that librdmacm asks for.

use softverbs_engine::{Error, Result};
use softverbs_host::interfaces::PortView;
use softverbs_wire::cm::Req;
use softverbs_wire::{Gid, Mtu, PKey};

use super::abi::{Plain, padded};
use super::address::carrier;
use crate::sys::*;

pub const PORT: u8 = 1;
/// rsockets takes a hop limit of 1 to mean that it needs no GRH.
const HOP_LIMIT: u8 = 64;
/// About half a second, as an exponent: what Linux gives RoCE paths.
const ACK_TIMEOUT: u8 = 17;
/// `IBV_RATE_100_GBPS`, as the port reports.
pub const RATE: u8 = 16;
/// The selector that marks the value of a path record's field as exact.
const EXACTLY: u8 = 2;
const PRIMARY_PATH: u32 = IB_PATH_GMP | IB_PATH_PRIMARY | IB_PATH_BIDIRECTIONAL;

#[derive(Clone, Copy, Debug)]
pub struct Path {
    pub source: Gid,
    pub destination: Gid,
    pub mtu: Mtu,
    pub traffic_class: u8,
    pub hop_limit: u8,
    pub flow_label: u32,
    pub ack_timeout: u8,
}

impl Path {
    pub fn new(source: Gid, destination: Gid, view: &PortView) -> Path {
        Path {
            source: carrier(source, view),
            destination: carrier(destination, view),
            mtu: view.active_mtu(),
            traffic_class: 0,
            hop_limit: HOP_LIMIT,
            flow_label: 0,
            ack_timeout: ACK_TIMEOUT,
        }
    }

    /// The passive side follows the request.
    pub fn as_requested(self, req: &Req) -> Path {
        let Req { traffic_class, flow_label, ack_timeout, .. } = *req;
        let mtu = Mtu::from_code(req.path_mtu.into()).unwrap_or(self.mtu);
        let hop_limit = if req.hop_limit == 0 { self.hop_limit } else { req.hop_limit };
        Path { mtu, traffic_class, hop_limit, flow_label, ack_timeout, ..self }
    }

    /// Takes what a program may choose from the primary one of its own path records.
    pub fn as_recorded(self, records: &[u8]) -> Result<Path> {
        let mut records = records.chunks_exact(size_of::<ib_path_rec_data>()).map(ib_path_rec_data::from_bytes);
        let primary = records.find(|record| record.flags == PRIMARY_PATH);
        let bytes = primary.ok_or(Error::invalid("no path record is primary"))?.path_rec.map(u32::to_ne_bytes).concat();
        let flow_and_hops = u32::from_be_bytes(padded(&bytes[44..]));
        Ok(Path {
            mtu: Mtu::from_code((bytes[54] & 0x3f).into())
                .ok_or(Error::invalid("the path record's MTU is not valid"))?,
            traffic_class: bytes[48],
            hop_limit: flow_and_hops as u8,
            flow_label: flow_and_hops >> 8 & 0xf_ffff,
            ack_timeout: (bytes[56] & 0x1f).min(30) + 1,
            ..self
        })
    }

    /// As an `ibv_path_record`.
    pub fn record(&self) -> ib_path_rec_data {
        const REVERSIBLE: u8 = 0x80;
        let (service_id, lids, service_level) = ([0; 8], [0; 4], [0; 2]);
        let fields: [&[u8]; _] = [
            &service_id,
            &self.destination.0,
            &self.source.0,
            &lids,
            &(self.flow_label << 8 | u32::from(self.hop_limit)).to_be_bytes(),
            &[self.traffic_class, REVERSIBLE | 1],
            &PKey::DEFAULT.0.to_be_bytes(),
            &service_level,
            &[self.mtu.code(), RATE, self.packet_lifetime()].map(|value| EXACTLY << 6 | value),
        ];
        let bytes: [u8; 64] = padded(&fields.concat());
        let path_rec = std::array::from_fn(|word| u32::from_ne_bytes(padded(&bytes[4 * word..])));
        ib_path_rec_data { flags: PRIMARY_PATH, reserved: 0, path_rec }
    }

    /// As the older commands give it, but for its GIDs and P_Key.
    pub fn unpacked_record(&self) -> ib_user_path_rec {
        ib_user_path_rec {
            flow_label: self.flow_label.to_be(),
            hop_limit: self.hop_limit,
            traffic_class: self.traffic_class,
            reversible: 1,
            numb_path: 1,
            mtu: self.mtu.code().into(),
            rate: RATE,
            packet_life_time: self.packet_lifetime(),
            mtu_selector: EXACTLY,
            rate_selector: EXACTLY,
            packet_life_time_selector: EXACTLY,
            ..Plain::zeroed()
        }
    }

    /// An ACK may take twice as long.
    fn packet_lifetime(&self) -> u8 {
        self.ack_timeout.saturating_sub(1)
    }

    pub fn address_vector(&self, view: &PortView) -> Result<ib_uverbs_ah_attr> {
        let Path { source, destination, traffic_class, hop_limit, flow_label, .. } = *self;
        let index = view.gids.iter().position(|entry| entry.gid == source);
        let sgid_index =
            index.ok_or(Error::invalid(format_args!("{source} is no longer an address of this host")))? as u8;
        let grh = ib_uverbs_global_route {
            dgid: destination.0,
            flow_label,
            sgid_index,
            hop_limit,
            traffic_class,
            reserved: 0,
        };
        Ok(ib_uverbs_ah_attr { grh, is_global: 1, port_num: PORT, ..Plain::zeroed() })
    }
}
