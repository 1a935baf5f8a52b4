//! The queues alone, with CQEs written here in the card's place.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;

use bnxt_hsi::cqe::{self, kind, receive_flags, receive_status, request_status};
use zerocopy::transmute;

use super::*;
use crate::queues::tests::{space, writer};
use crate::queues::{
    CompletionRing, Format, Opcode, Operation, ReceiveRing, RecvCompletion, Request, SendRing,
    SendShape, Sge, SharedReceiveRing, WqeMode,
};
use crate::{CqId, QpKind, QpState, Qpn, RemoteAccess, SrqId, Transition};

const QP: u64 = 7;
const SRQ: u64 = 9;
const DEPTH: u32 = 8;
const DATA: Sge = Sge {
    address: 0x1000,
    key: 1,
    len: 64,
};
const SIGNALLED: Request = Request {
    flags: Request::SIGNAL,
    ..Request::new(Operation::Send)
};

/// A buffer whose count shows whether a queue still holds it.
type Buffer = Rc<()>;

#[derive(Debug, PartialEq)]
enum Heard {
    Sent(u64),
    Received(u64),
    Failed(u64, WcStatus),
    QpFailed,
    Refused,
}

#[derive(Default)]
struct Log {
    heard: Vec<Heard>,
    room: Option<usize>,
    panics_at: Option<u64>,
}

impl Log {
    fn push(&mut self, id: u64, heard: Heard) {
        assert!(!self.is_full());
        self.heard.push(heard);
        self.room = self.room.map(|room| room - 1);
        assert!(self.panics_at != Some(id));
    }
}

impl Handler<Buffer> for Log {
    fn sent(&mut self, _: u64, id: u64, _: SendCompletion, _: Option<Buffer>) {
        self.push(id, Heard::Sent(id));
    }

    fn received(&mut self, _: u64, _: Qpn, id: u64, _: &RecvCompletion, _: Option<Buffer>) {
        self.push(id, Heard::Received(id));
    }

    fn failed(&mut self, _: u64, failed: Failed, _: Option<Buffer>) {
        self.push(failed.id, Heard::Failed(failed.id, failed.status));
    }

    fn qp_failed(&mut self, _: u64) {
        self.heard.push(Heard::QpFailed);
    }

    fn refused(&mut self) {
        self.heard.push(Heard::Refused);
    }

    fn is_full(&self) -> bool {
        self.room == Some(0)
    }
}

struct Owner {
    qp: Qp<Buffer>,
    srq: Srq<Buffer>,
}

impl Queues<Buffer> for Owner {
    fn qp(&mut self, handle: u64) -> Option<&mut Qp<Buffer>> {
        self.qp.qp(handle)
    }

    fn srq(&mut self, handle: u64) -> Option<&mut Srq<Buffer>> {
        (handle == SRQ).then_some(&mut self.srq)
    }
}

struct TestCq {
    cq: Cq,
    written: usize,
}

impl TestCq {
    fn new(id: u32) -> Self {
        let ring = CompletionRing::new(&space(), 2 * DEPTH).unwrap();
        Self {
            cq: Cq::from_ring(ring, CqId(id), writer().0),
            written: 0,
        }
    }

    fn write(&mut self, cqe: [u8; cqe::SIZE]) {
        self.cq.ring.produce(self.written, cqe);
        self.written += 1;
    }

    fn sends_end(&mut self, consumer: u16, status: u8) {
        self.write(transmute!(cqe::Request {
            qp_handle: QP.into(),
            sq_consumer: consumer.into(),
            type_toggle: kind::REQUEST,
            status,
            ..Default::default()
        }));
    }

    fn receive_ends(&mut self, tag: u32, length: u32, status: u8, flags: u16) {
        self.write(transmute!(cqe::ReceiveRc {
            qp_handle: QP.into(),
            length: length.into(),
            tag: tag.into(),
            type_toggle: kind::RECEIVE_RC,
            status,
            flags: flags.into(),
            ..Default::default()
        }));
    }

    fn poll(&mut self, owner: &mut Owner, room: Option<usize>) -> Vec<Heard> {
        let mut log = Log {
            room,
            ..Log::default()
        };
        self.cq.poll(owner, &mut log);
        log.heard
    }
}

fn transition(state: QpState) -> Transition {
    Transition {
        state,
        mtu: 1024,
        peer: None,
        send_psn: Some(0),
    }
}

/// An RC QP in RTS whose sends complete on CQ 1.
fn owner(wqe_mode: WqeMode, receive_cq: u32, is_shared: bool) -> Owner {
    let (dma, sges) = (space(), wqe_mode.max_sges());
    let shape = SendShape {
        depth: DEPTH,
        sges,
        inline: 0,
        reliable: true,
    };
    let sq = SendRing::new(
        &dma,
        Format {
            wqe_mode,
            msn_table: false,
        },
        shape,
    )
    .unwrap();
    let rq = (!is_shared).then(|| ReceiveRing::new(&dma, wqe_mode, DEPTH, sges).unwrap());
    let info = QpInfo {
        qpn: Qpn(2),
        handle: QP,
        kind: QpKind::Connected {
            access: RemoteAccess::default(),
        },
        wqe_mode,
        send_cq: CqId(1),
        receive_cq: CqId(receive_cq),
        srq: is_shared.then_some(SRQ),
        peer: None,
        mtu: 1024,
    };
    let mut qp = Qp::from_rings(sq, rq, info);
    qp.apply(transition(QpState::Rts));
    let shared = SharedReceiveRing::new(&dma, DEPTH).unwrap();
    Owner {
        qp,
        srq: Srq::from_ring(shared, SrqId(1), SRQ, DEPTH),
    }
}

/// With the sends 0, 1 and 2 and the receives 10 and 11, each of which holds the buffer.
fn busy(receive_cq: u32) -> (Owner, TestCq, Buffer) {
    let (mut owner, buffer) = (owner(WqeMode::Static, receive_cq, false), Buffer::default());
    for id in 0..3 {
        owner.qp.sq.post(&SIGNALLED, id, DATA, Some(buffer.clone()));
    }
    for id in 10..12 {
        owner
            .qp
            .rq
            .as_mut()
            .unwrap()
            .post(id, DATA, Some(buffer.clone()));
    }
    (owner, TestCq::new(1), buffer)
}

fn flushed(ids: impl IntoIterator<Item = u64>) -> Vec<Heard> {
    ids.into_iter()
        .map(|id| Heard::Failed(id, WcStatus::WrFlushErr))
        .collect()
}

#[test]
fn a_poll_stops_at_exactly_n_even_inside_one_cqe_or_a_flush() {
    let (mut owner, mut cq, _) = busy(1);
    cq.sends_end(2, cqe::STATUS_OK);
    cq.receive_ends(0, 64, cqe::STATUS_OK, 0);
    cq.cq.flush_qp(&mut owner, QP, None);
    assert_eq!(cq.poll(&mut owner, Some(0)), []);
    assert_eq!(cq.poll(&mut owner, Some(1)), [Heard::Sent(0)]);
    assert_eq!(
        cq.poll(&mut owner, Some(2)),
        [Heard::Sent(1), Heard::Received(10)]
    );
    assert_eq!(cq.poll(&mut owner, Some(1)), flushed([2]));
    assert_eq!(cq.poll(&mut owner, Some(5)), flushed([11]));
    assert!(!cq.cq.has_work());
    assert_eq!(
        cq.cq.counts,
        Counts {
            sends: 2,
            receives: 1
        }
    );
}

#[test]
fn nothing_fails_and_no_buffer_returns_before_the_card_has_stopped_the_qp() {
    let (mut owner, mut cq, buffer) = busy(1);
    cq.sends_end(2, request_status::RETRIES_EXCEEDED);
    assert_eq!(cq.poll(&mut owner, None), [Heard::Sent(0), Heard::QpFailed]);
    assert_eq!(
        (owner.qp.state(), Rc::strong_count(&buffer)),
        (QpState::Failing, 5)
    );

    cq.cq.flush_qp(&mut owner, QP, Some(Cause::Unknown));
    let heard = cq.poll(&mut owner, None);
    assert_eq!(heard[0], Heard::Failed(1, WcStatus::RetryExcErr));
    assert_eq!(heard[1..], flushed([2, 10, 11]));
    let evidence = owner.qp.evidence();
    assert_eq!(
        (evidence.status, evidence.flushed),
        (WcStatus::RetryExcErr, 3)
    );
    assert_eq!(
        (owner.qp.state(), Rc::strong_count(&buffer)),
        (QpState::Error, 1)
    );
}

#[test]
fn a_cqe_that_fits_no_request_fails_its_qp_and_completes_nothing() {
    let forgeries: [fn(&mut TestCq); 5] = [
        |cq| cq.sends_end(4, cqe::STATUS_OK),
        |cq| cq.receive_ends(1, 64, cqe::STATUS_OK, 0),
        |cq| cq.receive_ends(0, 65, cqe::STATUS_OK, 0),
        |cq| cq.receive_ends(0, 64, cqe::STATUS_OK, receive_flags::SRQ),
        |cq| cq.receive_ends(1, 0, receive_status::LOCAL_LENGTH, 0),
    ];
    for forge in forgeries {
        let (mut owner, mut cq, buffer) = busy(1);
        forge(&mut cq);
        assert_eq!(cq.poll(&mut owner, None), [Heard::Refused, Heard::QpFailed]);
        assert_eq!(owner.qp.evidence().status, WcStatus::GeneralErr);
        assert_eq!(Rc::strong_count(&buffer), 6);
    }
}

#[test]
fn each_queue_is_flushed_on_its_own_cq_and_again_after_a_later_post() {
    let (mut owner, mut sends, _) = busy(2);
    let mut receives = TestCq::new(2);
    for cq in [&mut sends, &mut receives] {
        cq.cq.flush_qp(&mut owner, QP, None);
    }
    assert_eq!(receives.poll(&mut owner, None), flushed([10, 11]));
    assert_eq!(sends.poll(&mut owner, None), flushed([0, 1, 2]));
    owner
        .qp
        .sq
        .post_inline(&Request::new(Operation::Send), 3, b"late");
    sends.cq.flush_qp(&mut owner, QP, None);
    assert_eq!(sends.poll(&mut owner, None), flushed([3]));
    assert_eq!(owner.qp.evidence().status, WcStatus::Success);
}

#[test]
fn a_reset_forgets_requests_and_their_cqes_across_the_rings_end() {
    let (mut owner, mut cq, buffer) = busy(1);
    for _ in 0..cq.cq.size() - 1 {
        cq.sends_end(0, cqe::STATUS_OK);
        assert_eq!(cq.poll(&mut owner, None), []);
    }
    cq.sends_end(1, cqe::STATUS_OK);
    cq.receive_ends(0, 64, cqe::STATUS_OK, 0);
    owner.qp.apply(transition(QpState::Reset));
    cq.cq.discard::<Buffer>(QP, None);
    assert_eq!((owner.qp.sq.room(), Rc::strong_count(&buffer)), (DEPTH, 1));

    owner.qp.apply(transition(QpState::Rts));
    owner.qp.sq.post(&SIGNALLED, 5, DATA, None);
    assert_eq!(cq.poll(&mut owner, None), []);
    cq.sends_end(1, cqe::STATUS_OK);
    assert_eq!(cq.poll(&mut owner, None), [Heard::Sent(5)]);
}

#[test]
fn an_srq_completes_in_any_order_once_each_and_frees_what_is_discarded_or_flushed() {
    let (mut owner, mut cq) = (owner(WqeMode::Variable, 1, true), TestCq::new(1));
    for id in 20..24 {
        owner.srq.post(id, DATA, None);
    }
    for tag in [2, 0, 2] {
        cq.receive_ends(tag, 64, cqe::STATUS_OK, receive_flags::SRQ);
    }
    let expected = [
        Heard::Received(22),
        Heard::Received(20),
        Heard::Refused,
        Heard::QpFailed,
    ];
    assert_eq!(cq.poll(&mut owner, None), expected);

    cq.receive_ends(3, 64, cqe::STATUS_OK, receive_flags::SRQ);
    cq.cq.discard(QP, Some(&mut owner.srq));
    let mut log = Log::default();
    cq.cq.flush_srq(&mut owner.srq, QP, &mut log);
    assert_eq!((log.heard, owner.srq.room()), (flushed([21]), DEPTH));
}

#[test]
fn gather_lists_of_every_length_add_up_through_wraps() {
    for mode in [WqeMode::Static, WqeMode::Variable] {
        let (mut owner, mut cq) = (owner(mode, 1, false), TestCq::new(1));
        for round in 0..600_u32 {
            let count = round % (mode.max_sges() + 1);
            let (list, length) = (std::iter::repeat_n(DATA, count as usize), count * DATA.len);
            let wqe = owner.qp.sq.post_gather(&SIGNALLED, 0, list.clone(), None);
            assert_eq!(owner.qp.sq.ring.length(wqe, Opcode::Send), length);
            let rq = owner.qp.rq.as_mut().unwrap();
            rq.post_scatter(1, list, None);
            let tag = rq.ring.next_tag();
            assert!(rq.complete(tag, length + 1).is_none());
            cq.sends_end(
                ((round + 1) % owner.qp.sq.ring.size()) as u16,
                cqe::STATUS_OK,
            );
            cq.receive_ends(tag, length, cqe::STATUS_OK, 0);
            assert_eq!(
                cq.poll(&mut owner, None),
                [Heard::Sent(0), Heard::Received(1)]
            );
        }
    }
}

#[test]
fn after_a_handlers_panic_the_next_poll_goes_on_with_the_next_completion() {
    for id in [0, 1, 2, 10, 11] {
        let (mut owner, mut cq, buffer) = busy(1);
        cq.sends_end(2, cqe::STATUS_OK);
        cq.receive_ends(0, 64, cqe::STATUS_OK, 0);
        let mut log = Log {
            panics_at: Some(id),
            ..Log::default()
        };
        let mut poll = |owner: &mut Owner, cq: &mut TestCq| {
            while catch_unwind(AssertUnwindSafe(|| cq.cq.poll(owner, &mut log))).is_err() {}
        };
        poll(&mut owner, &mut cq);
        cq.cq.flush_qp(&mut owner, QP, None);
        poll(&mut owner, &mut cq);
        assert_eq!(
            log.heard[..3],
            [Heard::Sent(0), Heard::Sent(1), Heard::Received(10)]
        );
        assert_eq!(log.heard[3..], flushed([2, 11]));
        assert_eq!(Rc::strong_count(&buffer), 1);
    }
}

#[test]
fn a_queue_that_is_dropped_or_changes_threads_keeps_its_buffers_out_of_use() {
    let (owner, _, buffer) = busy(1);
    drop(owner);
    assert_eq!(Rc::strong_count(&buffer), 6);

    let (owner, _, buffer) = busy(1);
    let vacant = Box::new(owner.qp).into_vacant();
    std::thread::spawn(|| vacant.into_inner().apply(transition(QpState::Reset)))
        .join()
        .unwrap();
    assert_eq!(Rc::strong_count(&buffer), 6);
}

proptest::proptest! {
    #[test]
    fn a_table_answers_only_to_the_handle_of_a_queue_that_it_holds(size in 1..9_u32, flip: u64, bit in 0..64) {
        let mut table = HandleTable::new(size);
        let handle = handle_for(size - 1, 5);
        let others = [handle ^ (1_u64 << bit), handle ^ flip.max(1), 0, handle_for(1, 0), u64::MAX];
        table.insert(handle, Box::new(7));
        assert_eq!(table.get(handle).copied(), Some(7));
        assert!(others.iter().all(|&other| table.get(other).is_none() && table.remove(other).is_none()));
        assert_eq!(table.remove(handle), Some(Box::new(7)));
        assert!(others.iter().chain([&handle]).all(|&any| table.get(any).is_none()));
    }
}
