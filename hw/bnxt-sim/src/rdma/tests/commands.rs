//! The firmware channel, and commands that break the rules.

use bnxt_hsi::rcfw::*;
use bnxt_hsi::regs::Chip;
use proptest::prelude::*;
use zerocopy::IntoBytes;

use super::node::{CHIPS, Node, single};
use super::queue_pair::QueuePair;
use crate::ViolationKind;
use crate::wire::Medium;

#[track_caller]
fn assert_refused(node: &mut Node, command: impl Command, violation: ViolationKind) {
    assert_ne!(node.try_run(command).status, status::SUCCESS);
    assert_eq!(node.violations(), [violation]);
}

#[test]
fn only_queries_come_before_initialisation_and_they_tell_the_chips_apart() {
    for chip in CHIPS {
        let mut node = Node::new(chip, 1, Medium::Unplugged);
        assert_eq!(
            node.query(QueryFunc::default()).has_host_msn_table(),
            chip == Chip::P7
        );
        assert_refused(&mut node, AllocateMrw::default(), ViolationKind::Order);
        assert_refused(&mut node, InitializeFw::default(), ViolationKind::Command);
        let log: Vec<_> = node
            .host
            .log
            .kept
            .iter()
            .map(|command| (command.name.as_str(), command.status))
            .collect();
        assert_eq!(
            log,
            [("QUERY_FUNC", 0), ("ALLOCATE_MRW", 3), ("INITIALIZE_FW", 5)]
        );
    }
}

#[test]
fn what_is_not_modelled_is_refused_without_blame() {
    const CREATE_QP1: u8 = 0x13;
    let mut node = single(Chip::P5);
    let legacy = Header {
        opcode: CREATE_QP1,
        cmd_size: 1,
        ..Header::default()
    };
    assert_eq!(
        node.submit(legacy.as_bytes()).status,
        status::NOT_IMPLEMENTED
    );
    let roce_v1 = CreateAh {
        network: network::ROCE_V1,
        ..node.ah_command(node.gid, node.host.mac)
    };
    assert_eq!(node.try_run(roce_v1).status, status::NOT_IMPLEMENTED);
}

#[test]
fn the_command_index_and_the_reply_ring_wrap() {
    let mut node = single(Chip::P5);
    let mut longest = vec![0; 15 * SLOT_SIZE];
    (longest[0], longest[1]) = (opcode::QUERY_VERSION, 15);
    assert!((0..(1 << 16) / 15 + 10).all(|_| node.submit(&longest).status == status::SUCCESS));
}

#[test]
fn a_gid_must_be_in_firmware_order_and_is_named_by_its_reply() {
    let mut node = single(Chip::P7);
    let entry = GidEntry::new(node.gid.octets(), node.host.mac, None);
    for entry in [
        GidEntry {
            gid: node.gid.octets(),
            ..entry
        },
        GidEntry {
            src_mac: node.host.mac,
            ..entry
        },
    ] {
        assert_refused(
            &mut node,
            AddGid {
                entry,
                ..Default::default()
            },
            ViolationKind::Command,
        );
    }
    let ah = node.ah_command(node.gid, node.host.mac);
    assert_refused(
        &mut node,
        CreateAh {
            sgid_index: 0.into(),
            ..ah
        },
        ViolationKind::Command,
    );
    assert_refused(
        &mut node,
        CreateAh {
            network: network::IPV6,
            ..ah
        },
        ViolationKind::Command,
    );
}

#[test]
fn a_qp_changes_state_only_as_firmware_allows() {
    let mut node = single(Chip::P5);
    let qp = QueuePair::new(&mut node, qp_kind::RC, None);
    let ready = ModifyQp {
        dgid: node.gid.octets(),
        ..qp.transition(&node, qp_state::RTR)
    };
    let sending = qp.transition(&node, qp_state::RTS);
    assert_refused(&mut node, sending, ViolationKind::Order);
    assert_refused(
        &mut node,
        ModifyQp {
            modify_mask: ready.modify_mask & !modify::RQ_PSN,
            ..ready
        },
        ViolationKind::Command,
    );
    assert_refused(
        &mut node,
        ModifyQp {
            max_dest_rd_atomic: 1,
            ..ready
        },
        ViolationKind::Command,
    );
    node.run(ready);
    assert_refused(
        &mut node,
        ModifyQp {
            modify_mask: sending.modify_mask | modify::PATH_MTU,
            ..sending
        },
        ViolationKind::Command,
    );
    assert_refused(
        &mut node,
        ModifyQp {
            max_rd_atomic: 1,
            ..sending
        },
        ViolationKind::Command,
    );
    node.run(sending);
    for state in [qp_state::ERR, qp_state::RESET, qp_state::INIT] {
        node.run(qp.transition(&node, state));
        assert_eq!(qp.state(&mut node), state);
    }
}

#[test]
fn qp1_is_numbered_one_and_the_others_end_with_the_backing_store() {
    let mut node = single(Chip::P7);
    assert_eq!(QueuePair::new(&mut node, qp_kind::GSI, None).number, 1);
    let command = QueuePair::command(&mut node, qp_kind::UD);
    assert!(
        (0..5)
            .map(|_| node.try_run(command).status)
            .eq([0, 0, 0, 0, status::RESOURCES])
    );
    assert_refused(
        &mut node,
        CreateQp {
            sq_size: 100.into(),
            ..command
        },
        ViolationKind::Command,
    );
    let cq_id = node.cq.id.into();
    assert_refused(
        &mut node,
        DestroyCq {
            cq_id,
            ..Default::default()
        },
        ViolationKind::InUse,
    );
    node.run(DeinitializeFw::default());
    assert_eq!(node.violations(), [ViolationKind::InUse; 3]);
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(200))]

    #[test]
    fn every_command_is_answered_whatever_its_fields(
        chip in prop::sample::select(&CHIPS[..]),
        which in 0..5usize,
        edits in prop::collection::vec((any::<prop::sample::Index>(), prop_oneof![any::<u8>(), Just(0), Just(0xff)]), 1..5),
    ) {
        fn slots<C: Command>(mut command: C) -> Vec<u8> {
            (command.header_mut().opcode, command.header_mut().cmd_size) = (C::OPCODE, C::CMD_SIZE);
            command.as_bytes().to_vec()
        }
        let mut node = single(chip);
        let qp = QueuePair::new(&mut node, qp_kind::RC, None);
        let mut bytes = [
            slots(QueuePair::command(&mut node, qp_kind::RC)),
            slots(ModifyQp { dgid: node.gid.octets(), ..qp.transition(&node, qp_state::RTR) }),
            slots(node.ah_command(node.gid, node.host.mac)),
            slots(CreateCq { fco_nq_id: node.nq.id.into(), cq_size: 8.into(), pbl: node.page().into(), ..Default::default() }),
            slots(RegisterMr { log2_pg_size_lvl: 12 << 2, log2_pbl_pg_size: 12.into(), ..Default::default() }),
        ][which].clone();
        edits.iter().for_each(|(at, byte)| *at.get_mut(&mut bytes[size_of::<Header>()..]) = *byte);
        let is_accepted = node.submit(&bytes).status == status::SUCCESS;
        prop_assert!(node.violations().len() <= usize::from(!is_accepted));
    }
}
