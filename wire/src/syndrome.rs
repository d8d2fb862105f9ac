//! What an AETH says: an acknowledgement, or why there is none.

use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syndrome {
    /// `credits` is a five-bit code for the responder's posted receives.
    Ack {
        credits: u8,
    },
    /// Receiver not ready: no receive was posted.
    Rnr(RnrTimer),
    Nak(Nak),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nak {
    PsnSequence = 0,
    InvalidRequest = 1,
    RemoteAccess = 2,
    RemoteOperation = 3,
}

impl Syndrome {
    /// An acknowledgement from a responder that does not count credits.
    pub const ACK: Syndrome = Syndrome::Ack { credits: 0x1f };

    /// `None` for a reserved value. The top bit is reserved too, and ignored.
    #[inline]
    pub fn from_byte(byte: u8) -> Option<Syndrome> {
        let value = byte & 0x1f;
        match byte >> 5 & 0b11 {
            0 => Some(Self::Ack { credits: value }),
            1 => Some(Self::Rnr(RnrTimer(value))),
            3 => [Nak::PsnSequence, Nak::InvalidRequest, Nak::RemoteAccess, Nak::RemoteOperation]
                .get(usize::from(value))
                .map(|&nak| Self::Nak(nak)),
            _ => None,
        }
    }

    #[inline]
    pub fn to_byte(self) -> u8 {
        match self {
            Self::Ack { credits } => credits & 0x1f,
            Self::Rnr(timer) => 0x20 | timer.0 & 0x1f,
            Self::Nak(nak) => 0x60 | nak as u8,
        }
    }
}

impl Default for Syndrome {
    fn default() -> Self {
        Self::ACK
    }
}

/// The five-bit code for how long a requester waits after an RNR NAK.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RnrTimer(pub u8);

impl RnrTimer {
    pub fn duration(self) -> Duration {
        // From 20 us the steps alternate between 3/2 and 4/3. Code 0 stands for 32, the longest.
        Duration::from_micros(match self.0 & 0x1f {
            0 => 655_360,
            1 => 10,
            code => (20 + 10 * u64::from(code % 2)) << (code / 2 - 1),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rnr_timers_match_the_man_page() {
        let micros = [1, 2, 3, 4, 5, 12, 13, 31, 0].map(|code| RnrTimer(code).duration().as_micros());
        assert_eq!(micros, [10, 20, 30, 40, 60, 640, 960, 491_520, 655_360]);
    }
}
