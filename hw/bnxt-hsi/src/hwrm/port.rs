//! The physical port. Speeds are in units of 100 Mb/s, or masks with a bit for each.

use super::{RequestHeader, ResponseHeader};
use crate::layout;
use crate::layout::{U16, U32};

layout! {
    /// Asks which speeds the port supports.
    pub struct PortPhyQcapsRequest: 24 {
        header: RequestHeader,
        port_id: U16,
        _reserved0: [u8; 6],
    }

    /// The reply to [`PortPhyQcapsRequest`].
    pub struct PortPhyQcapsResponse: 40 {
        header: ResponseHeader,
        flags: u8,
        port_cnt: u8,
        supported_speeds_force_mode: U16,
        supported_speeds_auto_mode: U16,
        _reserved0: [u8; 10],
        supported_pam4_speeds_auto_mode: U16,
        supported_pam4_speeds_force_mode: U16,
        flags2: U16,
        _reserved1: [u8; 2],
        supported_speeds2_force_mode: U16,
        supported_speeds2_auto_mode: U16,
        _reserved2: [u8; 3],
        valid: u8,
    }

    /// Asks for the state and settings of the link.
    pub struct PortPhyQcfgRequest: 24 {
        header: RequestHeader,
        port_id: U16,
        _reserved0: [u8; 6],
    }

    /// The reply to [`PortPhyQcfgRequest`].
    pub struct PortPhyQcfgResponse: 104 {
        header: ResponseHeader,
        link: u8,
        active_fec_signal_mode: u8,
        link_speed: U16,
        duplex_cfg: u8,
        pause: u8,
        support_speeds: U16,
        force_link_speed: U16,
        auto_mode: u8,
        auto_pause: u8,
        auto_link_speed: U16,
        auto_link_speed_mask: U16,
        _reserved0: [u8; 2],
        force_pause: u8,
        module_status: u8,
        _reserved1: [u8; 8],
        media_type: u8,
        _reserved2: [u8; 15],
        fec_cfg: U16,
        duplex_state: u8,
        option_flags: u8,
        _reserved3: [u8; 32],
        support_pam4_speeds: U16,
        force_pam4_link_speed: U16,
        auto_pam4_link_speed_mask: U16,
        _reserved4: [u8; 1],
        link_down_reason: u8,
        support_speeds2: U16,
        force_link_speeds2: U16,
        auto_link_speeds2: U16,
        active_lanes: u8,
        valid: u8,
    }

    /// Changes the settings of the link, or forces it down.
    pub struct PortPhyCfgRequest: 64 {
        header: RequestHeader,
        flags: U32,
        enables: U32,
        port_id: U16,
        force_link_speed: U16,
        auto_mode: u8,
        auto_duplex: u8,
        auto_pause: u8,
        mgmt_flag: u8,
        auto_link_speed: U16,
        auto_link_speed_mask: U16,
        wirespeed: u8,
        lpbk: u8,
        force_pause: u8,
        _reserved0: [u8; 1],
        preemphasis: U32,
        eee_link_speed_mask: U16,
        force_pam4_link_speed: U16,
        tx_lpi_timer: U32,
        auto_link_pam4_speed_mask: U16,
        force_link_speeds2: U16,
        auto_link_speeds2_mask: U16,
        _reserved1: [u8; 6],
    }
}

impl PortPhyQcapsResponse {
    pub const FLAGS_AUTONEG_LPBK_SUPPORTED: u8 = 1 << 2;
    pub const FLAGS_LOCAL_LPBK_NOT_SUPPORTED: u8 = 1 << 5;
    pub const FLAGS2_SPEEDS2_SUPPORTED: u16 = 1 << 3;
    pub const FLAGS2_PAUSE_UNSUPPORTED: u16 = 1 << 0;
    pub const FLAGS2_PFC_UNSUPPORTED: u16 = 1 << 1;
    pub const SUPPORTED_SPEEDS_AUTO_MODE_100GB: u16 = 2048;
    pub const SUPPORTED_SPEEDS2_AUTO_MODE_400GB_PAM4_112: u16 = 0x1000;
}

impl PortPhyQcfgResponse {
    pub const LINK_NO_LINK: u8 = 0;
    pub const LINK_LINK: u8 = 2;
    pub const LINK_SPEED_100GB: u16 = 1000;
    pub const LINK_SPEED_400GB: u16 = 4000;
    pub const DUPLEX_STATE_FULL: u8 = 1;
    pub const PAUSE_TX: u8 = 1;
    pub const PAUSE_RX: u8 = 2;
    pub const AUTO_MODE_NONE: u8 = 0;
    pub const AUTO_MODE_SPEED_MASK: u8 = 4;
    pub const MEDIA_TYPE_DAC: u8 = 2;
    pub const FEC_CFG_FEC_NONE_SUPPORTED: u16 = 1;
    pub const OPTION_FLAGS_SPEEDS2_SUPPORTED: u8 = 4;
}

impl PortPhyCfgRequest {
    pub const FLAGS_RESET_PHY: u32 = 1 << 0;
    pub const FLAGS_FORCE: u32 = 1 << 2;
    pub const FLAGS_RESTART_AUTONEG: u32 = 1 << 3;
    pub const FLAGS_FORCE_LINK_DWN: u32 = 1 << 14;
    pub const ENABLES_AUTO_MODE: u32 = 1 << 0;
    pub const ENABLES_AUTO_PAUSE: u32 = 1 << 2;
    pub const ENABLES_AUTO_LINK_SPEED_MASK: u32 = 1 << 4;
    pub const ENABLES_LPBK: u32 = 1 << 6;
    pub const ENABLES_FORCE_PAUSE: u32 = 1 << 8;
    pub const ENABLES_FORCE_PAM4_LINK_SPEED: u32 = 1 << 11;
    pub const ENABLES_AUTO_PAM4_LINK_SPEED_MASK: u32 = 1 << 12;
    pub const ENABLES_FORCE_LINK_SPEEDS2: u32 = 1 << 13;
    pub const ENABLES_AUTO_LINK_SPEEDS2_MASK: u32 = 1 << 14;
    pub const LPBK_NONE: u8 = 0;
    pub const LPBK_LOCAL: u8 = 1;
    pub const AUTO_MODE_SPEED_MASK: u8 = 4;
}
