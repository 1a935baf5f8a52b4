//! The settings of an unchanged RDMA program. `pmd-run` puts its flags in the environment, and the
//! C library reads them back; both check them here.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use bnxt_vfio::host::Host;
use ipnet::IpNet;
use tracing::Level;

use crate::{ControlSocket, DeviceName, Error, Result, Settings};

/// Stands between the devices in `PMD_DEVICE`, and between their addresses in `PMD_IP`.
pub const LIST_SEPARATOR: &str = ";";

/// The variable of the setting that has this flag: `PMD_STATE_DIR` for `state-dir`.
pub fn variable(flag: &str) -> String {
    format!("PMD_{}", flag.to_ascii_uppercase().replace('-', "_"))
}

/// Reads an address with its prefix length, or says what to write instead.
pub fn parse_cidr(text: &str) -> Result<IpNet, String> {
    let (address, prefix_len) = text.split_once('/').unwrap_or((text, ""));
    let address: IpAddr = address.trim().parse().map_err(|_| {
        format!(
            "`{text}` is not an IP address with a prefix length; \
             write it like 192.0.2.1/24 or 2001:db8::1/64"
        )
    })?;
    let prefix_len = prefix_len.trim().parse().map_err(|_| {
        let usual = if address.is_ipv4() { 24 } else { 64 };
        format!("`{text}` needs a prefix length; write it like {address}/{usual}")
    })?;
    cidr(address, prefix_len)
}

/// An address with a prefix length, or why that length is too long for it.
pub fn cidr(address: IpAddr, prefix_len: u8) -> Result<IpNet, String> {
    IpNet::new(address, prefix_len).map_err(|_| {
        let longest = IpNet::from(address).prefix_len();
        format!("the prefix of {address}/{prefix_len} is too long; use 0 to {longest}")
    })
}

/// What may serve as one of the program's devices.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Candidate {
    /// Never `auto`.
    pub device: DeviceName,
    /// None only for a software NIC, which then takes a free address.
    pub ip: Option<IpNet>,
}

/// The checked settings. An error's `setting` is the flag's name, without its dashes.
#[derive(Clone, Debug)]
pub struct Environment {
    /// For each of the program's devices, what may serve as it: the first that is free.
    pub devices: Vec<Vec<Candidate>>,
    /// If one was chosen.
    pub log_level: Option<Level>,
    /// All that the devices have in common.
    common: Settings,
}

impl Environment {
    /// Reads each setting through `text_of`, which is given the flag's name.
    pub fn read(text_of: impl Fn(&str) -> Option<String>, host: &Host) -> Result<Self> {
        let texts = Texts(&text_of);
        let number = "a whole number in the range that `pmd-run --help` gives";
        let path = |flag| texts.get(flag).map(PathBuf::from);
        let environment = Self {
            devices: candidates(&texts, host)?,
            log_level: texts.parse("log-level", "one of error, warn, info, debug and trace")?,
            common: Settings {
                mtu: texts.parse("mtu", number)?,
                gateway: texts.parse("gateway", "an IP address like 192.0.2.254")?,
                vlan: texts.parse("vlan", number)?,
                dscp: texts.parse("dscp", number)?,
                priority: texts.parse("priority", number)?,
                pfc: texts
                    .parse("pfc", "true or false")?
                    .is_some_and(|Switch(on)| on),
                control_socket: Some(
                    path("control").map_or(ControlSocket::NamedAfterDevice, ControlSocket::At),
                ),
                state_dir: path("state-dir"),
                ..Settings::new(DeviceName::Automatic, IpNet::default())
            },
        };
        // Stands in for the free address that a software NIC will take.
        let any_address = parse_cidr("192.0.2.1/24").expect("it is well formed");
        for Candidate { device, ip } in environment.devices.iter().flatten() {
            if ip.is_none() && environment.common.gateway.is_some() {
                return Err(Error::in_setting(
                    "gateway",
                    "a gateway needs an address; give --ip",
                ));
            }
            environment
                .settings(0, device.clone(), ip.unwrap_or(any_address))
                .check()?;
        }
        Ok(environment)
    }

    /// The settings of the program's device number `index`. After the first, each has a control
    /// socket and a state directory with that number added.
    pub fn settings(&self, index: usize, device: DeviceName, ip: IpNet) -> Settings {
        let own = |path: &Path| match index {
            0 => path.to_owned(),
            _ => path.with_added_extension(index.to_string()),
        };
        let mut settings = Settings {
            device,
            ip,
            ..self.common.clone()
        };
        if let Some(ControlSocket::At(path)) = &mut settings.control_socket {
            *path = own(path);
        }
        settings.state_dir = settings.state_dir.as_deref().map(own);
        settings
    }
}

struct Texts<'a>(&'a dyn Fn(&str) -> Option<String>);

impl Texts<'_> {
    /// An empty variable counts as unset, as is usual.
    fn get(&self, flag: &str) -> Option<String> {
        self.0(flag).filter(|text| !text.trim().is_empty())
    }

    fn parse<T: FromStr>(&self, flag: &'static str, wanted: &str) -> Result<Option<T>> {
        let wrong = |text| Error::in_setting(flag, format_args!("`{text}` is not {wanted}"));
        let parse = |text: String| text.trim().parse().map_err(|_| wrong(text));
        self.get(flag).map(parse).transpose()
    }

    fn list(&self, flag: &str) -> Vec<String> {
        let text = self.get(flag).unwrap_or_default();
        let items = text.split_terminator(LIST_SEPARATOR);
        items.map(|item| item.trim().to_owned()).collect()
    }
}

struct Switch(bool);

impl FromStr for Switch {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        match text.to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" | "1" => Ok(Self(true)),
            "false" | "no" | "off" | "0" => Ok(Self(false)),
            _ => Err(()),
        }
    }
}

fn candidates(texts: &Texts, host: &Host) -> Result<Vec<Vec<Candidate>>> {
    let parse_ip = |text: &String| (!text.is_empty()).then(|| parse_cidr(text)).transpose();
    let ips: Result<Vec<_>, _> = texts.list("ip").iter().map(parse_ip).collect();
    let mut ips = ips.map_err(|problem| Error::in_setting("ip", problem))?;
    let names = texts.list("device");
    let mut names = (names.iter().map(|name| name.parse())).collect::<Result<Vec<DeviceName>>>()?;
    let is_automatic = matches!(names[..], [] | [DeviceName::Automatic]);
    if is_automatic {
        names = bound_functions(host)?;
        // Those left without an address are not for this program.
        names.truncate(ips.len().max(1));
        ips.truncate(names.len());
    }
    if ips.len() > names.len() {
        let (ips, names) = (ips.len(), names.len());
        let problem = format!("there are {ips} addresses for {names} device(s); give each one");
        return Err(Error::in_setting("ip", problem));
    }
    ips.resize(names.len(), None);
    let candidate = |(device, ip)| match (&device, ip) {
        (DeviceName::Automatic, _) => Err(Error::in_setting(
            "device",
            "`auto` cannot be one of several devices; give its PCI address",
        )),
        (DeviceName::Pci(address), None) => Err(Error::in_setting(
            "ip",
            format_args!("{address} needs its address on the Ethernet, such as 192.0.2.1/24"),
        )),
        _ => Ok(Candidate { device, ip }),
    };
    let all = names.into_iter().zip(ips).map(candidate);
    let all = all.collect::<Result<Vec<_>>>()?;
    Ok(match is_automatic {
        true => vec![all],
        false => all.into_iter().map(|only| vec![only]).collect(),
    })
}

/// The supported functions that vfio-pci has, in the order of their addresses. There is at least one.
fn bound_functions(host: &Host) -> Result<Vec<DeviceName>> {
    let mut bound = host.network_functions();
    bound.retain(|function| function.chip().is_some() && function.is_bound());
    bound.sort_by_key(|function| function.address);
    if bound.is_empty() {
        let problem = "no supported card is bound to vfio-pci. Find one with `pmd-ctl devices` and \
                       bind it, or use a software NIC with `-d sim` (PMD_DEVICE=sim)";
        return Err(Error::host(problem));
    }
    Ok(bound
        .iter()
        .map(|function| DeviceName::Pci(function.address))
        .collect())
}
