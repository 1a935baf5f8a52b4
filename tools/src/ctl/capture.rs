//! `capture`.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bnxt_diag::control::MAX_SNAP_LEN;
use bnxt_diag::{CapturedPacket, State};
use pcap_file::pcap::{PcapHeader, PcapPacket, PcapWriter};
use pcap_file::{DataLink, PcapError, TsResolution};
use serde_json::json;

use super::Common;
use crate::interrupt::{Interrupt, parse_duration};
use crate::output::{WrongUsage, note, print_json, write_error};

const READ_PERIOD: Duration = Duration::from_millis(5);
/// Link type 242 starts with 40 bytes, of which the destination's address is the last 20.
const UNUSED_PREFIX: [u8; 20] = [0; _];
/// Room for a whole packet and its headers.
const FILE_SNAP_LEN: u32 = 2 * MAX_SNAP_LEN as u32;
/// Packets may hold secrets.
const OWNER_ONLY: u32 = 0o600;
const NO_LINK: &str = "Nothing to capture: this program has no IPoIB link, and the card moves the data of verbs \
                       by itself. `pmd-ctl res` and `pmd-ctl trace` show its QPs and completions.";

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    /// The pcap file to write; - for standard output
    #[arg(short, long, value_name = "FILE")]
    write: PathBuf,

    /// Stop after this many packets [default: at Ctrl-C]
    #[arg(short, long, value_name = "N")]
    count: Option<usize>,

    /// Stop after this long
    #[arg(short = 'D', long, value_name = "SECONDS", value_parser = parse_duration)]
    duration: Option<Duration>,

    /// Keep only this much of each IP packet, which lets a fast link be followed
    #[arg(short, long, value_name = "BYTES", default_value_t = MAX_SNAP_LEN)]
    snaplen: usize,
}

pub(super) fn run(common: &Common, args: &Args) -> Result<()> {
    let is_stdout = args.write == Path::new("-");
    if is_stdout && (common.json || io::IsTerminal::is_terminal(&io::stdout())) {
        bail!(WrongUsage(
            "`-w -` needs standard output to be a pipe or file, without --json".into()
        ));
    }
    let mut client = common.connect()?;
    let interrupt = Interrupt::catch(args.duration)?;
    // As in tcpdump, zero means no limit.
    client.start_capture(if args.snaplen == 0 {
        MAX_SNAP_LEN
    } else {
        args.snaplen
    })?;
    let out: Box<dyn Write> = if is_stdout {
        Box::new(io::stdout())
    } else {
        create(&args.write)?
    };
    let header = PcapHeader {
        datalink: DataLink::IPOIB,
        snaplen: FILE_SNAP_LEN,
        ts_resolution: TsResolution::NanoSecond,
        ..PcapHeader::default()
    };
    let mut writer = PcapWriter::with_header(out, header).map_err(pcap_error)?;
    let status = client.status()?;
    let mut goes_on = status.mode.is_some() || status.state == State::Starting;
    note(match goes_on {
        true => format!("Capturing to {}; Ctrl-C stops.", args.write.display()),
        false => NO_LINK.to_owned(),
    });

    let limit = args.count.unwrap_or(usize::MAX);
    let (mut count, mut missed, mut pause) = (0, 0, Duration::ZERO);
    while goes_on && count < limit {
        goes_on = interrupt.sleep(pause);
        let batch = client.read_capture()?;
        pause = if batch.packets.is_empty() {
            READ_PERIOD
        } else {
            Duration::ZERO
        };
        missed = batch.missed;
        for packet in batch.packets.iter().take(limit - count) {
            writer.write_packet(&record(packet)).map_err(pcap_error)?;
            count += 1;
        }
        // A reader at the end of a pipe should see each packet as it comes.
        io::stdout().flush().map_err(write_error)?;
    }
    note(format!(
        "Packets captured: {count}; missed because they came too fast: {missed}"
    ));
    if common.json {
        print_json(
            &json!({ "file": args.write.to_string_lossy(), "captured": count, "missed": missed }),
        )?;
    }
    Ok(())
}

fn create(path: &Path) -> Result<Box<dyn Write>> {
    let file = File::options()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(OWNER_ONLY)
        .open(path);
    Ok(Box::new(file.with_context(|| {
        format!("cannot create {}", path.display())
    })?))
}

fn record(packet: &CapturedPacket) -> PcapPacket<'static> {
    let bytes = [&UNUSED_PREFIX[..], &packet.bytes].concat();
    let full_len = (bytes.len() as u32).saturating_add(packet.cut);
    PcapPacket::new_owned(Duration::from_nanos(packet.time_ns), full_len, bytes)
}

fn pcap_error(error: PcapError) -> anyhow::Error {
    match error {
        PcapError::IoError(error) => write_error(error),
        other => other.into(),
    }
}
