//! PCI addresses as people type them.

use std::fmt;
use std::str::FromStr;

use crate::Problem;

const MAX_DEVICE: u32 = 0x1f;
const MAX_FUNCTION: u32 = 7;

/// Where a function is: `0000:3b:00.0`. The domain may be left out, and case does not matter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PciAddress {
    domain: u32,
    bus: u8,
    device: u8,
    function: u8,
}

impl PciAddress {
    fn parse(text: &str) -> Option<Self> {
        let (slot, function) = text.trim().rsplit_once('.')?;
        let (bus, device) = slot.rsplit_once(':')?;
        let (domain, bus) = bus.split_once(':').unwrap_or(("0", bus));
        Some(Self {
            domain: hex(domain, u32::MAX)?,
            bus: hex(bus, u8::MAX.into())? as u8,
            device: hex(device, MAX_DEVICE)? as u8,
            function: hex(function, MAX_FUNCTION)? as u8,
        })
    }
}

fn hex(digits: &str, max: u32) -> Option<u32> {
    // `from_str_radix` would accept a sign.
    let value = u32::from_str_radix(digits, 16).ok()?;
    (value <= max && !digits.starts_with('+')).then_some(value)
}

impl FromStr for PciAddress {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        Self::parse(text).ok_or_else(|| {
            Problem::new(
                format!("{text:?} is not a PCI address such as 0000:3b:00.0 or 3b:00.0"),
                "List the cards",
            )
            .by("pmd-ctl devices")
        })
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{:04x}:{:02x}:{:02x}.{}",
            self.domain, self.bus, self.device, self.function
        )
    }
}
