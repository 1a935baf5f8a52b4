//! The options of a `sim:` device string, and faults as text.

use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use bnxt_hsi::regs::Chip;

use crate::profile::MAX_MTU;
use crate::role::MAX_VFS;
use crate::wire::{self, Mac, Medium};
use crate::{Fault, PfDriver, Recovery, RecurringFault};

const NAMES: &str = "iface, socket, wire, chip, mac, mtu, pcap, loss, reorder, dup, corrupt, seed, \
    fault, every, function, vfs, vlan, trust, approve, recovery, timeout, atomics, queues, loopback";
const FAULTS: &str = "wire [OPTION,... [FRAMES]], link-down, link-up, link-flap MS, fail COMMAND, \
    late COMMAND MS, hang [COMMAND], resume, fatal, crash, firmware-reset, remove, \
    drop-doorbells N, pf-up, pf-down, pf-unload, vf-mac ADDR, vf-vlan N";
/// The least that carries a RoCE packet with the smallest path MTU.
const MIN_MTU: u16 = 352;
const MAX_VLAN: u16 = 4094;
/// In seconds, as Linux assumes where firmware does not say.
const LONGEST_COMMAND: u16 = 40;
const MAC_EXAMPLE: &str = "expected a unicast address like 02:00:00:00:00:01";
const DEFAULT_FAULT_PERIOD: Duration = Duration::from_secs(10);
/// In seconds: from one tick of the card's timers to a day.
const FAULT_PERIODS: RangeInclusive<f64> = 0.02..=86_400.0;

/// What kind of card to make, and what to plug it into.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The generation; P5 by default.
    pub chip: Chip,
    /// The address. By default a physical function has a random one, and a virtual one has none.
    pub mac: Option<Mac>,
    /// The wire's MTU. By default it is the interface's, or else the card's limit.
    pub mtu: Option<u16>,
    /// The wire. Its `mac` is ignored.
    pub wire: wire::Config,
    /// What goes wrong each time that RoCE has been running for `fault_period`.
    pub fault: Option<RecurringFault>,
    /// 10 s by default.
    pub fault_period: Duration,
    /// It is a virtual function, whose physical one is not modelled.
    pub is_virtual: bool,
    /// How many virtual functions a physical one has.
    pub vfs: u8,
    /// The VLAN that virtual functions have been put into.
    pub vlan: Option<u16>,
    /// Virtual functions may take any address, and see all traffic.
    pub trusts_vfs: bool,
    /// The physical function's driver agrees to the address that a virtual one proposes.
    pub approves_macs: bool,
    /// What revives dead firmware.
    pub recovery: Recovery,
    /// The seconds that firmware says a command may take; 0 if it does not say.
    pub longest_command: u16,
    /// The bridges on the way to the host pass PCIe atomics on.
    pub routes_atomics: bool,
    /// Firmware tells its class-of-service queues apart by type, and not by profile.
    pub has_typed_queues: bool,
    /// Frames to the card's own address come back only while the PHY is looped.
    pub needs_phy_loopback: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            chip: Chip::P5,
            mac: None,
            mtu: None,
            wire: wire::Config::default(),
            fault: None,
            fault_period: DEFAULT_FAULT_PERIOD,
            is_virtual: false,
            vfs: 0,
            vlan: None,
            trusts_vfs: false,
            approves_macs: true,
            recovery: Recovery::default(),
            longest_command: LONGEST_COMMAND,
            routes_atomics: true,
            has_typed_queues: false,
            needs_phy_loopback: false,
        }
    }
}

/// What is wrong with a device string.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("software NIC option `{option}`: {problem}")]
pub struct OptionsError {
    option: String,
    problem: String,
}

impl FromStr for Options {
    type Err = OptionsError;

    /// Reads `sim`, `sim:OPTION,...`, or the options alone.
    fn from_str(text: &str) -> Result<Self, OptionsError> {
        let list = if text == "sim" {
            ""
        } else {
            text.strip_prefix("sim:").unwrap_or(text)
        };
        let mut options = Self::default();
        for option in list.split(',').filter(|option| !option.is_empty()) {
            options.set(option).map_err(|problem| OptionsError {
                option: option.to_owned(),
                problem,
            })?;
        }
        let is_administered =
            options.vlan.is_some() || options.trusts_vfs || !options.approves_macs;
        let problem = match (options.is_virtual, options.vfs) {
            (true, 1..) => "a virtual function has none of its own, so give function=vf or vfs",
            (false, 0) if is_administered => "vlan, trust and approve need function=vf or vfs",
            _ => return Ok(options),
        };
        Err(OptionsError {
            option: list.to_owned(),
            problem: problem.to_owned(),
        })
    }
}

impl Options {
    fn set(&mut self, option: &str) -> Result<(), String> {
        let Some((name, value)) = option
            .split_once('=')
            .filter(|(_, value)| !value.is_empty())
        else {
            return Err(format!("expected NAME=VALUE, where NAME is one of {NAMES}"));
        };
        match name {
            "iface" => self.plug_into(Medium::Iface(value.to_owned()))?,
            "socket" => self.plug_into(Medium::Socket(value.into()))?,
            "wire" => self.plug_into(Medium::Switch(value.to_owned()))?,
            "chip" => self.chip = choice(value, &[("p5", Chip::P5), ("p7", Chip::P7)])?,
            "mac" => self.mac = Some(unicast_address(value).ok_or(MAC_EXAMPLE)?),
            "mtu" => self.mtu = Some(number(value, MIN_MTU..=MAX_MTU)?),
            "pcap" => self.wire.pcap = Some(value.into()),
            "loss" => self.wire.faults.loss = chance(value)?,
            "reorder" => self.wire.faults.reorder = chance(value)?,
            "dup" => self.wire.faults.dup = chance(value)?,
            "corrupt" => self.wire.faults.corrupt = chance(value)?,
            "seed" => self.wire.seed = value.parse().map_err(|_| "expected a whole number")?,
            "fault" => self.fault = Some(value.parse()?),
            "every" => {
                let seconds = value
                    .parse()
                    .ok()
                    .filter(|seconds| FAULT_PERIODS.contains(seconds));
                let (least, most) = FAULT_PERIODS.into_inner();
                let seconds = seconds.ok_or(format!("expected {least} to {most} seconds"))?;
                self.fault_period = Duration::from_secs_f64(seconds);
            }
            "function" => self.is_virtual = choice(value, &[("pf", false), ("vf", true)])?,
            "vfs" => self.vfs = number(value, 0..=MAX_VFS.into())? as u8,
            "vlan" => self.vlan = Some(number(value, 1..=MAX_VLAN)?),
            "trust" => self.trusts_vfs = choice(value, ON_OR_OFF)?,
            "approve" => self.approves_macs = choice(value, ON_OR_OFF)?,
            "recovery" => self.recovery = choice(value, RECOVERIES)?,
            "timeout" => self.longest_command = number(value, 0..=u16::MAX)?,
            "atomics" => self.routes_atomics = choice(value, ON_OR_OFF)?,
            "queues" => {
                self.has_typed_queues = choice(value, &[("plain", false), ("typed", true)])?
            }
            "loopback" => {
                self.needs_phy_loopback = choice(value, &[("mac", false), ("phy", true)])?
            }
            _ => return Err(format!("there is no such option; there are {NAMES}")),
        }
        Ok(())
    }

    fn plug_into(&mut self, medium: Medium) -> Result<(), &'static str> {
        if self.wire.medium != Medium::Unplugged {
            return Err("the card has one port, so give only one of iface, socket and wire");
        }
        self.wire.medium = medium;
        Ok(())
    }
}

const ON_OR_OFF: &[(&str, bool)] = &[("on", true), ("off", false)];
const RECOVERIES: &[(&str, Recovery)] = &[
    ("flr", Recovery::Flr),
    ("driver", Recovery::Driver),
    ("coprocessor", Recovery::Coprocessor),
    ("peer", Recovery::Peer),
];

fn choice<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let found = choices
        .iter()
        .find(|(name, _)| text.eq_ignore_ascii_case(name));
    found.map(|(_, value)| *value).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
        format!("expected {}", names.join(" or "))
    })
}

fn number(text: &str, range: RangeInclusive<u16>) -> Result<u16, String> {
    let number = text.parse().ok().filter(|number| range.contains(number));
    number.ok_or_else(|| format!("expected {} to {}", range.start(), range.end()))
}

fn chance(text: &str) -> Result<f64, &'static str> {
    let chance = text
        .parse()
        .ok()
        .filter(|chance| (0.0..=1.0).contains(chance));
    chance.ok_or("expected a fraction from 0 to 1, such as 0.01")
}

fn unicast_address(text: &str) -> Option<Mac> {
    let byte = |digits: &str| {
        let is_pair = digits.len() == 2 && digits.bytes().all(|digit| digit.is_ascii_hexdigit());
        u8::from_str_radix(digits, 16).ok().filter(|_| is_pair)
    };
    let bytes: Vec<u8> = text.split(':').map(byte).collect::<Option<_>>()?;
    Mac::try_from(bytes)
        .ok()
        .filter(|mac| mac[0] & 1 == 0 && *mac != Mac::default())
}

impl FromStr for Fault {
    type Err = String;

    /// Reads the faults that make sense to a card that is served to a guest.
    fn from_str(text: &str) -> Result<Self, String> {
        let words: Vec<_> = text.split_whitespace().collect();
        let duration = |text: &str| {
            let milliseconds = text
                .parse::<u32>()
                .map(|count| Duration::from_millis(count.into()));
            milliseconds.map_err(|_| format!("`{text}` is not a number of milliseconds"))
        };
        let wire_faults = |text: &str| {
            let options = text.parse::<Options>().map_err(|error| error.to_string());
            options.map(|options| options.wire.faults)
        };
        let within = |problem: String| format!("`{text}`: {problem}");
        Ok(match words[..] {
            ["wire"] => Self::Wire(wire::Faults::default()),
            ["wire", options] => Self::Wire(wire_faults(options)?),
            ["wire", options, frames] => {
                let count = frames
                    .parse()
                    .map_err(|_| format!("`{frames}` is not a count"))?;
                Self::WireFor(wire_faults(options)?, count)
            }
            ["link-down"] => Self::LinkDown,
            ["link-up"] => Self::LinkUp,
            ["link-flap", time] => Self::LinkFlap(duration(time)?),
            ["fail", command] => Self::FailCommand(command.into()),
            ["late", command, time] => Self::LateAnswer(command.into(), duration(time)?),
            ["hang", command] => Self::HangOn(command.into()),
            ["hang"] => Self::FirmwareHang,
            ["resume"] => Self::FirmwareResume,
            ["fatal"] => Self::FatalError,
            ["firmware-reset"] => Self::FirmwareReset,
            ["crash"] => Self::Crash,
            ["remove"] => Self::Removal,
            ["drop-doorbells", count] => {
                Self::DropDoorbells(number(count, 0..=u16::MAX).map_err(within)?.into())
            }
            ["pf-up"] => Self::Pf(PfDriver::Up),
            ["pf-down"] => Self::Pf(PfDriver::Down),
            ["pf-unload"] => Self::Pf(PfDriver::Unloaded),
            ["vf-mac", mac] => {
                Self::VfMac(unicast_address(mac).ok_or_else(|| within(MAC_EXAMPLE.to_owned()))?)
            }
            ["vf-vlan", id] => Self::VfVlan(number(id, 0..=MAX_VLAN).map_err(within)?),
            _ => return Err(format!("`{text}` is not a fault; there are {FAULTS}")),
        })
    }
}
