//! Everything that is decided before a device is opened.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use bnxt_fabric::{
    Clock, ControlSocket, DEFAULT_MTU, DEFAULT_QUEUE_PAIRS, DeviceName, Settings, check_range,
};

use crate::pools::PoolSizes;
use crate::{Cidr, Error, Ipoib, Mode, Result, affinity};

const DEFAULT_POOLS: PoolSizes = PoolSizes {
    small: 2048,
    large: 256,
};
/// Enough to fill a receive queue and still send.
const LEAST_POOLS: PoolSizes = PoolSizes {
    small: 64,
    large: 8,
};
/// Far beyond any host's memory, and small enough that no size in bytes overflows.
const MAX_BUFFERS: usize = 1 << 24;
/// Unless it is set, a core's CQ starts small and may grow to serve 1,024 QPs of the default depths.
const DEFAULT_WORK_REQUESTS: RangeInclusive<u32> = 8192..=1 << 18;
const MAX_WORK_REQUESTS: u32 = 1 << 19;
const MAX_CORES: usize = 32;

/// The settings of a [`Nic`](crate::Nic), from [`Nic::builder`](crate::Nic::builder). Nothing is
/// checked until [`check`](Self::check) or [`open`](Self::open).
#[derive(Clone, Debug)]
#[must_use]
pub struct NicBuilder {
    pub(crate) device: Result<DeviceName>,
    pub(crate) ip: Cidr,
    pub(crate) mtu: Option<u16>,
    pub(crate) gateway: Option<IpAddr>,
    pub(crate) vlan: Option<u16>,
    pub(crate) dscp: Option<u8>,
    pub(crate) priority: Option<u8>,
    pub(crate) pfc: bool,
    pub(crate) ipoib: Option<Ipoib>,
    pub(crate) cpus: Vec<usize>,
    pub(crate) buffers: Option<usize>,
    pub(crate) large_buffers: Option<usize>,
    pub(crate) queue_pairs: u32,
    pub(crate) regions: u32,
    pub(crate) work_requests: Option<u32>,
    pub(crate) control_socket: Option<ControlSocket>,
    pub(crate) state_dir: Option<PathBuf>,
    pub(crate) cache_source: Option<crate::cache::Source>,
    pub(crate) metrics: Option<SocketAddr>,
    pub(crate) clock: Clock,
    /// Makes a test repeatable.
    pub(crate) seed: Option<u64>,
}

impl NicBuilder {
    pub(crate) fn new(device: &str, ip: Cidr) -> Self {
        Self {
            device: device.parse::<DeviceName>().map_err(Error::from),
            ip,
            mtu: None,
            gateway: None,
            vlan: None,
            dscp: None,
            priority: None,
            pfc: false,
            ipoib: None,
            cpus: Vec::new(),
            buffers: None,
            large_buffers: None,
            queue_pairs: DEFAULT_QUEUE_PAIRS,
            regions: bnxt_fabric::DEFAULT_REGIONS,
            work_requests: None,
            control_socket: None,
            state_dir: None,
            cache_source: None,
            metrics: None,
            clock: Clock::default(),
            seed: None,
        }
    }

    /// Gives the NIC an IPoIB link, which every core then sends and receives on.
    pub fn ipoib(self, link: Ipoib) -> Self {
        Self {
            ipoib: Some(link),
            ..self
        }
    }

    /// The Ethernet MTU. The default is 1500, or that of a software NIC's wire.
    pub fn mtu(self, mtu: u16) -> Self {
        Self {
            mtu: Some(mtu),
            ..self
        }
    }

    /// The router to peers outside the underlay's subnet.
    pub fn gateway(self, gateway: IpAddr) -> Self {
        Self {
            gateway: Some(gateway),
            ..self
        }
    }

    /// The VLAN of all traffic, 1 to 4094.
    pub fn vlan(self, id: u16) -> Self {
        Self {
            vlan: Some(id),
            ..self
        }
    }

    /// The DSCP of RoCE packets, 0 to 63.
    pub fn dscp(self, dscp: u8) -> Self {
        Self {
            dscp: Some(dscp),
            ..self
        }
    }

    /// The Ethernet priority of RoCE packets, 0 to 7.
    pub fn priority(self, priority: u8) -> Self {
        Self {
            priority: Some(priority),
            ..self
        }
    }

    /// Whether RoCE's [`priority`](Self::priority) has flow control.
    pub fn pfc(self, enabled: bool) -> Self {
        Self {
            pfc: enabled,
            ..self
        }
    }

    /// One core pinned to each of these CPUs, up to 32. The default is one core that is not pinned.
    pub fn cpus(self, cpus: impl IntoIterator<Item = usize>) -> Self {
        Self {
            cpus: cpus.into_iter().collect(),
            ..self
        }
    }

    /// How many 4 KiB buffers each core has. The default is 2048.
    pub fn buffers(self, count: usize) -> Self {
        Self {
            buffers: Some(count),
            ..self
        }
    }

    /// How many 64 KiB buffers each core has. The default is 256 with IPoIB in connected mode,
    /// and otherwise none.
    pub fn large_buffers(self, count: usize) -> Self {
        Self {
            large_buffers: Some(count),
            ..self
        }
    }

    /// What the depths of one core's [`verbs`](crate::verbs) queues may add up to. A core can have one
    /// queue pair for each 8.
    ///
    /// Without this setting a core can have 1,024 queue pairs, and its completion queue starts with
    /// room for 8,192 requests and grows as they are made, up to 262,144.
    pub fn work_requests(self, count: u32) -> Self {
        Self {
            work_requests: Some(count),
            ..self
        }
    }

    /// How many queue pairs the card makes room for, IPoIB's included. The default is 4096.
    pub fn queue_pairs(self, count: u32) -> Self {
        Self {
            queue_pairs: count,
            ..self
        }
    }

    /// How many memory regions the card makes room for, up to 65,536. The default is 1024.
    pub fn regions(self, count: u32) -> Self {
        Self {
            regions: count,
            ..self
        }
    }

    /// Serves the control socket where `pmd-ctl` finds it by itself.
    pub fn control_socket(self) -> Self {
        Self {
            control_socket: Some(ControlSocket::NamedAfterDevice),
            ..self
        }
    }

    /// Serves the control socket at `path`, for `pmd-ctl --control`.
    pub fn control_socket_at(self, path: impl AsRef<Path>) -> Self {
        Self {
            control_socket: Some(ControlSocket::At(path.as_ref().into())),
            ..self
        }
    }

    /// Also keeps QP error records in a file in `directory`, which outlives the process.
    pub fn state_dir(self, directory: impl AsRef<Path>) -> Self {
        Self {
            state_dir: Some(directory.as_ref().into()),
            ..self
        }
    }

    /// Serves Prometheus metrics over HTTP, to anyone who can reach `address`.
    pub fn metrics(self, address: SocketAddr) -> Self {
        Self {
            metrics: Some(address),
            ..self
        }
    }

    /// Measures each core's L3 occupancy every second, for `pmd-ctl stats` and QP dumps. Where
    /// that cannot be done, the NIC works all the same and `pmd-ctl stats` says why.
    ///
    /// [`Auto`](crate::cache::Source::Auto) uses resctrl or nothing here. Only
    /// [`Msr`](crate::cache::Source::Msr) uses the registers, which taints the kernel.
    pub fn cache_occupancy(self, source: crate::cache::Source) -> Self {
        Self {
            cache_source: Some(source),
            ..self
        }
    }

    /// Checks all that can be checked without touching the device.
    pub fn check(&self) -> Result<()> {
        self.for_fabric()?.check()?;
        check_range(
            "work_requests",
            "a work request count",
            *self.work_request_range().end(),
            2..=MAX_WORK_REQUESTS,
        )?;
        self.ipoib.iter().try_for_each(|link| link.check(self))?;
        self.check_pools()?;
        self.check_cpus()
    }

    fn check_pools(&self) -> Result<()> {
        let PoolSizes { small, large } = self.pool_sizes();
        let least_large = if self.needs_large_buffers() {
            LEAST_POOLS.large
        } else {
            0
        };
        check_range(
            "buffers",
            "a 4 KiB buffer count",
            small,
            LEAST_POOLS.small..=MAX_BUFFERS,
        )?;
        check_range(
            "large_buffers",
            "a 64 KiB buffer count",
            large,
            least_large..=MAX_BUFFERS,
        )?;
        Ok(())
    }

    fn check_cpus(&self) -> Result<()> {
        check_range("cpus", "a core count", self.core_count(), 1..=MAX_CORES)?;
        for (index, &cpu) in self.cpus.iter().enumerate() {
            if self.cpus[..index].contains(&cpu) {
                let message = format!("CPU {cpu} is listed twice; give each core its own");
                return Err(Error::in_setting("cpus", message));
            }
            // On virtual time one thread steps every core, so CPUs are only labels.
            if !self.clock.is_virtual() {
                affinity::check_online(cpu)?;
            }
        }
        Ok(())
    }

    /// The Ethernet MTU, unless a software NIC's wire is yet to tell.
    pub(crate) fn known_mtu(&self) -> Option<u16> {
        let is_simulated = self.device.as_ref().is_ok_and(DeviceName::is_simulated);
        self.mtu.or((!is_simulated).then_some(DEFAULT_MTU))
    }

    /// The work requests that a core has room for at first, and at most.
    pub(crate) fn work_request_range(&self) -> RangeInclusive<u32> {
        self.work_requests
            .map_or(DEFAULT_WORK_REQUESTS, |count| count..=count)
    }

    pub(crate) fn core_count(&self) -> usize {
        self.cpus.len().max(1)
    }

    fn needs_large_buffers(&self) -> bool {
        self.ipoib
            .as_ref()
            .is_some_and(|link| link.mode == Mode::Connected)
    }

    pub(crate) fn pool_sizes(&self) -> PoolSizes {
        let default_large = if self.needs_large_buffers() {
            DEFAULT_POOLS.large
        } else {
            0
        };
        PoolSizes {
            small: self.buffers.unwrap_or(DEFAULT_POOLS.small),
            large: self.large_buffers.unwrap_or(default_large),
        }
    }

    /// Sizes both pools to fill `bytes`, in their default proportion.
    pub(crate) fn buffer_memory(self, bytes: u64) -> Self {
        let usual = Self {
            buffers: None,
            large_buffers: None,
            ..self.clone()
        }
        .pool_sizes();
        let scaled = |count: usize| (count as f64 * bytes as f64 / usual.bytes() as f64) as usize;
        self.buffers(scaled(usual.small))
            .large_buffers(scaled(usual.large))
    }

    pub(crate) fn for_fabric(&self) -> Result<Settings> {
        Ok(Settings {
            mtu: self.mtu,
            gateway: self.gateway,
            vlan: self.vlan,
            dscp: self.dscp,
            priority: self.priority,
            pfc: self.pfc,
            queue_pairs: self.queue_pairs,
            regions: self.regions,
            control_socket: self.control_socket.clone(),
            state_dir: self.state_dir.clone(),
            metrics: self.metrics,
            cpus: self.cpus.clone(),
            cores: self.core_count(),
            clock: self.clock.clone(),
            seed: self.seed,
            ..Settings::new(self.device.clone()?, self.ip.0)
        })
    }
}
