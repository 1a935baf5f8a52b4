//! The one context and PD that all ids on a device share, and the choice of a device.

use std::net::IpAddr;
use std::ptr;
use std::sync::{Arc, Mutex};

use bnxt_fabric::Services;
use libc::c_int;

use super::abi::*;
use super::address::is_wildcard;
use super::{Agent, made};
use crate::call::{self, Failure, Result, ensure, fail, lock};
use crate::nic::{Device, Nic};
use crate::object::Object;
use crate::verbs::{self, Context};

#[cfg(test)]
use super::tests::devices;
#[cfg(not(test))]
use crate::nic::devices;

/// They stay open without an id, since programs keep what they have made on them.
static OPEN: Mutex<Vec<Arc<Hca>>> = Mutex::new(Vec::new());

/// A device as rdma_cm has opened it.
pub(super) struct Hca {
    device: &'static Device,
    pub nic: Arc<Nic>,
    pub context: *mut ibv_context,
    pub pd: *mut ibv_pd,
}

// SAFETY: any thread may use verbs objects.
unsafe impl Send for Hca {}
// SAFETY: as above.
unsafe impl Sync for Hca {}

impl Hca {
    fn of(device: &'static Device) -> Result<Arc<Self>> {
        let mut open = lock(&OPEN);
        let is_it = |hca: &Arc<Self>| ptr::eq(hca.device, device) && !hca.nic.is_inherited();
        if let Some(index) = open.iter().position(is_it) {
            let Some(end) = open[index].nic.control.end() else {
                return Ok(Arc::clone(&open[index]));
            };
            ensure!(
                Arc::strong_count(&open[index]) == 1 && open[index].close_if_unused(),
                ENODEV,
                "{end}. To open {} again, first destroy its ids and all that was made on them",
                device.name()
            );
            open.swap_remove(index);
        }
        let nic = device.nic()?;
        // SAFETY: the device lasts for ever, and the context is new.
        let (context, pd) = unsafe {
            let context = made(verbs::ibv_open_device(device.raw()))?;
            let pd = made(verbs::ibv_alloc_pd(context)).inspect_err(|_| {
                verbs::ibv_close_device(context);
            })?;
            (context, pd)
        };
        let hca = Arc::new(Self {
            device,
            nic,
            context,
            pd,
        });
        open.push(Arc::clone(&hca));
        Ok(hca)
    }

    /// Closes the context, unless the program still has objects on it.
    fn close_if_unused(&self) -> bool {
        /// The device's, the PD's and this function's.
        const OWN_REFERENCES: usize = 3;
        // SAFETY: both are alive until here, and the caller forgets them once they are not.
        unsafe {
            Context::optional(self.context)
                .is_some_and(|it| Arc::strong_count(&it) == OWN_REFERENCES)
                && verbs::ibv_dealloc_pd(self.pd) == 0
                && verbs::ibv_close_device(self.context) == 0
        }
    }

    /// Every device that can be opened, each only when it is reached.
    pub(super) fn all() -> Result<impl Iterator<Item = Arc<Self>>> {
        let open = |device| Self::of(device).map_err(|failure| failure.report("rdma_cm"));
        Ok(devices()?.iter().flat_map(open))
    }

    /// The device that has this address.
    pub(super) fn with_address(ip: IpAddr) -> Result<Arc<Self>> {
        match Self::all()?.find(|hca| hca.ip() == ip) {
            Some(hca) => Ok(hca),
            None => fail!(
                EADDRNOTAVAIL,
                "no device has the address {ip}; {}",
                Self::addresses()?
            ),
        }
    }

    /// The device on the subnet of `peer`, or else one with a gateway.
    pub(super) fn toward(peer: IpAddr) -> Result<Arc<Self>> {
        let mut routed = None;
        for hca in Self::all()? {
            if is_wildcard(peer) || hca.nic.ip.contains(&peer) {
                return Ok(hca);
            }
            if hca.nic.gateway.is_some() && hca.ip().is_ipv4() == peer.is_ipv4() {
                routed.get_or_insert(hca);
            }
        }
        match routed {
            Some(hca) => Ok(hca),
            None => fail!(
                ENETUNREACH,
                "no device is on the subnet of {peer}, or has a --gateway; {}",
                Self::addresses()?
            ),
        }
    }

    /// For a message. With no usable device, that is the failure to report instead.
    fn addresses() -> Result<String> {
        let all: Vec<_> = Self::all()?.map(|hca| hca.nic.ip.to_string()).collect();
        ensure!(!all.is_empty(), ENODEV, "no device can be opened");
        Ok(format!("--ip is {}", all.join(" and ")))
    }

    pub(super) fn ip(&self) -> IpAddr {
        self.nic.ip.addr()
    }

    /// Runs `call` with the control thread held off.
    pub(super) fn with<T>(
        &self,
        call: impl FnOnce(&mut Agent, &mut Services) -> Result<T>,
    ) -> Result<T> {
        self.nic.control.with_client(call)?
    }
}

/// Fails unless the environment names a device. It opens none.
pub(super) fn check_any() -> Result<()> {
    devices().map(drop)
}

pub(super) unsafe extern "C" fn rdma_get_devices(count: *mut c_int) -> *mut *mut ibv_context {
    let mut found = Vec::new();
    let list = call::pointer("rdma_get_devices", || {
        found.extend(Hca::all()?.map(|hca| hca.context));
        if found.is_empty() {
            return Err(Failure::quiet(libc::ENODEV));
        }
        // SAFETY: the list has room for them, and its last zeros end it.
        unsafe {
            let list = libc::calloc(found.len() + 1, size_of::<*mut ibv_context>());
            let list = made(list)?.cast::<*mut ibv_context>();
            list.copy_from(found.as_ptr(), found.len());
            Ok(list)
        }
    });
    if !count.is_null() {
        // SAFETY: the call's contract.
        unsafe { count.write(found.len() as c_int) };
    }
    list
}

pub(super) unsafe extern "C" fn rdma_free_devices(list: *mut *mut ibv_context) {
    // SAFETY: it came from `calloc`.
    unsafe { libc::free(list.cast()) }
}
