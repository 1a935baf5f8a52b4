//! What the card says about itself.

use bnxt_hsi::hwrm::*;
use bnxt_hsi::regs::{Chip, Location};

use super::events::RESET_WAIT;
use super::mailbox::{MAX_REQUEST_LENGTH, WINDOW_LENGTH, requires_short_form};
use super::{Outcome, Refusal, Session, require};
use crate::pci::grc;
use crate::profile;

/// Major, minor, build. Linux decides some features by the first.
const FIRMWARE_VERSION: [u8; 3] = [230, 1, 116];
const PACKAGE_NAME: [u8; 16] = *b"pmd-sim\0\0\0\0\0\0\0\0\0";
/// Linux works around faults of revision 0.
const CHIP_REVISION: u8 = 1;
const MAX_RESPONSE_LENGTH: u16 = 704;
const COMMAND_TIMEOUT_MS: u16 = 2000;
const LONGEST_COMMAND_S: u16 = 40;
/// How often a driver is to look at the heartbeat, in tenths of a second.
const HEALTH_PERIOD: u32 = 10;

pub(super) fn check_function(id: u16) -> Outcome<()> {
    require!(
        matches!(id, SELF_ID | profile::FUNCTION_ID),
        Command,
        "there is no function {id}"
    );
    Ok(())
}

impl Session<'_> {
    pub(super) fn version(&mut self, request: &VerGetRequest) -> Outcome<VerGetResponse> {
        let [major, minor, update] = INTERFACE_VERSION;
        require!(
            request.hwrm_intf_maj == major,
            Command,
            "does not ask for interface {major}"
        );
        self.firmware.is_greeted = true;
        let mut capabilities = VerGetResponse::DEV_CAPS_CFG_SHORT_CMD_SUPPORTED;
        if requires_short_form(self.host.chip) {
            capabilities |= VerGetResponse::DEV_CAPS_CFG_SHORT_CMD_REQUIRED;
        }
        let readiness = if self.is_ready() {
            0
        } else {
            VerGetResponse::FLAGS_DEV_NOT_RDY
        };
        let [release, revision, build] = FIRMWARE_VERSION;
        let wide = |part: u8| u16::from(part).into();
        Ok(VerGetResponse {
            hwrm_intf_maj_8b: major,
            hwrm_intf_min_8b: minor,
            hwrm_intf_upd_8b: update,
            hwrm_intf_major: wide(major),
            hwrm_intf_minor: wide(minor),
            hwrm_intf_build: wide(update),
            hwrm_fw_maj_8b: release,
            hwrm_fw_min_8b: revision,
            hwrm_fw_bld_8b: build,
            hwrm_fw_major: wide(release),
            hwrm_fw_minor: wide(revision),
            hwrm_fw_build: wide(build),
            active_pkg_name: PACKAGE_NAME,
            dev_caps_cfg: capabilities.into(),
            chip_num: self.host.chip.flagship_id().into(),
            chip_rev: CHIP_REVISION,
            max_req_win_len: (WINDOW_LENGTH as u16).into(),
            max_ext_req_len: (MAX_REQUEST_LENGTH as u16).into(),
            max_resp_len: MAX_RESPONSE_LENGTH.into(),
            def_req_timeout: COMMAND_TIMEOUT_MS.into(),
            max_req_timeout: LONGEST_COMMAND_S.into(),
            flags: VerGetResponse::FLAGS_EXT_VER_AVAIL | readiness,
            always_1: 1,
            ..VerGetResponse::default()
        })
    }

    pub(super) fn capabilities(
        &mut self,
        request: &FuncQcapsRequest,
    ) -> Outcome<FuncQcapsResponse> {
        type Reply = FuncQcapsResponse;
        check_function(request.fid.get())?;
        let flags = Reply::FLAGS_ROCE_V2_SUPPORTED
            | Reply::FLAGS_HOT_RESET_CAPABLE
            | Reply::FLAGS_ERROR_RECOVERY_CAPABLE;
        let on_p7 = |flag: u32| if self.host.chip == Chip::P7 { flag } else { 0 };
        Ok(Reply {
            fid: profile::FUNCTION_ID.into(),
            port_id: profile::PORT_ID.into(),
            flags: flags.into(),
            flags_ext: on_p7(Reply::FLAGS_EXT_BS_V2_SUPPORTED).into(),
            flags_ext2: on_p7(Reply::FLAGS_EXT2_DBR_PACING_EXT_SUPPORTED).into(),
            mac_address: self.host.mac,
            max_rsscos_ctx: profile::MAX_VNICS.into(),
            max_vnics: profile::MAX_VNICS.into(),
            max_cmpl_rings: profile::MAX_RINGS.into(),
            max_tx_rings: profile::MAX_RINGS.into(),
            max_rx_rings: profile::MAX_RINGS.into(),
            max_stat_ctx: profile::MAX_RINGS.into(),
            max_l2_ctxs: profile::MAX_FILTERS.into(),
            max_mcast_filters: profile::MAX_MULTICAST_ADDRESSES.into(),
            ..Reply::default()
        })
    }

    pub(super) fn resource_limits(
        &mut self,
        request: &FuncResourceQcapsRequest,
    ) -> Outcome<FuncResourceQcapsResponse> {
        check_function(request.fid.get())?;
        Ok(FuncResourceQcapsResponse {
            max_msix: profile::MSIX_VECTORS.into(),
            max_rsscos_ctx: profile::MAX_VNICS.into(),
            max_vnics: profile::MAX_VNICS.into(),
            max_cmpl_rings: profile::MAX_RINGS.into(),
            max_tx_rings: profile::MAX_RINGS.into(),
            max_rx_rings: profile::MAX_RINGS.into(),
            max_stat_ctx: profile::MAX_RINGS.into(),
            max_l2_ctxs: profile::MAX_FILTERS.into(),
            ..FuncResourceQcapsResponse::default()
        })
    }

    pub(super) fn health_registers(
        &mut self,
        _request: &ErrorRecoveryQcfgRequest,
    ) -> Outcome<ErrorRecoveryQcfgResponse> {
        let at = |address| Location::Grc(address).encode().into();
        let (least, most) = (u32::from(RESET_WAIT.0), u32::from(RESET_WAIT.1));
        Ok(ErrorRecoveryQcfgResponse {
            flags: ErrorRecoveryQcfgResponse::FLAGS_HOST.into(),
            driver_polling_freq: HEALTH_PERIOD.into(),
            master_func_wait_period: least.into(),
            normal_func_wait_period: least.into(),
            master_func_wait_period_after_reset: least.into(),
            max_bailout_time_after_reset: most.into(),
            fw_health_status_reg: at(grc::STATUS),
            fw_heartbeat_reg: at(grc::HEARTBEAT),
            fw_reset_cnt_reg: at(grc::RESET_COUNT),
            reset_inprogress_reg: at(grc::RESET_IN_PROGRESS),
            reset_inprogress_reg_mask: 1.into(),
            ..ErrorRecoveryQcfgResponse::default()
        })
    }

    pub(super) fn pacing(
        &mut self,
        _request: &FuncDbrPacingQcfgRequest,
    ) -> Outcome<FuncDbrPacingQcfgResponse> {
        if self.host.chip != Chip::P7 {
            return Err(Refusal::plain(status::CMD_NOT_SUPPORTED));
        }
        Ok(FuncDbrPacingQcfgResponse {
            dbr_stat_db_fifo_reg: Location::Grc(grc::FIFO).encode().into(),
            dbr_stat_db_fifo_reg_fifo_room_mask: grc::FIFO_ROOM_MASK.into(),
            dbr_stat_db_fifo_reg_fifo_room_shift: grc::FIFO_ROOM_SHIFT,
            dbr_stat_db_max_fifo_depth: profile::doorbell_fifo_depth(self.host.chip).into(),
            ..FuncDbrPacingQcfgResponse::default()
        })
    }
}
