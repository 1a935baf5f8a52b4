use bnxt_sim::Fault;

use super::*;

fn with_channel(bench: &Bench) -> (*mut ibv_comp_channel, *mut ibv_cq) {
    unsafe {
        let channel = made(ibv_create_comp_channel(bench.context));
        libc::fcntl((*channel).fd, libc::F_SETFL, libc::O_NONBLOCK);
        (
            channel,
            made(ibv_create_cq(
                bench.context,
                DEPTH,
                bench.memory.cast(),
                channel,
                0,
            )),
        )
    }
}

fn arm(bench: &Bench, cq: *mut ibv_cq, solicited_only: bool) {
    assert_eq!(
        unsafe { bench.ops().req_notify_cq.unwrap()(cq, solicited_only.into()) },
        0
    );
}

/// Takes and acknowledges an event, or gives errno.
fn take(channel: *mut ibv_comp_channel) -> std::result::Result<*mut ibv_cq, c_int> {
    let (mut cq, mut context) = (ptr::null_mut(), ptr::null_mut());
    unsafe {
        Errno::result(ibv_get_cq_event(channel, &mut cq, &mut context))
            .map_err(|errno| errno as c_int)?;
        assert_eq!(context, (*cq).cq_context);
        ibv_ack_cq_events(cq, 1);
    }
    Ok(cq)
}

#[test]
fn an_armed_cq_gives_one_event_without_any_poll() {
    on_both_chips(|bench| {
        let (channel, cq) = with_channel(bench);
        let qp = bench.looped(cq);
        let exchange = |send_flags| {
            bench.receive(qp, 1, &[]);
            bench.post(
                qp,
                ibv_send_wr {
                    send_flags,
                    ..signalled(IBV_WR_SEND, 2)
                },
                &[],
            );
        };
        arm(bench, cq, true);
        exchange(0);
        bench.poll::<1>(cq);
        assert_eq!(take(channel), Err(libc::EAGAIN));
        exchange(IBV_SEND_SOLICITED);
        eventually(|| is_readable(unsafe { (*channel).fd }).then_some(()));
        assert_eq!([take(channel), take(channel)], [Ok(cq), Err(libc::EAGAIN)]);
    });
}

#[test]
fn a_flush_gives_an_event_which_goes_with_its_cq() {
    on_both_chips(|bench| unsafe {
        let (channel, cq) = with_channel(bench);
        let qp = bench.looped(cq);
        assert_eq!(bench.put_in(qp, IBV_QPS_ERR), 0);
        arm(bench, cq, false);
        bench.receive(qp, 1, &[]);
        assert!(is_readable((*channel).fd));
        assert_eq!([ibv_destroy_qp(qp), ibv_destroy_cq(cq)], [0; 2]);
        assert_eq!(take(channel), Err(libc::EAGAIN));
    });
}

#[test]
fn an_srq_tells_of_its_limit_and_its_qp_of_the_last_receive() {
    on_both_chips(|bench| unsafe {
        let mut attr = ibv_srq_attr {
            max_wr: DEPTH,
            max_sge: 1,
            srq_limit: 2,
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
            ..Bench::init_attr(IBV_QPT_RC, bench.cq(DEPTH))
        });
        bench.connect(qp, qp);
        assert_eq!([1, 2].map(|id| bench.receive(qp, id, &[])), [0; 2]);
        assert_eq!(ibv_modify_srq(srq, &mut attr, IBV_SRQ_LIMIT), 0);
        bench.post(qp, signalled(IBV_WR_SEND, 3), &[]);
        assert_eq!(bench.event(), (IBV_EVENT_SRQ_LIMIT_REACHED, srq.addr()));
        assert_eq!((ibv_query_srq(srq, &mut attr), attr.srq_limit), (0, 0));
        bench.put_in(qp, IBV_QPS_ERR);
        assert_eq!(bench.event(), (IBV_EVENT_QP_LAST_WQE_REACHED, qp.addr()));
    });
}

#[test]
fn the_target_of_a_forbidden_write_gets_an_event() {
    on_both_chips(|bench| {
        let cq = bench.cq(DEPTH);
        let [writer, target] = [(); 2].map(|()| bench.qp(Bench::init_attr(IBV_QPT_RC, cq)));
        bench.connect(writer, target);
        bench.connect(target, writer);
        bench.post(
            writer,
            bench.rdma(IBV_WR_RDMA_WRITE, 1, MEMORY - 4),
            &[bench.sge(0, 8)],
        );
        assert_eq!(bench.event(), (IBV_EVENT_QP_ACCESS_ERR, target.addr()));
        assert_eq!(
            bench.outcomes(cq),
            [(1, bnxt_diag::CompletionStatus::RemAccessErr as u32)]
        );
    });
}

#[test]
fn lost_doorbells_are_rung_again() {
    on_both_chips(|bench| {
        let cq = bench.cq(DEPTH);
        let qp = bench.looped(cq);
        bench.card().inject(Fault::DropDoorbells(2));
        bench.receive(qp, 1, &[]);
        bench.post(qp, signalled(IBV_WR_SEND, 2), &[]);
        assert_eq!(bench.outcomes(cq), [1, 2].map(|id| (id, IBV_WC_SUCCESS)));
        assert_eq!(bench.card().counters().doorbells_dropped, 2);
    });
}

#[test]
fn an_overrun_fails_only_that_cq() {
    on_both_chips(|bench| {
        let (small, other) = (bench.cq(1), bench.cq(DEPTH));
        let mut init = Bench::init_attr(IBV_QPT_RC, small);
        (init.cap.max_send_wr, init.cap.max_recv_wr) = (500, 500);
        let (qp, survivor) = (bench.qp(init), bench.looped(other));
        bench.connect(qp, qp);
        // Receives, since one CQE can complete many sends.
        for id in 0..500 {
            assert_eq!(bench.receive(qp, id, &[]), 0);
            assert_eq!(bench.post(qp, signalled(IBV_WR_SEND, id), &[]), 0);
        }
        eventually(|| (bench.event() == (IBV_EVENT_CQ_ERR, small.addr())).then_some(()));
        bench.post(survivor, bench.rdma(IBV_WR_RDMA_WRITE, 1, 0), &[]);
        assert_eq!(bench.outcomes(other), [(1, IBV_WC_SUCCESS)]);
    });
}

#[test]
fn the_link_and_the_loss_of_the_device_are_events() {
    on_both_chips(|bench| unsafe {
        let cq = bench.cq(DEPTH);
        let qp = bench.looped(cq);
        bench.receive(qp, 1, &[]);
        for (fault, event) in [
            (Fault::LinkDown, IBV_EVENT_PORT_ERR),
            (Fault::LinkUp, IBV_EVENT_PORT_ACTIVE),
            (Fault::FatalError, IBV_EVENT_DEVICE_FATAL),
        ] {
            bench.card().inject(fault);
            assert_eq!(bench.event().0, event);
        }
        assert_eq!(bench.outcomes(cq), [(1, IBV_WC_WR_FLUSH_ERR)]);
        assert_eq!(
            refusal(ibv_create_cq(
                bench.context,
                1,
                ptr::null_mut(),
                ptr::null_mut(),
                0
            )),
            libc::EIO
        );
        assert_eq!(
            [
                ibv_destroy_qp(qp),
                ibv_destroy_cq(cq),
                ibv_dereg_mr(bench.mr)
            ],
            [0; 3]
        );
    });
}
