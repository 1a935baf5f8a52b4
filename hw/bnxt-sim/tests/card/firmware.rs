//! Commands that are out of order, malformed, or free what is in use.

use bnxt_hsi::hwrm::*;
use bnxt_hsi::layout::U64;
use bnxt_hsi::wqe::page_entry::{LAST, NEXT_TO_LAST, VALID};
use bnxt_sim::{Channel, Chip, ViolationKind as Kind};
use zerocopy::IntoBytes;

use crate::bench::{Bench, on_both_chips};

#[test]
fn a_command_is_answered_only_in_a_step_and_its_valid_byte_comes_last() {
    on_both_chips(|bench| {
        bench.submit(VerGetRequest::CODE, Bench::greeting().as_bytes());
        assert_eq!(bench.mailbox.load_u64(0), 0);
        bench.card.step(std::time::Instant::now());
        assert!(bench.mailbox.load_u64(0) != 0 && bench.status().is_none());
        bench.settle();
        assert_eq!(bench.status(), Some(status::SUCCESS));
    });
}

#[test]
fn commands_are_logged_with_their_fields_and_unknown_ones_are_refused() {
    let bench = Bench::new("");
    bench.call(Bench::greeting());
    bench.submit(0x7777, &[0xab; 17]);
    bench.settle();
    assert_eq!(bench.status(), Some(status::CMD_NOT_SUPPORTED));
    let log = bench.card.take_command_log();
    assert_eq!((log[0].channel, &*log[0].name), (Channel::Hwrm, "VER_GET"));
    assert_eq!(log[0].number("hwrm_intf_maj"), Some(1));
    assert_eq!(
        (&*log[1].name, log[1].status),
        ("0x7777", status::CMD_NOT_SUPPORTED)
    );
    assert_eq!(bench.card.command_log(), []);
    bench.assert_clean();
}

#[test]
fn each_stage_of_bring_up_is_required() {
    on_both_chips(|bench| bench.refused(FuncResetRequest::default(), Kind::Order, "VER_GET"));
    on_both_chips(|bench| {
        bench.call(Bench::greeting());
        bench.refused(FuncCfgRequest::default(), Kind::Order, "FUNC_DRV_RGTR");
    });
    on_both_chips(|mut bench| {
        bench.register();
        bench.refused(VnicAllocRequest::default(), Kind::Order, "backing store");
    });
    on_both_chips(|mut bench| {
        bench.prepare();
        bench.refused(
            VnicRssCosLbCtxAllocRequest::default(),
            Kind::Order,
            "reserved only 0",
        );
    });
}

#[test]
fn a_second_request_may_not_overtake_the_first() {
    let bench = Bench::new("");
    bench.submit(VerGetRequest::CODE, Bench::greeting().as_bytes());
    bench.submit(VerGetRequest::CODE, Bench::greeting().as_bytes());
    bench.assert_violation(Kind::Order, "before the last was answered");
}

#[test]
fn the_window_must_be_zeroed_on_p5_and_not_used_on_p7() {
    on_both_chips(|bench| {
        bench.call(Bench::greeting());
        let header = RequestHeader {
            req_type: FuncResetRequest::CODE.into(),
            cmpl_ring: NO_RING.into(),
            target_id: SELF_ID.into(),
            resp_addr: bench.mailbox.iova().into(),
            ..Default::default()
        };
        let request = FuncResetRequest {
            header,
            ..Default::default()
        };
        bench.write_window(&[request.as_bytes(), &[1; 4]].concat());
        bench.settle();
        let words = if bench.card.chip() == Chip::P5 {
            "not zero"
        } else {
            "short form"
        };
        bench.assert_violation(Kind::Command, words);
    });
}

#[test]
fn one_context_without_its_initialiser_is_found() {
    on_both_chips(|mut bench| {
        bench.register();
        // The sixth word of the tenth QP.
        bench.contexts.store_u8(9 * 256 + 20, 0);
        let (kind, words) = (
            Kind::BackingStore,
            "QP context table lacks its initialiser at 2324",
        );
        match bench.card.chip() {
            Chip::P5 => bench.refused(bench.backing_store_v1(), kind, words),
            Chip::P7 => bench.refused(bench.backing_store_v2()[0], kind, words),
        }
    });
}

#[test]
fn a_backing_store_must_be_whole_and_consistent() {
    let mut bench = Bench::new("chip=p5");
    bench.register();
    let mut request = bench.backing_store_v1();
    request.tqm_num_entries[2].set(64);
    bench.refused(
        request,
        Kind::BackingStore,
        "(instance 1) has 64 entries, and needs 68",
    );

    let mut bench = Bench::new("chip=p7");
    bench.register();
    let last = bench.backing_store_v2().pop().unwrap();
    bench.refused(
        last,
        Kind::BackingStore,
        "QP context table (instance 0) has 0 entries",
    );
}

#[test]
fn a_ring_s_page_list_must_be_valid_marked_aligned_and_mapped() {
    const UNMAPPED: u64 = 1 << 38;
    let cases = [
        ([VALID | NEXT_TO_LAST, VALID | LAST], None),
        (
            [NEXT_TO_LAST, VALID | LAST],
            Some((Kind::PageList, "not marked valid")),
        ),
        (
            [VALID | NEXT_TO_LAST, VALID],
            Some((Kind::PageList, "not marked valid")),
        ),
        (
            [VALID, VALID | LAST],
            Some((Kind::PageList, "for page 0 of 2")),
        ),
        (
            [VALID | NEXT_TO_LAST, VALID | LAST | 0x800],
            Some((Kind::PageList, "for page 1 of 2")),
        ),
        (
            [VALID | NEXT_TO_LAST, VALID | LAST | UNMAPPED],
            Some((Kind::Dma, "not mapped")),
        ),
    ];
    for (bits, refusal) in cases {
        let mut bench = Bench::new("");
        bench.prepare();
        let table = bench.alloc(4096);
        table.write(
            0,
            &bits.map(|bits| U64::new(bench.alloc(4096).iova() | bits)),
        );
        let request = RingAllocRequest {
            page_tbl_depth: 1,
            page_size: 12,
            length: 512.into(),
            ..Bench::nq_request(table.iova())
        };
        match refusal {
            Some((kind, words)) => bench.refused(request, kind, words),
            None => assert_eq!(bench.try_call(request), Some(status::SUCCESS)),
        }
    }
}

#[test]
fn what_is_in_use_cannot_be_freed() {
    type Alloc = RingAllocRequest;
    for ring_type in [
        Alloc::RING_TYPE_NQ,
        Alloc::RING_TYPE_L2_CMPL,
        Alloc::RING_TYPE_RX,
    ] {
        on_both_chips(|mut bench| {
            let rings = bench.bring_up();
            let ring = match ring_type {
                Alloc::RING_TYPE_NQ => rings.nq,
                Alloc::RING_TYPE_L2_CMPL => rings.completions,
                _ => rings.rx,
            };
            let request = RingFreeRequest {
                ring_type,
                ring_id: ring.id.into(),
                ..Default::default()
            };
            bench.refused(request, Kind::InUse, &ring.id.to_string());
        });
    }
    on_both_chips(|mut bench| {
        let vnic_id = u32::from(bench.bring_up().vnic).into();
        bench.refused(
            VnicFreeRequest {
                vnic_id,
                ..Default::default()
            },
            Kind::InUse,
            "filter",
        );
    });
    on_both_chips(|mut bench| {
        let stat_ctx_id = bench.bring_up().stat_context.into();
        let request = StatCtxFreeRequest {
            stat_ctx_id,
            ..Default::default()
        };
        bench.refused(request, Kind::InUse, "still counting");
    });
}

#[test]
fn flow_control_needs_a_lossless_queue() {
    let mut bench = Bench::new("");
    bench.register();
    let queues = bench.call(QueueQportcfgRequest::default()).queues;
    let lossless = queues
        .iter()
        .find(|queue| queue.service_profile == CosQueue::LOSSLESS_ROCE);
    let request = QueuePfcenableCfgRequest {
        flags: (1 << 3).into(),
        ..Default::default()
    };
    bench.refused(request, Kind::Order, "priority 3");
    bench.call(QueuePri2cosCfgRequest {
        enables: (1 << 3).into(),
        cos_queue_ids: [lossless.unwrap().id; 8],
        ..Default::default()
    });
    bench.call(request);
    assert_eq!(
        bench.call(QueuePfcenableQcfgRequest::default()).flags,
        1 << 3
    );
}
