//! The manual pages' promises, through the C entry points, on a software NIC.

#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "each call keeps its manual page's contract"
)]

mod events;
mod objects;
mod traffic;

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{ptr, thread};

use bnxt_fabric::environment::Environment;
use bnxt_vfio::host::Host;
use libc::c_int;
use nix::errno::Errno;
use tempfile::TempDir;

use super::*;
use crate::abi::*;
use crate::nic::{Device, Nic};
use crate::object::Object;

/// Only a hang takes this long, however loaded the machine.
const PATIENCE: Duration = Duration::from_secs(120);
const ALL_ACCESS: u32 = IBV_ACCESS_LOCAL_WRITE
    | IBV_ACCESS_REMOTE_READ
    | IBV_ACCESS_REMOTE_WRITE
    | IBV_ACCESS_REMOTE_ATOMIC;
const IBV_WC_WR_FLUSH_ERR: u32 = bnxt_diag::CompletionStatus::WrFlushErr as u32;
const DEPTH: u32 = 8;
const QKEY: u32 = 0x1234;
const MEMORY: usize = 8192;

#[track_caller]
fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(start.elapsed() < PATIENCE, "it never happened");
        thread::sleep(Duration::from_micros(200));
    }
}

#[track_caller]
fn made<T>(object: *mut T) -> *mut T {
    assert!(!object.is_null(), "{}", Errno::last());
    object
}

#[track_caller]
fn refusal<T>(object: *mut T) -> c_int {
    assert!(object.is_null());
    Errno::last_raw()
}

fn is_readable(fd: c_int) -> bool {
    unsafe {
        libc::poll(
            &mut libc::pollfd {
                fd,
                events: libc::POLLIN,
                revents: 0,
            },
            1,
            0,
        ) == 1
    }
}

/// An open device whose QPs talk to each other, with a PD and a region.
struct Bench {
    device: &'static Device,
    context: *mut ibv_context,
    pd: *mut ibv_pd,
    mr: *mut ibv_mr,
    memory: *mut [u64],
    _folder: TempDir,
}

// Any call may come from any thread.
unsafe impl Sync for Bench {}

/// Runs `test` on each chip, which must see no violation.
fn on_both_chips(test: impl Fn(&Bench)) {
    for (chip, ip) in [("p5", "192.0.2.1/24"), ("p7", "2001:db8::1/64")] {
        let bench = Bench::open(chip, ip);
        let card = bench.card();
        test(&bench);
        assert_eq!(unsafe { ibv_close_device(bench.context) }, 0);
        bench.device.close();
        assert_eq!(card.violations(), [], "{chip}");
        drop(unsafe { Box::from_raw(bench.memory) });
    }
}

impl Bench {
    fn open(chip: &str, ip: &str) -> Self {
        let folder = TempDir::new_in("/tmp").unwrap();
        let text_of = |flag: &str| match flag {
            "device" => Some(format!("sim:chip={chip},wire={}", folder.path().display())),
            "ip" => Some(ip.into()),
            "control" => Some(folder.path().join("control").display().to_string()),
            _ => None,
        };
        let environment = Environment::read(text_of, &Host::this()).unwrap();
        let device = Box::leak(Box::new(Device::new(Arc::new(environment), 0)));
        let memory = Box::into_raw(vec![0_u64; MEMORY / 8].into_boxed_slice());
        unsafe {
            let context = made(ibv_open_device(device.raw()));
            let pd = made(ibv_alloc_pd(context));
            let mr = made(ibv_reg_mr(pd, memory.cast(), MEMORY, ALL_ACCESS));
            Self {
                device,
                context,
                pd,
                mr,
                memory,
                _folder: folder,
            }
        }
    }

    fn nic(&self) -> Arc<Nic> {
        self.device.nic().unwrap()
    }

    fn card(&self) -> bnxt_sim::Card {
        self.nic().control.backend.card.clone().unwrap()
    }

    fn ops(&self) -> ibv_context_ops {
        unsafe { (*self.context).ops }
    }

    fn extended(&self) -> verbs_context {
        unsafe {
            *self
                .context
                .byte_sub(std::mem::offset_of!(verbs_context, context))
                .cast()
        }
    }

    fn sge(&self, offset: usize, length: u32) -> ibv_sge {
        ibv_sge {
            addr: (self.memory.addr() + offset) as u64,
            length,
            lkey: unsafe { (*self.mr).lkey },
        }
    }

    fn write(&self, offset: usize, bytes: &[u8]) {
        unsafe {
            self.memory
                .cast::<u8>()
                .add(offset)
                .copy_from(bytes.as_ptr(), bytes.len())
        }
    }

    fn read(&self, offset: usize, length: usize) -> Vec<u8> {
        unsafe { std::slice::from_raw_parts(self.memory.cast::<u8>().add(offset), length) }.to_vec()
    }

    fn cq(&self, entries: u32) -> *mut ibv_cq {
        made(unsafe { ibv_create_cq(self.context, entries, ptr::null_mut(), ptr::null_mut(), 0) })
    }

    fn init_attr(qp_type: u32, cq: *mut ibv_cq) -> ibv_qp_init_attr {
        let cap = ibv_qp_cap {
            max_send_wr: DEPTH,
            max_recv_wr: DEPTH,
            max_send_sge: 3,
            max_recv_sge: 3,
            max_inline_data: 64,
        };
        ibv_qp_init_attr {
            send_cq: cq,
            recv_cq: cq,
            cap,
            qp_type,
            ..Default::default()
        }
    }

    fn qp(&self, mut init: ibv_qp_init_attr) -> *mut ibv_qp {
        made(unsafe { ibv_create_qp(self.pd, &mut init) })
    }

    /// An RC QP that is connected to itself.
    fn looped(&self, cq: *mut ibv_cq) -> *mut ibv_qp {
        let qp = self.qp(Self::init_attr(IBV_QPT_RC, cq));
        self.connect(qp, qp);
        qp
    }

    fn ah_attr(&self) -> ibv_ah_attr {
        let mut attr = ibv_ah_attr {
            is_global: 1,
            port_num: PORT,
            ..Default::default()
        };
        assert_eq!(
            unsafe { ibv_query_gid(self.context, PORT, 0, &mut attr.grh.dgid) },
            0
        );
        attr
    }

    /// Takes an RC or UD QP from RESET to RTS.
    fn connect(&self, qp: *mut ibv_qp, peer: *mut ibv_qp) {
        let attr = ibv_qp_attr {
            port_num: PORT,
            qkey: QKEY,
            qp_access_flags: ALL_ACCESS,
            ah_attr: self.ah_attr(),
            path_mtu: IBV_MTU_256,
            dest_qp_num: unsafe { (*peer).qp_num },
            max_rd_atomic: 4,
            max_dest_rd_atomic: 4,
            min_rnr_timer: 1,
            timeout: 20,
            retry_cnt: 7,
            rnr_retry: 7,
            ..Default::default()
        };
        let masks = match unsafe { (*qp).qp_type } {
            IBV_QPT_UD => [IBV_QP_QKEY, 0, 0],
            _ => [
                IBV_QP_ACCESS_FLAGS,
                IBV_QP_AV
                    | IBV_QP_PATH_MTU
                    | IBV_QP_DEST_QPN
                    | IBV_QP_RQ_PSN
                    | IBV_QP_MAX_DEST_RD_ATOMIC
                    | IBV_QP_MIN_RNR_TIMER,
                IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC,
            ],
        };
        let steps = [
            (IBV_QPS_INIT, IBV_QP_PORT | IBV_QP_PKEY_INDEX),
            (IBV_QPS_RTR, 0),
            (IBV_QPS_RTS, IBV_QP_SQ_PSN),
        ];
        for ((qp_state, common), mask) in steps.into_iter().zip(masks) {
            let attr = &mut ibv_qp_attr { qp_state, ..attr };
            assert_eq!(
                unsafe { ibv_modify_qp(qp, attr, IBV_QP_STATE | common | mask) },
                0
            );
        }
    }

    fn put_in(&self, qp: *mut ibv_qp, qp_state: u32) -> c_int {
        unsafe {
            ibv_modify_qp(
                qp,
                &mut ibv_qp_attr {
                    qp_state,
                    ..Default::default()
                },
                IBV_QP_STATE,
            )
        }
    }

    fn state(&self, qp: *mut ibv_qp) -> u32 {
        let (mut attr, mut init) = Default::default();
        assert_eq!(
            unsafe { ibv_query_qp(qp, &mut attr, IBV_QP_STATE, &mut init) },
            0
        );
        attr.qp_state
    }

    fn post(&self, qp: *mut ibv_qp, wr: ibv_send_wr, sges: &[ibv_sge]) -> c_int {
        let wr = &mut ibv_send_wr {
            sg_list: sges.as_ptr().cast_mut(),
            num_sge: sges.len() as c_int,
            ..wr
        };
        unsafe { self.ops().post_send.unwrap()(qp, wr, &mut ptr::null_mut()) }
    }

    fn receive(&self, qp: *mut ibv_qp, wr_id: u64, sges: &[ibv_sge]) -> c_int {
        let wr = &mut ibv_recv_wr {
            wr_id,
            next: ptr::null_mut(),
            sg_list: sges.as_ptr().cast_mut(),
            num_sge: sges.len() as c_int,
        };
        unsafe {
            match (*qp).srq {
                srq if srq.is_null() => self.ops().post_recv.unwrap()(qp, wr, &mut ptr::null_mut()),
                srq => self.ops().post_srq_recv.unwrap()(srq, wr, &mut ptr::null_mut()),
            }
        }
    }

    fn try_poll(&self, cq: *mut ibv_cq) -> Option<ibv_wc> {
        let mut completion = ibv_wc::default();
        let count = unsafe { self.ops().poll_cq.unwrap()(cq, 1, &mut completion) };
        assert!(count == 0 || count == 1, "{count}");
        (count == 1).then_some(completion)
    }

    /// The next `N` completions, in the order of their ids.
    #[track_caller]
    fn poll<const N: usize>(&self, cq: *mut ibv_cq) -> [ibv_wc; N] {
        let mut completions = [(); N].map(|()| eventually(|| self.try_poll(cq)));
        completions.sort_by_key(|completion| completion.wr_id);
        completions
    }

    #[track_caller]
    fn outcomes<const N: usize>(&self, cq: *mut ibv_cq) -> [(u64, u32); N] {
        self.poll(cq)
            .map(|completion| (completion.wr_id, completion.status))
    }

    /// Takes and acknowledges the next asynchronous event.
    #[track_caller]
    fn event(&self) -> (u32, usize) {
        let mut event = ibv_async_event::default();
        unsafe {
            eventually(|| is_readable((*self.context).async_fd).then_some(()));
            assert_eq!(ibv_get_async_event(self.context, &mut event), 0);
            ibv_ack_async_event(&mut event);
        }
        (event.event_type, event.element)
    }

    /// A signalled RDMA write or read at that offset of the region.
    fn rdma(&self, opcode: u32, wr_id: u64, offset: usize) -> ibv_send_wr {
        let ibv_sge {
            addr: remote_addr,
            lkey: rkey,
            ..
        } = self.sge(offset, 0);
        ibv_send_wr {
            wr: wr_target {
                rdma: wr_rdma { remote_addr, rkey },
            },
            ..signalled(opcode, wr_id)
        }
    }
}

fn signalled(opcode: u32, wr_id: u64) -> ibv_send_wr {
    ibv_send_wr {
        wr_id,
        opcode,
        send_flags: IBV_SEND_SIGNALED,
        ..Default::default()
    }
}
