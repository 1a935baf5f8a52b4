//! Which ends run in this process, and on which devices and CPUs.

use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;
use pmd::{Cidr, Ipoib, Nic, NicBuilder};

use super::args::{Mode, Network};
use super::link::{CLIENT, PREFIX_LEN, SERVER};
use super::plan::Stage;
use crate::output::{WrongUsage, note};

/// The underlay of the two software NICs in one process.
const LOCAL_SERVER: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));
const LOCAL_CLIENT: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 2));
const LOCAL_MTU: u16 = 9000;
/// What an Ethernet MTU must hold besides the path MTU.
const ROCE_OVERHEAD: u16 = 96;

/// One end that runs here.
pub(super) struct Seat {
    device: String,
    pub ip: Cidr,
    /// The server's underlay address, if this is the client.
    pub server: Option<IpAddr>,
    pub cpu: usize,
    control: Option<PathBuf>,
}

/// The ends of this process: one with `-d`, and otherwise the server and then the client.
pub(super) fn seats(network: &Network, host: Option<IpAddr>) -> Result<Vec<Seat>> {
    let (server_cpu, client_cpu) = cpus(network)?;
    let control = network.control.clone();
    if let (Some(device), Some(ip)) = (&network.device, network.ip) {
        let cpu = if host.is_some() {
            client_cpu
        } else {
            server_cpu
        };
        return Ok(vec![Seat {
            device: device.clone(),
            ip,
            server: host,
            cpu,
            control,
        }]);
    }
    if host.is_some() {
        bail!(WrongUsage(
            "HOST needs -d and --ip; without them both ends run here".into()
        ));
    }
    let options: String = network
        .sim
        .iter()
        .map(|options| format!(",{options}"))
        .collect();
    let seat = |address, server, cpu, control| {
        let device = format!("sim:wire=bench,mtu={LOCAL_MTU}{options}");
        Ok(Seat {
            device,
            ip: Cidr::new(address, PREFIX_LEN)?,
            server,
            cpu,
            control,
        })
    };
    [
        seat(LOCAL_SERVER, None, server_cpu, None),
        seat(LOCAL_CLIENT, Some(LOCAL_SERVER), client_cpu, control),
    ]
    .into_iter()
    .collect()
}

/// The server's CPU and the client's. They differ by default, in case both are on one host.
fn cpus(network: &Network) -> Result<(usize, usize)> {
    let allowed = sched_getaffinity(Pid::this()).context("cannot read the allowed CPUs")?;
    let allowed: Vec<_> = (0..CpuSet::count())
        .filter(|&cpu| allowed.is_set(cpu) == Ok(true))
        .collect();
    let most = if network.device.is_some() { 1 } else { 2 };
    if network.cores.len() > most {
        bail!(WrongUsage(
            "--cores takes one CPU for each end that runs in this process".into()
        ));
    }
    match if network.cores.is_empty() {
        &allowed[..]
    } else {
        &network.cores[..]
    } {
        &[.., server, client] => Ok((server, client)),
        &[both] => Ok((both, both)),
        [] => bail!("this process is allowed no CPU"),
    }
}

impl Seat {
    /// The other end's address on the IPoIB link.
    pub(super) fn peer(&self) -> IpAddr {
        if self.server.is_some() {
            SERVER
        } else {
            CLIENT
        }
    }

    pub(super) fn builder(&self, network: &Network, stage: &Stage) -> Result<NicBuilder> {
        let address = if self.server.is_some() {
            CLIENT
        } else {
            SERVER
        };
        let link = Ipoib::new(Cidr::new(address, PREFIX_LEN)?).mode(match stage.mode() {
            Mode::Ud => pmd::Mode::Datagram,
            Mode::Cm => pmd::Mode::Connected,
        });
        let link = self.server.into_iter().fold(link, Ipoib::peer);
        let link = network.allow.iter().copied().fold(link, Ipoib::allow);
        let mut nic = Nic::builder(&self.device, self.ip)
            .cpus([self.cpu])
            .pfc(network.pfc)
            .work_requests(stage.workload.work_requests(stage.test))
            .ipoib(link);
        nic = network
            .mtu
            .map(|mtu| mtu + ROCE_OVERHEAD)
            .into_iter()
            .fold(nic, NicBuilder::mtu);
        nic = network.gateway.into_iter().fold(nic, NicBuilder::gateway);
        nic = network.vlan.into_iter().fold(nic, NicBuilder::vlan);
        nic = network.dscp.into_iter().fold(nic, NicBuilder::dscp);
        nic = network.priority.into_iter().fold(nic, NicBuilder::priority);
        nic = self.control.iter().fold(nic, NicBuilder::control_socket_at);
        nic.check().map_err(|error| {
            WrongUsage(match error.setting() {
                Some("cpus") => format!("--cores: {error}"),
                Some("peer") => format!("HOST: {error}"),
                Some("ipoib") => format!("--ip: pmd-bench uses that subnet itself: {error}"),
                Some(flag) => format!("--{flag}: {error}"),
                None => error.to_string(),
            })
        })?;
        Ok(nic)
    }

    /// Warns, as perftest does, of a CPU whose speed follows its load.
    pub(super) fn check_frequency(&self) {
        let cpu = self.cpu;
        let path = format!("/sys/devices/system/cpu/cpu{cpu}/cpufreq/scaling_governor");
        if std::fs::read_to_string(path).is_ok_and(|governor| governor.trim() != "performance") {
            note(format!(
                "CPU {cpu}'s frequency may vary; run `cpupower -c {cpu} frequency-set -g performance`, or pass -F."
            ));
        }
    }
}
