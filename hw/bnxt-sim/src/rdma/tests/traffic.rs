//! Data between two engines.

use std::time::Duration;

use bnxt_hsi::cqe::kind::{RECEIVE_RC, RECEIVE_UD, REQUEST, TERMINAL};
use bnxt_hsi::cqe::{self, receive_flags, receive_status, request_status};
use bnxt_hsi::rcfw::*;
use bnxt_hsi::wqe::{self, Sge, flags, kind};
use bnxt_roce::{Envelope, Flow, Packet};
use zerocopy::{IntoBytes, transmute};

use super::node::{CHIPS, Node, pair, run_for, settle, single};
use super::queue_pair::{QKEY, QueuePair, Receives, request, sge};
use crate::wire::Faults;

const ALL_RIGHTS: u8 = 0x1f;

fn pattern(seed: u32, length: u32) -> Vec<u8> {
    (0..length)
        .map(|index| (seed + index + index / 251) as u8)
        .collect()
}

fn send_datagram(node: &mut Node, qp: &mut QueuePair, ah: u32, dest_qpn: u32, payload: &[u8]) {
    let header = wqe::Send {
        flags: flags::SIGNAL | flags::INLINE,
        wqe_size: 2 + payload.len().div_ceil(16) as u8,
        length: (payload.len() as u32).into(),
        qkey: QKEY.into(),
        dest_qpn: dest_qpn.into(),
        ah_id: ah.into(),
        ..Default::default()
    };
    qp.post(node, header, payload, None);
}

#[test]
fn a_datagram_arrives_behind_its_ip_header() {
    for (chip, is_ipv6) in CHIPS.into_iter().zip([false, true]) {
        let [mut a, mut b] = pair(chip);
        if is_ipv6 {
            a.use_gid("2001:db8::1".parse().unwrap(), Some(7));
            b.use_gid("2001:db8::2".parse().unwrap(), Some(7));
        }
        let (mut from, mut to) = (QueuePair::datagram(&mut a), QueuePair::datagram(&mut b));
        let (ah, buffer) = (a.run(a.ah_command(b.gid, b.host.mac)), b.page());
        to.rq
            .post(&mut b, 0xfff_abcd, &[sge(buffer, 30), sge(buffer + 30, 15)]);
        send_datagram(&mut a, &mut from, ah, to.number, b"hello");
        settle(&mut [&mut a, &mut b]);
        assert_eq!(a.outcomes(), [(REQUEST, 0)]);
        let entry: cqe::ReceiveUd = transmute!(b.completions()[0]);
        assert_eq!(
            (
                entry.length.get(),
                entry.tag(),
                entry.source_qpn(),
                entry.source_mac
            ),
            (45, 0xf_abcd, from.number, a.host.mac)
        );
        let expected = if is_ipv6 {
            (receive_flags::IPV6 | receive_flags::VLAN, 7)
        } else {
            (receive_flags::IPV4, 0)
        };
        assert_eq!((entry.flags.get(), entry.metadata.get()), expected);
        assert_eq!(
            b.read(buffer + 36, 9),
            [&b.gid.octets()[12..], b"hello"].concat()
        );
    }
}

#[test]
fn a_card_reaches_its_own_address_without_a_wire() {
    let mut node = single(CHIPS[0]);
    let mut qp = QueuePair::new(&mut node, qp_kind::RC, None);
    let (gid, mac, buffer) = (node.gid, node.host.mac, node.page());
    qp.connect(&mut node, gid, mac, qp.number);
    qp.rq.post(&mut node, 0, &[sge(buffer, 5000)]);
    qp.send(&mut node, &[sge(buffer + 5000, 5000)]);
    settle(&mut [&mut node]);
    assert_eq!(node.outcomes(), [(RECEIVE_RC, 0), (REQUEST, 0)]);
}

#[test]
fn a_stream_survives_a_bad_wire_and_every_wrap() {
    for chip in CHIPS {
        let [mut a, mut b] = pair(chip);
        let [mut from, mut to] = QueuePair::connected(&mut a, &mut b, None);
        for node in [&mut a, &mut b] {
            node.port.tx.set_faults(Faults {
                loss: 0.04,
                reorder: 0.04,
                dup: 0.04,
                corrupt: 0.02,
            });
        }
        let (source, sink, mut sent) = (a.page(), b.page(), 0);
        for round in 0..50 {
            let lengths = [0, 1, 1024, 3000 + round, 7 * round, 8000];
            for (offset, length) in (0..).step_by(8192).zip(lengths) {
                a.write(source + offset, &pattern(round, length));
                to.rq.post(
                    &mut b,
                    length,
                    &[sge(sink + offset, 100), sge(sink + offset + 100, 8000)],
                );
                from.send(
                    &mut a,
                    &[
                        sge(source + offset, length / 3),
                        sge(source + offset + u64::from(length / 3), length - length / 3),
                    ],
                );
                sent += 1;
            }
            run_for(&mut [&mut a, &mut b], Duration::from_secs(2));
            let received = b.completions();
            assert_eq!(received.len(), lengths.len());
            for ((entry, length), offset) in
                received.into_iter().zip(lengths).zip((0..).step_by(8192))
            {
                let entry: cqe::ReceiveRc = transmute!(entry);
                assert_eq!(
                    (entry.status, entry.length.get(), entry.tag.get()),
                    (0, length, length)
                );
                assert_eq!(
                    b.read(sink + offset, length as usize),
                    pattern(round, length)
                );
            }
            let last: cqe::Request = transmute!(a.completions().pop().unwrap());
            assert_eq!(
                (last.status, u32::from(last.sq_consumer.get())),
                (0, sent % from.size)
            );
        }
        let (sender, receiver) = (
            a.query(QueryRoceStats::default()),
            b.query(QueryRoceStats::default()),
        );
        assert!(sender.to_retransmits > 0 && sender.seq_err_naks_rcvd > 0 && receiver.dup_req > 0);
        let frames = b.query(QueryRoceStatsExt::default());
        assert!(frames.rx_roce_good_pkts < frames.rx_roce_pkts);
    }
}

#[test]
fn writes_reads_and_atomics_go_through_keys() {
    for chip in CHIPS {
        let [mut a, mut b] = pair(chip);
        let [mut from, mut to] = QueuePair::connected(&mut a, &mut b, None);
        let (local, remote) = (a.page(), b.page() + 8);
        let (lkey, rkey) = (
            a.register(local, 9000, mr_access::LOCAL_WRITE),
            b.register(remote, 3000, ALL_RIGHTS),
        );
        a.write(local, &pattern(1, 3000));
        to.rq.post(&mut b, 1, &[sge(0, 0)]);
        let entry = |offset, length| {
            [Sge {
                lkey: lkey.into(),
                ..sge(local + offset, length)
            }]
        };
        for (wqe_type, entries) in [
            (kind::WRITE_WITH_IMMEDIATE, entry(0, 3000)),
            (kind::READ, entry(3000, 3000)),
        ] {
            let header = wqe::Rdma {
                remote_address: remote.into(),
                rkey: rkey.into(),
                immediate: 77.into(),
                ..request(wqe_type, &entries)
            };
            from.post(&mut a, header, entries.as_bytes(), Some(3000));
        }
        let add = wqe::Atomic {
            wqe_type: kind::FETCH_AND_ADD,
            flags: flags::SIGNAL | flags::READ_FENCE,
            rkey: rkey.into(),
            remote_address: remote.into(),
            swap: 5.into(),
            ..Default::default()
        };
        from.post(&mut a, add, entry(6000, 8).as_bytes(), Some(8));
        settle(&mut [&mut a, &mut b]);
        assert!(a.outcomes().iter().all(|outcome| *outcome == (REQUEST, 0)));
        assert_eq!(
            (
                a.read(local + 3000, 3000),
                a.read(local + 6000, 8),
                b.read(remote, 2)
            ),
            (pattern(1, 3000), pattern(1, 8), vec![6, 2])
        );
        let entry: cqe::ReceiveRc = transmute!(b.completions()[0]);
        assert_eq!(
            (entry.length.get(), entry.immediate.get(), entry.flags.get()),
            (
                3000,
                77,
                receive_flags::IMMEDIATE | receive_flags::RDMA_WRITE
            )
        );
    }
}

#[test]
fn a_window_opens_part_of_a_region() {
    let [mut a, mut b] = pair(CHIPS[1]);
    let [mut from, mut to] = QueuePair::connected(&mut a, &mut b, None);
    let (local, remote) = (a.page(), b.page());
    let parent = b.register(remote, 100, mr_access::WINDOW_BIND);
    let window = b.run(AllocateMrw {
        kind: key_kind::WINDOW_1,
        pd_id: super::node::PD.into(),
        ..Default::default()
    }) + 1;
    b.write(remote + 10, b"open");
    let bind = wqe::Bind {
        wqe_type: kind::BIND,
        flags: flags::SIGNAL,
        access: wqe::bind::ACCESS_REMOTE_READ,
        parent_lkey: parent.into(),
        window_key: window.into(),
        address: (remote + 10).into(),
        length: 4.into(),
        ..Default::default()
    };
    to.post(&mut b, bind, &[], None);
    settle(&mut [&mut b]);
    assert_eq!(b.outcomes(), [(REQUEST, 0)]);
    for (length, status) in [(4, 0), (5, request_status::REMOTE_ACCESS)] {
        let entries = [sge(local, length)];
        let read = wqe::Rdma {
            remote_address: (remote + 10).into(),
            rkey: window.into(),
            ..request(kind::READ, &entries)
        };
        from.post(&mut a, read, entries.as_bytes(), Some(length));
        settle(&mut [&mut a, &mut b]);
        assert_eq!(
            (a.outcomes()[0], a.read(local, 5)),
            ((REQUEST, status), b"open\0".to_vec())
        );
    }
}

#[test]
fn bad_datagrams_are_dropped_and_change_nothing() {
    let [mut a, mut b] = pair(CHIPS[0]);
    let (mut from, mut to) = (QueuePair::datagram(&mut a), QueuePair::datagram(&mut b));
    let (ah, buffer) = (a.run(a.ah_command(b.gid, b.host.mac)), b.page());
    to.rq.post(&mut b, 0, &[sge(buffer, 48)]);
    send_datagram(&mut a, &mut from, ah, to.number, b"data");
    a.step();
    let mut good = Vec::new();
    b.port.rx.poll(1, |frame| good = frame.to_vec());
    let packet = Packet::parse(&good).unwrap();
    let encode = |flow: Flow, header: bnxt_roce::Header, length| {
        let envelope = Envelope::new(&flow);
        let mut frame = vec![0; envelope.frame_length(header.opcode, length)];
        envelope
            .write(&mut frame, &header, length, |_| Ok::<_, ()>(()))
            .unwrap();
        frame
    };
    let (flow, header) = (packet.flow(), packet.header);
    for frame in [
        [&good[..good.len() - 1], &[!good[good.len() - 1]]].concat(),
        good[..good.len() - 4].to_vec(),
        encode(flow, bnxt_roce::Header { qkey: 1, ..header }, 4),
        encode(
            flow,
            bnxt_roce::Header {
                pkey: 0x8001,
                ..header
            },
            4,
        ),
        encode(
            flow,
            bnxt_roce::Header {
                dest_qpn: to.number + 1,
                ..header
            },
            4,
        ),
        encode(
            flow,
            bnxt_roce::Header {
                opcode: bnxt_roce::Opcode::SEND_ONLY,
                ..header
            },
            4,
        ),
        encode(
            Flow {
                vlan: Some(9),
                ..flow
            },
            header,
            4,
        ),
        encode(flow, header, 9),
    ] {
        assert!(b.engine.receive(&mut b.host, &frame) && b.outcomes().is_empty());
    }
    let counters = b.engine.counters();
    assert_eq!(
        (counters.malformed, counters.misaddressed, counters.oversize),
        (2, 5, 1)
    );
    assert!(b.engine.receive(&mut b.host, &good));
    assert_eq!(
        (b.outcomes(), to.state(&mut b)),
        (vec![(RECEIVE_UD, 0)], qp_state::RTS)
    );
}

#[test]
fn with_no_buffer_a_datagram_is_dropped_and_a_message_fails_at_the_limit() {
    for chip in CHIPS {
        let [mut a, mut b] = pair(chip);
        let (mut from, to) = (QueuePair::datagram(&mut a), QueuePair::datagram(&mut b));
        let ah = a.run(a.ah_command(b.gid, b.host.mac));
        send_datagram(&mut a, &mut from, ah, to.number, b"");
        let [mut from, to] = QueuePair::connected(&mut a, &mut b, None);
        from.send(&mut a, &[]);
        run_for(&mut [&mut a, &mut b], Duration::from_millis(10));
        assert_eq!(
            a.outcomes(),
            [
                (REQUEST, 0),
                (REQUEST, request_status::RNR_RETRIES_EXCEEDED),
                (TERMINAL, 0)
            ]
        );
        assert_eq!(
            (b.engine.counters().no_buffer, to.state(&mut b)),
            (1 + 3, qp_state::RTS)
        );
    }
}

#[test]
fn a_dead_peer_fails_one_request_and_reports_once() {
    for chip in CHIPS {
        let [mut a, mut b] = pair(chip);
        let [mut from, _] = QueuePair::connected(&mut a, &mut b, None);
        (0..3).for_each(|_| from.send(&mut a, &[]));
        run_for(&mut [&mut a], Duration::from_secs(3));
        assert_eq!(
            a.outcomes(),
            [(REQUEST, request_status::RETRIES_EXCEEDED), (TERMINAL, 0)]
        );
        let [event] = *a.read_events() else {
            panic!("not one event")
        };
        let event: QpErrorEvent = transmute!(event);
        assert_eq!(
            (event.xid.get(), event.requester_reason),
            (from.number, requester_error::RETRY_LIMIT)
        );
    }
}

#[test]
fn an_oversize_send_fails_both_ends_and_stays_in_its_buffer() {
    for chip in CHIPS {
        let [mut a, mut b] = pair(chip);
        let mut srq = Receives::shared(&mut b);
        let [mut from, to] = QueuePair::connected(&mut a, &mut b, Some(&srq));
        let (source, sink) = (a.page(), b.page());
        a.write(source, &[1; 3000]);
        srq.post(&mut b, 5, &[sge(sink, 1500)]);
        from.send(&mut a, &[sge(source, 3000)]);
        settle(&mut [&mut a, &mut b]);
        assert_eq!(
            a.outcomes(),
            [
                (REQUEST, request_status::REMOTE_INVALID_REQUEST),
                (TERMINAL, 0)
            ]
        );
        assert_eq!(
            b.outcomes(),
            [(RECEIVE_RC, receive_status::LOCAL_LENGTH), (TERMINAL, 0)]
        );
        assert_eq!(
            (b.read(sink + 1500, 1500), to.state(&mut b)),
            (vec![0; 1500], qp_state::ERR)
        );
    }
}

#[test]
fn a_write_needs_the_key_its_right_and_its_range() {
    use responder_error::{RX_INVALID_RKEY, RX_NO_PERMISSION, RX_RANGE};
    for (key_change, rights, length, reason) in [
        (1, ALL_RIGHTS, 8, RX_INVALID_RKEY),
        (u32::MAX, ALL_RIGHTS, 8, RX_INVALID_RKEY),
        (0, mr_access::REMOTE_READ, 8, RX_NO_PERMISSION),
        (0, ALL_RIGHTS, 2001, RX_RANGE),
    ] {
        let [mut a, mut b] = pair(CHIPS[0]);
        let [mut from, _] = QueuePair::connected(&mut a, &mut b, None);
        let (source, sink) = (a.page(), b.page());
        a.write(source, &[1; 3000]);
        let (rkey, entries) = (
            b.register(sink, 2000, rights).saturating_add(key_change),
            [sge(source, length)],
        );
        let write = wqe::Rdma {
            remote_address: sink.into(),
            rkey: rkey.into(),
            ..request(kind::WRITE, &entries)
        };
        from.post(&mut a, write, entries.as_bytes(), Some(length));
        settle(&mut [&mut a, &mut b]);
        assert_eq!(a.outcomes()[0], (REQUEST, request_status::REMOTE_ACCESS));
        let event: QpErrorEvent = transmute!(b.read_events()[0]);
        assert_eq!(
            (event.responder_reason, b.read(sink, 3000)),
            (reason, vec![0; 3000])
        );
    }
}
