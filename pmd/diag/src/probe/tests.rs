use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use super::*;
use crate::{CompletionStatus, Hub};

fn failure(direction: Direction, status: CompletionStatus) -> Failure {
    Failure {
        direction,
        cq: 7,
        completion: 42,
        qpn: 0x123,
        status,
        vendor_status: 10,
    }
}

fn traced(probe: &Probe) -> Vec<TraceRecord> {
    let mut records = Vec::new();
    probe.slot.trace.read(Some(0), &mut 0, &mut records);
    records
}

#[test]
fn counts_add_up_over_threads_and_outlive_a_probe() {
    let hub = Hub::new();
    let (first, second, control) = (hub.core_probe(0), hub.core_probe(1), hub.control_probe());
    first.add(Counter::TxPackets, 3);
    first.set(Gauge::BuffersTotal, 100);
    second.add(Counter::TxPackets, 4);
    second.completed(Direction::Receive, Class::Success, 32);
    second.set_cpu(5);
    control.dropped(DropReason::BadMad, 2);
    assert_eq!(hub.stats().total.buffers.total, 100);

    drop(first);
    hub.core_probe(0).add(Counter::TxPackets, 10);
    let stats = hub.stats();
    assert_eq!(hub.slots().len(), 3, "the slot is reused");
    assert_eq!(stats.total.counter(Counter::TxPackets), 17);
    assert_eq!(stats.cores[0].tally.counter(Counter::TxPackets), 13);
    assert_eq!((stats.cores[0].cpu, stats.cores[1].cpu), (None, Some(5)));
    assert_eq!(stats.total.completions.success, 32);
    assert_eq!(stats.total.send_completions.success, 0);
    assert_eq!(stats.control.dropped(DropReason::BadMad), 2);
    assert_eq!(stats.total.buffers.total, 0, "levels go with their probe");
}

#[test]
fn only_errors_are_traced_by_default_but_all_are_counted() {
    let hub = Hub::new();
    let probe = hub.core_probe(0);
    probe.trace_success(Direction::Send, 1, 1);
    probe.failed(failure(Direction::Send, CompletionStatus::WrFlushErr));
    probe.failed(failure(Direction::Receive, CompletionStatus::LocLenErr));
    let [record] = &traced(&probe)[..] else {
        panic!("expected one record");
    };
    assert_eq!(
        (record.direction, record.class),
        (Direction::Receive, Class::Error)
    );
    assert_eq!(record.status, Some(CompletionStatus::LocLenErr));
    assert_eq!((record.qpn, record.vendor_status), (Some(0x123), Some(10)));
    let completions = hub.stats().total.completions;
    assert_eq!((completions.flush, completions.error), (1, 1));
}

#[test]
fn directions_are_switched_separately_and_a_success_has_only_ids() {
    let hub = Hub::new();
    let probe = hub.core_probe(0);
    hub.set_trace_classes(TraceClasses::NONE.with(Direction::Send, Class::Success));
    probe.trace_success(Direction::Receive, 1, 1);
    probe.trace_success(Direction::Send, u32::MAX, u64::MAX);
    probe.failed(failure(Direction::Send, CompletionStatus::RetryExcErr));
    let expected = serde_json::json!([{
        "core": 0, "direction": "send", "class": "success", "cq": u32::MAX, "completion": u64::MAX,
    }]);
    assert_eq!(serde_json::to_value(traced(&probe)).unwrap(), expected);
}

#[test]
fn a_racing_reader_gets_whole_records_and_counts_the_rest() {
    const RECORDS: u64 = 300_000;
    let hub = Hub::new();
    hub.set_trace_classes(TraceClasses::NONE.with(Direction::Send, Class::Success));
    let probe = hub.core_probe(0);
    let slot = Arc::clone(&probe.slot);
    let done = &AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(move || {
            (0..RECORDS).for_each(|id| probe.trace_success(Direction::Send, id as u32, id));
            done.store(true, Ordering::Release);
        });
        let (mut cursor, mut accounted) = (0, 0);
        while !done.load(Ordering::Acquire) || cursor < RECORDS {
            let mut records = Vec::new();
            accounted += slot.trace.read(None, &mut cursor, &mut records);
            for record in records {
                assert_eq!(
                    (record.cq.into(), record.completion),
                    (accounted, accounted)
                );
                accounted += 1;
            }
        }
        assert_eq!(accounted, RECORDS);
    });
}

#[test]
fn a_full_capture_ring_counts_what_it_misses_and_wraps_intact() {
    let probe = Hub::new().core_probe(0);
    let ring = &probe.slot.capture;
    ring.prepare(60_001);
    let payload: Vec<u8> = (0..65_520_u32).map(|index| (index % 251) as u8).collect();
    for round in 1..=2 {
        (0..100).for_each(|_| probe.capture(&[round; 20], 0x86dd, &payload));
        let packets: Vec<_> = std::iter::from_fn(|| ring.pop()).collect();
        assert_eq!(packets.len(), 69);
        assert_eq!(ring.missed(), 31 * u64::from(round));
        let expected = [&[round; 20][..], &[0x86, 0xdd, 0, 0], &payload[..60_001]].concat();
        assert!(packets.iter().all(|p| p.bytes == expected && p.cut == 5519));
    }
}
