//! The command line of `pmd`.
//!
//! Values stay text here, so that a flag and a key of the configuration file go through one parser.

use std::path::PathBuf;

/// Run an IP link (IPoIB) over a Broadcom RoCE card, bypassing the kernel.
#[derive(Clone, Debug, Default, clap::Parser)]
#[command(name = "pmd", version, after_help = EXAMPLES)]
pub struct Args {
    /// A PCI address bound to vfio-pci, or `sim[:OPTION,...]` for a software NIC
    /// [default: the one supported function bound to vfio-pci]
    #[arg(short, long)]
    pub device: Option<String>,

    /// This host's address on the Ethernet that carries RoCE (the underlay)
    #[arg(long, value_name = "CIDR")]
    pub ip: Option<String>,

    /// This host's address on the IPoIB link, IPv4 or IPv6; may be repeated
    #[arg(long, value_name = "CIDR", num_args = 1..)]
    pub ipoib: Vec<String>,

    /// Another host's underlay address; listing it on one side is enough; may be repeated
    #[arg(long, value_name = "ADDR")]
    pub peer: Vec<String>,

    /// Accept contact from peers and this range, instead of the underlay's subnet; may be repeated
    #[arg(long, value_name = "CIDR")]
    pub allow: Vec<String>,

    /// Pass this host's peers on to each other, so that they need list only this one
    #[arg(long)]
    pub introduce: bool,

    /// Connected mode (MTU 65520) or datagram mode [default: cm]
    #[arg(long, value_name = "cm|ud")]
    pub mode: Option<String>,

    /// The interface through which ordinary programs use the link; creating it needs CAP_NET_ADMIN
    #[arg(long, value_name = "NAME")]
    pub tun: Option<String>,

    /// The CPUs to poll on, such as 2,4-5 or 1-N, where N is the last [default: one core; on a
    /// card, a CPU that pmd chooses]
    #[arg(long, value_name = "LIST")]
    pub cores: Option<String>,

    /// What an idle core does: poll, or sleep until an interrupt [default: poll on a card, sleep on
    /// a software NIC]
    #[arg(long, value_name = "poll|sleep")]
    pub idle: Option<String>,

    /// The underlay's Ethernet MTU [default: 1500, or that of a software NIC's wire]
    #[arg(long, value_name = "N")]
    pub mtu: Option<String>,

    /// The underlay's router, for peers outside its subnet
    #[arg(long, value_name = "ADDR")]
    pub gateway: Option<String>,

    /// The underlay's VLAN id, 1 to 4094
    #[arg(long, value_name = "N")]
    pub vlan: Option<String>,

    /// The DSCP of RoCE packets, 0 to 63
    #[arg(long, value_name = "N")]
    pub dscp: Option<String>,

    /// The Ethernet priority of RoCE packets, 0 to 7
    #[arg(long, value_name = "N")]
    pub priority: Option<String>,

    /// Turn on priority flow control for RoCE's priority
    #[arg(long)]
    pub pfc: bool,

    /// Send a range through a router on the IPoIB link; may be repeated
    #[arg(long, value_name = "CIDR=ADDR")]
    pub route: Vec<String>,

    /// Packet buffer memory for each core, such as 64M or 2GiB
    #[arg(long, value_name = "SIZE")]
    pub memory: Option<String>,

    /// The control socket for pmd-ctl [default: named after the device, in the runtime directory]
    #[arg(long, value_name = "PATH")]
    pub control: Option<String>,

    /// Keep QP error records in this directory too, so that they outlive the process
    #[arg(long, value_name = "DIR")]
    pub state_dir: Option<String>,

    /// Serve Prometheus metrics over HTTP; a bare port listens on loopback
    #[arg(long, value_name = "[ADDR:]PORT")]
    pub metrics: Option<String>,

    /// How to measure the cores' L3 occupancy; msr taints the kernel [default: auto, which is
    /// resctrl if it is mounted]
    #[arg(long, value_name = "auto|msr|resctrl|off")]
    pub cache_source: Option<String>,

    /// error, warn, info, debug or trace [default: info]
    #[arg(long, value_name = "LEVEL")]
    pub log_level: Option<String>,

    /// The form of the log on standard error [default: text]
    #[arg(long, value_name = "text|json")]
    pub log_format: Option<String>,

    /// A TOML file whose keys are these flags' names; flags win, and SIGHUP reads it again
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,

    /// Check and print the effective settings, and exit without touching a device
    #[arg(long)]
    pub check_config: bool,

    /// Print the effective settings as JSON rather than TOML
    #[arg(long, requires = "check_config")]
    pub json: bool,
}

const EXAMPLES: &str = "\
Examples:
  pmd -d 3b:00.0 --ip 192.0.2.1/24 --ipoib 198.51.100.1/24 --peer 192.0.2.2 --tun ib0
  pmd -d sim:socket=/tmp/wire --ip 192.0.2.1/24 --ipoib 198.51.100.1/24";

impl Args {
    /// Every setting's key, with the values given for it on the command line.
    pub(super) fn settings(&self) -> Vec<(&'static str, Vec<String>)> {
        let one = |value: &Option<String>| value.iter().cloned().collect();
        vec![
            ("device", one(&self.device)),
            ("ip", one(&self.ip)),
            ("ipoib", self.ipoib.clone()),
            ("peer", self.peer.clone()),
            ("allow", self.allow.clone()),
            ("introduce", one(&self.introduce.then(|| true.to_string()))),
            ("mode", one(&self.mode)),
            ("tun", one(&self.tun)),
            ("cores", one(&self.cores)),
            ("idle", one(&self.idle)),
            ("mtu", one(&self.mtu)),
            ("gateway", one(&self.gateway)),
            ("vlan", one(&self.vlan)),
            ("dscp", one(&self.dscp)),
            ("priority", one(&self.priority)),
            ("pfc", one(&self.pfc.then(|| true.to_string()))),
            ("route", self.route.clone()),
            ("memory", one(&self.memory)),
            ("control", one(&self.control)),
            ("state-dir", one(&self.state_dir)),
            ("metrics", one(&self.metrics)),
            ("cache-source", one(&self.cache_source)),
            ("log-level", one(&self.log_level)),
            ("log-format", one(&self.log_format)),
        ]
    }
}
