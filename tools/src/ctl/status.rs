//! `status` and `neigh`.

use std::time::Duration;

use anyhow::Result;
use bnxt_diag::Status;
use serde_json::json;

use super::Common;
use crate::output::{or_dash, print, print_json, row, table};

/// No healthy firmware command takes this long.
const STUCK: Duration = Duration::from_secs(2);

pub(super) fn status(common: &Common) -> Result<()> {
    let status = common.connect()?.status()?;
    if common.json {
        return print_json(&status);
    }
    let speed = status
        .speed_mbps
        .map(|mbps| format!(", {} Gb/s", f64::from(mbps) / 1e3));
    let underlay = format!("{}, MTU {}, {}", status.ip, status.underlay_mtu, status.mac);
    let ipoib = status.mode.as_ref().map(|mode| {
        format!(
            "{}, mode {mode}, MTU {}",
            status.ipoib.join(" "),
            or_dash(status.mtu)
        )
    });
    let process = format!("pid {}, version {}", status.pid, status.driver_version);
    let mut rows = vec![
        row!["state", state(&status)],
        row!["device", device(&status)],
        row![
            "chip",
            format!("{}, firmware {}", status.chip, status.firmware)
        ],
        row!["underlay", underlay + &speed.unwrap_or_default()],
        row!["ipoib", or_dash(ipoib)],
        row![
            "process",
            format!("{process}, running for {}", uptime(&status))
        ],
    ];
    rows.extend(status.warnings.iter().map(|text| row!["warning", text]));
    print(table("", &rows))
}

/// The state, and whatever explains it.
pub(super) fn state(status: &Status) -> String {
    let mut text = status.state.name().to_owned();
    if let Some(reason) = &status.reason {
        text += &format!(": {reason}");
    }
    let busy = Duration::from_millis(status.control_busy_ms);
    if busy >= STUCK && status.state == bnxt_diag::State::Up {
        let seconds = busy.as_secs();
        text += &format!(", but the control thread has been stuck for {seconds} s (firmware?)");
    }
    text
}

pub(super) fn device(status: &Status) -> String {
    format!(
        "{}{}",
        status.device,
        if status.simulated {
            " (software NIC)"
        } else {
            ""
        }
    )
}

pub(super) fn uptime(status: &Status) -> String {
    humantime::format_duration(Duration::from_secs(status.uptime_s)).to_string()
}

pub(super) fn neighbours(common: &Common) -> Result<()> {
    let neighbours = common.connect()?.neighbours()?;
    if common.json {
        return print_json(&json!({ "neighbours": neighbours }));
    }
    let mut rows = vec![row![
        "LINK",
        "ADDRESS",
        "STATE",
        "VIA",
        "PEER",
        "MTU",
        "LINK ADDRESS"
    ]];
    rows.extend(neighbours.into_iter().map(|neighbour| {
        row![
            neighbour.layer.name(),
            neighbour.address,
            neighbour.state,
            or_dash(neighbour.transport),
            or_dash(neighbour.peer),
            or_dash(neighbour.mtu),
            or_dash(neighbour.link_address),
        ]
    }));
    print(table("<<<<<>", &rows))
}
