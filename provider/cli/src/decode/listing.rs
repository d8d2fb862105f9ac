//! The lines for a capture's frames.

use std::io::{self, Write};
use std::time::Duration;

use super::capture::Frame;
use super::datagram::Datagram;
use super::describe::Description;
use super::verdict::{self, Verdict};

#[derive(Default)]
pub struct Listing {
    /// The time of the first frame.
    start: Option<Duration>,
    pub packets: u64,
    pub bad: u64,
}

impl Listing {
    /// Writes one line for each RoCEv2 packet in `frame`.
    pub fn add(&mut self, frame: &Frame, out: &mut impl Write) -> io::Result<()> {
        let seconds = frame.time.saturating_sub(*self.start.get_or_insert(frame.time)).as_secs_f64();
        let Some(datagram) = Datagram::in_frame(frame.link, &frame.bytes) else { return Ok(()) };
        let (source, destination) = (datagram.envelope.source, datagram.envelope.destination);
        let judged = verdict::judge(&datagram);
        for (index, &(bytes, verdict)) in judged.iter().enumerate() {
            let description = Description { envelope: &datagram.envelope, bytes, whole: verdict.is_of_whole_packet() };
            let train = match judged.len() {
                1 => String::new(),
                count => format!(" ({} of {count} in an unsplit GSO train)", index + 1),
            };
            writeln!(out, "{} {seconds:.6} {source} > {destination} {description}, {verdict}{train}", frame.number)?;
            self.packets += 1;
            self.bad += u64::from(matches!(verdict, Verdict::Bad | Verdict::OtherIpId { .. }));
        }
        Ok(())
    }
}
