//! The RC transport under faults.

mod link;

use std::time::Duration;

use bnxt_roce::rc::*;
use bnxt_roce::{Header, Opcode, Psn, Remote};
use link::{Frame, KEY, Link, MTU, REGION, config, lossy, pattern};
use proptest::prelude::*;

const WRITE: Operation = Operation::Write { immediate: None };
const ACK_TIMEOUT: Duration = Duration::from_nanos(4096 << 14);

fn clean(_: &mut Vec<Frame>) {}

fn remote(address: u64, length: u32) -> Remote {
    Remote {
        address,
        key: KEY,
        length,
    }
}

/// A wire that loses the first frame with this opcode and PSN.
fn lose_once(opcode: Opcode, psn: u32) -> impl FnMut(&mut Vec<Frame>) {
    let mut target = Some((opcode, psn));
    move |frames| {
        frames.retain(|Frame { header, .. }| {
            target
                .take_if(|target| *target == (header.opcode, header.psn.get()))
                .is_none()
        })
    }
}

#[test]
fn messages_are_cut_at_the_mtu_and_an_empty_one_takes_a_psn() {
    let mut link = Link::new(config());
    [0, MTU, 2 * MTU + 1]
        .into_iter()
        .for_each(|length| link.send(length));
    link.run(&mut clean);
    link.assert_delivered();
    let sent: Vec<_> = link
        .log
        .iter()
        .map(|header| (header.opcode, header.psn.get()))
        .collect();
    let expected = [
        (Opcode::SEND_ONLY, 100),
        (Opcode::SEND_ONLY, 101),
        (Opcode::SEND_FIRST, 102),
        (Opcode::SEND_MIDDLE, 103),
        (Opcode::SEND_LAST, 104),
        (Opcode::ACKNOWLEDGE, 104),
    ];
    assert_eq!(
        (&sent[..], link.log[5].msn, link.requester.deadline()),
        (&expected[..], 3, None)
    );
}

#[test]
fn lost_data_and_acks_are_made_good() {
    for (seed, loss) in [(1, 0.001), (2, 0.01), (3, 0.1)] {
        let mut link = Link::new(config());
        (0..600).for_each(|index| link.send(index * 37 % 3000));
        link.run(&mut lossy(seed, loss, 0.0));
        link.assert_delivered();
        assert!(link.counters.retransmitted > 0);
    }
}

#[test]
fn a_lost_last_packet_or_ack_is_recovered_by_the_timer() {
    for opcode in [Opcode::SEND_LAST, Opcode::ACKNOWLEDGE] {
        let mut link = Link::new(config());
        let start = link.now;
        link.send(MTU + 1);
        link.run(&mut lose_once(opcode, 101));
        link.assert_delivered();
        assert_eq!((link.counters.timeouts, link.now - start), (1, ACK_TIMEOUT));
    }
}

#[test]
fn after_a_loss_the_timer_starts_early_and_costs_no_retry() {
    let mut link = Link::new(config());
    link.send(2 * MTU);
    link.run(&mut lose_once(Opcode::SEND_FIRST, 100));
    let start = link.now;
    link.send(1);
    link.run(&mut lose_once(Opcode::SEND_ONLY, 102));
    assert_eq!(link.now - start, ACK_TIMEOUT / 16);
    let start = link.now;
    link.send(1);
    link.run(&mut Vec::clear);
    assert_eq!(
        link.now - start,
        ACK_TIMEOUT / 16 + ACK_TIMEOUT / 4 + ACK_TIMEOUT * (1 + 2 + 6 * 4)
    );
}

#[test]
fn a_silent_peer_exhausts_the_retries() {
    let mut link = Link::new(config());
    let start = link.now;
    link.send(1);
    link.run(&mut Vec::clear);
    assert_eq!(
        (link.failure, link.log.len()),
        (Some(Failure::RetriesExceeded), 8)
    );
    assert_eq!(link.now - start, ACK_TIMEOUT * (1 + 2 + 6 * 4));
}

#[test]
fn a_gap_gets_one_nak_and_is_resent_from_there() {
    let mut link = Link::new(config());
    (0..6).for_each(|_| link.send(1));
    let mut frames = link.requests();
    let late = frames.remove(2);
    // Each answer goes out at once, so that several NAKs could not pass as one.
    for frame in frames.iter().chain([&late]) {
        link.deliver_request(frame);
        let naks = link
            .responses()
            .into_iter()
            .filter(|frame| frame.header.syndrome != Syndrome::Ack.encode());
        naks.for_each(|nak| link.deliver_response(&nak));
    }
    assert_eq!(link.acknowledgements(Syndrome::Sequence), [102]);
    let before = link.log.len();
    link.run(&mut clean);
    link.assert_delivered();
    assert_eq!(
        (link.log[before].psn.get(), link.counters.timeouts),
        (102, 0)
    );
}

#[test]
fn a_duplicate_is_acknowledged_and_takes_no_buffer() {
    let mut link = Link::new(config());
    link.host.buffers = 2;
    link.send(5);
    let frame = link.requests().remove(0);
    for _ in 0..2 {
        link.deliver_request(&frame);
        link.responses();
    }
    assert_eq!(link.acknowledgements(Syndrome::Ack), [100, 100]);
    assert_eq!(
        (
            link.host.buffers,
            link.host.received.len(),
            link.counters.duplicates
        ),
        (1, 1, 1)
    );
}

#[test]
fn old_and_future_acknowledgements_are_ignored() {
    let mut link = Link::new(config());
    link.send(1);
    let frame = link.requests().remove(0);
    for syndrome in [
        Syndrome::Ack,
        Syndrome::Sequence,
        Syndrome::NotReady(1),
        Syndrome::Fatal(Nak::RemoteAccess),
    ] {
        for psn in [99, 102, 0x80_0064] {
            let header = Header {
                syndrome: syndrome.encode(),
                ..Header::new(Opcode::ACKNOWLEDGE, 3, Psn::new(psn))
            };
            link.deliver_response(&Frame {
                header,
                payload: Vec::new(),
            });
        }
    }
    assert!(link.completed.is_empty() && link.requests().is_empty());
    assert_eq!(link.counters.stray_responses, 12);
    link.deliver_request(&frame);
    link.run(&mut clean);
    link.assert_delivered();
}

#[test]
fn rnr_retries_wait_their_time_and_end_at_the_limit() {
    let mut link = Link::new(RequesterConfig {
        rnr_retries: 3,
        ..config()
    });
    let start = link.now;
    link.host.buffers = 0;
    link.send(3 * MTU);
    link.run(&mut clean);
    assert_eq!(link.failure, Some(Failure::RnrRetriesExceeded));
    assert_eq!(link.acknowledgements(Syndrome::NotReady(12)), [100; 4]);
    assert_eq!(link.now - start, 3 * Duration::from_micros(640));
}

#[test]
fn seven_rnr_retries_are_endless() {
    let mut link = Link::new(config());
    link.host.buffers = 0;
    link.send(1);
    for _ in 0..100 {
        link.round(&mut clean);
        link.expire();
    }
    link.host.buffers = 1;
    link.run(&mut clean);
    link.assert_delivered();
    assert_eq!(link.counters.rnr_naks, 100);
}

#[test]
fn the_psn_wraps_inside_a_message_under_loss() {
    for seed in 0..50 {
        let mut link = Link::new(RequesterConfig {
            first_psn: Psn::new(0xff_ffff - seed as u32),
            ..config()
        });
        (0..4).for_each(|_| link.send(30 * MTU + 7));
        link.run(&mut lossy(seed, 0.05, 0.02));
        link.assert_delivered();
    }
}

#[test]
fn bad_requests_are_refused_and_write_nothing() {
    let send = Operation::Send { immediate: None };
    let denied = |access, denial| (Fault::Denied(access, denial), Nak::RemoteAccess);
    for (operation, remote, (fault, nak)) in [
        (
            send,
            remote(0, 2 * MTU),
            (Fault::BufferTooSmall, Nak::InvalidRequest),
        ),
        (
            WRITE,
            Remote {
                key: 9,
                ..remote(0, 8)
            },
            denied(Access::Write, Denial::Key),
        ),
        (
            WRITE,
            remote(REGION as u64 - 300, 301),
            denied(Access::Write, Denial::Range),
        ),
        (
            Operation::Read,
            remote(u64::MAX, 8),
            denied(Access::Read, Denial::Range),
        ),
        (
            Operation::FetchAdd { add: 1 },
            remote(4, 8),
            (Fault::Misaligned, Nak::InvalidRequest),
        ),
    ] {
        let mut link = Link::new(config());
        link.host.buffer_size = MTU as usize + 1;
        link.send(1);
        link.post(operation, remote, Fence::None);
        link.post(WRITE, self::remote(0, 8), Fence::None);
        link.run(&mut clean);
        assert_eq!(
            (link.fault, link.failure),
            (Some(fault), Some(Failure::Refused(nak)))
        );
        assert_eq!(
            (link.completed, link.host.memory),
            (vec![0], vec![0; REGION])
        );
    }
}

#[test]
fn opcodes_out_of_order_and_wrong_lengths_are_refused() {
    let full = MTU as usize;
    for (packets, fault) in [
        (&[(Opcode::SEND_MIDDLE, full)][..], Fault::OpcodeOrder),
        (
            &[(Opcode::SEND_FIRST, full), (Opcode::SEND_ONLY, 1)],
            Fault::OpcodeOrder,
        ),
        (
            &[(Opcode::SEND_FIRST, full), (Opcode::WRITE_LAST, 1)],
            Fault::OpcodeOrder,
        ),
        (
            &[(Opcode::SEND_FIRST, full), (Opcode::READ_REQUEST, 0)],
            Fault::OpcodeOrder,
        ),
        (&[(Opcode::SEND_FIRST, full - 4)], Fault::LengthMismatch),
        (&[(Opcode::SEND_ONLY, full + 4)], Fault::LengthMismatch),
        (&[(Opcode::WRITE_ONLY, 12)], Fault::LengthMismatch),
        (&[(Opcode::SEND_ONLY_INVALIDATE, 0)], Fault::Unsupported),
        (&[(Opcode::READ_REQUEST, 0); 5], Fault::TooManyReads),
    ] {
        let mut link = Link::new(config());
        for (psn, (opcode, length)) in (100..).zip(packets) {
            let header = Header {
                remote: remote(0, 8),
                ..Header::new(*opcode, 2, Psn::new(psn))
            };
            link.deliver_request(&Frame {
                header,
                payload: vec![1; *length],
            });
        }
        link.responses();
        assert_eq!(
            link.acknowledgements(Syndrome::Fatal(Nak::InvalidRequest)),
            [99 + packets.len() as u32]
        );
        assert_eq!(
            (link.fault, link.host.memory),
            (Some(fault), vec![0; REGION])
        );
    }
}

#[test]
fn a_read_resumes_at_its_lost_response() {
    let mut link = Link::new(config());
    link.host.memory = pattern(9, REGION as u32);
    link.post(Operation::Read, remote(8, 4 * MTU), Fence::None);
    link.run(&mut lose_once(Opcode::READ_RESPONSE_MIDDLE, 102));
    let asked: Vec<_> = link
        .log
        .iter()
        .filter(|header| header.opcode == Opcode::READ_REQUEST)
        .map(|header| header.remote)
        .collect();
    assert_eq!(
        asked,
        [remote(8, 4 * MTU), remote(8 + u64::from(2 * MTU), 2 * MTU)]
    );
    assert_eq!(
        (&link.buffers[0][..], link.counters.timeouts),
        (&link.host.memory[8..][..4 * MTU as usize], 0)
    );
}

#[test]
fn a_repeated_atomic_acts_once() {
    let mut link = Link::new(config());
    link.host.memory[0] = 5;
    link.post(Operation::FetchAdd { add: 2 }, remote(0, 8), Fence::None);
    link.run(&mut lose_once(Opcode::ATOMIC_ACKNOWLEDGE, 100));
    assert_eq!(
        (
            link.counters.duplicates,
            link.host.memory[0],
            link.buffers[0][0]
        ),
        (1, 7, 5)
    );
}

#[test]
fn fences_and_the_read_depth_hold_requests_back() {
    let sent_at_once = |requests: &[(Operation, Fence)]| {
        let mut link = Link::new(config());
        requests
            .iter()
            .for_each(|(operation, fence)| link.post(*operation, remote(0, 8), *fence));
        link.requests().len()
    };
    assert_eq!(sent_at_once(&[(Operation::Read, Fence::None); 6]), 4);
    assert_eq!(
        sent_at_once(&[(Operation::Read, Fence::None), (WRITE, Fence::Reads)]),
        1
    );
    assert_eq!(
        sent_at_once(&[
            (WRITE, Fence::None),
            (WRITE, Fence::Reads),
            (WRITE, Fence::All)
        ]),
        2
    );
}

fn operations() -> impl Strategy<Value = (Operation, Remote)> {
    let immediate = || any::<Option<u32>>();
    let moves = prop_oneof![
        immediate().prop_map(|immediate| Operation::Send { immediate }),
        immediate().prop_map(|immediate| Operation::Write { immediate }),
        Just(Operation::Read),
    ];
    let atomics = prop_oneof![
        any::<u64>().prop_map(|add| Operation::FetchAdd { add }),
        any::<u64>().prop_map(|swap| Operation::CompareSwap { compare: 0, swap }),
    ];
    prop_oneof![
        3 => (moves, (0..4096u64, 0..2000u32).prop_map(|(address, length)| remote(address, length))),
        1 => (atomics, (0..8u64).prop_map(|word| remote(8 * word, 8))),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(200))]

    #[test]
    fn a_bad_wire_changes_no_outcome(operations in prop::collection::vec(operations(), 1..30), first_psn: u32, seed: u64) {
        let run = |wire: link::Wire<'_>| {
            let mut link = Link::new(RequesterConfig { first_psn: Psn::new(first_psn), retries: u8::MAX, ..config() });
            for (operation, remote) in &operations {
                // Without a fence, a repeated read may see what later requests wrote.
                let fence = if matches!(operation, Operation::Read | Operation::Send { .. }) { Fence::None } else { Fence::Reads };
                link.post(*operation, *remote, fence);
            }
            link.run(wire);
            assert_eq!((link.failure, link.fault), (None, None));
            (link.completed, link.buffers, link.host.memory, link.host.received)
        };
        prop_assert!(run(&mut lossy(seed, 0.1, 0.1)) == run(&mut clean));
    }

    #[test]
    fn no_packet_upsets_either_side(
        operations in prop::collection::vec(operations(), 1..8),
        packets in prop::collection::vec((0..0x20u8, 95..125u32, any::<u8>(), operations(), 0..3u32), 1..40),
    ) {
        let mut link = Link::new(config());
        operations.iter().for_each(|(operation, remote)| link.post(*operation, *remote, Fence::None));
        for (opcode, psn, syndrome, (_, remote), halves) in packets {
            link.requests();
            let header = Header { syndrome, remote, ..Header::new(Opcode(opcode), 2, Psn::new(psn)) };
            let frame = Frame { header, payload: pattern(1, halves * MTU / 2) };
            if header.opcode.is_response() { link.deliver_response(&frame) } else { link.deliver_request(&frame) }
            link.responses();
        }
        prop_assert!(link.completed.iter().copied().eq(0..link.completed.len()));
    }
}
