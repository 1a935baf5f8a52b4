//! libibverbs.
//!
//! Each object starts with the C struct that the program sees. The device's [`Agent`] owns them
//! all, and calls that make, change or destroy one borrow it from the control thread. Posting and
//! polling take only the lock of their queue's family: see `locks`. The control thread's lock is
//! never asked for while one of those is held.

mod agent;
mod ah;
mod channel;
mod context;
mod cq;
mod create_qp;
mod locks;
mod modify_qp;
mod mr;
mod names;
mod pd;
mod poll;
mod poll_ex;
mod post;
mod post_ex;
mod post_recv;
mod post_send;
mod qp;
mod qp_table;
mod query;
mod rates;
mod srq;
mod strings;
#[cfg(test)]
mod tests;

pub(crate) use agent::Agent;
#[cfg(test)]
pub(crate) use {ah::*, mr::*};
pub(crate) use {
    channel::*, context::*, cq::*, create_qp::*, modify_qp::*, pd::*, qp::*, query::*, srq::*,
};

use crate::call::{Result, ensure};

/// A device's only port.
pub(crate) const PORT: u8 = 1;
/// All completion events come by one interrupt.
const COMP_VECTORS: libc::c_int = 1;

/// Fails with EOPNOTSUPP if `flags` has a bit that is not `known`.
fn supported<T: Into<u64>>(field: &str, flags: T, known: T) -> Result<()> {
    let (flags, known) = (flags.into(), known.into());
    ensure!(
        flags & !known == 0,
        EOPNOTSUPP,
        "{field} is {flags:#x}; this device has only {known:#x}"
    );
    Ok(())
}
