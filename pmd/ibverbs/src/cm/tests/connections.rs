use bnxt_sim::Fault;

use super::*;
use crate::cm::endpoint::rdma_destroy_ep;

fn set_byte(id: *mut rdma_cm_id, name: c_int, value: u8) {
    ok(unsafe { rdma_set_option(id, RDMA_OPTION_ID, name, (&raw const value).cast(), 1) });
}

#[test]
fn addresses_parameters_and_private_data_cross_in_both_families() {
    for ips in [IPV4, IPV6] {
        on_pair(ips, |pair| unsafe {
            let (listener, address) = pair.listen(RDMA_PS_TCP);
            let client = pair.resolve(RDMA_PS_TCP, address);
            set_byte(client, RDMA_OPTION_ID_TOS, 0x68);
            set_byte(client, RDMA_OPTION_ID_ACK_TIMEOUT, 21);
            let client_qpn = create_qp(client);
            let asked = rdma_conn_param {
                responder_resources: 2,
                initiator_depth: 5,
                retry_count: 3,
                rnr_retry_count: 4,
                ..with_data(&[1; 56])
            };
            ok(rdma_connect(client, &asked));

            let (request, data) = expect(pair.server, RDMA_CM_EVENT_CONNECT_REQUEST);
            let (server, seen) = (request.id, request.param.conn);
            assert_eq!(data, [1; 56]);
            assert_eq!(request.listen_id, listener);
            assert_eq!((*server).context, (*listener).context);
            assert_eq!((seen.responder_resources, seen.initiator_depth), (5, 2));
            assert_eq!(seen.qp_num, client_qpn);
            let client_port = u16::from_be(rdma_get_src_port(client));
            let ends = &(*server).route.addr;
            let ends = [&ends.src_storage, &ends.dst_storage]
                .map(|end| address::required("", raw(end)).unwrap());
            assert_eq!(ends, [address, (pair.ips[1], client_port).into()]);

            let server_qpn = create_qp(server);
            let granted = rdma_conn_param {
                responder_resources: RDMA_MAX_RESP_RES,
                initiator_depth: 1,
                rnr_retry_count: 6,
                ..with_data(&[2; 196])
            };
            ok(rdma_accept(server, &granted));
            assert_eq!(expect(pair.client, RDMA_CM_EVENT_ESTABLISHED).1, [2; 196]);
            expect(pair.server, RDMA_CM_EVENT_ESTABLISHED);
            for (id, peer_qpn, reads, rnr_retry) in [
                (server, client_qpn, (5, 1), 4),
                (client, server_qpn, (1, 5), 6),
            ] {
                let qp = query(id);
                assert_eq!((qp.qp_state, qp.dest_qp_num), (IBV_QPS_RTS, peer_qpn));
                assert_eq!((qp.max_dest_rd_atomic, qp.max_rd_atomic), reads);
                assert_eq!((qp.timeout, qp.retry_cnt, qp.rnr_retry), (21, 3, rnr_retry));
                assert_eq!(qp.ah_attr.grh.traffic_class, 0x68);
            }
            assert_eq!(
                errno(rdma_notify(server, IBV_EVENT_COMM_EST)),
                libc::EISCONN
            );
        });
    }
}

#[test]
fn a_disconnect_tells_each_end_once_and_then_ends_timewait() {
    on_pair(IPV4, |pair| {
        let [server, client] = pair.connect();
        for (id, channel) in [(client, pair.client), (server, pair.server)] {
            if id == client {
                ok(unsafe { rdma_disconnect(id) });
            }
            expect(channel, RDMA_CM_EVENT_DISCONNECTED);
            ok(unsafe { rdma_disconnect(id) });
            assert_eq!(query(id).qp_state, IBV_QPS_ERR);
        }
        expect(pair.client, RDMA_CM_EVENT_TIMEWAIT_EXIT);
        expect(pair.server, RDMA_CM_EVENT_TIMEWAIT_EXIT);
    });
}

#[test]
fn a_rejection_has_its_reason_and_private_data() {
    const CONSUMER: c_int = 28;
    const NO_LISTENER: c_int = 8;
    on_pair(IPV4, |pair| unsafe {
        let (listener, address) = pair.listen(RDMA_PS_TCP);
        let client = pair.request(RDMA_PS_TCP, address, b"");
        let server = expect(pair.server, RDMA_CM_EVENT_CONNECT_REQUEST).0.id;
        assert_eq!(
            errno(rdma_reject(server, [3; 149].as_ptr(), 149)),
            libc::EINVAL
        );
        ok(rdma_reject(server, [3; 148].as_ptr(), 148));
        let (rejected, data) = expect(pair.client, RDMA_CM_EVENT_REJECTED);
        assert_eq!((rejected.status, data), (CONSUMER, vec![3; 148]));
        assert_eq!(query(client).qp_state, IBV_QPS_ERR);
        assert_eq!(errno(rdma_accept(server, &with_data(b""))), libc::EINVAL);

        // A request that the program has not taken goes with its listener.
        pair.request(RDMA_PS_TCP, address, b"");
        assert!(is_readable(pair.server, PATIENCE));
        ok(rdma_destroy_id(listener));
        assert!(!is_readable(pair.server, 0));
        assert_eq!(
            expect(pair.client, RDMA_CM_EVENT_REJECTED).0.status,
            CONSUMER
        );

        pair.request(RDMA_PS_TCP, address, b"");
        assert_eq!(
            expect(pair.client, RDMA_CM_EVENT_REJECTED).0.status,
            NO_LISTENER
        );
    });
}

#[test]
fn a_datagram_service_is_looked_up_or_refuses() {
    const REFUSED: c_int = 2;
    on_pair(IPV6, |pair| unsafe {
        let (_, address) = pair.listen(RDMA_PS_UDP);
        pair.request(RDMA_PS_UDP, address, &[4; 180]);
        let (request, data) = expect(pair.server, RDMA_CM_EVENT_CONNECT_REQUEST);
        assert_eq!(data, [4; 180]);
        let qpn = create_qp(request.id);
        assert_eq!(query(request.id).qp_state, IBV_QPS_RTS);
        ok(rdma_accept(request.id, &with_data(&[5; 136])));
        let (found, data) = expect(pair.client, RDMA_CM_EVENT_ESTABLISHED);
        let mut service = found.param.ud;
        assert_eq!((service.qp_num, service.qkey), (qpn, RDMA_UDP_QKEY));
        assert_eq!(service.ah_attr.grh.dgid.raw, address::gid(pair.ips[0]).raw);
        assert!(!ibv_create_ah((*found.id).pd, &mut service.ah_attr).is_null());
        assert_eq!(data, [5; 136]);

        pair.request(RDMA_PS_UDP, address, b"");
        let request = expect(pair.server, RDMA_CM_EVENT_CONNECT_REQUEST).0;
        // Its sender repeats it after a second, which makes no second id.
        assert!(!is_readable(pair.server, 1500));
        ok(rdma_reject(request.id, b"no".as_ptr(), 2));
        let (refusal, data) = expect(pair.client, RDMA_CM_EVENT_UNREACHABLE);
        assert_eq!((refusal.status, &data[..3]), (REFUSED, &b"no\0"[..]));
    });
}

#[test]
fn localhost_reaches_the_own_device_even_just_before_it_listens() {
    on_pair(IPV4, |pair| unsafe {
        let listener = create_id(pair.server, RDMA_PS_TCP);
        ok(rdma_bind_addr(
            listener,
            raw(&c_address(([127, 0, 0, 1], 0))),
        ));
        assert!(!(*listener).verbs.is_null());
        let port = u16::from_be(rdma_get_src_port(listener));
        let client = pair.request(RDMA_PS_TCP, ([127, 0, 0, 1], port).into(), b"");
        ok(rdma_listen(listener, 0));
        let server = expect(pair.server, RDMA_CM_EVENT_CONNECT_REQUEST).0.id;
        assert_eq!((*server).verbs, (*client).verbs);
        create_qp(server);
        ok(rdma_accept(server, null()));
        expect(pair.client, RDMA_CM_EVENT_ESTABLISHED);

        // Another host is not let in.
        pair.request(RDMA_PS_TCP, (pair.ips[0], port).into(), b"");
        expect(pair.client, RDMA_CM_EVENT_REJECTED);
    });
}

#[test]
fn a_lost_device_is_reported_and_opens_again_once_it_is_let_go() {
    on_pair(IPV4, |pair| unsafe {
        let [server, _] = pair.connect();
        let pd = ibv_alloc_pd((*server).verbs);
        pair.card(0).inject(Fault::FatalError);
        assert_eq!(
            expect(pair.server, RDMA_CM_EVENT_DEVICE_REMOVAL).0.id,
            server
        );
        rdma_destroy_ep(server);
        // The event comes just before the device counts as lost.
        while pair.devices[0].opened().unwrap().control.end().is_none() {
            std::thread::yield_now();
        }
        let address = c_address((pair.ips[0], 0));
        let id = create_id(pair.server, RDMA_PS_TCP);
        assert_eq!(
            errno(rdma_bind_addr(id, raw(&address))),
            libc::EADDRNOTAVAIL
        );
        ok(ibv_dealloc_pd(pd));
        ok(rdma_bind_addr(id, raw(&address)));
        // The client's next probe finds that its connection has been forgotten.
        expect(pair.client, RDMA_CM_EVENT_DISCONNECTED);
        create_qp(id);
    });
}

#[test]
fn a_qp_number_that_the_peer_takes_for_stale_connects_at_the_next_try() {
    on_pair(IPV4, |pair| unsafe {
        let [old_server, old_client] = pair.connect();
        let (_, address) = pair.listen(RDMA_PS_TCP);
        let reused = rdma_conn_param {
            qp_num: (*(*old_client).qp).qp_num,
            ..Default::default()
        };
        ok(rdma_connect(pair.resolve(RDMA_PS_TCP, address), &reused));
        let ended = expect(pair.server, RDMA_CM_EVENT_DISCONNECTED).0;
        assert_eq!(ended.id, old_server);
        // Its timewait would end among the events below.
        rdma_destroy_ep(old_server);
        let request = expect(pair.server, RDMA_CM_EVENT_CONNECT_REQUEST).0;
        assert_eq!(request.param.conn.qp_num, reused.qp_num);
    });
}
