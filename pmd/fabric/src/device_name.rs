//! What `-d` and `Nic::builder` call a device.

use std::fmt;
use std::str::FromStr;

use bnxt_vfio::PciAddress;

use crate::{Error, Result};

const AUTOMATIC: &str = "auto";
const SIMULATED: &str = "sim";
/// Options whose values are not paths or names, and so have no letter case.
const CASELESS_OPTIONS: [&str; 2] = ["chip", "mac"];

/// A device, as named.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum DeviceName {
    /// The one supported function that is bound to vfio-pci.
    #[default]
    Automatic,
    /// A function bound to vfio-pci.
    Pci(PciAddress),
    /// A software NIC, with its options as `key=value`.
    Simulated(Vec<String>),
}

impl DeviceName {
    /// Whether it names a software NIC.
    pub fn is_simulated(&self) -> bool {
        matches!(self, Self::Simulated(_))
    }
}

impl FromStr for DeviceName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        let (kind, options) = text.split_once(':').unwrap_or((text, ""));
        if text.eq_ignore_ascii_case(AUTOMATIC) {
            Ok(Self::Automatic)
        } else if kind.trim().eq_ignore_ascii_case(SIMULATED) {
            let options = options
                .split(',')
                .filter(|option| !option.trim().is_empty());
            let name = Self::Simulated(options.map(tidy_option).collect());
            name.software_nic_options()?;
            Ok(name)
        } else {
            text.parse().map(Self::Pci).map_err(|_| {
                wrong_device(format!(
                    "`{text}` names no device; give a PCI address like 0000:3b:00.0 (see \
                     `pmd-ctl devices`), or `sim` for a software NIC"
                ))
            })
        }
    }
}

impl DeviceName {
    #[cfg(feature = "sim")]
    pub(crate) fn software_nic_options(&self) -> Result<bnxt_sim::Options> {
        self.to_string()
            .parse()
            .map_err(|error| wrong_device(format!("{error}")))
    }

    #[cfg(not(feature = "sim"))]
    pub(crate) fn software_nic_options(&self) -> Result<std::convert::Infallible> {
        Err(wrong_device(
            "this build has no software NIC; turn on the feature `sim`".into(),
        ))
    }
}

fn wrong_device(message: String) -> Error {
    Error::in_setting("device", message)
}

fn tidy_option(option: &str) -> String {
    let Some((key, value)) = option.split_once('=') else {
        return option.trim().to_owned();
    };
    let key = key.trim().to_ascii_lowercase();
    match CASELESS_OPTIONS.contains(&key.as_str()) {
        true => format!("{key}={}", value.trim().to_ascii_lowercase()),
        false => format!("{key}={}", value.trim()),
    }
}

impl fmt::Display for DeviceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Automatic => f.write_str(AUTOMATIC),
            Self::Pci(address) => address.fmt(f),
            Self::Simulated(options) if options.is_empty() => f.write_str(SIMULATED),
            Self::Simulated(options) => write!(f, "{SIMULATED}:{}", options.join(",")),
        }
    }
}
