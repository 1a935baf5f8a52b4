//! The Ethernet rings and their doorbells.

use std::sync::mpsc::{self, Receiver};

use bnxt_dma::DmaBuf;
use bnxt_hsi::cqe::{Notification, notification};
use bnxt_hsi::doorbell::Kind;
use bnxt_hsi::hwrm::{CfaL2SetRxMaskRequest, RingAllocRequest, VnicPlcmodesCfgRequest};
use bnxt_hsi::l2::*;
use bnxt_sim::wire::Verdict;
use bnxt_sim::{Chip, ViolationKind};
use smoltcp::wire::{IpAddress, IpProtocol, Ipv4Packet, TcpPacket};

use crate::bench::{BUFFER_SIZE, Bench, MAC, RING_LENGTH, Ring, Rings, on_both_chips};

fn frame_to(destination: [u8; 6], length: usize) -> Vec<u8> {
    destination
        .into_iter()
        .chain((0..=250).cycle())
        .take(length)
        .collect()
}

fn watch(bench: &Bench) -> Receiver<Vec<u8>> {
    let (sender, receiver) = mpsc::channel();
    bench.card.set_tap(Some(Box::new(move |frame| {
        sender.send(frame.clone()).ok();
        Verdict::Drop
    })));
    receiver
}

/// Writes a long descriptor and its extension at the start of the ring, after `change`.
fn send(
    bench: &Bench,
    rings: &Rings,
    frame: &[u8],
    change: impl FnOnce(&mut TxDescriptor, &mut TxDescriptorExtension),
) {
    let buffer = bench.alloc(frame.len());
    buffer.copy_in(0, frame);
    let flags = TxDescriptor::TYPE_LONG
        | TxDescriptor::PACKET_END
        | 2 << TxDescriptor::COUNT_SHIFT
        | TxDescriptor::length_hint(frame.len());
    let mut first = TxDescriptor {
        flags_type: flags.into(),
        length: (frame.len() as u16).into(),
        opaque: 77.into(),
        address: buffer.iova().into(),
    };
    let mut extension = TxDescriptorExtension::default();
    change(&mut first, &mut extension);
    rings.tx.memory.write(0, &first);
    rings.tx.memory.write(ENTRY_SIZE, &extension);
    bench.ring(bench.doorbell(Kind::Sq, &rings.tx, 2));
    bench.settle();
}

/// Posts buffers whose opaque values count from 0, and returns their memory.
fn post(bench: &Bench, ring: &Ring, kind: u16, count: u32) -> DmaBuf {
    let buffers = bench.alloc(count as usize * usize::from(BUFFER_SIZE));
    for index in 0..count {
        let descriptor = RxDescriptor {
            flags_type: kind.into(),
            length: BUFFER_SIZE.into(),
            opaque: index.into(),
            address: (buffers.iova() + u64::from(index) * u64::from(BUFFER_SIZE)).into(),
        };
        ring.memory.write(index as usize * ENTRY_SIZE, &descriptor);
    }
    bench.ring(bench.doorbell(Kind::Srq, ring, count));
    buffers
}

fn arrive(bench: &Bench, frame: &[u8]) {
    bench.card.inject_frame(frame);
    bench.settle();
}

#[test]
fn a_frame_leaves_padded_and_tagged_and_completes() {
    on_both_chips(|mut bench| {
        let (rings, wire) = (bench.bring_up(), watch(&bench));
        let frame = frame_to([4; 6], MIN_TX_LENGTH);
        let tag = TxDescriptorExtension::META_VLAN | TxDescriptorExtension::META_TPID_8021Q | 7;
        send(&bench, &rings, &frame, |_, extension| {
            extension.cfa_meta.set(tag)
        });
        let expected = [&frame[..12], &[0x81, 0, 0, 7], &frame[12..], &[0; 4]].concat();
        assert_eq!(wire.try_iter().collect::<Vec<_>>(), [expected]);
        let completion: TxCompletion = rings.completions.entry(0).unwrap();
        assert_eq!(
            (completion.flags_type.get(), completion.opaque.get()),
            (kind::TX, 77)
        );
        bench.assert_clean();
    });
}

#[test]
fn tcp_is_segmented_with_correct_checksums() {
    const HEADERS: usize = 54;
    let mut bench = Bench::new("");
    let (rings, wire) = (bench.bring_up(), watch(&bench));
    let mut frame = frame_to([4; 6], HEADERS + 2500);
    frame[12..14].copy_from_slice(&[0x08, 0x00]);
    let mut ip = Ipv4Packet::new_unchecked(&mut frame[14..]);
    ip.set_version(4);
    ip.set_header_len(20);
    ip.set_total_len(2540);
    ip.set_next_header(IpProtocol::Tcp);
    let mut tcp = TcpPacket::new_unchecked(ip.payload_mut());
    tcp.set_header_len(20);
    tcp.set_fin(true);
    let start = tcp.seq_number();
    send(&bench, &rings, &frame, |_, extension| {
        extension.flags.set(TxDescriptorExtension::SEGMENTATION);
        extension.header_size.set(HEADERS as u16 / 2);
        extension.mss.set(1000);
    });
    let mut payload = Vec::new();
    for segment in wire.try_iter() {
        let ip = Ipv4Packet::new_checked(&segment[14..]).unwrap();
        let tcp = TcpPacket::new_checked(ip.payload()).unwrap();
        let (source, destination) = (IpAddress::from(ip.src_addr()), ip.dst_addr().into());
        assert!(ip.verify_checksum() && tcp.verify_checksum(&source, &destination));
        assert_eq!(tcp.seq_number(), start + payload.len());
        assert_eq!(tcp.fin(), payload.len() == 2000);
        payload.extend_from_slice(tcp.payload());
    }
    assert_eq!(payload, frame[HEADERS..]);
}

#[test]
fn a_bad_transmit_descriptor_completes_with_an_error() {
    type Change = fn(&mut TxDescriptor);
    let cases: [(Change, _, _); 5] = [
        (
            |it| it.flags_type &= !TxDescriptor::PACKET_END,
            ViolationKind::Descriptor,
            "the end",
        ),
        (
            |it| it.flags_type |= TxDescriptor::COUNT_MASK,
            ViolationKind::Descriptor,
            "announced",
        ),
        (
            |it| it.flags_type &= !TxDescriptor::LENGTH_HINT_MASK,
            ViolationKind::Descriptor,
            "hint",
        ),
        (|it| it.length.set(42), ViolationKind::Descriptor, "shorter"),
        (
            |it| it.address.set(0),
            ViolationKind::Dma,
            "600 bytes at 0x0",
        ),
    ];
    for (change, kind, words) in cases {
        let mut bench = Bench::new("");
        let (rings, wire) = (bench.bring_up(), watch(&bench));
        send(&bench, &rings, &frame_to([4; 6], 600), |first, _| {
            change(first)
        });
        bench.assert_violation(kind, words);
        let completion: TxCompletion = rings.completions.entry(0).unwrap();
        assert_ne!(completion.flags_type.get() & TxCompletion::ERROR, 0);
        assert_eq!(wire.try_iter().count(), 0);
    }
}

#[test]
fn frames_are_filtered_and_every_drop_is_counted() {
    on_both_chips(|mut bench| {
        let rings = bench.bring_up();
        arrive(&bench, &frame_to(MAC, 100));
        post(&bench, &rings.rx, RxDescriptor::TYPE_PACKET, 4);
        arrive(&bench, &frame_to(MAC, 1519));
        for destination in [MAC, [4; 6], [0xff; 6]] {
            arrive(&bench, &frame_to(destination, 100));
        }
        bench.call(CfaL2SetRxMaskRequest {
            vnic_id: u32::from(rings.vnic).into(),
            mask: CfaL2SetRxMaskRequest::MASK_BCAST.into(),
            ..Default::default()
        });
        arrive(&bench, &frame_to([0xff; 6], 100));
        arrive(&bench, &frame_to([1; 6], 100));
        let all = bench.card.counters();
        let fates = [
            all.rx_ethernet,
            all.rx_filtered,
            all.rx_no_buffer,
            all.rx_oversize,
        ];
        assert_eq!((all.rx_frames, fates), (7, [2, 3, 1, 1]));
        bench.assert_clean();
    });
}

#[test]
fn a_long_frame_needs_aggregation_buffers() {
    on_both_chips(|mut bench| {
        let rings = bench.bring_up();
        let heads = post(&bench, &rings.rx, RxDescriptor::TYPE_PACKET, 2);
        let frame = frame_to(MAC, 600);
        arrive(&bench, &frame);
        let extension: RxCompletionExtension = rings.completions.entry(1).unwrap();
        assert_ne!(
            extension.errors_valid.get() & RxCompletionExtension::ERRORS_BUFFER_MASK,
            0
        );

        let ring_type = RingAllocRequest::RING_TYPE_RX_AGG;
        let further = bench.create_ring(ring_type, rings.rx.id, rings.stat_context);
        let tails = post(&bench, &further, RxDescriptor::TYPE_AGGREGATION, 2);
        bench.call(VnicPlcmodesCfgRequest {
            flags: VnicPlcmodesCfgRequest::FLAGS_JUMBO_PLACEMENT.into(),
            vnic_id: u32::from(rings.vnic).into(),
            ..Default::default()
        });
        arrive(&bench, &frame);
        let last: AggregationCompletion = rings.completions.entry(5).unwrap();
        assert_eq!((last.opaque.get(), last.length.get()), (1, 88));
        assert_eq!(
            [
                &heads.read::<[u8; 256]>(256)[..],
                &tails.read::<[u8; 344]>(0)
            ]
            .concat(),
            frame
        );
        bench.assert_clean();
    });
}

#[test]
fn a_completion_ring_notifies_once_for_each_arming_with_the_latest_toggle() {
    on_both_chips(|mut bench| {
        let rings = bench.bring_up();
        post(&bench, &rings.rx, RxDescriptor::TYPE_PACKET, 2);
        let arm = bench.doorbell(Kind::CqArmAll, &rings.completions, 0);
        bench.ring(arm);
        arrive(&bench, &frame_to(MAC, 100));
        arrive(&bench, &frame_to(MAC, 100));
        // Entry 0 is the event that firmware raises when it is given the queue.
        let first: Notification = rings.nq.entry(1).unwrap();
        let toggle = first.type_toggle >> notification::TOGGLE_SHIFT;
        assert_eq!(toggle, u8::from(bench.card.chip() == Chip::P7));
        bench.ring(arm.with_toggle(toggle + 1));
        bench.settle();
        assert_eq!(rings.nq.entry::<Notification>(2), None);
        bench.ring(arm.with_toggle(toggle));
        bench.ring(bench.doorbell(Kind::NqArm, &rings.nq, 0));
        bench.settle();
        assert!(rings.nq.entry::<Notification>(2).is_some());
        assert_eq!(bench.card.counters().interrupts, 1);
    });
}

#[test]
fn a_full_completion_ring_is_not_overwritten() {
    on_both_chips(|mut bench| {
        let rings = bench.bring_up();
        post(
            &bench,
            &rings.rx,
            RxDescriptor::TYPE_PACKET,
            RING_LENGTH / 2,
        );
        for _ in 0..RING_LENGTH / 2 {
            arrive(&bench, &frame_to(MAC, 100));
        }
        bench.assert_violation(ViolationKind::Overflow, "completion ring");
        assert_eq!(
            rings.completions.entry::<RxCompletion>(0).unwrap().opaque,
            0
        );
    });
}

#[test]
fn bad_doorbells_are_found() {
    for case in 0..6 {
        let mut bench = Bench::new("chip=p7");
        let rings = bench.bring_up();
        let good = bench.doorbell(Kind::Srq, &rings.rx, 1);
        let (doorbell, words) = match case {
            0 => (good.with_valid(false), "valid bit"),
            1 => (good.with_epoch(true), "index 1 with epoch 1"),
            2 => (good.with_index(RING_LENGTH), "index 16"),
            3 => (
                bench.doorbell(Kind::Sq, &rings.rx, 1),
                "no ring of its kind",
            ),
            4 => (
                bench.doorbell(Kind::Cq, &rings.completions, 1),
                "the card is at entry 0",
            ),
            _ => {
                bench.doorbell_page = bnxt_hsi::regs::P5_DOORBELL_OFFSET;
                (good, "doorbell page")
            }
        };
        bench.ring(doorbell);
        bench.settle();
        bench.assert_violation(ViolationKind::Doorbell, words);
    }
}
