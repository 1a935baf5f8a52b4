//! What a device and its port are.

use std::net::{IpAddr, Ipv6Addr};

use libc::c_int;

use super::PORT;
use super::context::Context;
use crate::abi::*;
use crate::call::{self, Result, argument, ensure, output, within};
use crate::nic::{Nic, c_text};
use crate::object::Object;

/// All give the one address, so that both `-g 0` and Linux's usual `-x 3` work.
pub(crate) const GIDS: u32 = 4;
pub(super) const MAX_MESSAGE: u32 = 1 << 31;
const DEFAULT_PKEY: u16 = 0xffff;
const MAX_PDS: u32 = 1 << 16;
/// 4 KiB and 2 MiB.
const PAGE_SIZES: u64 = 1 << 12 | 1 << 21;
/// The code of 268 ms, which Linux gives for this card.
const ACK_DELAY: u8 = 16;
/// `IBV_GID_TYPE_SYSFS_ROCE_V2`, of the providers' private interface.
const SYSFS_ROCE_V2: u32 = 1;
const PHYS_STATE_DISABLED: u8 = 3;
const PHYS_STATE_LINK_UP: u8 = 5;
/// Up to each speed in Mb/s, the codes of the lanes and of their rate that come closest.
const LANES: [(u32, u8, u8); 7] = {
    let (x1, x2, x4) = (1, 16, 2);
    let (fdr10, edr, hdr, ndr) = (8, 32, 64, 128);
    [
        (10_000, x1, fdr10),
        (25_000, x1, edr),
        (40_000, x4, fdr10),
        (50_000, x2, edr),
        (100_000, x4, edr),
        (200_000, x4, hdr),
        (u32::MAX, x4, ndr),
    ]
};

/// In network order.
pub(super) fn guid(nic: &Nic) -> u64 {
    bnxt_fabric::eui64(nic.info.mac).to_be()
}

pub(super) fn gid_of(address: IpAddr) -> ibv_gid {
    let raw = match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    };
    ibv_gid { raw }
}

pub(super) fn address_of(gid: ibv_gid) -> IpAddr {
    // SAFETY: both views are plain bytes.
    Ipv6Addr::from(unsafe { gid.raw }).to_canonical()
}

/// The `enum ibv_mtu` of a power of two from 256 to 4096.
pub(super) fn mtu_code(bytes: u16) -> u32 {
    (bytes / 256).max(1).ilog2() + IBV_MTU_256
}

pub(super) fn mtu_bytes(code: u32) -> u16 {
    256 << (code - IBV_MTU_256)
}

pub(super) fn check_port(field: &str, port: u32) -> Result<()> {
    ensure!(
        port == u32::from(PORT),
        EINVAL,
        "{field} is {port}; the only port is {PORT}"
    );
    Ok(())
}

fn device_attr(nic: &Nic) -> ibv_device_attr {
    let limits = &nic.limits;
    ibv_device_attr {
        fw_ver: c_text(&nic.info.firmware),
        node_guid: guid(nic),
        sys_image_guid: guid(nic),
        max_mr_size: limits.mr_size,
        page_size_cap: PAGE_SIZES,
        vendor_id: nic.info.ids.vendor.into(),
        vendor_part_id: nic.info.ids.device.into(),
        max_qp: limits.qps,
        max_qp_wr: limits.work_requests(),
        device_cap_flags: IBV_DEVICE_CURR_QP_STATE_MOD
            | IBV_DEVICE_PORT_ACTIVE_EVENT
            | IBV_DEVICE_SYS_IMAGE_GUID
            | IBV_DEVICE_RC_RNR_NAK_GEN,
        max_sge: limits.sges,
        max_sge_rd: limits.sges,
        max_cq: limits.cqs,
        max_cqe: limits.completions(),
        max_mr: limits.mrs,
        max_pd: MAX_PDS,
        max_qp_rd_atom: limits.read_depth_in.into(),
        max_res_rd_atom: u32::from(limits.read_depth_in) * limits.qps,
        max_qp_init_rd_atom: limits.read_depth_out.into(),
        atomic_cap: if nic.info.atomics {
            IBV_ATOMIC_HCA
        } else {
            IBV_ATOMIC_NONE
        },
        max_ah: limits.ahs,
        max_srq: limits.srqs,
        max_srq_wr: limits.shared_receives(),
        max_srq_sge: limits.srq_sges,
        max_pkeys: 1,
        local_ca_ack_delay: ACK_DELAY,
        phys_port_cnt: 1,
        ..Default::default()
    }
}

/// Stores `value` in a struct that the program knows with `size` bytes, be that fewer or more.
///
/// # Safety
///
/// `out` must be null, or valid for `size` bytes.
unsafe fn output_sized<T>(out: *mut T, size: usize, value: T) -> Result<()> {
    ensure!(!out.is_null(), EINVAL, "the attributes' pointer is NULL");
    // SAFETY: the caller's promise, and no more than `value` is read.
    unsafe {
        out.cast::<u8>().write_bytes(0, size);
        out.cast::<u8>()
            .copy_from((&raw const value).cast(), size.min(size_of::<T>()));
    }
    Ok(())
}

pub(crate) unsafe extern "C" fn ibv_query_device(
    context: *mut ibv_context,
    attr: *mut ibv_device_attr,
) -> c_int {
    // SAFETY: the call's contract.
    call::code("ibv_query_device", || unsafe {
        output(
            "device_attr",
            attr,
            device_attr(&Context::shared("context", context)?.nic),
        )
    })
}

pub(super) unsafe extern "C" fn query_device_ex(
    context: *mut ibv_context,
    _input: *const u32,
    attr: *mut ibv_device_attr_ex,
    size: usize,
) -> c_int {
    // SAFETY: the call's contract.
    call::code("ibv_query_device_ex", || unsafe {
        let orig_attr = device_attr(&Context::at(context).nic);
        let extended = ibv_device_attr_ex {
            orig_attr,
            device_cap_flags_ex: orig_attr.device_cap_flags.into(),
            phys_port_cnt_ex: orig_attr.phys_port_cnt.into(),
            ..Default::default()
        };
        output_sized(attr, size, extended)
    })
}

fn port_attr(nic: &Nic) -> Result<ibv_port_attr> {
    let link = nic.with(|_, services| Ok(services.device.link()))?;
    let is_up = link.up && nic.control.end().is_none();
    let lanes = LANES.into_iter().find(|lanes| link.speed <= lanes.0);
    let (_, active_width, active_speed) = lanes.unwrap_or_default();
    Ok(ibv_port_attr {
        state: if is_up {
            IBV_PORT_ACTIVE
        } else {
            IBV_PORT_DOWN
        },
        max_mtu: IBV_MTU_4096,
        active_mtu: mtu_code(nic.info.path_mtu),
        gid_tbl_len: GIDS,
        port_cap_flags: IBV_PORT_CM_SUP | IBV_PORT_IP_BASED_GIDS,
        max_msg_sz: MAX_MESSAGE,
        pkey_tbl_len: 1,
        max_vl_num: 1,
        active_width,
        active_speed,
        phys_state: if is_up {
            PHYS_STATE_LINK_UP
        } else {
            PHYS_STATE_DISABLED
        },
        link_layer: IBV_LINK_LAYER_ETHERNET,
        flags: IBV_QPF_GRH_REQUIRED,
        ..Default::default()
    })
}

pub(super) unsafe extern "C" fn query_port(
    context: *mut ibv_context,
    port: u8,
    attr: *mut ibv_port_attr,
    size: usize,
) -> c_int {
    // SAFETY: the call's contract.
    call::code("ibv_query_port", || unsafe {
        check_port("port_num", port.into())?;
        output_sized(
            attr,
            size,
            port_attr(&Context::shared("context", context)?.nic)?,
        )
    })
}

/// The exported form, whose callers' struct ends before `port_cap_flags2`.
pub(crate) unsafe extern "C" fn ibv_query_port(
    context: *mut ibv_context,
    port: u8,
    attr: *mut ibv_port_attr,
) -> c_int {
    // SAFETY: the call's contract.
    unsafe {
        query_port(
            context,
            port,
            attr,
            std::mem::offset_of!(ibv_port_attr, port_cap_flags2),
        )
    }
}

/// # Safety
///
/// `context` must be null or open.
unsafe fn gid_entry(context: *mut ibv_context, port: u32, index: i64) -> Result<ibv_gid_entry> {
    // SAFETY: the caller's promise.
    let context = unsafe { Context::shared("context", context) }?;
    check_port("port_num", port)?;
    Ok(ibv_gid_entry {
        gid: gid_of(context.nic.ip.addr()),
        gid_index: within("the GID index", index, 0..=i64::from(GIDS - 1))? as u32,
        port_num: port,
        gid_type: IBV_GID_TYPE_ROCE_V2,
        ndev_ifindex: 0,
    })
}

pub(crate) unsafe extern "C" fn ibv_query_gid(
    context: *mut ibv_context,
    port: u8,
    index: c_int,
    gid: *mut ibv_gid,
) -> c_int {
    // SAFETY: the call's contract.
    call::minus_one("ibv_query_gid", || unsafe {
        output(
            "gid",
            gid,
            gid_entry(context, port.into(), index.into())?.gid,
        )
    })
}

pub(crate) unsafe extern "C" fn ibv_query_gid_type(
    context: *mut ibv_context,
    port: u8,
    index: u32,
    gid_type: *mut u32,
) -> c_int {
    // SAFETY: the call's contract.
    call::minus_one("ibv_query_gid_type", || unsafe {
        gid_entry(context, port.into(), index.into())?;
        output("type", gid_type, SYSFS_ROCE_V2)
    })
}

pub(crate) unsafe extern "C" fn _ibv_query_gid_ex(
    context: *mut ibv_context,
    port: u32,
    index: u32,
    entry: *mut ibv_gid_entry,
    flags: u32,
    size: usize,
) -> c_int {
    // SAFETY: the call's contract.
    call::code("ibv_query_gid_ex", || unsafe {
        within("flags", flags, 0..=0)?;
        output_sized(entry, size, gid_entry(context, port, index.into())?)
    })
}

/// Returns the number of entries, or errno negated.
pub(crate) unsafe extern "C" fn _ibv_query_gid_table(
    context: *mut ibv_context,
    entries: *mut ibv_gid_entry,
    room: usize,
    flags: u32,
    size: usize,
) -> isize {
    // SAFETY: the call's contract.
    let errno = call::code("ibv_query_gid_table", || unsafe {
        within("flags", flags, 0..=0)?;
        argument("entries", entries)?;
        ensure!(
            room >= GIDS as usize,
            EINVAL,
            "max_entries is {room}; the table has {GIDS}"
        );
        (0..GIDS).try_for_each(|index| {
            let entry = gid_entry(context, PORT.into(), index.into())?;
            output_sized(entries.byte_add(index as usize * size), size, entry)
        })
    });
    if errno == 0 {
        GIDS as isize
    } else {
        -errno as isize
    }
}

pub(crate) unsafe extern "C" fn ibv_query_pkey(
    _context: *mut ibv_context,
    port: u8,
    index: c_int,
    pkey: *mut u16,
) -> c_int {
    call::minus_one("ibv_query_pkey", || {
        check_port("port_num", port.into())?;
        within("the P_Key index", index, 0..=0)?;
        // SAFETY: the call's contract.
        unsafe { output("pkey", pkey, DEFAULT_PKEY) }
    })
}

pub(crate) extern "C" fn ibv_get_pkey_index(
    _context: *mut ibv_context,
    port: u8,
    pkey: u16,
) -> c_int {
    call::minus_one("ibv_get_pkey_index", || {
        check_port("port_num", port.into())?;
        let pkey = u16::from_be(pkey);
        ensure!(
            pkey == DEFAULT_PKEY,
            ENOENT,
            "pkey is {pkey:#x}; RoCE has only {DEFAULT_PKEY:#x}"
        );
        Ok(())
    })
}
