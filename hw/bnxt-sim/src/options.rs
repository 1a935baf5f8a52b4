//! The options of a `sim:` device string, and faults as text.

use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use bnxt_hsi::regs::Chip;

use crate::profile::MAX_MTU;
use crate::wire::{self, Mac, Medium};
use crate::{Fault, RecurringFault};

const NAMES: &str = "iface, socket, wire, chip, mac, mtu, pcap, loss, reorder, dup, corrupt, seed, \
    fault, every";
const FAULTS: &str = "wire [OPTION,... [FRAMES]], link-down, link-up, link-flap MS, fail COMMAND, \
    late COMMAND MS, hang [COMMAND], resume, fatal, firmware-reset, remove";
/// The least that carries a RoCE packet with the smallest path MTU.
const MIN_MTU: u16 = 352;
const DEFAULT_FAULT_PERIOD: Duration = Duration::from_secs(10);
/// In seconds: from one tick of the card's timers to a day.
const FAULT_PERIODS: RangeInclusive<f64> = 0.02..=86_400.0;

/// What kind of card to make, and what to plug it into.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The generation; P5 by default.
    pub chip: Chip,
    /// The address; a random, locally administered one by default.
    pub mac: Option<Mac>,
    /// The wire's MTU. By default it is the interface's, or else the card's limit.
    pub mtu: Option<u16>,
    /// The wire. Its `mac` is ignored.
    pub wire: wire::Config,
    /// What goes wrong each time that RoCE has been running for `fault_period`.
    pub fault: Option<RecurringFault>,
    /// 10 s by default.
    pub fault_period: Duration,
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
        Ok(options)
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
            "chip" if value.eq_ignore_ascii_case("p5") => self.chip = Chip::P5,
            "chip" if value.eq_ignore_ascii_case("p7") => self.chip = Chip::P7,
            "chip" => return Err("expected p5 or p7".to_owned()),
            "mac" => {
                let mac = unicast_address(value);
                self.mac = Some(mac.ok_or("expected a unicast address like 02:00:00:00:00:01")?);
            }
            "mtu" => {
                let mtu = value
                    .parse()
                    .ok()
                    .filter(|mtu| (MIN_MTU..=MAX_MTU).contains(mtu));
                self.mtu = Some(mtu.ok_or(format!("expected {MIN_MTU} to {MAX_MTU}"))?);
            }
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
            ["remove"] => Self::Removal,
            _ => return Err(format!("`{text}` is not a fault; there are {FAULTS}")),
        })
    }
}
