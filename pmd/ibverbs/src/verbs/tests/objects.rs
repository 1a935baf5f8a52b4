use super::*;

#[test]
fn what_is_in_use_is_not_destroyed() {
    on_both_chips(|bench| unsafe {
        let channel = made(ibv_create_comp_channel(bench.context));
        let cq = made(ibv_create_cq(bench.context, 1, ptr::null_mut(), channel, 0));
        let attr = ibv_srq_attr {
            max_wr: DEPTH,
            max_sge: 1,
            srq_limit: 0,
        };
        let srq = made(ibv_create_srq(
            bench.pd,
            &mut ibv_srq_init_attr {
                attr,
                ..Default::default()
            },
        ));
        let qp = bench.qp(ibv_qp_init_attr {
            srq,
            ..Bench::init_attr(IBV_QPT_RC, cq)
        });
        let destroy_all = || {
            [
                ibv_destroy_srq(srq),
                ibv_destroy_cq(cq),
                ibv_destroy_comp_channel(channel),
                ibv_dealloc_pd(bench.pd),
            ]
        };
        assert_eq!(destroy_all(), [libc::EBUSY; 4]);
        assert_eq!([ibv_destroy_qp(qp), ibv_dereg_mr(bench.mr)], [0; 2]);
        assert_eq!(destroy_all(), [0; 4]);
    });
}

#[test]
fn every_advertised_limit_can_be_reached_and_not_passed() {
    on_both_chips(|bench| unsafe {
        let mut limits = ibv_device_attr::default();
        assert_eq!(ibv_query_device(bench.context, &mut limits), 0);
        let cq = bench.cq(1);
        for extra in [0, 1] {
            let check = |object: *mut ()| match extra {
                0 => drop(made(object)),
                _ => assert_eq!(refusal(object), libc::EINVAL),
            };
            let qp = |change: &dyn Fn(&mut ibv_qp_cap)| {
                let mut init = Bench::init_attr(IBV_QPT_RC, cq);
                change(&mut init.cap);
                check(ibv_create_qp(bench.pd, &mut init).cast());
            };
            qp(&|cap| cap.max_send_wr = limits.max_qp_wr + extra);
            qp(&|cap| cap.max_recv_wr = bench.nic().limits.receives() + extra);
            qp(&|cap| cap.max_send_sge = limits.max_sge + extra);
            qp(&|cap| cap.max_recv_sge = limits.max_sge + extra);
            check(
                ibv_create_cq(
                    bench.context,
                    limits.max_cqe + extra,
                    ptr::null_mut(),
                    ptr::null_mut(),
                    0,
                )
                .cast(),
            );
            let attr = ibv_srq_attr {
                max_wr: limits.max_srq_wr + extra,
                max_sge: limits.max_srq_sge,
                srq_limit: 0,
            };
            check(
                ibv_create_srq(
                    bench.pd,
                    &mut ibv_srq_init_attr {
                        attr,
                        ..Default::default()
                    },
                )
                .cast(),
            );
        }
    });
}

#[test]
fn wrong_arguments_get_their_errno() {
    on_both_chips(|bench| unsafe {
        let (cq, memory) = (bench.cq(1), bench.memory.cast());
        assert_eq!(refusal(ibv_alloc_pd(ptr::null_mut())), libc::EINVAL);
        assert_eq!(
            refusal(ibv_reg_mr(bench.pd, memory, 8, IBV_ACCESS_REMOTE_WRITE)),
            libc::EINVAL
        );
        assert_eq!(
            refusal(ibv_reg_mr(bench.pd, memory, 8, IBV_ACCESS_ON_DEMAND)),
            libc::EOPNOTSUPP
        );
        assert_eq!(
            refusal(ibv_reg_mr(bench.pd, ptr::null_mut(), 8, 0)),
            libc::EFAULT
        );
        assert_eq!(
            refusal(ibv_create_ah(
                bench.pd,
                &mut ibv_ah_attr {
                    is_global: 0,
                    ..bench.ah_attr()
                }
            )),
            libc::EINVAL
        );
        assert_eq!(
            refusal(ibv_create_qp(
                bench.pd,
                &mut Bench::init_attr(IBV_QPT_RC + 1, cq)
            )),
            libc::EOPNOTSUPP
        );
        let qp = bench.qp(Bench::init_attr(IBV_QPT_RC, cq));
        let too_early = [
            bench.receive(qp, 0, &[]),
            bench.post(qp, signalled(IBV_WR_SEND, 0), &[]),
        ];
        assert_eq!(too_early, [libc::EINVAL; 2]);
        assert_eq!(
            [IBV_QPS_INIT, IBV_QPS_RTS, 99].map(|state| bench.put_in(qp, state)),
            [libc::EINVAL; 3]
        );
        assert_eq!(bench.state(qp), IBV_QPS_RESET);
    });
}

#[test]
fn closing_a_context_destroys_only_its_own_objects() {
    on_both_chips(|bench| unsafe {
        let cq = bench.cq(DEPTH);
        let qp = bench.looped(cq);
        let other = made(ibv_open_device(bench.device.raw()));
        let (pd, other_cq) = (
            made(ibv_alloc_pd(other)),
            made(ibv_create_cq(other, 1, ptr::null_mut(), ptr::null_mut(), 0)),
        );
        made(ibv_reg_mr(pd, bench.memory.cast(), MEMORY, ALL_ACCESS));
        made(ibv_create_qp(
            pd,
            &mut Bench::init_attr(IBV_QPT_UD, other_cq),
        ));
        assert_eq!(
            refusal(ibv_create_qp(pd, &mut Bench::init_attr(IBV_QPT_UD, cq))),
            libc::EINVAL
        );
        assert_eq!(ibv_close_device(other), 0);
        assert_eq!([ibv_destroy_cq(other_cq), ibv_dealloc_pd(pd)], [0; 2]);
        assert_eq!(ibv_resize_cq(other_cq, 2), libc::EINVAL);
        let counts = bench.nic().with(|agent, _| {
            Ok([
                agent.pds.len(),
                agent.mrs.len(),
                agent.cqs.len(),
                agent.qps.len(),
            ])
        });
        assert_eq!(counts.unwrap(), [1; 4]);
        bench.post(qp, bench.rdma(IBV_WR_RDMA_WRITE, 1, 64), &[bench.sge(0, 8)]);
        assert_eq!(bench.outcomes(cq), [(1, IBV_WC_SUCCESS)]);
    });
}

#[test]
fn a_destroyed_qp_leaves_no_completion_and_gives_shared_receives_back() {
    on_both_chips(|bench| unsafe {
        let cq = bench.cq(DEPTH);
        let attr = ibv_srq_attr {
            max_wr: 1,
            max_sge: 1,
            srq_limit: 0,
        };
        let srq = made(ibv_create_srq(
            bench.pd,
            &mut ibv_srq_init_attr {
                attr,
                ..Default::default()
            },
        ));
        for _ in 0..2 {
            let qp = bench.qp(ibv_qp_init_attr {
                srq,
                ..Bench::init_attr(IBV_QPT_RC, cq)
            });
            bench.connect(qp, qp);
            assert_eq!(
                [bench.receive(qp, 1, &[]), bench.receive(qp, 2, &[])],
                [0, libc::ENOMEM]
            );
            bench.post(qp, signalled(IBV_WR_SEND, 3), &[]);
            eventually(|| {
                Cq::at(cq)
                    .queue
                    .with(|queue, _| (queue.cq.waiting() == 2).then_some(()))
            });
            assert_eq!(ibv_destroy_qp(qp), 0);
            assert!(bench.try_poll(cq).is_none());
        }
    });
}
