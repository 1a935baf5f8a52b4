//! Address handles, and the address vectors that they share with RC QPs.

use std::net::IpAddr;
use std::sync::Arc;

use bnxt_driver::{AhId, Route};
use bnxt_fabric::Services;
use libc::c_int;

use super::Agent;
use super::context::Context;
use super::pd::Pd;
use super::query::{GIDS, address_of, check_port, gid_of};
use crate::abi::*;
use crate::call::{self, Result, argument, ensure, output, within};
use crate::nic::Nic;
use crate::object::{Head, Object};

const FLOW_LABEL_BITS: u32 = 20;
const FLOW_LABEL_MASK: u32 = (1 << FLOW_LABEL_BITS) - 1;

#[repr(C)]
pub(super) struct Ah {
    head: Head<ibv_ah>,
    pub id: AhId,
    pub pd: Arc<Pd>,
}

// SAFETY: `head` is first.
unsafe impl Object for Ah {
    type Raw = ibv_ah;
}

impl Ah {
    /// The driver keeps the card's handle for as long as a posted send names it.
    pub(super) fn destroy(&self, agent: &mut Agent, services: &mut Services) -> Result<()> {
        services.device.destroy_ah(self.id)?;
        agent.ahs.remove(&self.id);
        Ok(())
    }
}

/// Checks an address vector, and waits for its next hop to answer.
///
/// As in Linux, the hop limit is the route's own: programs pass 1 and still expect to be routed.
pub(super) fn route(nic: &Nic, attr: &ibv_ah_attr) -> Result<Route> {
    let grh = &attr.grh;
    ensure!(
        attr.is_global != 0,
        EINVAL,
        "ah_attr.is_global is 0, but RoCE has no LIDs; give a GID index, as with `-g 0` or `-x 0`"
    );
    check_port("ah_attr.port_num", attr.port_num.into())?;
    within(
        "ah_attr.grh.sgid_index",
        grh.sgid_index.into(),
        0..=GIDS - 1,
    )?;
    nic.check_owned()?;
    Ok(Route {
        // UCX sets every bit, and Linux takes that.
        flow_label: grh.flow_label & FLOW_LABEL_MASK,
        traffic_class: (grh.traffic_class != 0).then_some(grh.traffic_class),
        ..nic.control.wait_path(address_of(grh.dgid))?.route()
    })
}

pub(crate) unsafe extern "C" fn ibv_create_ah(
    raw: *mut ibv_pd,
    attr: *mut ibv_ah_attr,
) -> *mut ibv_ah {
    call::pointer("ibv_create_ah", || {
        // SAFETY: the call's contract.
        let (pd, attr) = unsafe { (Pd::shared("pd", raw)?, argument("attr", attr)?) };
        let route = route(&pd.context.nic, attr)?;
        pd.context.nic.with(|agent, services| {
            let id = services.device.create_ah(pd.id, &route)?;
            let head = Head::new(ibv_ah {
                context: pd.context.raw(),
                pd: raw,
                handle: id.0,
            });
            let ah = Arc::new(Ah {
                head,
                id,
                pd: Arc::clone(&pd),
            });
            Ok(agent.ahs.entry(id).or_insert(ah).raw())
        })
    })
}

pub(crate) unsafe extern "C" fn ibv_destroy_ah(ah: *mut ibv_ah) -> c_int {
    call::code("ibv_destroy_ah", || {
        // SAFETY: the call's contract.
        let Some(ah) = unsafe { Ah::remains("ah", ah) }? else {
            return Ok(());
        };
        ah.pd
            .context
            .nic
            .destroy(|agent, services| ah.destroy(agent, services))
            .map(drop)
    })
}

/// The way back to a datagram's sender, from the 40 bytes before its payload.
fn reply_route(nic: &Nic, header: &[u8; size_of::<ibv_grh>()]) -> Result<ibv_global_route> {
    // An IPv4 header fills the last 20 of them. Either header ends with its two addresses.
    let (source, destination, traffic_class, flow_label): (IpAddr, IpAddr, _, _);
    if nic.ip.addr().is_ipv4() {
        let [.., [_, tos, ..], _, _, from, to] = *header.as_chunks::<4>().0 else {
            unreachable!("there are ten")
        };
        (source, destination, traffic_class, flow_label) = (from.into(), to.into(), tos, 0);
    } else {
        let ([from, to], first) = (header.as_rchunks::<16>().1, header.as_chunks().0[0]) else {
            unreachable!("there are two")
        };
        let first = u32::from_be_bytes(first);
        (source, destination) = ((*from).into(), (*to).into());
        (traffic_class, flow_label) = ((first >> FLOW_LABEL_BITS) as u8, first & FLOW_LABEL_MASK);
    }
    let ours = nic.ip.addr();
    ensure!(
        destination == ours,
        ENOENT,
        "grh is addressed to {destination}, not {ours}; pass the first 40 bytes of the receive buffer"
    );
    Ok(ibv_global_route {
        dgid: gid_of(source),
        flow_label,
        sgid_index: 0,
        hop_limit: u8::MAX,
        traffic_class,
    })
}

pub(crate) unsafe extern "C" fn ibv_init_ah_from_wc(
    context: *mut ibv_context,
    port_num: u8,
    wc: *mut ibv_wc,
    grh: *mut ibv_grh,
    attr: *mut ibv_ah_attr,
) -> c_int {
    // SAFETY: the call's contract.
    call::minus_one("ibv_init_ah_from_wc", || unsafe {
        check_port("port_num", port_num.into())?;
        let flags = argument("wc", wc)?.wc_flags;
        ensure!(
            flags & IBV_WC_GRH != 0,
            EINVAL,
            "wc_flags is {flags:#x}, without IBV_WC_GRH; pass a datagram's completion"
        );
        let grh = reply_route(
            &Context::shared("context", context)?.nic,
            argument("grh", grh.cast())?,
        )?;
        output(
            "ah_attr",
            attr,
            ibv_ah_attr {
                grh,
                is_global: 1,
                port_num,
                ..Default::default()
            },
        )
    })
}

pub(crate) unsafe extern "C" fn ibv_create_ah_from_wc(
    pd: *mut ibv_pd,
    wc: *mut ibv_wc,
    grh: *mut ibv_grh,
    port_num: u8,
) -> *mut ibv_ah {
    let mut attr = ibv_ah_attr::default();
    // SAFETY: the call's contract.
    unsafe {
        let context = Pd::optional(pd).map_or(std::ptr::null_mut(), |pd| pd.context.raw());
        match ibv_init_ah_from_wc(context, port_num, wc, grh, &mut attr) {
            0 => ibv_create_ah(pd, &mut attr),
            _ => std::ptr::null_mut(),
        }
    }
}
