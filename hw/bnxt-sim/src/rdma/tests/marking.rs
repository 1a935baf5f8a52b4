//! Where each kind of QP gets its frames' DSCP and VLAN priority from.

use std::sync::mpsc;

use bnxt_hsi::rcfw::*;
use bnxt_hsi::wqe;

use super::node::{CHIPS, Node, settle, single};
use super::queue_pair::QueuePair;
use crate::wire::{Mac, Verdict};

const PEER: Mac = [2, 0, 0, 0, 0, 9];
const DSCP: u8 = 26;
const PRIORITY: u8 = 3;

/// A node that tags its frames, and whose port maps the DSCP to the priority.
fn tagging() -> Node {
    let mut node = single(CHIPS[0]);
    node.use_gid(node.gid, Some(0));
    node.host.priorities[usize::from(DSCP)] = PRIORITY;
    node
}

/// The DSCP and priority of the frame that an empty send makes.
fn marks(node: &mut Node, qp: &mut QueuePair, ah: u32) -> (u8, u8) {
    const TAG_AT: usize = 14;
    const TOS_AT: usize = 19;
    let (sender, seen) = mpsc::channel();
    node.port.tx.set_tap(Some(Box::new(move |frame| {
        sender
            .send((frame[TOS_AT] >> 2, frame[TAG_AT] >> 5))
            .unwrap();
        Verdict::Drop
    })));
    let header = wqe::Send {
        wqe_size: 2,
        ah_id: ah.into(),
        ..Default::default()
    };
    qp.post(node, header, &[], Some(0));
    settle(&mut [node]);
    seen.try_recv().unwrap()
}

#[test]
fn a_connection_has_those_of_modify_qp() {
    for (traffic_class, priority, dscp) in [(DSCP, PRIORITY, DSCP), (DSCP << 2, 0, 40)] {
        let mut node = tagging();
        let mut qp = QueuePair::new(&mut node, qp_kind::RC, None);
        let ready = qp.transition(&node, qp_state::RTR);
        node.run(ModifyQp {
            modify_mask: ready.modify_mask | modify::VLAN_ID,
            dgid: node.gid.octets(),
            dest_mac: PEER,
            traffic_class,
            vlan: (u16::from(priority) << 13).into(),
            ..ready
        });
        node.run(qp.transition(&node, qp_state::RTS));
        assert_eq!(marks(&mut node, &mut qp, 0), (dscp, priority));
    }
}

#[test]
fn a_datagram_has_those_of_its_address_handle_but_on_qp1() {
    let mut node = tagging();
    let ah = node.run(CreateAh {
        traffic_class: DSCP << 2,
        ..node.ah_command(node.gid, PEER)
    });
    let mut qp = QueuePair::datagram(&mut node);
    assert_eq!(marks(&mut node, &mut qp, ah), (DSCP, PRIORITY));

    let (mut qp1, gid) = (QueuePair::new(&mut node, qp_kind::GSI, None), node.gid);
    qp1.connect(&mut node, gid, PEER, 0);
    assert_eq!(marks(&mut node, &mut qp1, ah), (0, 0));
    node.run(ModifyQp {
        modify_mask: modify::TOS_DSCP.into(),
        qp_id: qp1.number.into(),
        tos: DSCP << 2,
        ..Default::default()
    });
    assert_eq!(marks(&mut node, &mut qp1, ah), (DSCP, PRIORITY));
}
