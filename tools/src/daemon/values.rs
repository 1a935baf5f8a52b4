//! Parsers for single values. Each error says what to write instead.

use std::fmt::Display;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;

use pmd::cache::Source;
use pmd::{Cidr, Mode};

use crate::logging::LogFormat;

/// The kernel's limit on an interface's name.
const MAX_INTERFACE_NAME: usize = 15;
/// Far above any machine's CPU count; it keeps a mistyped range from filling memory.
const MAX_CPU: usize = 65_535;
const ONLINE_CPUS: &str = "/sys/devices/system/cpu/online";

/// For types whose own error already says enough.
pub(super) fn plain<T: FromStr<Err: Display>>(text: &str) -> Result<T, String> {
    text.parse().map_err(|error: T::Err| error.to_string())
}

pub(crate) fn address(text: &str) -> Result<IpAddr, String> {
    text.parse().map_err(|_| match text.parse::<Cidr>() {
        Ok(cidr) => format!("`{text}` takes no prefix length; write {}", cidr.addr()),
        Err(_) => format!("`{text}` is not an IP address; write it like 192.0.2.2 or 2001:db8::2"),
    })
}

/// A range, where a bare address stands for that one host.
pub(super) fn range(text: &str) -> Result<Cidr, String> {
    match text.parse::<IpAddr>() {
        Ok(host) => plain(&ipnet::IpNet::from(host).to_string()),
        Err(_) => plain(text),
    }
}

pub(super) fn route(text: &str) -> Result<(Cidr, IpAddr), String> {
    let (destination, router) = text.split_once('=').ok_or_else(|| {
        format!("`{text}` names no router; write it like 203.0.113.0/24=198.51.100.254")
    })?;
    Ok((range(destination)?, address(router)?))
}

pub(super) fn number<T: TryFrom<u64>>(text: &str) -> Result<T, String> {
    let wide: u64 = text.parse().map_err(|_| {
        format!("`{text}` is not a whole number from 0 up; write digits only, like 26")
    })?;
    T::try_from(wide).map_err(|_| format!("{wide} is too large; see `pmd --help` for the range"))
}

fn choice<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let chosen = choices
        .iter()
        .find(|(name, _)| name.eq_ignore_ascii_case(text));
    chosen.map(|&(_, value)| value).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
        format!("`{text}` is unknown; write one of {}", names.join(", "))
    })
}

pub(super) fn switch(text: &str) -> Result<bool, String> {
    let on = ["true", "yes", "on", "1"].map(|name| (name, true));
    let off = ["false", "no", "off", "0"].map(|name| (name, false));
    choice(text, &[on, off].concat())
}

/// A word that only a switch takes, and which elsewhere is never meant as a name.
pub(super) fn yes_or_no(text: &str) -> Option<bool> {
    switch(text)
        .ok()
        .filter(|_| text.starts_with(char::is_alphabetic))
}

pub(super) fn path(text: &str) -> Result<PathBuf, String> {
    match yes_or_no(text) {
        Some(_) => Err(format!(
            "this takes a path, not `{text}`; for a file of that name write ./{text}"
        )),
        None => Ok(text.into()),
    }
}

pub(super) fn socket_path(text: &str) -> Result<PathBuf, String> {
    let path = path(text)?;
    bnxt_diag::control::check_path(&path).map_err(|error| error.to_string())?;
    Ok(path)
}

/// Also takes the names that Linux's IPoIB uses.
pub(super) fn mode(text: &str) -> Result<Mode, String> {
    let (cm, ud) = (Mode::Connected, Mode::Datagram);
    choice(
        text,
        &[("cm", cm), ("ud", ud), ("connected", cm), ("datagram", ud)],
    )
}

/// Whether an idle core sleeps.
pub(super) fn idle(text: &str) -> Result<bool, String> {
    choice(text, &[("poll", false), ("sleep", true)])
}

/// The sources of cache occupancy by name; `None` is no measuring.
pub(super) const CACHE_SOURCES: [(&str, Option<Source>); 4] = [
    ("auto", Some(Source::Auto)),
    ("msr", Some(Source::Msr)),
    ("resctrl", Some(Source::Resctrl)),
    ("off", None),
];

pub(super) fn cache_source(text: &str) -> Result<Option<Source>, String> {
    choice(text, &CACHE_SOURCES)
}

pub(super) fn log_format(text: &str) -> Result<LogFormat, String> {
    choice(
        text,
        &[("text", LogFormat::Text), ("json", LogFormat::Json)],
    )
}

pub(super) fn log_level(text: &str) -> Result<tracing::Level, String> {
    use tracing::Level;
    let levels = [
        Level::ERROR,
        Level::WARN,
        Level::INFO,
        Level::DEBUG,
        Level::TRACE,
    ];
    let names = ["error", "warn", "info", "debug", "trace"];
    choice(text, &names.into_iter().zip(levels).collect::<Vec<_>>())
}

/// As in `isolcpus`, `N` is the last CPU and `all` is `0-N`.
pub(crate) fn cpu_range(text: &str) -> Result<RangeInclusive<usize>, String> {
    let range = if text.eq_ignore_ascii_case("all") {
        "0-N"
    } else {
        text
    };
    let cpu = |text: &str| match text {
        "N" | "n" => {
            bnxt_perfmon::parse_cpu_list(&std::fs::read_to_string(ONLINE_CPUS).ok()?)?.pop()
        }
        number => number.parse().ok(),
    };
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    match (cpu(first), cpu(last)) {
        (Some(first), Some(last)) if first <= last && last <= MAX_CPU => Ok(first..=last),
        (Some(first), Some(last)) if first > last => Err(format!(
            "`{text}` runs backwards, from CPU {first} to CPU {last}; write it like 2,4-5"
        )),
        _ => Err(format!(
            "`{text}` is not a CPU or a range of CPUs; write it like 2,4-5 or 1-N"
        )),
    }
}

pub(super) fn interface_name(text: &str) -> Result<String, String> {
    let is_allowed = |letter: char| letter.is_ascii_graphic() && !"/:%".contains(letter);
    let is_reserved = [".", "..", "all", "default"].contains(&text) || yes_or_no(text).is_some();
    if text.len() <= MAX_INTERFACE_NAME && text.chars().all(is_allowed) && !is_reserved {
        return Ok(text.to_owned());
    }
    Err(format!(
        "`{text}` cannot name an interface; use up to {MAX_INTERFACE_NAME} letters and digits, \
         like ib0"
    ))
}

/// Bytes. Every unit is a power of 1024, as is usual for memory.
pub(crate) fn size(text: &str) -> Result<u64, String> {
    let wrong = || format!("`{text}` is not a size; write it like 64M, 2G or 2GiB");
    let lower = text.to_ascii_lowercase();
    let (amount, unit) = lower.split_at(lower.find(char::is_alphabetic).unwrap_or(lower.len()));
    let power = match unit {
        "" | "b" => 0,
        "k" | "kb" | "ki" | "kib" => 1,
        "m" | "mb" | "mi" | "mib" => 2,
        "g" | "gb" | "gi" | "gib" => 3,
        _ => return Err(wrong()),
    };
    let bytes = amount.trim().parse::<f64>().map_err(|_| wrong())? * 1024f64.powi(power);
    (0.0..u64::MAX as f64)
        .contains(&bytes)
        .then_some(bytes as u64)
        .ok_or_else(wrong)
}
