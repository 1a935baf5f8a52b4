//! Datagrams that Mellanox cards and Linux sent.

use std::net::IpAddr;
use std::time::Instant;

use bnxt_ibcm::mad::{self, MAD_LEN, Mad, Message, subject};
use bnxt_ibcm::{
    CloseReason, Config, Endpoint, EventKind, GSI_QKEY, Manager, Mtu, Owner, RejectReason, rdma_cm,
};

const ROCE: &str = "mlx-cm-send.pcap";
const NATIVE: &str = "ib-erf-arp-cm.pcap";
const PORT: u16 = 12345;
/// The Q_Key, then the source QPN.
const DETH_LEN: usize = 8;

fn mads(capture: &str) -> Option<Vec<Vec<u8>>> {
    let payload = |frame: &Vec<u8>| {
        let deth = frame
            .windows(4)
            .position(|word| word == GSI_QKEY.to_be_bytes())?;
        Some(frame.get(deth + DETH_LEN..)?.get(..MAD_LEN)?.to_vec())
    };
    Some(
        bnxt_vectors::frames(capture)?
            .iter()
            .filter_map(payload)
            .collect(),
    )
}

/// The captured REQ, its sender, and a manager with the address that it was sent to.
fn server(bytes: &[u8]) -> (mad::Req, IpAddr, Manager) {
    let Message::Req(req) = Mad::parse(bytes).unwrap().message else {
        panic!("not a REQ")
    };
    let config = Config::new(mad::address(req.primary.remote_gid), 7, Mtu::B1024, 1);
    let client = mad::address(req.primary.local_gid);
    (req, client, Manager::new(config))
}

#[test]
fn captured_mads_encode_again_to_the_same_bytes() {
    for (capture, count) in [(ROCE, 5), (NATIVE, 5)] {
        let Some(mads) = mads(capture) else { return };
        assert_eq!(mads.len(), count, "{capture}");
        for bytes in mads {
            assert_eq!(Mad::parse(&bytes).unwrap().encode(), *bytes, "{capture}");
        }
    }
}

#[test]
fn captured_fields_read_as_wireshark_shows_them() {
    let Some(mads) = mads(ROCE) else { return };
    let (req, client, _) = server(&mads[0]);
    assert_eq!(
        (req.local_id, req.qpn, req.starting_psn),
        (0x72ef_7529, 0x13a, 0xb2_ef85)
    );
    assert_eq!(
        (req.mtu, req.max_retries, req.remote_response_timeout),
        (3, 15, 0x16)
    );
    assert_eq!((req.primary.hop_limit, req.primary.ack_timeout), (64, 0x13));
    assert_eq!(req.service_id, rdma_cm::service_id(PORT));
    let (header, data) = rdma_cm::Header::parse(&req.private_data).unwrap();
    assert_eq!((header.source.ip(), header.source.port()), (client, 0xc42b));
    assert_eq!(header.destination, mad::address(req.primary.remote_gid));
    assert_eq!(header.encode(data), req.private_data);

    let Message::Rep(rep) = Mad::parse(&mads[1]).unwrap().message else {
        panic!("not a REP")
    };
    assert_eq!(
        (rep.remote_id, rep.qpn, rep.starting_psn),
        (req.local_id, 0x16a, 0x42_4b71)
    );
    assert_eq!(
        (rep.target_ack_delay, rep.guid),
        (0x10, 0x08c0_eb03_00da_e2ca)
    );
}

#[test]
fn the_captured_req_is_rejected_for_its_service_id() {
    let Some(mads) = mads(ROCE) else { return };
    let (req, client, mut manager) = server(&mads[0]);
    manager
        .listen(Owner::of::<()>(), rdma_cm::service_id(PORT + 1), u64::MAX)
        .unwrap();
    manager.receive(client, &mads[0], Instant::now());

    let (to, answer) = manager.poll_transmit().unwrap();
    let answer = Mad::parse(&answer).unwrap();
    assert_eq!(
        (to, answer.transaction),
        (client, Mad::parse(&mads[0]).unwrap().transaction)
    );
    let Message::Rej(rej) = answer.message else {
        panic!("not a REJ")
    };
    assert_eq!(RejectReason(rej.reason), RejectReason::INVALID_SERVICE_ID);
    assert_eq!((rej.remote_id, rej.subject), (req.local_id, subject::REQ));
    assert_eq!(
        (manager.poll_event(), manager.connection_count()),
        (None, 0)
    );
}

#[test]
fn a_listener_accepts_the_captured_req_and_obeys_the_dreq() {
    let Some(mads) = mads(ROCE) else { return };
    let now = Instant::now();
    let (req, client, mut manager) = server(&mads[0]);
    manager
        .listen(Owner::of::<()>(), rdma_cm::service_id(PORT), u64::MAX)
        .unwrap();
    manager.receive(client, &mads[0], now);
    let EventKind::Request { id, qp, .. } = manager.poll_event().unwrap().kind else {
        panic!("no request")
    };
    assert_eq!(
        (qp.dest_qpn, qp.send_psn, qp.mtu),
        (req.qpn, req.starting_psn, Mtu::B1024)
    );

    manager.accept(id, &Endpoint::new(0x16a), &[], now).unwrap();
    let Message::Rep(rep) = Mad::parse(&manager.poll_transmit().unwrap().1)
        .unwrap()
        .message
    else {
        panic!("not a REP")
    };
    let dreq = mad::Dreq {
        local_id: req.local_id,
        remote_id: rep.local_id,
        remote_qpn: rep.qpn,
        ..Default::default()
    };
    manager.receive(client, &Mad::new(1, Message::Dreq(dreq)).encode(), now);
    let closed = manager.poll_event().unwrap().kind;
    assert!(matches!(
        closed,
        EventKind::Closed {
            reason: CloseReason::Disconnected { .. },
            ..
        }
    ));
}
