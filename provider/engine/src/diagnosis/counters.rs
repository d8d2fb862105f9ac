//! The device's counters. Each reason for dropping a packet has its own.

use std::fmt::Write;

use serde::{Deserialize, Serialize};

macro_rules! counters {
    ($($variant:ident = $name:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Counter { $($variant),* }

        pub const COUNTER_NAMES: &[&str] = &[$($name),*];
    };
}

counters! {
    SentPackets = "sent_packets",
    SentBytes = "sent_bytes",
    ReceivedPackets = "received_packets",
    ReceivedBytes = "received_bytes",
    RingSentPackets = "ring_sent_packets",
    UdpSentPackets = "udp_sent_packets",
    Retransmits = "retransmits",
    CongestionNotices = "cnp_received",
    RefusedVerbs = "refused_verbs",
    ErrorCompletions = "error_completions",
    CqOverruns = "cq_overruns",
    InjectedFaults = "injected_faults",
    Unreachable = "unreachable",
    SendFailed = "send_failed",
    SocketOverflows = "socket_overflows",
    BrokenRings = "broken_rings",
    PortDown = "port_down",
    WrongInterface = "wrong_interface",
    BadIcrc = "bad_icrc",
    BadLength = "bad_length",
    BadVersion = "bad_version",
    BadOpcode = "bad_opcode",
    UnknownQpn = "unknown_qpn",
    BadPkey = "bad_pkey_cntr",
    QkeyViolation = "qkey_viol_cntr",
    WrongQpType = "wrong_qp_type",
    WrongQpState = "wrong_qp_state",
    WrongSource = "wrong_source",
    OutOfSequence = "out_of_sequence",
    DuplicateRequests = "duplicate_requests",
    StrayResponses = "stray_responses",
    NoReceive = "no_receive",
    AccessDenied = "access_denied",
    InvalidRequests = "invalid_requests",
    BadReceiveBuffer = "bad_receive_buffer",
}

#[derive(Debug)]
pub struct Counters([u64; COUNTER_NAMES.len()]);

impl Default for Counters {
    fn default() -> Self {
        Counters([0; _])
    }
}

impl Counters {
    #[inline(always)]
    pub fn add(&mut self, counter: Counter, amount: u64) {
        self.0[counter as usize] += amount;
    }

    pub fn get(&self, counter: Counter) -> u64 {
        self.0[counter as usize]
    }

    pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> {
        COUNTER_NAMES.iter().copied().zip(self.0)
    }

    /// One line on stderr, under `SOFTVERBS_LOG=counters=info`.
    pub fn log(&self) {
        if tracing::enabled!(target: "counters", tracing::Level::INFO) {
            let mut line = String::from("counters");
            self.iter().for_each(|(name, value)| write!(line, " {name}={value}").expect("a String takes anything"));
            crate::stderr::print(&line);
        }
    }
}

/// Bytes count from the BTH through the padding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct QpCounters {
    pub sent_packets: u64,
    pub sent_bytes: u64,
    pub received_packets: u64,
    pub received_bytes: u64,
    pub retransmits: u64,
    pub dropped: u64,
}
