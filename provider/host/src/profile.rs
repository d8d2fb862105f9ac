//! How a process asked to be reachable.

use serde::{Deserialize, Serialize};

/// The link for traffic that stays on this host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum LinkChoice {
    /// A shared-memory ring.
    #[default]
    Auto,
    /// UDP, if the other end chose it too.
    Udp,
}

/// The options `--netdev`, `--link` and `--fabric`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Profile {
    pub netdev: Option<String>,
    pub link: LinkChoice,
    pub fabric: Option<String>,
}

impl Profile {
    /// The interface on which the process speaks RoCEv2, if any: `--link udp` alone implies `lo`.
    pub fn interface(&self) -> Option<&str> {
        self.netdev.as_deref().or((self.link == LinkChoice::Udp).then_some("lo"))
    }
}
