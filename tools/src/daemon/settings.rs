//! The effective settings of `pmd`, checked as a whole.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use anyhow::Result;
use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;
use pmd::cache::Source;
use pmd::internal::DeviceName;
use pmd::{Cidr, Ipoib, Mode, Nic, NicBuilder};
use serde_json::{Map, Value, json};

use super::sources::Sources;
use super::{Args, values};
use crate::logging::LogFormat;

/// Everything that flags and the configuration file say.
#[derive(Debug)]
pub(super) struct Settings {
    device: DeviceName,
    ip: Cidr,
    pub ipoib: Vec<Cidr>,
    peers: Vec<IpAddr>,
    pub allowed: Vec<Cidr>,
    introduce: bool,
    mode: Mode,
    pub tun: Option<String>,
    cores: Vec<usize>,
    sleeps: Option<bool>,
    mtu: Option<u16>,
    gateway: Option<IpAddr>,
    vlan: Option<u16>,
    dscp: Option<u8>,
    priority: Option<u8>,
    pfc: bool,
    pub routes: Vec<(Cidr, IpAddr)>,
    memory: Option<u64>,
    control: Option<PathBuf>,
    state_dir: Option<PathBuf>,
    metrics: Option<SocketAddr>,
    cache_source: Option<Source>,
    pub log_level: tracing::Level,
    pub log_format: LogFormat,
    /// The keys of the file that a flag has overruled.
    pub overruled: Vec<&'static str>,
}

impl Settings {
    /// Reads and checks the settings. An error names the flag or the line.
    pub(super) fn load(args: &Args) -> Result<Self> {
        let sources = Sources::gather(args)?;
        let settings = Self::parse(&sources)?;
        settings
            .builder()
            .check()
            .map_err(|error| match error.setting() {
                Some("cpus") => sources.blame("cores", error),
                Some("buffers" | "large_buffers") => sources.blame("memory", error),
                Some(key) => sources.blame(key, &error),
                None => error.into(),
            })?;
        Ok(settings)
    }

    fn parse(sources: &Sources) -> Result<Self> {
        let missing = |key, what, example| {
            let remedy = format!("give --{key} {example}, or `{key}` in the file of --config");
            sources.blame(key, format!("{what} is missing; {remedy}"))
        };
        let ip = sources.one("ip", values::plain)?;
        let ip = ip.ok_or_else(|| missing("ip", "the underlay address", "192.0.2.1/24"))?;
        let ipoib = sources.list("ipoib", values::plain)?;
        if ipoib.is_empty() {
            return Err(missing("ipoib", "the IPoIB address", "198.51.100.1/24"));
        }
        let metrics =
            |text: &str| bnxt_diag::metrics::parse_address(text).map_err(|e| e.to_string());
        Ok(Self {
            device: sources.one("device", values::plain)?.unwrap_or_default(),
            ip,
            ipoib,
            peers: sources.list("peer", values::address)?,
            allowed: sources.list("allow", values::range)?,
            introduce: sources.one("introduce", values::switch)?.unwrap_or(false),
            mode: sources
                .one("mode", values::mode)?
                .unwrap_or(Mode::Connected),
            tun: sources.unless_off("tun", values::interface_name)?,
            cores: sources
                .list("cores", values::cpu_range)?
                .into_iter()
                .flatten()
                .collect(),
            sleeps: sources.one("idle", values::idle)?,
            mtu: sources.one("mtu", values::number)?,
            gateway: sources.unless_off("gateway", values::address)?,
            vlan: sources.unless_off("vlan", values::number)?,
            dscp: sources.one("dscp", values::number)?,
            priority: sources.one("priority", values::number)?,
            pfc: sources.one("pfc", values::switch)?.unwrap_or(false),
            routes: sources.list("route", values::route)?,
            memory: sources.one("memory", values::size)?,
            control: sources.one("control", values::socket_path)?,
            state_dir: sources.unless_off("state-dir", values::path)?,
            metrics: sources.unless_off("metrics", metrics)?,
            cache_source: sources
                .one("cache-source", values::cache_source)?
                .unwrap_or(Some(Source::Auto)),
            log_level: sources
                .one("log-level", values::log_level)?
                .unwrap_or(tracing::Level::INFO),
            log_format: sources
                .one("log-format", values::log_format)?
                .unwrap_or(LogFormat::Text),
            overruled: sources.overruled.clone(),
        })
    }

    /// The peers as the link keeps them.
    pub(super) fn listed_peers(&self) -> Vec<IpAddr> {
        self.peers.iter().map(IpAddr::to_canonical).collect()
    }

    /// The keys whose values differ.
    pub(super) fn differences(&self, other: &Self) -> Vec<String> {
        let (ours, theirs) = (self.table(), other.table());
        let keys: BTreeSet<_> = ours.keys().chain(theirs.keys()).collect();
        let differ = |key: &&String| ours.get(*key) != theirs.get(*key);
        keys.into_iter().filter(differ).cloned().collect()
    }

    fn link(&self) -> Ipoib {
        let mut link = Ipoib::new(self.ipoib[0]).mode(self.mode);
        link = match self.tun {
            Some(_) => pmd::internal::for_interface(link),
            None => link.answer_ping(true),
        };
        if self.introduce {
            link = pmd::internal::introducing(link);
        }
        let link = self.ipoib[1..]
            .iter()
            .fold(link, |link, &address| link.address(address));
        let link = self.peers.iter().fold(link, |link, &peer| link.peer(peer));
        let link = self
            .allowed
            .iter()
            .fold(link, |link, &range| link.allow(range));
        self.routes
            .iter()
            .fold(link, |link, &(range, router)| link.route(range, router))
    }

    /// Whether an idle core sleeps.
    pub(super) fn sleeps(&self) -> bool {
        self.sleeps.unwrap_or(self.device.is_simulated())
    }

    /// A core that spins gets a CPU to itself; one that sleeps may float.
    pub(super) fn cpus(&self) -> Vec<usize> {
        if !self.cores.is_empty() || self.sleeps() {
            return self.cores.clone();
        }
        let allowed = sched_getaffinity(Pid::this()).unwrap_or_default();
        let last = (0..CpuSet::count()).rfind(|&cpu| allowed.is_set(cpu) == Ok(true));
        last.into_iter().collect()
    }

    /// The library's form of these settings.
    pub(super) fn builder(&self) -> NicBuilder {
        fn with<T>(
            builder: NicBuilder,
            value: Option<T>,
            set: fn(NicBuilder, T) -> NicBuilder,
        ) -> NicBuilder {
            value.into_iter().fold(builder, set)
        }
        let builder = Nic::builder(&self.device.to_string(), self.ip);
        let builder = builder
            .ipoib(self.link())
            .cpus(self.cpus())
            .pfc(self.pfc)
            .control_socket();
        let builder = with(builder, self.mtu, NicBuilder::mtu);
        let builder = with(builder, self.gateway, NicBuilder::gateway);
        let builder = with(builder, self.vlan, NicBuilder::vlan);
        let builder = with(builder, self.dscp, NicBuilder::dscp);
        let builder = with(builder, self.priority, NicBuilder::priority);
        let builder = with(builder, self.memory, pmd::internal::with_buffer_memory);
        let builder = with(
            builder,
            self.control.as_ref(),
            NicBuilder::control_socket_at,
        );
        let builder = with(builder, self.state_dir.as_ref(), NicBuilder::state_dir);
        let builder = with(builder, self.cache_source, NicBuilder::cache_occupancy);
        with(builder, self.metrics, NicBuilder::metrics)
    }

    /// The settings under their keys, such that reading them back gives the same.
    pub(super) fn table(&self) -> Map<String, Value> {
        let texts = |list: &[Cidr]| list.iter().map(Cidr::to_string).collect::<Vec<_>>();
        let route = |(range, router): &(Cidr, IpAddr)| format!("{range}={router}");
        let cache_source = values::CACHE_SOURCES
            .iter()
            .find(|(_, source)| *source == self.cache_source);
        let settings = [
            ("device", json!(self.device.to_string())),
            ("ip", json!(self.ip.to_string())),
            ("ipoib", json!(texts(&self.ipoib))),
            ("peer", json!(self.peers)),
            ("allow", json!(texts(&self.allowed))),
            ("introduce", json!(self.introduce.then_some(true))),
            ("mode", json!(self.mode.to_string())),
            ("tun", json!(self.tun)),
            ("cores", json!(self.cores)),
            (
                "idle",
                json!(
                    self.sleeps
                        .map(|sleeps| if sleeps { "sleep" } else { "poll" })
                ),
            ),
            ("mtu", json!(self.mtu)),
            ("gateway", json!(self.gateway)),
            ("vlan", json!(self.vlan)),
            ("dscp", json!(self.dscp)),
            ("priority", json!(self.priority)),
            ("pfc", json!(self.pfc)),
            ("route", self.routes.iter().map(route).collect()),
            ("memory", json!(self.memory)),
            ("control", json!(self.control)),
            ("state-dir", json!(self.state_dir)),
            ("metrics", json!(self.metrics)),
            ("cache-source", json!(cache_source.map(|(name, _)| name))),
            ("log-level", json!(self.log_level.as_str().to_lowercase())),
            ("log-format", json!(self.log_format)),
        ];
        let given = settings.into_iter().filter(|(_, value)| !value.is_null());
        given.map(|(key, value)| (key.to_owned(), value)).collect()
    }
}
