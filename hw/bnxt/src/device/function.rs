//! The first steps of bring-up: which function this is, and claiming it and its resources.

use bnxt_dma::CACHE_LINE;
use bnxt_hsi::hwrm::{
    AsyncEvent, FuncCfgRequest as Cfg, FuncDrvIfChangeRequest, FuncDrvIfChangeResponse,
    FuncDrvRgtrRequest as Register, FuncDrvRgtrResponse, FuncQcapsRequest, FuncQcapsResponse,
    FuncQcfgRequest, FuncQcfgResponse, FuncResourceQcapsRequest, FuncVfCfgRequest as VfCfg,
    SELF_ID, VerGetResponse,
};
use bnxt_hsi::layout::U16;
use bnxt_hsi::regs::{Chip, VENDOR_ID};
use bnxt_vfio::PciIds;

use crate::Error;
use crate::firmware::{Firmware, Held};

/// MSI-X vectors, in Linux's order. Those of completion channels follow.
pub(super) mod vector {
    pub const CREQ: u16 = 0;
    pub const ROCE_NQ: u16 = 1;
    pub const ETHERNET_NQ: u16 = 2;
    pub const COUNT: u16 = 3;
}

const SUPPORTED: &str = "Use a BCM575xx or BCM576xx";

/// Refuses a function that must not even be written to.
pub(super) fn check_ids(ids: PciIds) -> Result<(), Error> {
    let what = match ids {
        PciIds {
            vendor: VENDOR_ID,
            device,
        } if Chip::of_function(device).is_some() => return Ok(()),
        PciIds {
            vendor: VENDOR_ID, ..
        } => "a Broadcom device of another family",
        _ => "not a Broadcom device",
    };
    Err(Error::Unsupported {
        step: "identifying the card",
        problem: format!("{:04x}:{:04x} is {what}", ids.vendor, ids.device),
        remedy: SUPPORTED,
    })
}

/// The chip's generation, and firmware's version.
pub(super) fn identify(
    firmware: &Firmware,
    reply: &VerGetResponse,
) -> Result<(Chip, String), Error> {
    let number = reply.chip_num.get();
    let chip = Chip::of_chip_number(number)
        .ok_or_else(|| firmware.unsupported(format!("chip {number:#x} is unknown"), SUPPORTED))?;
    let version = match reply.hwrm_fw_major.get() {
        0 => format!(
            "{}.{}.{}",
            reply.hwrm_fw_maj_8b, reply.hwrm_fw_min_8b, reply.hwrm_fw_bld_8b
        ),
        major => format!(
            "{major}.{}.{}.{}",
            reply.hwrm_fw_minor, reply.hwrm_fw_build, reply.hwrm_fw_patch
        ),
    };
    Ok((chip, version))
}

pub(super) fn capabilities(firmware: &mut Firmware) -> Result<FuncQcapsResponse, Error> {
    let caps = firmware.call(FuncQcapsRequest {
        fid: SELF_ID.into(),
        ..Default::default()
    })?;
    if caps.flags.get() & FuncQcapsResponse::FLAGS_ROCE_V2_SUPPORTED == 0 {
        let remedy = if firmware.is_virtual {
            "Turn on \"Support RDMA\" for virtual functions and turn off NPAR in the card's \
             firmware settings, and load bnxt_re before creating the virtual functions"
        } else {
            "Turn on \"Support RDMA\" in the card's firmware settings, and restart the server"
        };
        return Err(firmware.unsupported("RoCEv2 is turned off on this function", remedy));
    }
    Ok(caps)
}

pub(super) fn settings(firmware: &mut Firmware) -> Result<FuncQcfgResponse, Error> {
    firmware.call(FuncQcfgRequest {
        fid: SELF_ID.into(),
        ..Default::default()
    })
}

/// Whether no other function or host has a say in the link.
pub(super) fn owns_port(firmware: &Firmware, settings: &FuncQcfgResponse) -> bool {
    !firmware.is_virtual
        && !FuncQcfgResponse::PORT_PARTITION_TYPES_NPAR.contains(&settings.port_partition_type)
        && settings.flags.get() & FuncQcfgResponse::FLAGS_MULTI_HOST == 0
}

/// Announces the driver. Returns whether firmware wants to hear when the interface goes up.
///
/// A driver that did not offer to follow a reset or a recovery would forbid them to the whole card.
pub(super) fn register(firmware: &mut Firmware, caps: &FuncQcapsResponse) -> Result<bool, Error> {
    let can = |flag: u32| caps.flags.get() & flag != 0;
    let mut events = vec![
        AsyncEvent::LINK_STATUS_CHANGE,
        AsyncEvent::LINK_SPEED_CHANGE,
        AsyncEvent::LINK_SPEED_CFG_CHANGE,
        AsyncEvent::PORT_PHY_CFG_CHANGE,
        AsyncEvent::RESET_NOTIFY,
        AsyncEvent::ERROR_REPORT,
    ];
    if firmware.is_virtual {
        events.extend([AsyncEvent::PF_DRVR_UNLOAD, AsyncEvent::VF_CFG_CHANGE]);
    }
    let [major, minor, patch] = [
        env!("CARGO_PKG_VERSION_MAJOR"),
        env!("CARGO_PKG_VERSION_MINOR"),
        env!("CARGO_PKG_VERSION_PATCH"),
    ]
    .map(|part| part.parse().unwrap_or(u8::MAX));
    let mut request = Register {
        flags: Register::FLAGS_16BIT_VER_MODE.into(),
        enables: (Register::ENABLES_OS_TYPE
            | Register::ENABLES_VER
            | Register::ENABLES_ASYNC_EVENT_FWD)
            .into(),
        os_type: Register::OS_TYPE_LINUX.into(),
        ver_maj_8b: major,
        ver_min_8b: minor,
        ver_upd_8b: patch,
        ver_maj: U16::new(major.into()),
        ver_min: U16::new(minor.into()),
        ver_upd: U16::new(patch.into()),
        ..Default::default()
    };
    if can(FuncQcapsResponse::FLAGS_HOT_RESET_CAPABLE) {
        request.flags |= Register::FLAGS_HOT_RESET_SUPPORT;
    }
    if can(FuncQcapsResponse::FLAGS_ERROR_RECOVERY_CAPABLE) && firmware.plan_recovery()? {
        request.flags |= Register::FLAGS_ERROR_RECOVERY_SUPPORT | Register::FLAGS_MASTER_SUPPORT;
        events.push(AsyncEvent::ERROR_RECOVERY);
    }
    for event in events.into_iter().map(u32::from) {
        request.async_event_fwd[(event / u32::BITS) as usize] |= 1 << (event % u32::BITS);
    }
    let reply = firmware.call(request)?;
    firmware.hold(Held::Registration);
    Ok(reply.flags.get() & FuncDrvRgtrResponse::FLAGS_IF_CHANGE_SUPPORTED != 0)
}

/// The request for the rings and contexts that bring-up creates.
fn reservation(vectors: u16) -> Cfg {
    let enables = Cfg::ENABLES_NUM_TX_RINGS
        | Cfg::ENABLES_NUM_RX_RINGS
        | Cfg::ENABLES_NUM_CMPL_RINGS
        | Cfg::ENABLES_NUM_MSIX
        | Cfg::ENABLES_NUM_STAT_CTXS
        | Cfg::ENABLES_NUM_VNICS
        | Cfg::ENABLES_NUM_RSSCOS_CTXS;
    Cfg {
        fid: SELF_ID.into(),
        enables: enables.into(),
        num_tx_rings: 1.into(),
        num_rx_rings: 1.into(),
        num_cmpl_rings: 2.into(),
        num_msix: vectors.into(),
        num_stat_ctxs: 2.into(),
        num_vnics: 1.into(),
        num_rsscos_ctxs: 1.into(),
        ..Default::default()
    }
}

/// The same for a virtual function, whose vectors are its PF's to choose.
fn vf_reservation(wanted: &Cfg) -> VfCfg {
    /// Room for MAC filters, as much as Linux asks for.
    const L2_CONTEXTS: u16 = 4;
    let enables = VfCfg::ENABLES_NUM_TX_RINGS
        | VfCfg::ENABLES_NUM_RX_RINGS
        | VfCfg::ENABLES_NUM_CMPL_RINGS
        | VfCfg::ENABLES_NUM_STAT_CTXS
        | VfCfg::ENABLES_NUM_VNICS
        | VfCfg::ENABLES_NUM_RSSCOS_CTXS
        | VfCfg::ENABLES_NUM_L2_CTXS;
    VfCfg {
        enables: enables.into(),
        num_tx_rings: wanted.num_tx_rings,
        num_rx_rings: wanted.num_rx_rings,
        num_cmpl_rings: wanted.num_cmpl_rings,
        num_stat_ctxs: wanted.num_stat_ctxs,
        num_vnics: wanted.num_vnics,
        num_rsscos_ctxs: wanted.num_rsscos_ctxs,
        num_l2_ctxs: L2_CONTEXTS.into(),
        ..Default::default()
    }
}

/// Checks that the function may have what it needs. Returns how many MSI-X vectors to reserve:
/// the needed ones, and as many of `extra_vectors` as there are.
pub(super) fn check_quota(firmware: &mut Firmware, extra_vectors: u16) -> Result<u16, Error> {
    let most = firmware.call(FuncResourceQcapsRequest {
        fid: SELF_ID.into(),
        ..Default::default()
    })?;
    check_resources(
        firmware,
        [
            most.max_tx_rings,
            most.max_rx_rings,
            most.max_cmpl_rings,
            most.max_msix,
            most.max_stat_ctx,
            most.max_vnics,
            most.max_rsscos_ctx,
        ],
    )?;
    Ok(most
        .max_msix
        .get()
        .min(vector::COUNT.saturating_add(extra_vectors)))
}

/// Reserves what it needs, and checks the grant. Returns how many of the `vectors` it got.
pub(super) fn reserve(firmware: &mut Firmware, vectors: u16) -> Result<u16, Error> {
    let wanted = reservation(vectors);
    if firmware.is_virtual {
        firmware.call(vf_reservation(&wanted))?;
    } else {
        firmware.call(wanted)?;
    }
    let got = settings(firmware)?;
    check_resources(
        firmware,
        [
            got.alloc_tx_rings,
            got.alloc_rx_rings,
            got.alloc_cmpl_rings,
            got.alloc_msix,
            got.alloc_stat_ctx,
            got.alloc_vnics,
            got.alloc_rsscos_ctx,
        ],
    )?;
    Ok(got.alloc_msix.get().min(vectors))
}

fn check_resources(firmware: &Firmware, offered: [U16; 7]) -> Result<(), Error> {
    let wanted = reservation(vector::COUNT);
    let needs = [
        ("transmit rings", wanted.num_tx_rings),
        ("receive rings", wanted.num_rx_rings),
        ("completion rings", wanted.num_cmpl_rings),
        ("MSI-X vectors", wanted.num_msix),
        ("statistics contexts", wanted.num_stat_ctxs),
        ("VNICs", wanted.num_vnics),
        ("RSS contexts", wanted.num_rsscos_ctxs),
    ];
    match needs
        .into_iter()
        .zip(offered)
        .find(|((_, needed), offered)| offered < needed)
    {
        Some(((what, needed), offered)) => Err(firmware.unsupported(
            format!("the function has {offered} {what}, but needs {needed}"),
            "Give it more in the card's firmware settings, or have fewer virtual functions",
        )),
        None => Ok(()),
    }
}

/// Tells the card how far it may pad what it writes.
pub(super) fn set_cache_line(firmware: &mut Firmware) -> Result<(), Error> {
    const _: () = assert!(CACHE_LINE == 64);
    let result = firmware.call(Cfg {
        fid: SELF_ID.into(),
        enables: Cfg::ENABLES_CACHE_LINESIZE.into(),
        options: Cfg::OPTIONS_CACHE_LINESIZE_SIZE_64,
        ..Default::default()
    });
    firmware.optional(result).map(drop)
}

/// Says that the interface is up. Until then, firmware may take its resources back, so this
/// returns how many of the reserved `vectors` are left.
pub(super) fn announce_interface(firmware: &mut Firmware, vectors: u16) -> Result<u16, Error> {
    let reply = firmware.call(FuncDrvIfChangeRequest {
        flags: FuncDrvIfChangeRequest::FLAGS_UP.into(),
        ..Default::default()
    })?;
    firmware.hold(Held::InterfaceUp);
    match reply.flags.get() & FuncDrvIfChangeResponse::FLAGS_RESC_CHANGE {
        0 => Ok(vectors),
        _ => reserve(firmware, vectors),
    }
}
