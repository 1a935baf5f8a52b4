//! Everything that is decided before a device is opened.

use std::fmt::Display;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::PathBuf;

use bnxt_underlay::ConfigError;
use ipnet::IpNet;

use crate::{Clock, DeviceName, Error, Result};

/// Ethernet's usual MTU.
pub const DEFAULT_MTU: u16 = 1500;
/// From the least that holds a RoCE packet to the most that the card takes.
const MTU_RANGE: RangeInclusive<u16> = 352..=9500;
/// How many queue pairs the card makes room for, unless it is told otherwise.
pub const DEFAULT_QUEUE_PAIRS: u32 = 4096;
/// The default of [`Settings::regions`].
pub const DEFAULT_REGIONS: u32 = 1024;
const MAX_REGIONS: u32 = 65_536;
const MAX_QUEUE_PAIRS: u32 = 65_536;

/// Where the control socket goes.
#[derive(Clone, Debug)]
pub enum ControlSocket {
    /// Where `pmd-ctl` finds it by itself.
    NamedAfterDevice,
    /// At this path.
    At(PathBuf),
}

/// The settings of an [`Adapter`](crate::Adapter).
#[derive(Clone, Debug)]
pub struct Settings {
    /// Which device.
    pub device: DeviceName,
    /// Its address on the Ethernet, and so its GID.
    pub ip: IpNet,
    /// The Ethernet MTU. The default is 1500, or that of a software NIC's wire.
    pub mtu: Option<u16>,
    /// The router to peers outside the subnet.
    pub gateway: Option<IpAddr>,
    /// The VLAN of all traffic.
    pub vlan: Option<u16>,
    /// The DSCP of RoCE packets.
    pub dscp: Option<u8>,
    /// The Ethernet priority of RoCE packets.
    pub priority: Option<u8>,
    /// Whether that priority has flow control.
    pub pfc: bool,
    /// How many queue pairs the card makes room for.
    pub queue_pairs: u32,
    /// How many memory regions it makes room for.
    pub regions: u32,
    /// Where `pmd-ctl` is served.
    pub control_socket: Option<ControlSocket>,
    /// Where QP error records outlive the process.
    pub state_dir: Option<PathBuf>,
    /// Where Prometheus metrics are served.
    pub metrics: Option<SocketAddr>,
    /// The polling CPUs, which housekeeping threads keep off.
    pub cpus: Vec<usize>,
    /// The status is `starting` until this many calls of
    /// [`core_started`](crate::ControlHandle::core_started).
    pub cores: usize,
    /// The DMA memory that the caller will take at once, so that a lack of it is told early.
    pub dma_bytes: usize,
    /// Real time, or a test's.
    pub clock: Clock,
    /// Makes a test repeatable.
    pub seed: Option<u64>,
}

impl Settings {
    /// The defaults, with no control socket and no polling cores.
    pub fn new(device: DeviceName, ip: IpNet) -> Self {
        Self {
            device,
            ip,
            mtu: None,
            gateway: None,
            vlan: None,
            dscp: None,
            priority: None,
            pfc: false,
            queue_pairs: DEFAULT_QUEUE_PAIRS,
            regions: DEFAULT_REGIONS,
            control_socket: None,
            state_dir: None,
            metrics: None,
            cpus: Vec::new(),
            cores: 0,
            dma_bytes: 0,
            clock: Clock::default(),
            seed: None,
        }
    }

    /// Checks all that can be checked without touching the device.
    pub fn check(&self) -> Result<()> {
        self.underlay(Default::default()).check().map_err(|error| {
            let setting = match error {
                ConfigError::Address(_) => "ip",
                ConfigError::Gateway { .. } => "gateway",
                ConfigError::Range { what: "VLAN", .. } => "vlan",
                ConfigError::Range { what: "DSCP", .. } => "dscp",
                ConfigError::Range { .. } => "priority",
            };
            Error::in_setting(setting, error)
        })?;
        if self.ip.addr().is_loopback() && !self.device.is_simulated() {
            let message = format!(
                "{} is a loopback address; give a card one of its network",
                self.ip
            );
            return Err(Error::in_setting("ip", message));
        }
        if self.pfc && self.priority.is_none() {
            let message =
                "PFC needs a priority; set the one that the switch keeps lossless, often 3";
            return Err(Error::in_setting("pfc", message));
        }
        check_range("mtu", "an MTU", self.mtu.unwrap_or(DEFAULT_MTU), MTU_RANGE)?;
        check_range("regions", "a region count", self.regions, 1..=MAX_REGIONS)?;
        check_range(
            "queue_pairs",
            "a queue pair count",
            self.queue_pairs,
            2..=MAX_QUEUE_PAIRS,
        )
    }

    pub(crate) fn underlay(&self, mac: bnxt_underlay::Mac) -> bnxt_underlay::Config {
        bnxt_underlay::Config {
            gateway: self.gateway,
            vlan: self.vlan,
            priority: self.priority.unwrap_or(0),
            dscp: self.dscp.unwrap_or(0),
            ..bnxt_underlay::Config::new(mac, self.ip)
        }
    }

    pub(crate) fn driver(&self, mtu: u16) -> bnxt_driver::Config {
        bnxt_driver::Config {
            mtu,
            vlan: self.vlan,
            dscp: self.dscp,
            priority: self.priority,
            pfc: self.pfc,
            max_qps: self.queue_pairs,
            channels: self.cores as u16,
            max_mrs: self.regions,
            ..Default::default()
        }
    }
}

/// Fails in the name of `setting`, which a message calls `what`, unless `value` is in `range`.
pub fn check_range<T: PartialOrd + Display>(
    setting: &'static str,
    what: &str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<()> {
    if range.contains(&value) {
        return Ok(());
    }
    let (least, most) = range.into_inner();
    let message = format!("{what} of {value} is out of range; use {least} to {most}");
    Err(Error::in_setting(setting, message))
}
