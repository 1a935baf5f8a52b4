//! Memory regions, on the program's own memory.

use std::sync::Arc;

use bnxt_diag::{Listing, RegionResource};
use bnxt_dma::{DeviceAccess, Pinned};
use bnxt_driver::{MemoryKey, RemoteAccess};
use bnxt_fabric::Services;
use libc::{c_int, c_void};

use super::pd::Pd;
use crate::abi::*;
use crate::call::{self, Result, ensure, fail, within};
use crate::nic::Nic;
use crate::object::{Head, Object};

const REMOTE_ACCESS: u32 =
    IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
/// Hints, and the right to bind memory windows, of which there are none.
const IGNORED_ACCESS: u32 = IBV_ACCESS_OPTIONAL_RANGE | IBV_ACCESS_HUGETLB | IBV_ACCESS_MW_BIND;

#[repr(C)]
struct Mr {
    head: Head<ibv_mr>,
    nic: Arc<Nic>,
}

// SAFETY: `head` is first.
unsafe impl Object for Mr {
    type Raw = ibv_mr;
}

/// What a program asks to register.
#[derive(Clone, Copy)]
struct Range {
    start: usize,
    length: usize,
    /// What work requests call its first byte.
    iova: u64,
    access: u32,
}

/// What stands behind an `ibv_mr` until it is deregistered or registered again.
pub(super) struct Registration {
    mr: Arc<Mr>,
    pub pd: Arc<Pd>,
    range: Range,
    key: MemoryKey,
    pinned: Option<Pinned>,
    _listing: Listing,
}

/// What a peer may do, by the flags of a region or a QP.
pub(super) fn remote_access(field: &str, access: u32) -> Result<RemoteAccess> {
    let unknown =
        access & !(IBV_ACCESS_LOCAL_WRITE | REMOTE_ACCESS | IBV_ACCESS_ZERO_BASED | IGNORED_ACCESS);
    ensure!(
        access & IBV_ACCESS_ON_DEMAND == 0,
        EOPNOTSUPP,
        "{field} has IBV_ACCESS_ON_DEMAND; this card cannot page on demand"
    );
    ensure!(
        unknown == 0,
        EOPNOTSUPP,
        "{field} is {access:#x}; this card lacks the rights {unknown:#x}"
    );
    Ok(RemoteAccess {
        read: access & IBV_ACCESS_REMOTE_READ != 0,
        write: access & IBV_ACCESS_REMOTE_WRITE != 0,
        atomic: access & IBV_ACCESS_REMOTE_ATOMIC != 0,
    })
}

impl Registration {
    /// # Safety
    ///
    /// The program must allow the card the access that `range` names.
    unsafe fn new(mr: Arc<Mr>, pd: Arc<Pd>, range: Range) -> Result<Self> {
        let Range {
            start,
            length,
            access,
            ..
        } = range;
        let remote = remote_access("access", access)?;
        let is_writable = access & IBV_ACCESS_LOCAL_WRITE != 0;
        ensure!(
            is_writable || !(remote.write || remote.atomic),
            EINVAL,
            "access is {access:#x}; remote writes and atomics need IBV_ACCESS_LOCAL_WRITE too"
        );
        within("length", length as u64, 1..=mr.nic.limits.mr_size)?;
        let iova = if access & IBV_ACCESS_ZERO_BASED == 0 {
            range.iova
        } else {
            0
        };
        let direction = if is_writable {
            DeviceAccess::ReadWrite
        } else {
            DeviceAccess::Read
        };
        // Pinning gigabytes takes seconds, so the control thread is not held off for it.
        let dma = mr
            .nic
            .with(|_, services| Ok(services.device.dma().clone()))?;
        // SAFETY: the caller's promise.
        let pinned =
            unsafe { dma.pin(std::ptr::with_exposed_provenance(start), length, direction) }?;
        match mr.nic.with(|_, services| {
            Ok(services
                .device
                .register_pinned(pd.id, &pinned, iova, remote))
        })? {
            Ok(key) => {
                let _listing = mr.nic.control.hub().inventory.list_region(RegionResource {
                    size: length as u64,
                    remote_read: remote.read,
                    remote_write: remote.write,
                    remote_atomic: remote.atomic,
                });
                Ok(Self {
                    mr,
                    pd,
                    range,
                    key,
                    pinned: Some(pinned),
                    _listing,
                })
            }
            Err(error) => {
                if error.frees_memory() {
                    pinned.release();
                }
                Err(error.into())
            }
        }
    }

    /// Shows it in its `ibv_mr`.
    fn publish(&self) -> *mut ibv_mr {
        let head = ibv_mr {
            context: self.pd.context.raw(),
            pd: self.pd.raw(),
            addr: std::ptr::with_exposed_provenance_mut(self.range.start),
            length: self.range.length,
            handle: self.key.0,
            lkey: self.key.0,
            rkey: self.key.0,
        };
        // SAFETY: the program does not use a region while it registers it.
        unsafe { self.mr.head.get().write(head) };
        self.mr.raw()
    }

    pub(super) fn abandon(&self) {
        self.mr.abandon();
    }

    pub(super) fn deregister(&mut self, services: &mut Services) -> Result<()> {
        services.device.deregister_mr(self.key)?;
        self.pinned.take().into_iter().for_each(Pinned::release);
        services
            .hub
            .record_mr("user", self.key.0, self.key.0, self.range.length as u64);
        Ok(())
    }
}

pub(crate) unsafe extern "C" fn ibv_reg_mr(
    pd: *mut ibv_pd,
    start: *mut c_void,
    length: usize,
    access: u32,
) -> *mut ibv_mr {
    // SAFETY: the call's contract.
    unsafe { ibv_reg_mr_iova2(pd, start, length, start.addr() as u64, access) }
}

pub(crate) unsafe extern "C" fn ibv_reg_mr_iova(
    pd: *mut ibv_pd,
    start: *mut c_void,
    length: usize,
    iova: u64,
    access: u32,
) -> *mut ibv_mr {
    // SAFETY: the call's contract.
    unsafe { ibv_reg_mr_iova2(pd, start, length, iova, access) }
}

pub(crate) unsafe extern "C" fn ibv_reg_mr_iova2(
    pd: *mut ibv_pd,
    start: *mut c_void,
    length: usize,
    iova: u64,
    access: u32,
) -> *mut ibv_mr {
    call::pointer("ibv_reg_mr", || {
        // SAFETY: the call's contract.
        let pd = unsafe { Pd::shared("pd", pd) }?;
        let nic = Arc::clone(&pd.context.nic);
        let mr = Arc::new(Mr {
            head: Head::new(ibv_mr::default()),
            nic: Arc::clone(&nic),
        });
        let range = Range {
            start: start.expose_provenance(),
            length,
            iova,
            access,
        };
        // SAFETY: the call's contract.
        let registration = unsafe { Registration::new(mr, pd, range) }?;
        let raw = registration.publish();
        nic.with(|agent, _| Ok(agent.mrs.insert(raw.addr(), registration)))?;
        Ok(raw)
    })
}

/// Registers the new region before it drops the old one, so the keys change, and a failure leaves
/// the old one as it was.
pub(crate) unsafe extern "C" fn ibv_rereg_mr(
    raw: *mut ibv_mr,
    flags: u32,
    pd: *mut ibv_pd,
    start: *mut c_void,
    length: usize,
    access: u32,
) -> c_int {
    const CHANGES: u32 =
        IBV_REREG_MR_CHANGE_TRANSLATION | IBV_REREG_MR_CHANGE_PD | IBV_REREG_MR_CHANGE_ACCESS;
    // SAFETY: the call's contract.
    call::or("ibv_rereg_mr", IBV_REREG_MR_ERR_INPUT, || unsafe {
        let mr = Mr::shared("mr", raw)?;
        within("flags", flags, 1..=CHANGES)?;
        let (mut new_pd, mut range) = mr.nic.with(|agent, _| match agent.mrs.get(&raw.addr()) {
            Some(old) => Ok((Arc::clone(&old.pd), old.range)),
            None => fail!(EINVAL, "mr is not registered"),
        })?;
        if flags & IBV_REREG_MR_CHANGE_PD != 0 {
            let pd = Pd::shared("pd", pd)?;
            ensure!(
                Arc::ptr_eq(&pd.context, &new_pd.context),
                EINVAL,
                "pd belongs to another context"
            );
            new_pd = pd;
        }
        if flags & IBV_REREG_MR_CHANGE_TRANSLATION != 0 {
            let start = start.expose_provenance();
            range = Range {
                start,
                length,
                iova: start as u64,
                ..range
            };
        }
        if flags & IBV_REREG_MR_CHANGE_ACCESS != 0 {
            range.access = access;
        }
        let new = Registration::new(Arc::clone(&mr), new_pd, range)?;
        new.publish();
        mr.nic.with(|agent, services| {
            let old = agent.mrs.insert(raw.addr(), new);
            let dropped = old.map_or(Ok(()), |mut old| old.deregister(services));
            Ok(dropped.map_or_else(
                |failure| {
                    failure.report("ibv_rereg_mr");
                    IBV_REREG_MR_ERR_CMD
                },
                |()| 0,
            ))
        })
    })
}

pub(crate) unsafe extern "C" fn ibv_dereg_mr(raw: *mut ibv_mr) -> c_int {
    call::code("ibv_dereg_mr", || {
        // SAFETY: the call's contract.
        let Some(mr) = unsafe { Mr::remains("mr", raw) }? else {
            return Ok(());
        };
        let ended = mr.nic.destroy(|agent, services| {
            agent
                .mrs
                .get_mut(&raw.addr())
                .map_or(Ok(()), |mr| mr.deregister(services))?;
            Ok(agent.mrs.remove(&raw.addr()))
        });
        ended.map(drop)
    })
}
