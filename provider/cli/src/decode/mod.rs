//! `softverbs decode`: one line for each RoCEv2 packet of a capture, with its ICRC verdict.

mod capture;
mod datagram;
mod describe;
mod listing;
mod verdict;

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use listing::Listing;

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

    let mut listing = Listing::default();
    while let Some(frame) = capture.next_frame().with_context(unreadable)? {
        listing.add(&frame, &mut out)?;
        if from_pipe {
            out.flush()?;
        }
    }
    out.flush()?;
    let Listing { packets, bad, .. } = listing;
    if packets == 0 {
        eprintln!("softverbs: {} holds no RoCEv2 packets", file.display());
    }
    ensure!(bad == 0, "bad ICRC in {bad} of {packets} packets");
    Ok(())
}
