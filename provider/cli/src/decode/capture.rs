//! The frames of a pcap or pcapng file.

use std::io::{self, Chain, Cursor, Read};
use std::time::Duration;

use pcap_file::DataLink;
use pcap_file::pcap::{PcapReader, PcapTsResolution};
use pcap_file::pcapng::{Block, PcapNgReader};

use super::datagram::Link;

const PCAPNG_MAGIC: [u8; 4] = [0x0a, 0x0d, 0x0d, 0x0a];

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Io(io::Error),
    #[error("it is not a pcap or pcapng file")]
    Format,
    #[error("it is truncated in the middle of a frame")]
    Truncated,
    #[error("it is damaged: {0}")]
    Damaged(String),
    #[error("its link type is {0:?}, not Ethernet, Linux cooked or raw IP")]
    Link(DataLink),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::UnexpectedEof { Self::Truncated } else { Self::Io(error) }
    }
}

impl Error {
    fn of_parser(error: impl std::error::Error) -> Self {
        match error.source().and_then(|source| source.downcast_ref::<io::Error>()) {
            Some(cause) => io::Error::new(cause.kind(), cause.to_string()).into(),
            None => Self::Damaged(error.to_string()),
        }
    }
}

pub struct Frame {
    /// From 1, as Wireshark counts.
    pub number: u64,
    pub time: Duration,
    pub link: Link,
    pub bytes: Vec<u8>,
}

/// The input, with the bytes that told its format put back.
type Input<R> = Chain<Cursor<[u8; 4]>, R>;

enum Format<R: Read> {
    Pcap(PcapReader<Input<R>>),
    PcapNg(PcapNgReader<Input<R>>),
}

pub struct Reader<R: Read> {
    format: Format<R>,
    frames: u64,
    /// Why the frames so far were skipped, as long as all were.
    unreadable_link: Option<DataLink>,
}

impl<R: Read> Reader<R> {
    pub fn new(mut input: R) -> Result<Self, Error> {
        let mut magic = [0; 4];
        input.read_exact(&mut magic).map_err(|error| match error.into() {
            Error::Truncated => Error::Format,
            other => other,
        })?;
        let input = Cursor::new(magic).chain(input);
        let format = match magic {
            PCAPNG_MAGIC => Format::PcapNg(PcapNgReader::new(input).map_err(Error::of_parser)?),
            _ => Format::Pcap(PcapReader::new(input).map_err(|_| Error::Format)?),
        };
        Ok(Self { format, frames: 0, unreadable_link: None })
    }

    /// Skips frames of other link types, which a capture of several interfaces may hold, unless there are no others.
    pub fn next_frame(&mut self) -> Result<Option<Frame>, Error> {
        while let Some((time, link_type, bytes)) = self.next_record()? {
            self.frames += 1;
            if let Some(link) = Link::of(link_type) {
                self.unreadable_link = None;
                return Ok(Some(Frame { number: self.frames, time, link, bytes }));
            }
            if self.frames == 1 {
                self.unreadable_link = Some(link_type);
            }
        }
        self.unreadable_link.map_or(Ok(None), |link_type| Err(Error::Link(link_type)))
    }

    fn next_record(&mut self) -> Result<Option<(Duration, DataLink, Vec<u8>)>, Error> {
        match &mut self.format {
            Format::Pcap(reader) => {
                let header = reader.header();
                let tick = match header.ts_resolution {
                    PcapTsResolution::MicroSecond => Duration::from_micros(1),
                    PcapTsResolution::NanoSecond => Duration::from_nanos(1),
                };
                // Raw, because real files break rules about lengths that do not matter here.
                Ok(reader.next_raw_packet().transpose().map_err(Error::of_parser)?.map(|packet| {
                    let time = Duration::from_secs(packet.ts_sec.into()) + tick * packet.ts_frac;
                    (time, header.datalink, packet.data.into_owned())
                }))
            }
            Format::PcapNg(reader) => {
                while let Some((block, state)) = reader.next_block().transpose().map_err(Error::of_parser)? {
                    let (time, interface, bytes) = match block {
                        Block::EnhancedPacket(packet) => (packet.timestamp, packet.interface_id, packet.data),
                        Block::SimplePacket(packet) => (Duration::ZERO, 0, packet.data),
                        _ => continue,
                    };
                    let interface = state.interfaces().get(interface as usize);
                    let interface = interface.ok_or_else(|| Error::Damaged("a frame names no interface".into()))?;
                    return Ok(Some((time, interface.linktype, bytes.into_owned())));
                }
                Ok(None)
            }
        }
    }
}
