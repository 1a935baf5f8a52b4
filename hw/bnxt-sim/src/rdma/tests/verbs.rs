//! What applications do through a verbs library, their mistakes included.

use bnxt_hsi::cqe::kind::{CUT_OFF, RECEIVE_RC, REQUEST, TERMINAL};
use bnxt_hsi::cqe::request_status;
use bnxt_hsi::doorbell::{Doorbell, Kind};
use bnxt_hsi::rcfw::*;
use bnxt_hsi::wqe::{self, Sge, kind};
use zerocopy::IntoBytes;

use super::node::{CHIPS, CQ_SIZE, Node, PAGING, pair, settle, single};
use super::queue_pair::{FIRST_PSN, QueuePair, request, sge};
use crate::ViolationKind;
use crate::rdma::position::Position;

const DELIVERED: [(u8, u8); 2] = [(RECEIVE_RC, 0), (REQUEST, 0)];

/// A QP in RESET without the reserved lkey, as an application gets it.
fn exposed(node: &mut Node, kind: u8) -> QueuePair {
    let mut command = QueuePair::command(node, kind);
    command.qp_flags &= !qp_flags::RESERVED_LKEY_ENABLE;
    QueuePair::create(node, command)
}

fn connect_to_itself(node: &mut Node, qp: &QueuePair) {
    node.run(qp.transition(node, qp_state::INIT));
    qp.connect(node, node.gid, node.host.mac, qp.number);
}

fn looped(node: &mut Node) -> QueuePair {
    let qp = exposed(node, qp_kind::RC);
    connect_to_itself(node, &qp);
    qp
}

fn send_empty(node: &mut Node, qp: &mut QueuePair) {
    qp.rq.post(node, 0, &[sge(0, 0)]);
    qp.send(node, &[]);
    settle(&mut [node]);
}

#[test]
fn fetched_lines_and_written_cqes_are_counted() {
    for chip in CHIPS {
        let mut node = single(chip);
        let mut qp = looped(&mut node);
        send_empty(&mut node, &mut qp);
        let memory = &node.host.memory;
        assert_eq!((memory.descriptor_lines, memory.cqes), (2, 2));
    }
}

#[test]
fn a_resized_cq_ends_with_a_cut_off_and_goes_on_in_the_new_ring() {
    for chip in CHIPS {
        let mut node = single(chip);
        let mut qp = looped(&mut node);
        send_empty(&mut node, &mut qp);
        let address = node.page();
        let paging = u32::from(PAGING.to_queue_field().unwrap());
        let resize = ResizeCq {
            cq_id: node.cq.id.into(),
            size_pg_size_lvl: (CQ_SIZE << ResizeCq::SIZE_AT | paging).into(),
            pbl: address.into(),
            ..Default::default()
        };
        node.run(resize);
        assert_eq!(node.try_run(resize).status, status::INVALID_COMMAND);
        send_empty(&mut node, &mut qp);
        assert_eq!(node.outcomes(), [DELIVERED[0], DELIVERED[1], (CUT_OFF, 0)]);

        // As in rdma-core, the index going back to zero flips the epoch.
        (node.cq.address, node.cq.position) = (address, Position::default());
        let acknowledgement = Doorbell::roce(Kind::CqCutoffAck, node.cq.id).with_epoch(true);
        node.doorbell(acknowledgement);
        for _ in 0..CQ_SIZE {
            assert_eq!(node.peek_completions().len(), DELIVERED.len());
            let mut to = node.cq.position;
            to.epoch = !to.epoch;
            node.ring(Kind::Cq, node.cq.id, to);
            send_empty(&mut node, &mut qp);
        }
        node.doorbell(acknowledgement);
        assert_eq!(node.violations(), [ViolationKind::Doorbell]);
    }
}

#[test]
fn posting_too_early_is_a_violation_only_on_the_drivers_own_qp() {
    for chip in CHIPS {
        let mut node = single(chip);
        let mut qp = exposed(&mut node, qp_kind::RC);
        qp.psn = 0;
        send_empty(&mut node, &mut qp);
        assert_eq!(node.outcomes(), []);
        connect_to_itself(&mut node, &qp);
        let failed = (REQUEST, request_status::LOCAL_QP_OPERATION);
        assert_eq!(node.outcomes(), [failed, (TERMINAL, 0)]);
        assert_eq!(node.violations(), []);

        QueuePair::new(&mut node, qp_kind::RC, None).send(&mut node, &[]);
        assert_eq!(node.violations(), [ViolationKind::Doorbell]);
    }
}

#[test]
fn a_request_that_an_application_got_wrong_only_fails() {
    /// In the place of other requests' size.
    const REMOTE_RIGHTS: u8 = 0xf;
    let fast_registration = wqe::Rdma {
        wqe_size: REMOTE_RIGHTS,
        ..request(kind::FAST_REGISTER, &[])
    };
    for chip in CHIPS {
        for (service, header) in [
            (qp_kind::RC, fast_registration),
            (qp_kind::UD, request(kind::WRITE, &[])),
            // It names no address handle.
            (qp_kind::UD, request(kind::SEND, &[])),
        ] {
            let mut node = single(chip);
            let mut qp = exposed(&mut node, service);
            connect_to_itself(&mut node, &qp);
            qp.post(&mut node, header, &[], None);
            settle(&mut [&mut node]);
            assert_eq!(node.outcomes()[0].1, request_status::LOCAL_QP_OPERATION);
        }
    }
}

#[test]
fn a_gather_list_needs_keys_where_there_is_no_reserved_one() {
    for chip in CHIPS {
        let mut node = single(chip);
        let (mut qp, page) = (looped(&mut node), node.page());
        let lkey = node.register(page, 8000, mr_access::LOCAL_WRITE).into();
        let piece = |offset: u64, length| Sge {
            lkey,
            ..sge(page + offset, length)
        };
        let data: Vec<u16> = (0..1500).collect();
        node.write(page, data.as_bytes());
        qp.rq
            .post(&mut node, 0, &[piece(4000, 1), piece(4001, 2999)]);
        qp.send(
            &mut node,
            &[piece(0, 7), piece(7, 0), piece(7, 2000), piece(2007, 993)],
        );
        settle(&mut [&mut node]);
        assert_eq!(node.outcomes(), DELIVERED);
        assert_eq!(node.read(page + 4000, 3000), data.as_bytes());

        qp.send(&mut node, &[sge(page, 1)]);
        settle(&mut [&mut node]);
        assert_eq!(node.outcomes()[0].1, request_status::LOCAL_PROTECTION);
    }
}

#[test]
fn in_sqd_requests_wait_and_the_retry_settings_can_change() {
    for chip in CHIPS {
        let mut node = single(chip);
        let mut qp = looped(&mut node);
        send_empty(&mut node, &mut qp);
        assert_eq!(node.outcomes(), DELIVERED);
        let drain = qp.transition(&node, qp_state::SQD);
        node.run(drain);
        send_empty(&mut node, &mut qp);
        node.run(ModifyQp {
            modify_mask: modify::TIMEOUT.into(),
            timeout: 20,
            ..drain
        });
        let attributes = qp.attributes(&mut node);
        assert_eq!((attributes.state, attributes.timeout), (qp_state::SQD, 20));
        assert_eq!(attributes.sq_psn, FIRST_PSN + 1);
        assert_eq!(node.outcomes(), []);

        node.run(ModifyQp {
            modify_mask: modify::STATE.into(),
            ..qp.transition(&node, qp_state::RTS)
        });
        settle(&mut [&mut node]);
        assert_eq!(node.outcomes(), DELIVERED);
    }
}

#[test]
fn a_qp_that_is_reset_forgets_its_settings_and_works_again() {
    for chip in CHIPS {
        let mut node = single(chip);
        let mut qp = exposed(&mut node, qp_kind::RC);
        let fresh = qp.attributes(&mut node);
        for _ in 0..2 {
            connect_to_itself(&mut node, &qp);
            send_empty(&mut node, &mut qp);
            assert_eq!(node.outcomes(), DELIVERED);
            node.run(qp.transition(&node, qp_state::RESET));
            let header = fresh.header;
            assert_eq!(
                QpAttributes {
                    header,
                    ..qp.attributes(&mut node)
                },
                fresh
            );
            (qp.producer.index, qp.rq.producer.index, qp.psn) = (0, 0, FIRST_PSN);
        }
    }
}

#[test]
fn an_applications_overrun_fails_only_the_qps_of_its_cq() {
    let mut node = single(CHIPS[0]);
    let mut flooded = looped(&mut node);
    node.cq = node.create_cq();
    let mut bystander = looped(&mut node);
    (0..CQ_SIZE / 2).for_each(|_| send_empty(&mut node, &mut flooded));
    assert_eq!(flooded.state(&mut node), qp_state::ERR);
    send_empty(&mut node, &mut bystander);
    assert_eq!(node.outcomes(), DELIVERED);
}

#[test]
fn an_atomic_fails_unless_the_card_may_issue_pcie_atomics() {
    for (does_atomics, status) in [(true, 0), (false, request_status::REMOTE_INVALID_REQUEST)] {
        let [mut a, mut b] = pair(CHIPS[0]);
        b.host.does_atomics = does_atomics;
        let [mut from, _] = QueuePair::connected(&mut a, &mut b, None);
        let (word, result) = (b.page(), a.page());
        let key = b.register(word, 8, mr_access::LOCAL_WRITE | mr_access::REMOTE_ATOMIC);
        let header = wqe::Atomic {
            wqe_type: kind::FETCH_AND_ADD,
            flags: wqe::flags::SIGNAL,
            rkey: key.into(),
            remote_address: word.into(),
            ..Default::default()
        };
        from.post(&mut a, header, sge(result, 8).as_bytes(), Some(8));
        settle(&mut [&mut a, &mut b]);
        assert_eq!(a.outcomes()[0], (REQUEST, status));
    }
}
