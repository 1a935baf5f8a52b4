//! The public heads of objects, and the tables of functions that the header's inline calls use.
//!
//! A `usize` in such a table is a function that this library lacks. It stays null, for which the
//! header gives EOPNOTSUPP.

use libc::{c_char, c_int, c_void, pthread_cond_t, pthread_mutex_t};

use super::values::*;

type Post<Queue, Wr> = Option<unsafe extern "C" fn(*mut Queue, *mut Wr, *mut *mut Wr) -> c_int>;
type Create<Attr, T> = Option<unsafe extern "C" fn(*mut ibv_context, *mut Attr) -> *mut T>;
type Read<T> = Option<unsafe extern "C" fn(*mut ibv_cq_ex) -> T>;

super::c_types! {
    struct ibv_device {
        _ops: [usize; 2],
        node_type: c_int,
        transport_type: c_int,
        name: [c_char; 64],
        dev_name: [c_char; 64],
        dev_path: [c_char; 256],
        ibdev_path: [c_char; 256],
    };

    struct ibv_context_ops {
        _compat_query_device: usize,
        _compat_query_port: usize,
        _compat_alloc_pd: usize,
        _compat_dealloc_pd: usize,
        _compat_reg_mr: usize,
        _compat_rereg_mr: usize,
        _compat_dereg_mr: usize,
        alloc_mw: usize,
        bind_mw: usize,
        dealloc_mw: usize,
        _compat_create_cq: usize,
        poll_cq: Option<unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int>,
        req_notify_cq: Option<unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int>,
        _compat_cq_event: usize,
        _compat_resize_cq: usize,
        _compat_destroy_cq: usize,
        _compat_create_srq: usize,
        _compat_modify_srq: usize,
        _compat_query_srq: usize,
        _compat_destroy_srq: usize,
        post_srq_recv: Post<ibv_srq, ibv_recv_wr>,
        _compat_create_qp: usize,
        _compat_query_qp: usize,
        _compat_modify_qp: usize,
        _compat_destroy_qp: usize,
        post_send: Post<ibv_qp, ibv_send_wr>,
        post_recv: Post<ibv_qp, ibv_recv_wr>,
        _compat_create_ah: usize,
        _compat_destroy_ah: usize,
        _compat_attach_mcast: usize,
        _compat_detach_mcast: usize,
        _compat_async_event: usize,
    };

    struct ibv_context {
        device: *mut ibv_device,
        ops: ibv_context_ops,
        cmd_fd: c_int,
        async_fd: c_int,
        num_comp_vectors: c_int,
        mutex: pthread_mutex_t,
        abi_compat: usize,
    };

    /// As in rdma-core 44 to 58. Later ones add to its front, and learn from `sz` what is there.
    struct verbs_context {
        query_port: Option<unsafe extern "C" fn(*mut ibv_context, u8, *mut ibv_port_attr, usize) -> c_int>,
        advise_mr: usize,
        alloc_null_mr: usize,
        read_counters: usize,
        attach_counters_point_flow: usize,
        create_counters: usize,
        destroy_counters: usize,
        reg_dm_mr: usize,
        alloc_dm: usize,
        free_dm: usize,
        modify_flow_action_esp: usize,
        destroy_flow_action: usize,
        create_flow_action_esp: usize,
        modify_qp_rate_limit: usize,
        alloc_parent_domain: usize,
        dealloc_td: usize,
        alloc_td: usize,
        modify_cq: usize,
        post_srq_ops: usize,
        destroy_rwq_ind_table: usize,
        create_rwq_ind_table: usize,
        destroy_wq: usize,
        modify_wq: usize,
        create_wq: usize,
        query_rt_values: usize,
        create_cq_ex: Create<ibv_cq_init_attr_ex, ibv_cq_ex>,
        private as "priv": usize,
        query_device_ex: Option<unsafe extern "C" fn(*mut ibv_context, *const u32, *mut ibv_device_attr_ex, usize) -> c_int>,
        ibv_destroy_flow: usize,
        placeholder2 as "ABI_placeholder2": usize,
        ibv_create_flow: usize,
        placeholder1 as "ABI_placeholder1": usize,
        open_qp: usize,
        create_qp_ex: Create<ibv_qp_init_attr_ex, ibv_qp>,
        get_srq_num: usize,
        create_srq_ex: usize,
        open_xrcd: usize,
        close_xrcd: usize,
        placeholder3 as "_ABI_placeholder3": u64,
        sz: usize,
        context: ibv_context,
    };

    struct ibv_pd {
        context: *mut ibv_context,
        handle: u32,
    };

    struct ibv_mr {
        context: *mut ibv_context,
        pd: *mut ibv_pd,
        addr: *mut c_void,
        length: usize,
        handle: u32,
        lkey: u32,
        rkey: u32,
    };

    struct ibv_ah {
        context: *mut ibv_context,
        pd: *mut ibv_pd,
        handle: u32,
    };

    struct ibv_comp_channel {
        context: *mut ibv_context,
        fd: c_int,
        refcnt: c_int,
    };

    struct ibv_cq {
        context: *mut ibv_context,
        channel: *mut ibv_comp_channel,
        cq_context: *mut c_void,
        handle: u32,
        cqe: c_int,
        mutex: pthread_mutex_t,
        cond: pthread_cond_t,
        comp_events_completed: u32,
        async_events_completed: u32,
    };

    struct ibv_cq_ex {
        context: *mut ibv_context,
        channel: *mut ibv_comp_channel,
        cq_context: *mut c_void,
        handle: u32,
        cqe: c_int,
        mutex: pthread_mutex_t,
        cond: pthread_cond_t,
        comp_events_completed: u32,
        async_events_completed: u32,
        comp_mask: u32,
        status: u32,
        wr_id: u64,
        start_poll: Option<unsafe extern "C" fn(*mut ibv_cq_ex, *mut ibv_poll_cq_attr) -> c_int>,
        next_poll: Read<c_int>,
        end_poll: Read<()>,
        read_opcode: Read<u32>,
        read_vendor_err: Read<u32>,
        read_byte_len: Read<u32>,
        read_imm_data: Read<u32>,
        read_qp_num: Read<u32>,
        read_src_qp: Read<u32>,
        read_wc_flags: Read<u32>,
        read_slid: Read<u32>,
        read_sl: Read<u8>,
        read_dlid_path_bits: Read<u8>,
        read_completion_ts: usize,
        read_cvlan: usize,
        read_flow_tag: usize,
        read_tm_info: usize,
        read_completion_wallclock_ns: usize,
    };

    struct ibv_srq {
        context: *mut ibv_context,
        srq_context: *mut c_void,
        pd: *mut ibv_pd,
        handle: u32,
        mutex: pthread_mutex_t,
        cond: pthread_cond_t,
        events_completed: u32,
    };

    struct ibv_qp {
        context: *mut ibv_context,
        qp_context: *mut c_void,
        pd: *mut ibv_pd,
        send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq,
        srq: *mut ibv_srq,
        handle: u32,
        qp_num: u32,
        state: u32,
        qp_type: u32,
        mutex: pthread_mutex_t,
        cond: pthread_cond_t,
        events_completed: u32,
    };

    struct ibv_qp_ex {
        qp_base: ibv_qp,
        comp_mask: u64,
        wr_id: u64,
        wr_flags: u32,
        wr_atomic_cmp_swp: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64, u64, u64)>,
        wr_atomic_fetch_add: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64, u64)>,
        wr_bind_mw: usize,
        wr_local_inv: usize,
        wr_rdma_read: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64)>,
        wr_rdma_write: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64)>,
        wr_rdma_write_imm: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64, u32)>,
        wr_send: Option<unsafe extern "C" fn(*mut ibv_qp_ex)>,
        wr_send_imm: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32)>,
        wr_send_inv: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32)>,
        wr_send_tso: usize,
        wr_set_ud_addr: Option<unsafe extern "C" fn(*mut ibv_qp_ex, *mut ibv_ah, u32, u32)>,
        wr_set_xrc_srqn: usize,
        wr_set_inline_data: Option<unsafe extern "C" fn(*mut ibv_qp_ex, *const u8, usize)>,
        wr_set_inline_data_list: Option<unsafe extern "C" fn(*mut ibv_qp_ex, usize, *const ibv_data_buf)>,
        wr_set_sge: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64, u32)>,
        wr_set_sge_list: Option<unsafe extern "C" fn(*mut ibv_qp_ex, usize, *const ibv_sge)>,
        wr_start: Option<unsafe extern "C" fn(*mut ibv_qp_ex)>,
        wr_complete: Option<unsafe extern "C" fn(*mut ibv_qp_ex) -> c_int>,
        wr_abort: Option<unsafe extern "C" fn(*mut ibv_qp_ex)>,
        wr_atomic_write: usize,
    } grows;
}
