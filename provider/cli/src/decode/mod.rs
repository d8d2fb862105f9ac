//! `softverbs decode`: one line for each RoCEv2 packet of a capture, with its ICRC verdict.

mod capture;
mod datagram;
mod describe;
mod verdict;

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use datagram::Datagram;
use describe::Description;
use verdict::Verdict;

#[derive(clap::Args)]
pub struct Args {
    /// A pcap or pcapng file, or - for standard input
    file: PathBuf,
}

/// Fails after the last line if an ICRC was bad.
pub fn run(Args { file }: Args) -> anyhow::Result<()> {
    let unreadable = || format!("cannot read {}", file.display());
    let from_pipe = file == Path::new("-");
    let input: Box<dyn Read> =
        if from_pipe { Box::new(io::stdin()) } else { Box::new(File::open(&file).with_context(unreadable)?) };
    let mut capture = capture::Reader::new(input).with_context(unreadable)?;
    let mut out = BufWriter::new(io::stdout().lock());

    let (mut packets, mut bad, mut start) = (0, 0, None);
    while let Some(frame) = capture.next_frame().with_context(unreadable)? {
        let seconds = frame.time.saturating_sub(*start.get_or_insert(frame.time)).as_secs_f64();
        let Some(datagram) = Datagram::in_frame(frame.link, &frame.bytes) else { continue };
        let (source, destination) = (datagram.envelope.source, datagram.envelope.destination);
        let judged = verdict::judge(&datagram);
        for (index, &(bytes, verdict)) in judged.iter().enumerate() {
            let description = Description { envelope: &datagram.envelope, bytes, whole: verdict.is_of_whole_packet() };
            let train = match judged.len() {
                1 => String::new(),
                count => format!(" ({} of {count} in an unsplit GSO train)", index + 1),
            };
            writeln!(out, "{} {seconds:.6} {source} > {destination} {description}, {verdict}{train}", frame.number)?;
            packets += 1;
            bad += u64::from(matches!(verdict, Verdict::Bad | Verdict::OtherIpId { .. }));
        }
        if from_pipe {
            out.flush()?;
        }
    }
    out.flush()?;
    if packets == 0 {
        eprintln!("softverbs: {} holds no RoCEv2 packets", file.display());
    }
    ensure!(bad == 0, "bad ICRC in {bad} of {packets} packets");
    Ok(())
}
