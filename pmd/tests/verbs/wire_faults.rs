//! What an application sees when the wire reorders, repeats, damages or forges frames.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use bnxt_roce::rc::Syndrome;
use bnxt_roce::{Envelope, Header, Opcode, Packet};
use bnxt_sim::wire::{Faults, Verdict};
use bnxt_sim::{Fault, RdmaCounters};
use pmd::verbs::{Access, QpOptions, Request, Status};

use crate::datagrams::resolve;
use crate::pair::{A, B, Pair, on_both_chips, pattern};

const MTU: u16 = 256;
const QKEY: u32 = 0x1111;

/// Lets `judge` decide on each RoCE frame that `host` sends, by its number. Returns them as sent.
fn tap(
    pair: &mut Pair,
    host: usize,
    mut judge: impl FnMut(usize, &mut Vec<u8>) -> Verdict + Send + 'static,
) -> Arc<Mutex<Vec<Vec<u8>>>> {
    let frames = Arc::<Mutex<Vec<_>>>::default();
    let log = Arc::clone(&frames);
    pair.net[host].card.set_tap(Some(Box::new(move |frame| {
        if Packet::parse(frame).is_err() {
            return Verdict::Pass;
        }
        let mut log = log.lock().unwrap();
        log.push(frame.clone());
        judge(log.len() - 1, frame)
    })));
    frames
}

/// `frame` with other transport headers, and a good ICRC.
fn forge(frame: &[u8], change: impl FnOnce(Header) -> Header) -> Vec<u8> {
    let packet = Packet::parse(frame).unwrap();
    let (envelope, header, payload) = (
        Envelope::new(&packet.flow()),
        change(packet.header),
        packet.payload,
    );
    let mut forged = vec![0; envelope.frame_length(header.opcode, payload.len())];
    let fill = |room: &mut [u8]| {
        room.copy_from_slice(payload);
        Ok::<_, ()>(())
    };
    envelope
        .write(&mut forged, &header, payload.len(), fill)
        .unwrap();
    forged
}

fn counters(pair: &Pair, host: usize) -> RdmaCounters {
    pair.net[host].card.counters().rdma
}

#[test]
fn a_late_packet_causes_one_nak_and_no_disorder() {
    on_both_chips(|pair| {
        let [a, b] = pair.connect(QpOptions::reliable());
        tap(pair, A, |number, _| {
            if number == 3 {
                Verdict::Delay
            } else {
                Verdict::Pass
            }
        });
        pair.fill(B, b, 10, 8);
        (0..10).for_each(|index| pair.post(A, a, Request::send(), &[index]));
        (0..10).for_each(|index| assert_eq!(pair.message(B).1, [index]));
        let RdmaCounters {
            sequence_naks,
            timeouts,
            ..
        } = counters(pair, A);
        assert_eq!((sequence_naks, timeouts), (1, 0));
        pair.assert_at_rest(B);
    });
}

#[test]
fn duplicates_use_no_buffer_and_stray_acks_complete_nothing() {
    on_both_chips(|pair| {
        let [a, b] = pair.connect(QpOptions::reliable());
        tap(pair, A, |_, _| Verdict::Duplicate);
        let acks = tap(pair, B, |number, _| {
            if number == 0 {
                Verdict::Drop
            } else {
                Verdict::Pass
            }
        });
        pair.fill(B, b, 2, 8);
        pair.post(A, a, Request::send().id(1).signalled(), b"one");
        assert_eq!(pair.message(B).1, b"one");
        pair.settle();
        let ack = acks.lock().unwrap()[0].clone();
        for distance in [1, 1000, u32::MAX] {
            pair.net[A].card.inject_frame(&forge(&ack, |header| Header {
                psn: header.psn + distance,
                ..header
            }));
        }
        assert_eq!(pair.done(A).0, 1);
        assert_eq!(
            (
                counters(pair, A).stray_responses,
                counters(pair, A).timeouts
            ),
            (3, 1)
        );
        pair.post(A, a, Request::send(), b"two");
        assert_eq!(pair.message(B).1, b"two");
        pair.assert_at_rest(B);
    });
}

#[test]
fn bad_or_unexpected_datagrams_are_counted_and_harm_nothing() {
    on_both_chips(|pair| {
        let [a, b] = [A, B].map(|host| {
            pair.core(host)
                .create_qp(QpOptions::datagram(QKEY))
                .unwrap()
        });
        let receiver = pair.core(B).endpoint(b).unwrap();
        let host = resolve(pair, receiver.address).unwrap();
        let sent = tap(pair, A, |_, _| Verdict::Pass);
        pair.post(
            A,
            a,
            Request::send_to(host.address(receiver.qpn, QKEY)),
            b"data",
        );
        pair.settle();
        pair.fill(B, b, 1, 8);
        let good = sent.lock().unwrap()[0].clone();
        let (last, rest) = good.split_last().unwrap();
        for frame in [
            [rest, &[!last]].concat(),
            rest.to_vec(),
            forge(&good, |header| Header {
                qkey: !QKEY,
                ..header
            }),
            forge(&good, |header| Header {
                pkey: 0x8002,
                ..header
            }),
            forge(&good, |header| Header {
                dest_qpn: 0xab_cdef,
                ..header
            }),
            good,
        ] {
            pair.net[B].card.inject_frame(&frame);
        }
        assert_eq!(pair.message(B).1, b"data");
        let RdmaCounters {
            no_buffer,
            malformed,
            misaddressed,
            qp_errors,
            ..
        } = counters(pair, B);
        assert_eq!(
            (no_buffer, malformed, misaddressed, qp_errors),
            (1, 2, 3, 0)
        );
        pair.assert_at_rest(B);
    });
}

#[test]
fn a_sender_with_endless_rnr_retries_waits_for_a_buffer() {
    on_both_chips(|pair| {
        let [a, b] = pair.connect(QpOptions::reliable().rnr_retries(7));
        pair.post(A, a, Request::send(), b"patient");
        pair.net.run_for(Duration::from_millis(100));
        assert!(counters(pair, A).rnr_naks > 7);
        pair.fill(B, b, 1, 8);
        assert_eq!(pair.message(B).1, b"patient");
    });
}

#[test]
fn the_psn_wraps_inside_a_message_under_loss() {
    const PSNS: u32 = 1 << 24;
    const NEAR: u32 = PSNS / 1024;
    on_both_chips(|pair| {
        let options = QpOptions::reliable()
            .mtu(MTU)
            .send_depth(2)
            .receive_depth(2)
            .remote_access(Access::WRITE);
        // A QP draws its first PSN at random, so draw until one is near the end.
        let (a, near) = loop {
            let qp = pair.core(A).create_qp(options.clone()).unwrap();
            let endpoint = pair.core(A).endpoint(qp).unwrap();
            if PSNS - endpoint.psn < NEAR {
                break (qp, endpoint);
            }
            pair.core(A).close_qp(qp).unwrap();
            pair.until_closed(A);
        };
        let b = pair.core(B).create_qp(options).unwrap();
        let far = pair.core(B).endpoint(b).unwrap();
        for (host, qp, peer) in [(A, a, far), (B, b, near)] {
            pair.core(host).connect_qp(qp, peer).unwrap();
            pair.next(host);
            pair.net[host].card.inject(Fault::Wire(Faults {
                loss: 0.02,
                ..Faults::default()
            }));
        }
        let data = pattern((PSNS - near.psn + 100) as usize * usize::from(MTU), 6);
        let source = pair.core(A).register(data.len(), Access::NONE).unwrap();
        let target = pair.core(B).register(data.len(), Access::WRITE).unwrap();
        source.write(0, &data).unwrap();
        let (request, slice) = (
            Request::write(target.remote()).signalled(),
            source.slice(0, data.len()).unwrap(),
        );
        pair.core(A)
            .sends(a)
            .unwrap()
            .post_slice(request, slice)
            .unwrap();
        pair.done(A);
        let mut written = vec![0; data.len()];
        target.read(0, &mut written).unwrap();
        assert!(written == data && counters(pair, A).retransmitted > 0);
    });
}

#[test]
fn an_oversize_send_fails_both_ends_and_stays_in_its_buffer() {
    on_both_chips(|pair| {
        let [a, b] = pair.connect(QpOptions::reliable().mtu(MTU));
        let region = pair.core(B).register(1000, Access::NONE).unwrap();
        pair.core(B)
            .receives(b)
            .unwrap()
            .post_slice(7, region.slice(0, 300).unwrap())
            .unwrap();
        pair.post(A, a, Request::send(), &[1; 1000]);
        assert_eq!(pair.until_closed(A).1, Some(Status::REMOTE_INVALID_REQUEST));
        assert_eq!(pair.until_closed(B).0, [(7, Some(Status::LOCAL_LENGTH))]);
        let mut beyond = [1; 700];
        region.read(300, &mut beyond).unwrap();
        assert_eq!(beyond, [0; 700]);
    });
}

#[test]
fn opcodes_out_of_order_get_a_nak_and_close_the_connection() {
    on_both_chips(|pair| {
        let [a, b] = pair.connect(QpOptions::reliable().mtu(MTU));
        tap(pair, A, |_, frame| {
            *frame = forge(frame, |header| Header {
                opcode: Opcode::SEND_FIRST,
                ..header
            });
            Verdict::Pass
        });
        let answers = tap(pair, B, |_, _| Verdict::Pass);
        pair.fill(B, b, 1, 1000);
        pair.post(A, a, Request::send(), &[1; 2 * MTU as usize]);
        assert_eq!(pair.until_closed(A).1, Some(Status::REMOTE_INVALID_REQUEST));
        assert!(pair.until_closed(B).1.is_some());
        let syndrome = Packet::parse(&answers.lock().unwrap()[0])
            .unwrap()
            .header
            .syndrome;
        assert!(matches!(
            Syndrome::decode(syndrome),
            Some(Syndrome::Fatal(_))
        ));
        [A, B]
            .into_iter()
            .for_each(|host| pair.assert_at_rest(host));
    });
}
