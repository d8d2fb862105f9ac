//! The device's limits, which `--limit` lowers.

use softverbs_host::Block;

use super::{choose, items, number};

macro_rules! limits {
    ($($name:ident: $least:literal..=$most:expr,)*) => {
        /// Named as in `ibv_device_attr`. Object counts hold for a process.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub struct Limits { $(pub $name: u32,)* }

        impl Default for Limits {
            fn default() -> Self {
                Limits { $($name: $most,)* }
            }
        }

        type Field = fn(&mut Limits) -> &mut u32;
        const FIELDS: &[(&str, (Field, u32, u32))] =
            &[$((stringify!($name), (|limits| &mut limits.$name, $least, $most)),)*];
    };
}

limits! {
    max_qp: 0..=Block::QPNS,
    max_qp_wr: 1..=1 << 20,
    max_sge: 1..=32,
    // Not a power of two, so that a search for it by doubling and halving meets a success after its first failure,
    // which marks the failures as probes and keeps them unexplained.
    max_inline_data: 0..=960,
    max_qp_rd_atom: 0..=128,
    max_qp_init_rd_atom: 0..=128,
    max_cq: 0..=1 << 17,
    max_cqe: 1..=(1 << 22) - 1,
    max_pd: 0..=1 << 17,
    max_mr: 0..=1 << 20,
    max_mw: 0..=1 << 17,
    max_ah: 0..=1 << 20,
    max_srq: 0..=1 << 17,
    max_srq_wr: 1..=1 << 20,
    max_srq_sge: 1..=32,
    max_dm_size: 0..=1 << 20,
    max_mcast_grp: 0..=512,
    max_mcast_qp_attach: 0..=256,
}

impl Limits {
    pub(super) fn parse(list: &str) -> Result<Limits, String> {
        let mut limits = Limits::default();
        for item in items(list) {
            let (name, value) = item.split_once('=').ok_or("expected NAME=N, such as max_qp_wr=64")?;
            let (field, least, most) = choose(name, FIELDS)?;
            *field(&mut limits) = number(value)
                .and_then(|value| u32::try_from(value).ok())
                .filter(|value| (least..=most).contains(value))
                .ok_or_else(|| format!("{} takes a whole number from {least} to {most}", name.trim()))?;
        }
        Ok(limits)
    }
}
