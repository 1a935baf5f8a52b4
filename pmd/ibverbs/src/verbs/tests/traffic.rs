use bnxt_diag::CompletionStatus;

use super::*;

const FLUSHED: u32 = IBV_WC_WR_FLUSH_ERR;

#[test]
fn a_send_is_gathered_and_scattered_and_carries_its_immediate() {
    on_both_chips(|bench| {
        let cq = bench.cq(DEPTH);
        let qp = bench.looped(cq);
        for inline in [0, IBV_SEND_INLINE] {
            bench.write(0, b"abc-defgh");
            bench.write(100, &[0; 20]);
            assert_eq!(
                bench.receive(qp, 1, &[bench.sge(100, 2), bench.sge(110, 50)]),
                0
            );
            let send_flags = IBV_SEND_SIGNALED | inline;
            let wr = ibv_send_wr {
                imm_data: 0x0102_0304,
                send_flags,
                ..signalled(IBV_WR_SEND_WITH_IMM, 2)
            };
            assert_eq!(
                bench.post(
                    qp,
                    wr,
                    &[bench.sge(0, 3), ibv_sge::default(), bench.sge(4, 5)]
                ),
                0
            );
            let [received, sent] = bench.poll(cq);
            assert_eq!((sent.status, sent.opcode), (IBV_WC_SUCCESS, IBV_WC_SEND));
            assert_eq!((received.opcode, received.byte_len), (IBV_WC_RECV, 8));
            assert_eq!(
                (received.wc_flags, received.imm_data),
                (IBV_WC_WITH_IMM, 0x0102_0304)
            );
            assert_eq!(
                [bench.read(100, 2), bench.read(110, 6)].concat(),
                b"abcdefgh"
            );
        }
    });
}

#[test]
fn one_sided_operations_reach_the_region() {
    on_both_chips(|bench| {
        let cq = bench.cq(DEPTH);
        let qp = bench.looped(cq);
        let run = |wr, sge| {
            assert_eq!(bench.post(qp, wr, &[sge]), 0);
            let [completion] = bench.poll(cq);
            assert_eq!(completion.status, IBV_WC_SUCCESS);
            (completion.opcode, bench.read(64, 8), bench.read(128, 8))
        };
        let word = |value: u64| value.to_ne_bytes().to_vec();
        let atomic = |opcode, compare_add, swap| {
            let ibv_sge {
                addr: remote_addr,
                lkey: rkey,
                ..
            } = bench.sge(64, 0);
            ibv_send_wr {
                wr: wr_target {
                    atomic: wr_atomic {
                        remote_addr,
                        compare_add,
                        swap,
                        rkey,
                    },
                },
                ..signalled(opcode, 0)
            }
        };
        let result = bench.sge(128, 8);
        bench.write(0, &word(40));
        assert_eq!(
            run(bench.rdma(IBV_WR_RDMA_WRITE, 0, 64), bench.sge(0, 8)),
            (IBV_WC_RDMA_WRITE, word(40), word(0))
        );
        assert_eq!(
            run(atomic(IBV_WR_ATOMIC_FETCH_AND_ADD, 2, 0), result),
            (IBV_WC_FETCH_ADD, word(42), word(40))
        );
        assert_eq!(
            run(atomic(IBV_WR_ATOMIC_CMP_AND_SWP, 42, 7), result),
            (IBV_WC_COMP_SWAP, word(7), word(42))
        );
        assert_eq!(
            run(bench.rdma(IBV_WR_RDMA_READ, 0, 64), result),
            (IBV_WC_RDMA_READ, word(7), word(7))
        );
    });
}

#[test]
fn a_datagram_can_be_answered_from_its_completion() {
    on_both_chips(|bench| unsafe {
        let cq = bench.cq(DEPTH);
        let qp = bench.qp(Bench::init_attr(IBV_QPT_UD, cq));
        bench.connect(qp, qp);
        let mut ah = made(ibv_create_ah(bench.pd, &mut bench.ah_attr()));
        // The second key's top bit asks for the QP's own.
        for remote_qkey in [QKEY, 1 << 31] {
            let ud = wr_ud {
                ah,
                remote_qpn: (*qp).qp_num,
                remote_qkey,
            };
            bench.receive(qp, 1, &[bench.sge(1024, 100)]);
            bench.post(
                qp,
                ibv_send_wr {
                    wr: wr_target { ud },
                    ..signalled(IBV_WR_SEND, 2)
                },
                &[bench.sge(0, 10)],
            );
            let [mut received, _] = bench.poll(cq);
            assert_eq!(
                (received.byte_len, received.src_qp, received.wc_flags),
                (50, (*qp).qp_num, IBV_WC_GRH)
            );
            ah = made(ibv_create_ah_from_wc(
                bench.pd,
                &mut received,
                bench.memory.byte_add(1024).cast(),
                PORT,
            ));
        }
    });
}

#[test]
fn a_list_is_posted_up_to_its_bad_request() {
    on_both_chips(|bench| unsafe {
        let cq = bench.cq(2 * DEPTH);
        let qp = bench.looped(cq);
        for (wrong, errno) in [(Some(2), libc::EINVAL), (None, libc::ENOMEM)] {
            let mut list: Vec<_> = (0..=DEPTH.into())
                .map(|id| bench.rdma(IBV_WR_RDMA_WRITE, id, 0))
                .collect();
            wrong
                .into_iter()
                .for_each(|index: usize| list[index].num_sge = 99);
            let (first, mut bad) = (list.as_mut_ptr(), ptr::null_mut());
            (0..DEPTH as usize).for_each(|index| (*first.add(index)).next = first.add(index + 1));
            assert_eq!(bench.ops().post_send.unwrap()(qp, first, &mut bad), errno);
            assert_eq!(bad, first.add(wrong.unwrap_or(DEPTH as usize)));
            (0..(*bad).wr_id).for_each(|id| assert_eq!(bench.outcomes(cq), [(id, IBV_WC_SUCCESS)]));
            assert!(bench.try_poll(cq).is_none());
        }
    });
}

#[test]
fn after_an_error_all_is_flushed_until_a_reset() {
    on_both_chips(|bench| {
        let cq = bench.cq(DEPTH);
        let qp = bench.looped(cq);
        bench.receive(qp, 3, &[]);
        // The key with which the driver itself names any memory.
        let forged = ibv_sge {
            lkey: u32::MAX,
            ..bench.sge(0, 8)
        };
        bench.post(
            qp,
            ibv_send_wr {
                send_flags: 0,
                ..bench.rdma(IBV_WR_RDMA_WRITE, 1, 64)
            },
            &[forged],
        );
        bench.post(qp, bench.rdma(IBV_WR_RDMA_WRITE, 2, 64), &[]);
        let protection_error = CompletionStatus::LocProtErr as u32;
        assert_eq!(
            bench.outcomes(cq),
            [(1, protection_error), (2, FLUSHED), (3, FLUSHED)]
        );
        assert_eq!(bench.state(qp), IBV_QPS_ERR);
        assert_eq!(
            (
                bench.receive(qp, 4, &[]),
                bench.post(qp, signalled(IBV_WR_SEND, 5), &[])
            ),
            (0, 0)
        );
        assert_eq!(bench.outcomes(cq), [(4, FLUSHED), (5, FLUSHED)]);

        bench.receive(qp, 6, &[]);
        assert_eq!(bench.put_in(qp, IBV_QPS_RESET), 0);
        let dumped = bench.nic().control.hub().dump().entries;
        assert_eq!(
            Vec::from_iter(dumped.iter().map(|record| record.status)),
            [CompletionStatus::LocProtErr]
        );
        bench.connect(qp, qp);
        bench.post(qp, bench.rdma(IBV_WR_RDMA_WRITE, 7, 64), &[bench.sge(0, 8)]);
        assert_eq!(bench.outcomes(cq), [(7, IBV_WC_SUCCESS)]);
    });
}

#[test]
fn a_resized_cq_keeps_its_completions_in_order() {
    on_both_chips(|bench| unsafe {
        let cq = bench.cq(DEPTH);
        let qp = bench.looped(cq);
        let has_completed = |count| {
            eventually(|| {
                Cq::at(cq)
                    .queue
                    .with(|queue, _| (queue.cq.waiting() == count).then_some(()))
            })
        };
        let mut id = 0;
        for entries in [100, 300, 1000, DEPTH as c_int] {
            // One by one, or the card would complete them all with one CQE.
            for count in 1..=5 {
                let wr = bench.rdma(IBV_WR_RDMA_WRITE, id + u64::from(count) - 1, 0);
                assert_eq!(bench.post(qp, wr, &[]), 0);
                has_completed(count);
            }
            assert_eq!(ibv_resize_cq(cq, 4), libc::EINVAL);
            assert_eq!((ibv_resize_cq(cq, entries), (*cq).cqe), (0, entries));
            // Far enough to wrap the new ring.
            for _ in 0..3 * entries.min(300) {
                bench.post(qp, bench.rdma(IBV_WR_RDMA_WRITE, id + 5, 0), &[]);
                assert_eq!(bench.outcomes(cq), [(id, IBV_WC_SUCCESS)]);
                id += 1;
            }
            assert_eq!(bench.outcomes::<5>(cq)[0], (id, IBV_WC_SUCCESS));
        }
    });
}

#[test]
fn a_cq_that_rings_seldom_still_holds_what_was_asked() {
    on_both_chips(|bench| unsafe {
        // Both sizes have the same ring, and the first leaves half of it spare.
        let cq = bench.cq(256);
        let mut init = Bench::init_attr(IBV_QPT_RC, cq);
        (init.cap.max_send_wr, init.cap.max_recv_wr) = (1000, 1000);
        init.send_cq = bench.cq(1000);
        let qp = bench.qp(init);
        bench.connect(qp, qp);
        let fill_and_drain = |count: u32| {
            for id in 0..count.into() {
                assert_eq!(bench.receive(qp, id, &[]), 0);
                assert_eq!(bench.post(qp, signalled(IBV_WR_SEND, id), &[]), 0);
            }
            (0..count).for_each(|_| assert_eq!(bench.outcomes::<1>(init.send_cq)[0].1, 0));
            (0..count.into()).for_each(|id| assert_eq!(bench.outcomes(cq), [(id, IBV_WC_SUCCESS)]));
        };
        [255, 256].into_iter().for_each(fill_and_drain);
        assert_eq!(ibv_resize_cq(cq, 448), 0);
        fill_and_drain(448);
    });
}

#[test]
fn a_batch_is_posted_whole_or_not_at_all_and_read_from_an_extended_cq() {
    on_both_chips(|bench| unsafe {
        let attr = &mut ibv_cq_init_attr_ex {
            cqe: DEPTH,
            wc_flags: IBV_WC_STANDARD_FLAGS,
            ..Default::default()
        };
        let cq = made(bench.extended().create_cq_ex.unwrap()(bench.context, attr));
        let init = &mut ibv_qp_init_attr_ex {
            send_cq: cq.cast(),
            recv_cq: cq.cast(),
            cap: Bench::init_attr(IBV_QPT_RC, cq.cast()).cap,
            qp_type: IBV_QPT_RC,
            comp_mask: IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
            pd: bench.pd,
            send_ops_flags: IBV_QP_EX_WITH_SEND,
            ..Default::default()
        };
        let plain = made(create_qp_ex(bench.context, init));
        bench.connect(plain, plain);
        bench.receive(plain, 9, &[bench.sge(0, 100)]);
        let qp = made(post_ex::ibv_qp_to_qp_ex(plain));
        let send = |messages: &[&[u8]]| {
            (*qp).wr_start.unwrap()(qp);
            for message in messages {
                (*qp).wr_send.unwrap()(qp);
                (*qp).wr_set_inline_data.unwrap()(qp, message.as_ptr(), message.len());
            }
            (*qp).wr_complete.unwrap()(qp)
        };
        assert_eq!(send(&[b"never", &[0; 1000]]), libc::EINVAL);
        assert_eq!(send(&[b"hello!"]), 0);
        eventually(|| ((*cq).start_poll.unwrap()(cq, &mut Default::default()) == 0).then_some(()));
        assert_eq!(((*cq).wr_id, (*cq).read_byte_len.unwrap()(cq)), (9, 6));
        assert_eq!(bench.receive(plain, 10, &[]), 0);
        assert_eq!((*cq).next_poll.unwrap()(cq), libc::ENOENT);
        (*cq).end_poll.unwrap()(cq);
        assert_eq!(bench.read(0, 6), b"hello!");
    });
}

#[test]
fn threads_post_and_poll_while_their_queues_are_joined() {
    on_both_chips(|bench| {
        let cqs = [(); 3].map(|()| bench.cq(DEPTH).expose_provenance());
        let cq = |index: usize| ptr::with_exposed_provenance_mut(cqs[index]);
        thread::scope(|scope| {
            for index in 0..cqs.len() {
                scope.spawn(move || {
                    let qp = bench.looped(cq(index));
                    for id in 0..100 {
                        bench.post(qp, bench.rdma(IBV_WR_RDMA_WRITE, id, 0), &[]);
                        if id == 50 {
                            let init = Bench::init_attr(IBV_QPT_RC, cq(index));
                            bench.qp(ibv_qp_init_attr {
                                recv_cq: cq((index + 1) % cqs.len()),
                                ..init
                            });
                        }
                        assert_eq!(bench.outcomes(cq(index)), [(id, IBV_WC_SUCCESS)]);
                    }
                });
            }
        });
        assert_eq!(
            bench
                .nic()
                .control
                .hub()
                .stats()
                .total
                .send_completions
                .success,
            300
        );
    });
}
