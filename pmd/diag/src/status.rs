//! What an instance says about itself and its neighbours.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

/// Where an instance is in its life.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// The device or the link is being set up.
    #[default]
    Starting,
    /// Ready for traffic.
    Up,
    /// The device works, but the Ethernet link or the TUN interface is down.
    LinkDown,
    /// The device has failed, and has not been reopened yet.
    Failed,
    /// The device is closed.
    Stopped,
    /// A state that only a newer program knows. No instance is ever put in it.
    #[serde(other)]
    Unknown,
}

impl State {
    /// The name that scripts see.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Up => "up",
            Self::LinkDown => "link_down",
            Self::Failed => "failed",
            Self::Stopped => "stopped",
            Self::Unknown => "unknown",
        }
    }
}

/// The answer to `pmd-ctl status`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    /// Where the instance is in its life.
    pub state: State,
    /// Why it is not up.
    pub reason: Option<String>,
    /// The device, as the user named it.
    pub device: String,
    /// Whether the device is the software NIC.
    pub simulated: bool,
    /// The chip's name.
    pub chip: String,
    /// The firmware's version.
    pub firmware: String,
    /// The Ethernet address.
    pub mac: String,
    /// The link's speed in Mb/s, while it is up.
    pub speed_mbps: Option<u32>,
    /// The underlay address, with its prefix length.
    pub ip: String,
    /// The Ethernet MTU.
    pub underlay_mtu: u32,
    /// The IPoIB addresses, with their prefix lengths.
    pub ipoib: Vec<String>,
    /// `cm` or `ud`, once there is an IPoIB link.
    pub mode: Option<String>,
    /// The IPoIB link's MTU.
    pub mtu: Option<u32>,
    /// The process id. The hub fills this in, and the fields below.
    pub pid: u32,
    /// What is wrong now without stopping the instance, each with its remedy.
    pub warnings: Vec<String>,
    /// The driver's version.
    pub driver_version: String,
    /// Seconds since the instance started.
    pub uptime_s: u64,
    /// Milliseconds since the control thread was last free. It grows while firmware hangs.
    pub control_busy_ms: u64,
}

/// Which of the two links an address is on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Layer {
    /// The IPoIB link.
    #[default]
    Ipoib,
    /// The Ethernet that carries RoCE.
    Underlay,
    /// A link that only a newer program knows.
    #[serde(other)]
    Unknown,
}

impl Layer {
    /// The name that scripts see.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Ipoib => "ipoib",
            Self::Underlay => "underlay",
            Self::Unknown => "unknown",
        }
    }
}

/// One line of `pmd-ctl neigh`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Neighbour {
    /// The link that it is on.
    pub layer: Layer,
    /// Its address on that link.
    pub address: IpAddr,
    /// Its 6-byte or 20-byte link address, once known.
    pub link_address: Option<String>,
    /// A word such as `reachable`, `incomplete` or `stale`.
    pub state: String,
    /// The underlay address of an IPoIB neighbour.
    pub peer: Option<IpAddr>,
    /// How packets reach an IPoIB neighbour: a word such as `ud`, `connecting` or `cm`.
    pub transport: Option<String>,
    /// The largest packet that can be sent to it.
    pub mtu: Option<u32>,
}
