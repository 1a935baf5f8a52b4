//! Completion queues and their events.

use bnxt_hsi::cqe::kind::{RECEIVE_RC, REQUEST, TERMINAL};
use bnxt_hsi::cqe::{self, notification, receive_status};
use bnxt_hsi::doorbell::{Doorbell, Kind};
use bnxt_hsi::rcfw::*;
use bnxt_hsi::regs::Chip;
use bnxt_hsi::wqe::{self, flags, kind};
use zerocopy::transmute;

use super::node::{CHIPS, CQ_SIZE, Node, pair, settle};
use super::queue_pair::{QueuePair, Receives, request, sge};
use crate::ViolationKind;
use crate::rdma::{CqeDamage, RdmaFault};
use crate::wire::Verdict;

/// A connection that carries empty messages from `a` to `b`.
struct Stream {
    a: Node,
    b: Node,
    from: QueuePair,
    to: QueuePair,
}

impl Stream {
    fn new(chip: Chip) -> Self {
        let [mut a, mut b] = pair(chip);
        let [from, to] = QueuePair::connected(&mut a, &mut b, None);
        Self { a, b, from, to }
    }

    fn deliver(&mut self, flags: u8) {
        self.to.rq.post(&mut self.b, 0, &[sge(0, 0)]);
        self.from.post(
            &mut self.a,
            wqe::Rdma {
                flags,
                ..request(kind::SEND, &[])
            },
            &[],
            Some(0),
        );
        settle(&mut [&mut self.a, &mut self.b]);
    }

    /// Rings the receiver's CQ, and says how many notifications there have been since last time.
    fn ring(&mut self, kind: Kind, toggle: u8) -> usize {
        let cq = &self.b.cq;
        self.b.doorbell(
            Doorbell::roce(kind, cq.id)
                .with_index(cq.position.index)
                .with_toggle(toggle),
        );
        self.b.notifications().len()
    }
}

#[test]
fn an_armed_cq_notifies_once_and_destroying_it_gives_the_total() {
    for chip in CHIPS {
        let mut stream = Stream::new(chip);
        assert_eq!(
            stream.ring(Kind::CqArmEnable, 0) + stream.ring(Kind::CqArmSolicited, 0),
            0
        );
        stream.deliver(0);
        assert!(stream.b.notifications().is_empty());
        (0..2).for_each(|_| stream.deliver(flags::SOLICITED));
        let [entry] = stream.b.notifications()[..] else {
            panic!("not one notification")
        };
        let toggle = entry.type_toggle >> notification::TOGGLE_SHIFT;
        assert_eq!(
            (entry.type_toggle & notification::KIND_MASK, toggle),
            (notification::CQ, u8::from(chip == Chip::P7))
        );
        // Unread entries fire it at once, but only when it has been enabled again.
        assert_eq!(
            (
                stream.ring(Kind::CqArmAll, toggle),
                stream.ring(Kind::CqArmEnable, toggle)
            ),
            (0, 1)
        );
        stream.b.run(DestroyQp {
            qp_id: stream.to.number.into(),
            ..Default::default()
        });
        let reply: DestroyCqReply = transmute!(stream.b.try_run(DestroyCq {
            cq_id: stream.b.cq.id.into(),
            ..Default::default()
        }));
        assert_eq!(reply.total_nq_events, 2);
    }
}

#[test]
fn arming_needs_enabling_and_on_p7_the_latest_toggle() {
    let mut stream = Stream::new(Chip::P7);
    stream.deliver(0);
    assert_eq!(
        (stream.ring(Kind::CqArmAll, 0), stream.b.violations()),
        (0, vec![ViolationKind::Doorbell])
    );
    assert_eq!(
        stream.ring(Kind::CqArmEnable, 0) + stream.ring(Kind::CqArmAll, 3),
        0
    );
    assert_eq!(stream.ring(Kind::CqArmAll, 0), 1);
}

#[test]
fn one_entry_covers_the_signalled_sends_and_no_later_one() {
    for chip in CHIPS {
        let Stream {
            mut a,
            mut b,
            mut from,
            mut to,
        } = Stream::new(chip);
        for flags in [flags::SIGNAL, 0, flags::SIGNAL, 0] {
            to.rq.post(&mut b, 0, &[sge(0, 0)]);
            from.post(
                &mut a,
                wqe::Rdma {
                    flags,
                    ..request(kind::SEND, &[])
                },
                &[],
                Some(0),
            );
        }
        settle(&mut [&mut a, &mut b]);
        let [entry] = a.completions()[..] else {
            panic!("not one entry")
        };
        let entry: cqe::Request = transmute!(entry);
        assert_eq!(entry.sq_consumer, 3);
    }
}

#[test]
fn an_overrun_is_reported_and_fails_the_qps_of_that_cq() {
    for (chip, is_injected) in CHIPS.into_iter().zip([false, true]) {
        let mut stream = Stream::new(chip);
        let bystander = QueuePair::datagram(&mut stream.b);
        if is_injected {
            stream
                .b
                .engine
                .inject(&mut stream.b.host, RdmaFault::CqOverrun { qpn: None });
        }
        // Reading is not enough: the card knows only what the doorbell tells it.
        for _ in 0..if is_injected { 1 } else { CQ_SIZE } {
            stream.deliver(0);
            stream.b.peek_completions();
        }
        let events: Vec<_> = stream
            .b
            .read_events()
            .iter()
            .map(|event| (event.event, event.xid.get()))
            .collect();
        let qp_error = |qp: &QueuePair| (QpErrorEvent::EVENT, qp.number);
        assert_eq!(
            events,
            [
                (CqErrorEvent::EVENT, stream.b.cq.id),
                qp_error(&stream.to),
                qp_error(&bystander)
            ]
        );
        assert_eq!(
            stream.b.violations().contains(&ViolationKind::Overflow),
            !is_injected
        );
        assert_eq!(stream.a.outcomes()[..].last(), Some(&(TERMINAL, 0)));
    }
}

#[test]
fn injected_damage_hits_one_completion() {
    let mut stream = Stream::new(Chip::P5);
    let fault = RdmaFault::ExtraCqe {
        qpn: Some(stream.to.number),
        damage: CqeDamage::Length,
    };
    stream.b.engine.inject(&mut stream.b.host, fault);
    stream.a.engine.inject(
        &mut stream.a.host,
        RdmaFault::CorruptCqe {
            qpn: None,
            damage: CqeDamage::Kind,
        },
    );
    (0..2).for_each(|_| stream.deliver(flags::SIGNAL));
    let length = |entry: cqe::Base| {
        cqe::ReceiveRc {
            ..transmute!(entry)
        }
        .length
        .get()
    };
    assert!(
        stream
            .b
            .completions()
            .into_iter()
            .map(length)
            .eq([u32::MAX, 0, 0])
    );
    assert!(
        stream
            .a
            .outcomes()
            .into_iter()
            .map(|(kind, _)| kind == REQUEST)
            .eq([false, true])
    );
}

#[test]
fn a_qp_that_is_stopped_gives_back_its_srq_buffer_and_says_that_it_was_the_last() {
    let [mut a, mut b] = pair(Chip::P7);
    let mut srq = Receives::shared(&mut b);
    let [mut from, to] = QueuePair::connected(&mut a, &mut b, Some(&srq));
    let (source, sink) = (a.page(), b.page());
    (8..10).for_each(|tag| srq.post(&mut b, tag, &[sge(sink, 2000)]));
    b.doorbell(Doorbell::roce(Kind::SrqArmEnable, srq.id));
    b.doorbell(Doorbell::roce(Kind::SrqArm, srq.id).with_index(2));
    a.port.tx.set_tap(Some(Box::new(|frame| {
        if frame.len() > 1024 {
            Verdict::Pass
        } else {
            Verdict::Drop
        }
    })));
    from.send(&mut a, &[sge(source, 1100)]);
    settle(&mut [&mut a, &mut b]);
    assert_eq!(b.notifications()[0].event, notification::SRQ_THRESHOLD);
    b.run(to.transition(&b, qp_state::ERR));
    assert_eq!(
        b.outcomes(),
        [(RECEIVE_RC, receive_status::FLUSHED), (TERMINAL, 0)]
    );
    let [event] = *b.read_events() else {
        panic!("not one event")
    };
    let event: QpErrorEvent = transmute!(event);
    assert_eq!((event.requester_reason, event.responder_reason), (0, 0));
}
