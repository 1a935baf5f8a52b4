//! librdmacm.

use crate::export::{export, unsupported};

export! {
    "@@RDMACM_1.0" {
        unsupported::pointer => [
            rdma_create_event_channel rdma_get_devices rdma_event_str
        ]
        unsupported::minus_one => [
            rdma_destroy_event_channel rdma_create_id rdma_destroy_id rdma_bind_addr
            rdma_resolve_addr rdma_resolve_route rdma_create_qp rdma_destroy_qp rdma_connect
            rdma_listen rdma_accept rdma_reject rdma_notify rdma_disconnect rdma_get_cm_event
            rdma_ack_cm_event rdma_get_src_port rdma_get_dst_port rdma_join_multicast
            rdma_leave_multicast rdma_free_devices rdma_set_option rdma_migrate_id rdma_getaddrinfo
            rdma_freeaddrinfo rdma_get_request rdma_create_ep rdma_destroy_ep rdma_create_srq
            rdma_destroy_srq rsocket rbind rlisten raccept rconnect rshutdown rclose rrecv rrecvfrom
            rrecvmsg rsend rsendto rsendmsg rread rreadv rwrite rwritev rpoll rselect rgetpeername
            rgetsockname rsetsockopt rgetsockopt rfcntl riomap riounmap riowrite rdma_create_srq_ex
            rdma_create_qp_ex
        ]
    }
    "@@RDMACM_1.1" {
        unsupported::minus_one => [
            rdma_join_multicast_ex
        ]
    }
    "@@RDMACM_1.2" {
        unsupported::minus_one => [
            rdma_establish rdma_init_qp_attr
        ]
    }
    "@@RDMACM_1.3" {
        unsupported::minus_one => [
            rdma_get_remote_ece rdma_reject_ece rdma_set_local_ece
        ]
    }
    "@@RDMACM_1.4" {
        unsupported::minus_one => [
            rdma_query_addrinfo rdma_resolve_addrinfo rdma_write_cm_event
        ]
    }
    "@@RDMACM_1.5" {
        unsupported::minus_one => [
            repoll_create repoll_ctl repoll_wait
        ]
    }
}
