//! The calls of an extended CQ.
//!
//! Programs post between `ibv_start_poll` and `ibv_end_poll`, so what is held across them is the
//! mutex in the CQ's head, and each step is a poll of its own.

use libc::c_int;

use super::cq::Cq;
use super::poll::poll_cq;
use crate::abi::{ibv_cq_ex, ibv_poll_cq_attr};
use crate::object::Object;

/// A function that gives one field of the current completion.
macro_rules! reader {
    ($field:ident: $type:ty) => {{
        unsafe extern "C" fn read(cq: *mut ibv_cq_ex) -> $type {
            // SAFETY: the call's contract, by which this thread has begun a poll.
            unsafe { (*Cq::at(cq.cast()).current.get()).$field.into() }
        }
        Some(read)
    }};
}

/// A head with only its functions filled in.
pub(super) fn operations() -> ibv_cq_ex {
    ibv_cq_ex {
        start_poll: Some(start_poll),
        next_poll: Some(next_poll),
        end_poll: Some(end_poll),
        read_opcode: reader!(opcode: u32),
        read_vendor_err: reader!(vendor_err: u32),
        read_byte_len: reader!(byte_len: u32),
        read_imm_data: reader!(imm_data: u32),
        read_qp_num: reader!(qp_num: u32),
        read_src_qp: reader!(src_qp: u32),
        read_wc_flags: reader!(wc_flags: u32),
        read_slid: reader!(slid: u32),
        read_sl: reader!(sl: u8),
        read_dlid_path_bits: reader!(dlid_path_bits: u8),
        ..Default::default()
    }
}

unsafe extern "C" fn start_poll(cq: *mut ibv_cq_ex, attr: *mut ibv_poll_cq_attr) -> c_int {
    // SAFETY: the call's contract; and a mutex of zeros is an unlocked one.
    unsafe {
        if attr.as_ref().is_some_and(|attr| attr.comp_mask != 0) {
            return libc::EINVAL;
        }
        libc::pthread_mutex_lock(&raw mut (*cq).mutex);
        let errno = next_poll(cq);
        if errno != 0 {
            end_poll(cq);
        }
        errno
    }
}

unsafe extern "C" fn next_poll(cq: *mut ibv_cq_ex) -> c_int {
    // SAFETY: the call's contract, by which this thread holds the head's mutex.
    unsafe {
        let current = Cq::at(cq.cast()).current.get();
        match poll_cq(cq.cast(), 1, current) {
            0 => libc::ENOENT,
            1 => {
                ((*cq).wr_id, (*cq).status) = ((*current).wr_id, (*current).status);
                0
            }
            negated => -negated,
        }
    }
}

unsafe extern "C" fn end_poll(cq: *mut ibv_cq_ex) {
    // SAFETY: the call's contract, by which this thread holds the head's mutex.
    unsafe { libc::pthread_mutex_unlock(&raw mut (*cq).mutex) };
}
