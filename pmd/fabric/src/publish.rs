//! Copies the device's state to where `pmd-ctl` reads it.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use bnxt_diag::{DropReason, Layer, Neighbour, State};
use bnxt_driver::Link;
use bnxt_underlay::{Mac, NeighbourState};

use crate::paths::mac_text;
use crate::{Services, Warnings};

const TABLE_INTERVAL: Duration = Duration::from_millis(250);
/// Reading the card's counters takes firmware commands.
const COUNTER_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct Publisher {
    published: Option<(Link, bool)>,
    next_tables: Instant,
    next_counters: Instant,
    duplicates: Warnings,
    /// The card's count of RoCE packets that it dropped on arrival, as last read.
    discards: u64,
}

impl Publisher {
    pub(crate) fn new(services: &Services) -> Self {
        let info = services.device.info();
        let (mac, chip) = (mac_text(info.mac), format!("{:?}", info.chip));
        tracing::info!(
            "opened {}: {chip}, firmware {}, {mac}, MTU {}",
            info.name,
            info.firmware,
            info.mtu
        );
        services.hub.update_status(|status| {
            status.state = State::Starting;
            status.reason = None;
            status.chip = chip;
            status.firmware = info.firmware.to_string();
            status.mac = mac;
            status.underlay_mtu = info.mtu.into();
        });
        let now = services.now;
        Self {
            published: None,
            next_tables: now,
            next_counters: now + COUNTER_INTERVAL,
            duplicates: Warnings::new(&services.hub),
            discards: 0,
        }
    }

    pub(crate) fn step(&mut self, services: &mut Services) {
        let (link, cores_started) = (services.device.link(), services.all_cores_started());
        if self.published.replace((link, cores_started)) != Some((link, cores_started)) {
            publish_state(services, link, cores_started);
        }
        if services.now >= self.next_tables {
            self.next_tables = services.now + TABLE_INTERVAL;
            let neighbours = services.paths.neighbours().map(describe).collect();
            services.hub.set_neighbours(Layer::Underlay, neighbours);
            let duplicates = services.paths.underlay.duplicates();
            self.duplicates
                .replace(duplicates.map(name_duplicate).collect());
        }
        if services.now >= self.next_counters {
            self.next_counters = services.now + COUNTER_INTERVAL;
            publish_counters(services, &mut self.discards);
        }
    }
}

fn publish_state(services: &Services, link: Link, cores_started: bool) {
    let (state, reason) = match (cores_started, link.up) {
        (false, _) => (State::Starting, Some("not every core is polling yet")),
        (true, false) => (
            State::LinkDown,
            Some("no carrier; check the cable and the switch port"),
        ),
        (true, true) => (State::Up, None),
    };
    services.hub.update_status(|status| {
        status.state = state;
        status.reason = reason.map(Into::into);
        status.speed_mbps = link.up.then_some(link.speed);
    });
}

fn publish_counters(services: &mut Services, discards: &mut u64) {
    let underlay = services.paths.underlay.counters();
    let ours = [
        ("underlay_received", underlay.received),
        ("underlay_malformed", underlay.malformed),
        ("underlay_ignored", underlay.ignored),
        ("underlay_unanswered", underlay.unanswered),
        ("cm_received", services.cm.counters().received),
        ("cm_sent", services.cm.counters().sent),
        ("cm_repeated", services.cm.counters().repeated),
        ("cm_unexpected", services.cm.counters().unexpected),
        ("cm_rejects_sent", services.cm.counters().rejects_sent),
    ];
    match services.device.counters() {
        Ok(counters) => {
            let found = counters
                .iter()
                .find(|(name, _)| *name == "roce_rx_discards");
            if let Some(&(_, total)) = found {
                let new = total.saturating_sub(std::mem::replace(discards, total));
                services.probe.dropped(DropReason::ReceiveDiscarded, new);
            }
            let all = counters.into_iter().chain(ours);
            services.hub.set_device_counters(all);
        }
        Err(error) => tracing::debug!("{error}"),
    }
}

fn name_duplicate((address, owners): (IpAddr, Vec<Mac>)) -> String {
    let owners: Vec<_> = owners.into_iter().map(mac_text).collect();
    format!(
        "duplicate underlay address {address}: the hosts at {} use it; give each its own",
        owners.join(" and ")
    )
}

fn describe(neighbour: bnxt_underlay::Neighbour) -> Neighbour {
    let (state, mac) = match neighbour.state {
        NeighbourState::Resolving => ("incomplete", None),
        NeighbourState::Reachable(mac) => ("reachable", Some(mac)),
        NeighbourState::Unreachable => ("unreachable", None),
    };
    Neighbour {
        layer: Layer::Underlay,
        address: neighbour.peer,
        link_address: mac.map(mac_text),
        state: state.into(),
        peer: None,
        transport: None,
        mtu: None,
    }
}
