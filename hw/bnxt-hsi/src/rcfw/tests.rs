use super::*;

#[test]
fn a_gid_entry_reverses_the_gid_and_swaps_the_mac() {
    let gid = std::array::from_fn(|index| index as u8);
    let entry = GidEntry::new(gid, [1, 2, 3, 4, 5, 6], Some(100));
    assert_eq!(entry.gid[..3], [15, 14, 13]);
    assert_eq!(entry.src_mac, [2, 1, 4, 3, 6, 5]);
    assert_eq!(entry.vlan, 0x9064);
    assert_eq!(
        (entry.wire_gid(), entry.wire_mac()),
        (gid, [1, 2, 3, 4, 5, 6])
    );
    assert_eq!(entry.vlan_id(), Some(100));
    assert_eq!(GidEntry::new(gid, [0; 6], None).vlan_id(), None);
}

#[test]
fn a_tlv_command_is_framed_by_its_first_header() {
    let mut command = ModifyRoceCc::framed();
    command.header.opcode = opcode::MODIFY_ROCE_CC;
    assert_eq!(command.as_bytes()[..9], [0, 0x80, 0, 3, 3, 0, 56, 0, 11]);
    assert_eq!(command.as_bytes()[80..88], [0, 0x80, 0, 2, 5, 0, 80, 0]);
    assert_eq!(
        Frame::peek(command.as_bytes()),
        Some(Frame {
            header: command.header,
            slots: 11
        })
    );
    assert_eq!(
        decode(command.as_bytes()).map(|(name, _)| name),
        Some("MODIFY_ROCE_CC")
    );
    assert_eq!(decode(&command.as_bytes()[..32]), None);
}

#[test]
fn paging_is_packed_differently_for_qps_and_other_queues() {
    let paging = Paging {
        level: 2,
        page_shift: 21,
    };
    assert_eq!(
        (paging.to_qp_field(), paging.to_queue_field()),
        (Some(0x32), Some(0x0e))
    );
    assert_eq!(Paging::from_qp_field(0x32), Some(paging));
    assert_eq!(Paging::from_queue_field(0x0e), Some(paging));
    assert_eq!(
        Paging {
            level: 0,
            page_shift: 14
        }
        .to_qp_field(),
        None
    );
    assert_eq!(Paging::from_qp_field(0x60), None);
}
