//! Receive queues that several queue pairs share.

use bnxt_rig::underlay;
use bnxt_sim::Fault;
use pmd::ErrorKind;
use pmd::verbs::{Access, Completion, QpOptions, Request, Status};

use crate::datagrams::{QKEY, resolve};
use crate::pair::{A, B, on_both_chips, pattern};

#[test]
fn a_datagrams_packet_can_be_posted_again_any_number_of_times() {
    on_both_chips(|pair| {
        let queue = pair.core(B).create_shared_queue(4).unwrap();
        let options = QpOptions::datagram(QKEY);
        let a = pair.core(A).create_qp(options.clone()).unwrap();
        let b = pair
            .core(B)
            .create_qp(options.shared_receives(queue))
            .unwrap();
        let qpn = pair.core(B).endpoint(b).unwrap().qpn;
        let host = resolve(pair, underlay(B)).unwrap();
        let mut packet = pair.core(B).alloc(4096).unwrap();
        for round in 0..200 {
            pair.core(B)
                .shared_receives(queue)
                .unwrap()
                .post(0, packet)
                .unwrap();
            let bytes = pattern(4000, round);
            pair.post(A, a, Request::send_to(host.address(qpn, QKEY)), &bytes);
            packet = match pair.next(B) {
                Completion::Received { packet, .. } => packet.unwrap(),
                other => panic!("round {round}: {other:?}"),
            };
            assert!(*packet == bytes, "round {round}");
        }
    });
}

#[test]
fn a_lost_device_reports_each_receive_of_a_shared_queue() {
    for (fault, users) in [
        (Fault::FatalError, 0),
        (Fault::FirmwareReset, 1),
        (Fault::Removal, 2),
    ] {
        on_both_chips(|pair| {
            let core = pair.core(A);
            let queue = core.create_shared_queue(4).unwrap();
            for _ in 0..users {
                core.create_qp(QpOptions::datagram(QKEY).shared_receives(queue))
                    .unwrap();
            }
            let (region, packet) = (
                core.register(64, Access::NONE).unwrap(),
                core.alloc(64).unwrap(),
            );
            let mut receives = core.shared_receives(queue).unwrap();
            receives
                .post_each(20, &[region.slice(0, 64).unwrap(); 2])
                .unwrap();
            receives.post(22, packet).unwrap();
            drop(receives);

            pair.net[A].card.inject(fault.clone());
            let mut flushed = Vec::new();
            for completion in pair.take(A, 3 + users) {
                if let Completion::Failed { id, status, .. } = completion {
                    flushed.push((id, status));
                }
            }
            flushed.sort_by_key(|&(id, _)| id);
            assert_eq!(flushed, [20, 21, 22].map(|id| (id, Status::FLUSHED)));
            pair.assert_at_rest(A);
            assert_eq!(
                pair.core(A).poll().unwrap_err().kind(),
                ErrorKind::DeviceLost
            );
        });
    }
}
