//! What posting sends and posting receives have in common. Each rings once for its whole list.

use std::slice;

use bnxt_driver::queues::Sge;
use libc::c_int;

use super::query::MAX_MESSAGE;
use crate::abi::ibv_sge;
use crate::call::{self, Result, ensure};

/// The checked SGEs of a work request.
#[derive(Clone, Copy)]
pub(super) struct List<'a> {
    pub sges: &'a [ibv_sge],
    pub length: u32,
}

impl<'a> List<'a> {
    /// # Safety
    ///
    /// `sges` must be valid for `count` entries, if that is positive.
    pub(super) unsafe fn new(sges: *const ibv_sge, count: c_int, most: usize) -> Result<Self> {
        ensure!(
            (count as usize) <= most,
            EINVAL,
            "num_sge is {count}; this queue takes 0 to {most}"
        );
        let sges = match count {
            0 => &[],
            // SAFETY: the caller's promise.
            _ => unsafe { slice::from_raw_parts(sges, count as usize) },
        };
        let length: u64 = sges.iter().map(|sge| u64::from(sge.length)).sum();
        ensure!(
            length <= u64::from(MAX_MESSAGE),
            EINVAL,
            "sg_list has {length} bytes; the most is {MAX_MESSAGE}"
        );
        Ok(Self {
            sges,
            length: length as u32,
        })
    }

    /// An empty entry names no memory, so its key does not matter.
    pub(super) fn iter(self) -> impl Iterator<Item = Sge> + 'a {
        self.sges.iter().filter(|entry| entry.length != 0).map(sge)
    }
}

#[inline(always)]
fn sge(entry: &ibv_sge) -> Sge {
    Sge {
        address: entry.addr,
        key: entry.lkey,
        len: entry.length,
    }
}

/// The list of most requests: one entry, of a length that needs no further check.
///
/// # Safety
///
/// As for [`List::new`].
#[inline(always)]
pub(super) unsafe fn single(sges: *const ibv_sge, count: c_int) -> Option<Sge> {
    // SAFETY: the caller's promise.
    let only = (count == 1).then(|| sge(unsafe { &*sges }))?;
    (only.len.cast_signed() > 0).then_some(only)
}

/// Has `write` take each request of a list, and give the next. After a failure, `next` is the
/// request that failed.
///
/// # Safety
///
/// `next`, and each that `write` gives, must be null or valid.
#[inline(always)]
pub(super) unsafe fn for_each<Wr>(
    next: &mut *mut Wr,
    mut write: impl FnMut(&Wr) -> Result<*mut Wr>,
) -> Result<()> {
    // SAFETY: the caller's promise.
    while let Some(wr) = unsafe { next.as_ref() } {
        *next = write(wr)?;
    }
    Ok(())
}

/// Runs `post`, which moves its argument along the list, and reports where that stopped.
///
/// # Safety
///
/// `bad` must be null, or valid for a write.
#[inline(always)]
pub(super) unsafe fn posting<Wr>(
    call: &str,
    mut wr: *mut Wr,
    bad: *mut *mut Wr,
    post: impl FnOnce(&mut *mut Wr) -> Result<()>,
) -> c_int {
    let Err(failure) = call::catching(
        #[inline(always)]
        || post(&mut wr),
    ) else {
        return 0;
    };
    if !bad.is_null() {
        // SAFETY: the caller's promise.
        unsafe { bad.write(wr) };
    }
    failure.report(call)
}
