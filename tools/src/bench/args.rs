//! The command line of `pmd-bench`. Short flags and their long names are perftest's.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{Parser, value_parser};
use pmd::Cidr;
use serde::{Deserialize, Serialize};

use crate::interrupt::parse_duration;

/// The deepest queue that a flag may ask for. Two of them fill a core's default budget.
const MAX_DEPTH: i64 = 4096;
const MAX_QPS: i64 = 512;
pub(super) const FOR_THE_REST: &str = "perftest itself runs on this driver, with all its tests and flags: `pmd-run -d DEVICE --ip CIDR ib_send_bw ...`";
const PATH_MTUS: [u16; 5] = [256, 512, 1024, 2048, 4096];

/// Measure throughput and latency, in one process on software NICs or between two hosts.
#[derive(Debug, Parser)]
#[command(name = "pmd-bench", version, after_help = EXAMPLES)]
pub struct Args {
    /// ipoib_bw, ipoib_lat, send_bw, send_lat, write_bw, write_lat, read_bw, read_lat or
    /// atomic_lat [default: a short tour of IPoIB in both modes]
    #[arg(value_name = "TEST")]
    pub(super) test: Option<String>,

    /// The server's underlay address; without it, this end is the server
    #[arg(value_name = "HOST")]
    pub(super) host: Option<String>,

    #[command(flatten)]
    pub(super) workload: Workload,

    #[command(flatten)]
    pub(super) network: Network,

    #[command(flatten)]
    pub(super) output: Output,

    #[command(flatten)]
    _implied: Implied,
}

impl Args {
    /// This process's arguments. On a mistake it exits, as [`Parser::parse`] does.
    pub fn from_command_line() -> Self {
        Self::try_parse().unwrap_or_else(|mut error| {
            if error.kind() == ErrorKind::UnknownArgument {
                let tip = ContextValue::StyledStrs(vec![FOR_THE_REST.into()]);
                error.insert(ContextKind::Suggested, tip);
            }
            error.exit()
        })
    }
}

/// perftest's flags that ask for what is done anyway.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Accepted for perftest's sake")]
struct Implied {
    /// The port; a function has only port 1
    #[arg(short = 'i', long, value_name = "1", value_parser = parse_port)]
    ib_port: Option<u8>,

    /// Any GID index; the GID is always RoCEv2 with the address of --ip
    #[arg(short = 'x', long, value_name = "N")]
    gid_index: Option<u8>,

    /// The ends always meet over RDMA
    #[arg(short = 'R', long = "rdma_cm", alias = "rdma-cm")]
    rdma_cm: bool,
}

/// What is sent. A server follows its client, and refuses one that contradicts its own flags.
#[derive(Clone, Debug, Default, PartialEq, clap::Args, Serialize, Deserialize)]
#[command(next_help_heading = "Workload")]
#[serde(default, rename_all = "kebab-case")]
pub(super) struct Workload {
    /// Bytes in each message; for IPoIB, in each IP packet [default: 64 for latency, otherwise
    /// 65536 or the most that fits]
    #[arg(short, long, value_name = "BYTES", value_parser = parse_size)]
    pub size: Option<usize>,

    /// Run every power of two, up to the most that fits
    #[arg(short, long, conflicts_with = "size")]
    pub all: bool,

    /// Messages for each size
    #[arg(short = 'n', long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    pub iters: Option<u64>,

    /// Time for each size [default: 1, or 0.2 with -a]
    #[arg(short = 'D', long, value_name = "SECONDS", value_parser = parse_duration)]
    #[arg(conflicts_with = "iters")]
    pub duration: Option<Duration>,

    /// IPoIB's mode [default: cm]
    #[arg(long, ignore_case = true)]
    pub mode: Option<Mode>,

    /// The QP type of the send tests [default: rc]
    #[arg(short, long, value_name = "TYPE", ignore_case = true)]
    pub connection: Option<Connection>,

    /// QPs of a bandwidth test, which take turns by the doorbell [default: 1]
    #[arg(short, long, value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_QPS))]
    pub qp: Option<u32>,

    /// Sends that may be outstanding on each QP [default: 128]
    #[arg(short, long, value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_DEPTH))]
    pub tx_depth: Option<u32>,

    /// Receives kept posted on each QP, which is also the credit window [default: 512; for IPoIB, the most]
    #[arg(short, long, value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_DEPTH))]
    pub rx_depth: Option<u32>,

    /// Messages for each doorbell [default: 32]
    #[arg(short = 'l', long = "post_list", alias = "post-list", value_name = "N")]
    #[arg(value_parser = value_parser!(u32).range(1..=MAX_DEPTH))]
    #[serde(rename = "post_list")]
    pub post_list: Option<u32>,

    /// Ask for a completion every N sends [default: once for each doorbell]
    #[arg(short = 'Q', long, value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_DEPTH))]
    pub cq_mod: Option<u32>,

    /// Put messages of up to this many bytes in the WQE itself [default: 0]
    #[arg(
        short = 'I',
        long = "inline_size",
        alias = "inline-size",
        value_name = "BYTES"
    )]
    #[serde(rename = "inline_size")]
    pub inline_size: Option<u32>,

    /// Send both ways at once, and report the sum
    #[arg(short, long)]
    pub bidirectional: bool,

    /// Give each message different contents, and check every byte
    #[arg(long)]
    pub verify: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Mode {
    Ud,
    #[default]
    Cm,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Connection {
    #[default]
    Rc,
    Ud,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Device")]
pub(super) struct Network {
    /// A PCI address or `sim:OPTION,...` [default: two software NICs in this process]
    #[arg(short, long, requires = "ip")]
    pub device: Option<String>,

    /// This end's underlay address
    #[arg(long, value_name = "CIDR", requires = "device")]
    pub ip: Option<Cidr>,

    /// The path MTU, 256 to 4096; the Ethernet MTU is set to fit [default: what the port's gives]
    #[arg(short, long, value_name = "BYTES", value_parser = parse_path_mtu)]
    pub mtu: Option<u16>,

    /// The CPU to poll on; without -d, the server's and the client's [default: its own choice]
    #[arg(long, value_name = "CPU[,CPU]", value_delimiter = ',')]
    pub cores: Vec<usize>,

    /// More options for both software NICs of this process, such as chip=p7,loss=0.01
    #[arg(long, value_name = "OPTION,...", conflicts_with = "device")]
    pub sim: Option<String>,

    /// The underlay's router, for an end outside this subnet
    #[arg(long, value_name = "ADDR", requires = "device")]
    pub gateway: Option<IpAddr>,

    /// Accept a client from this range, instead of the underlay's subnet
    #[arg(long, value_name = "CIDR", requires = "device")]
    pub allow: Vec<Cidr>,

    /// The underlay's VLAN id
    #[arg(long, value_name = "N")]
    pub vlan: Option<u16>,

    /// The DSCP of RoCE packets
    #[arg(long, value_name = "N")]
    pub dscp: Option<u8>,

    /// The Ethernet priority of RoCE packets
    #[arg(long, value_name = "N")]
    pub priority: Option<u8>,

    /// Turn on priority flow control for that priority
    #[arg(long)]
    pub pfc: bool,

    /// Serve this socket for pmd-ctl; without -d, the client's end does
    #[arg(long, value_name = "PATH")]
    pub control: Option<PathBuf>,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Output")]
pub(super) struct Output {
    /// Report Gb/s instead of MiB/s
    #[arg(long = "report_gbits", aliases = ["report-gbits", "report_gbit", "report-gbit"])]
    pub report_gbits: bool,

    /// Print one JSON object
    #[arg(long)]
    pub json: bool,

    /// Write the latencies, in nanoseconds, as an HdrHistogram interval log
    #[arg(long, value_name = "FILE")]
    pub hdr_log: Option<PathBuf>,

    /// Do not warn that the CPU's frequency may vary
    #[arg(short = 'F', long = "CPU-freq")]
    pub ignore_frequency: bool,
}

const EXAMPLES: &str = "\
Examples:
  pmd-bench
  pmd-bench ipoib_bw --mode ud -a --verify
  pmd-bench send_lat -d 3b:00.0 --ip 192.0.2.1/24              (the server)
  pmd-bench send_lat -d 3b:00.0 --ip 192.0.2.2/24 192.0.2.1    (the client)";

fn parse_size(text: &str) -> Result<usize, String> {
    usize::try_from(crate::daemon::values::size(text)?).map_err(|error| error.to_string())
}

fn parse_port(text: &str) -> Result<u8, &'static str> {
    let port = text.parse().ok().filter(|&port| port == 1);
    port.ok_or("each port of a card is a PCI function with the one port 1; choose it with -d")
}

fn parse_path_mtu(text: &str) -> Result<u16, String> {
    let known = text.parse().ok().filter(|mtu| PATH_MTUS.contains(mtu));
    known.ok_or_else(|| format!("a path MTU is one of {PATH_MTUS:?}; 4096 is for jumbo frames"))
}
