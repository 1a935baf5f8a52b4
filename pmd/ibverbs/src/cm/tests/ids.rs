use std::net::Ipv6Addr;

use super::*;
use crate::cm::addrinfo::*;
use crate::cm::device::{rdma_free_devices, rdma_get_devices};
use crate::cm::endpoint::*;

fn switch_on(id: *mut rdma_cm_id, name: c_int) {
    let on: c_int = 1;
    ok(unsafe { rdma_set_option(id, RDMA_OPTION_ID, name, (&raw const on).cast(), 4) });
}

#[test]
fn migration_takes_unread_requests_along() {
    on_pair(IPV4, |pair| unsafe {
        let (listener, address) = pair.listen(RDMA_PS_TCP);
        let client = pair.request(RDMA_PS_TCP, address, b"");
        assert!(is_readable(pair.server, PATIENCE));
        let other = rdma_create_event_channel();
        ok(rdma_migrate_id(listener, other));
        assert!(!is_readable(pair.server, 0));
        let server = expect(other, RDMA_CM_EVENT_CONNECT_REQUEST).0.id;
        assert_eq!((*server).channel, other);
        rdma_destroy_ep(client);
        assert_eq!(expect(other, RDMA_CM_EVENT_REJECTED).0.id, server);

        // Without a channel it is synchronous, and so are its requests.
        ok(rdma_migrate_id(listener, null_mut()));
        pair.request(RDMA_PS_TCP, address, b"hello");
        let mut server = null_mut();
        ok(rdma_get_request(listener, &mut server));
        assert_eq!(*(*(*server).event).param.conn.private_data, b'h');
        assert_ne!((*server).channel, (*listener).channel);
        rdma_destroy_ep(server);
        expect(pair.client, RDMA_CM_EVENT_REJECTED);
        rdma_destroy_ep(listener);
    });
}

#[test]
fn a_silent_or_unreachable_address_fails_and_another_may_follow() {
    on_pair(IPV4, |pair| unsafe {
        let id = create_id(null_mut(), RDMA_PS_TCP);
        let resolve =
            |ip: [u8; 4], timeout| rdma_resolve_addr(id, null(), raw(&c_address((ip, 1))), timeout);
        assert_eq!(errno(resolve([198, 51, 100, 1], 50)), libc::ENETUNREACH);
        assert_eq!(errno(resolve([192, 0, 2, 9], 50)), libc::ETIMEDOUT);
        assert_eq!((*(*id).event).event, RDMA_CM_EVENT_ADDR_ERROR);
        ok(resolve([192, 0, 2, 2], PATIENCE));
        ok(rdma_resolve_route(id, PATIENCE));
        assert_eq!(
            (*(*id).route.path_rec).dgid.raw,
            address::gid(pair.ips[1]).raw
        );
        create_qp(id);
        assert_eq!(errno(rdma_connect(id, null())), libc::ECONNREFUSED);

        let mut count = 0;
        let list = rdma_get_devices(&mut count);
        assert_eq!((count, *list, *list.add(2)), (2, (*id).verbs, null_mut()));
        rdma_free_devices(list);
    });
}

#[test]
fn a_port_has_one_holder_in_each_space_unless_all_agree() {
    on_pair(IPV4, |pair| unsafe {
        let (listener, address) = pair.listen(RDMA_PS_TCP);
        let bind = |id, ip: IpAddr| rdma_bind_addr(id, raw(&c_address((ip, address.port()))));
        let new = |space| create_id(pair.server, space);
        let (any, any_ipv6) = (IpAddr::from([0; 4]), Ipv6Addr::UNSPECIFIED.into());
        for ip in [pair.ips[0], any, any_ipv6] {
            assert_eq!(errno(bind(new(RDMA_PS_TCP), ip)), libc::EADDRINUSE);
        }
        ok(bind(new(RDMA_PS_UDP), pair.ips[0]));
        let family_only = new(RDMA_PS_TCP);
        switch_on(family_only, RDMA_OPTION_ID_AFONLY);
        ok(bind(family_only, any_ipv6));

        ok(rdma_destroy_id(listener));
        let sharers = [(); 2].map(|()| new(RDMA_PS_TCP));
        for id in sharers {
            switch_on(id, RDMA_OPTION_ID_REUSEADDR);
            ok(bind(id, any));
        }
        ok(rdma_listen(sharers[0], 0));
        assert_eq!(errno(rdma_listen(sharers[1], 0)), libc::EADDRINUSE);
    });
}

#[test]
fn wrong_arguments_and_calls_out_of_turn_are_refused() {
    const RDMA_PS_IB: u32 = 0x13f;
    on_pair(IPV4, |pair| unsafe {
        let (fresh, mut out) = (create_id(pair.client, RDMA_PS_TCP), null_mut());
        let mut init = ibv_qp_init_attr {
            qp_type: IBV_QPT_UD,
            ..Default::default()
        };
        let mut attr = ibv_qp_attr {
            qp_state: IBV_QPS_RTR,
            ..Default::default()
        };
        let (listener, address) = pair.listen(RDMA_PS_TCP);
        let ready = pair.resolve(RDMA_PS_TCP, address);
        let too_deep = rdma_conn_param {
            initiator_depth: 200,
            ..Default::default()
        };
        let invalid = [
            errno(rdma_destroy_id(null_mut())),
            errno(rdma_ack_cm_event(null_mut())),
            errno(rdma_get_cm_event(null_mut(), &mut null_mut())),
            errno(rdma_bind_addr(fresh, null())),
            errno(rdma_resolve_route(fresh, 1)),
            errno(rdma_connect(fresh, &with_data(b""))),
            errno(rdma_disconnect(fresh)),
            errno(rdma_set_option(
                fresh,
                RDMA_OPTION_ID,
                RDMA_OPTION_ID_TOS,
                null(),
                1,
            )),
            errno(rdma_listen(listener, 0)),
            errno(rdma_get_request(listener, &mut out)),
            errno(rdma_connect(ready, null())),
            errno(rdma_connect(ready, &with_data(&[0; 57]))),
            errno(rdma_connect(ready, &too_deep)),
            errno(rdma_accept(ready, &with_data(b""))),
            errno(rdma_reject(ready, null(), 0)),
            errno(rdma_establish(ready)),
            errno(rdma_init_qp_attr(ready, &mut attr, &mut 0)),
            errno(rdma_create_qp(ready, null_mut(), &mut init)),
        ];
        assert_eq!(invalid, [libc::EINVAL; 18]);
        let foreign = c_address(([192, 0, 2, 9], 0));
        assert_eq!(
            errno(rdma_bind_addr(fresh, raw(&foreign))),
            libc::EADDRNOTAVAIL
        );
        let created = rdma_create_id(pair.client, &mut out, null_mut(), RDMA_PS_IB);
        assert_eq!(errno(created), libc::EOPNOTSUPP);
        libc::fcntl((*pair.client).fd, libc::F_SETFL, libc::O_NONBLOCK);
        assert_eq!(
            errno(rdma_get_cm_event(pair.client, &mut null_mut())),
            libc::EAGAIN
        );

        // A refused QP leaves no CQ behind, and an id's SRQ goes to its QP.
        (init.qp_type, init.cap.max_send_sge) = (IBV_QPT_RC, 1000);
        assert_eq!(
            errno(rdma_create_qp(ready, null_mut(), &mut init)),
            libc::EINVAL
        );
        assert!((*ready).send_cq.is_null() && (*ready).recv_cq_channel.is_null());
        let mut shared = ibv_srq_init_attr::default();
        shared.attr.max_wr = 4;
        ok(rdma_create_srq(ready, null_mut(), &mut shared));
        create_qp(ready);
        ok(rdma_connect(ready, null()));
        assert_eq!(
            expect(pair.server, RDMA_CM_EVENT_CONNECT_REQUEST)
                .0
                .param
                .conn
                .srq,
            1
        );
    });
}

#[test]
fn addrinfo_names_either_end() {
    let lookup = |node: &std::ffi::CStr, ai_flags, ai_port_space| unsafe {
        let hints = rdma_addrinfo {
            ai_flags: ai_flags | RAI_NUMERICHOST,
            ai_port_space,
            ..Default::default()
        };
        let mut info = null_mut();
        let code = rdma_getaddrinfo(node.as_ptr(), c"7471".as_ptr(), &hints, &mut info);
        let found = info.as_ref().ok_or(code)?;
        let ends =
            [found.ai_src_addr, found.ai_dst_addr].map(|end| address::optional("", end).unwrap());
        let qp_type = found.ai_qp_type;
        rdma_freeaddrinfo(info);
        Ok((ends, qp_type))
    };
    assert_eq!(
        lookup(c"192.0.2.1", 0, 0),
        Ok(([None, "192.0.2.1:7471".parse().ok()], IBV_QPT_RC))
    );
    assert_eq!(
        lookup(c"2001:db8::1", RAI_PASSIVE, RDMA_PS_UDP),
        Ok((["[2001:db8::1]:7471".parse().ok(), None], IBV_QPT_UD))
    );
    assert_eq!(lookup(c"no address", 0, 0), Err(libc::EAI_NONAME));
}
