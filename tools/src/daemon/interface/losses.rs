//! Counts what the kernel drops on its side of the interface.

use std::{fs, mem};

use bnxt_diag::{DropReason, Hub, Probe};

pub(super) struct Losses {
    probe: Probe,
    /// The kernel's counts, as last read.
    at_queue: u64,
    at_sockets: u64,
}

impl Losses {
    pub(super) fn new(hub: &Hub) -> Self {
        Self {
            probe: hub.control_probe(),
            at_queue: 0,
            at_sockets: socket_drops(),
        }
    }

    /// What an interface dropped before it was opened is not ours.
    pub(super) fn start_from(&mut self, tx_dropped: u64) {
        self.at_queue = tx_dropped;
    }

    pub(super) fn count(&mut self, hub: &Hub, tx_dropped: u64) {
        let growth = |last: &mut u64, now: u64| now.saturating_sub(mem::replace(last, now));
        let at_queue = growth(&mut self.at_queue, tx_dropped);
        self.probe.dropped(DropReason::TunQueueFull, at_queue);
        hub.count_kernel_socket_drops(growth(&mut self.at_sockets, socket_drops()));
    }
}

/// Datagrams that have found a UDP socket full, in this network namespace.
fn socket_drops() -> u64 {
    // The second is absent without IPv6.
    let [v4, v6] = ["/proc/net/snmp", "/proc/net/snmp6"]
        .map(|path| fs::read_to_string(path).unwrap_or_default());
    let mut rows = v4.lines().filter_map(|line| line.strip_prefix("Udp: "));
    let [names, counts] = [(); 2].map(|()| rows.next().unwrap_or_default().split(' '));
    let v6 = v6
        .lines()
        .filter_map(|line| line.split_once(char::is_whitespace));
    (names.zip(counts).chain(v6))
        .filter(|(name, _)| ["RcvbufErrors", "Udp6RcvbufErrors"].contains(name))
        .filter_map(|(_, count)| count.trim().parse::<u64>().ok())
        .sum()
}
