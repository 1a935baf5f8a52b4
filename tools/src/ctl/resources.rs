//! `res`.

use anyhow::Result;
use bnxt_diag::{ListenerResource, PeerResource, QpResource, RegionResource, Traffic};

use super::Common;
use crate::output::{indent, or_dash, print, print_json, row, table};

pub(super) fn run(common: &Common) -> Result<()> {
    let resources = common.connect()?.resources()?;
    if common.json {
        return print_json(&resources);
    }
    let sections = [
        qps(&resources.qps),
        peers(&resources.peers),
        listeners(&resources.listeners),
        regions(&resources.regions),
    ];
    print(sections.join("\n"))
}

fn section(
    title: &str,
    alignments: &str,
    headings: Vec<String>,
    rows: impl Iterator<Item = Vec<String>>,
) -> String {
    let rows: Vec<_> = std::iter::once(headings).chain(rows).collect();
    match rows.len() - 1 {
        0 => format!("{title}: none"),
        count => format!("{title}: {count}\n{}", indent(2, &table(alignments, &rows))),
    }
}

fn traffic_headings() -> Vec<String> {
    row!["TX MSGS", "TX BYTES", "RX MSGS", "RX BYTES"]
}

fn traffic_cells(traffic: Traffic) -> Vec<String> {
    row![
        traffic.tx_messages,
        traffic.tx_bytes,
        traffic.rx_messages,
        traffic.rx_bytes
    ]
}

fn qps(qps: &[QpResource]) -> String {
    let headings = row!["QPN", "TYPE", "STATE", "CORE", "PEER", "ITS QPN"];
    let cells = |qp: &QpResource| {
        let own = row![
            qp.qpn,
            qp.kind,
            qp.state,
            or_dash(qp.core),
            or_dash(qp.peer),
            or_dash(qp.dest_qpn)
        ];
        [own, traffic_cells(qp.traffic)].concat()
    };
    let headings = [headings, traffic_headings()].concat();
    section("QPs", "><<><>>>>>", headings, qps.iter().map(cells))
}

fn peers(peers: &[PeerResource]) -> String {
    let headings = [
        row!["ADDRESS", "QPS"],
        traffic_headings(),
        row!["RETX", "SHARED RETX"],
    ];
    let cells = |peer: &PeerResource| {
        let resent = row![peer.retransmissions, peer.shared_retransmissions];
        [
            row![peer.address, peer.qps],
            traffic_cells(peer.traffic),
            resent,
        ]
        .concat()
    };
    section(
        "peers",
        "<>>>>>>>",
        headings.concat(),
        peers.iter().map(cells),
    )
}

fn listeners(listeners: &[ListenerResource]) -> String {
    let cells = |listener: &ListenerResource| row![listener.port, or_dash(listener.core)];
    section(
        "listeners",
        ">>",
        row!["PORT", "CORE"],
        listeners.iter().map(cells),
    )
}

fn regions(regions: &[RegionResource]) -> String {
    let cells = |region: &RegionResource| {
        let rights = [
            ("read", region.remote_read),
            ("write", region.remote_write),
            ("atomic", region.remote_atomic),
        ];
        let granted: Vec<_> = rights
            .iter()
            .filter(|right| right.1)
            .map(|right| right.0)
            .collect();
        row![
            region.size,
            or_dash((!granted.is_empty()).then(|| granted.join(",")))
        ]
    };
    section(
        "regions",
        "><",
        row!["BYTES", "REMOTE ACCESS"],
        regions.iter().map(cells),
    )
}
