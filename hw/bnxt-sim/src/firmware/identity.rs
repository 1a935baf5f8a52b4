//! What the card says about itself.

use bnxt_hsi::hwrm::*;
use bnxt_hsi::regs::{Chip, Location};

use super::events::RESET_WAIT;
use super::function::Reservations;
use super::mailbox::{MAX_REQUEST_LENGTH, WINDOW_LENGTH, requires_short_form};
use super::virtual_function::administers_link;
use super::{Outcome, Refusal, Session, require};
use crate::pci::grc;
use crate::recovery::RESET_SEQUENCE;
use crate::role::Role;
use crate::{Recovery, profile};

/// Major, minor, build. Linux decides some features by the first.
const FIRMWARE_VERSION: [u8; 3] = [230, 1, 116];
const PACKAGE_NAME: [u8; 16] = *b"pmd-sim\0\0\0\0\0\0\0\0\0";
/// Linux works around faults of revision 0.
const CHIP_REVISION: u8 = 1;
const MAX_RESPONSE_LENGTH: u16 = 704;
const COMMAND_TIMEOUT_MS: u16 = 2000;
/// How often a driver is to look at the heartbeat, in tenths of a second.
const HEALTH_PERIOD: u32 = 10;
/// How long the master function waits before it resets the chip, and the others before they look
/// for firmware again, in tenths of a second.
const MASTER_WAIT: u32 = 3;
const OTHERS_WAIT: u32 = 15;

impl Session<'_> {
    pub(super) fn check_function(&self, id: u16) -> Outcome<()> {
        let is_own = id == SELF_ID || id == self.host.role.function_id();
        require!(
            is_own,
            Command,
            "there is no function {id} for it to ask about"
        );
        Ok(())
    }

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
        if self.firmware.recovery == Recovery::Coprocessor {
            capabilities |= VerGetResponse::DEV_CAPS_CFG_KONG_MB_CHNL_SUPPORTED;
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
            max_req_timeout: self.firmware.longest_command.into(),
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
        self.check_function(request.fid.get())?;
        let (role, chip) = (self.host.role, self.host.chip);
        let only_if = |condition: bool, flag: u32| if condition { flag } else { 0 };
        // DPDK takes the fourth for the bit of backing store version 2, which is in `flags_ext`.
        let flags = Reply::FLAGS_ROCE_V2_SUPPORTED
            | Reply::FLAGS_HOT_RESET_CAPABLE
            | Reply::FLAGS_ERROR_RECOVERY_CAPABLE
            | Reply::FLAGS_NOTIFY_VF_DEF_VNIC_CHNG_SUPPORTED
            | only_if(
                administers_link(chip),
                Reply::FLAGS_LINK_ADMIN_STATUS_SUPPORTED,
            );
        let flags_ext2 = Reply::FLAGS_EXT2_SW_DBR_DROP_RECOVERY_SUPPORTED
            | only_if(
                self.has_pacing(),
                Reply::FLAGS_EXT2_DBR_PACING_EXT_SUPPORTED,
            );
        let (mac_address, vfs) = match role {
            Role::Physical { vfs } => (self.host.mac, vfs),
            Role::Virtual { .. } => (self.firmware.administration.mac.unwrap_or_default(), 0),
        };
        let most = Reservations::most(role);
        Ok(Reply {
            fid: role.function_id().into(),
            port_id: profile::PORT_ID.into(),
            flags: flags.into(),
            flags_ext: only_if(chip == Chip::P7, Reply::FLAGS_EXT_BS_V2_SUPPORTED).into(),
            flags_ext2: flags_ext2.into(),
            mac_address,
            first_vf_id: profile::FIRST_VF_ID.into(),
            max_vfs: u16::from(vfs).into(),
            max_rsscos_ctx: most.rss_contexts.into(),
            max_vnics: most.vnics.into(),
            max_cmpl_rings: most.completion_rings.into(),
            max_tx_rings: most.tx_rings.into(),
            max_rx_rings: most.rx_rings.into(),
            max_stat_ctx: most.stat_contexts.into(),
            max_l2_ctxs: role.share16(profile::MAX_FILTERS).into(),
            max_mcast_filters: profile::MAX_MULTICAST_ADDRESSES.into(),
            ..Reply::default()
        })
    }

    pub(super) fn resource_limits(
        &mut self,
        request: &FuncResourceQcapsRequest,
    ) -> Outcome<FuncResourceQcapsResponse> {
        self.check_function(request.fid.get())?;
        let role = self.host.role;
        // Linux reserves nothing for an idle virtual function that is not promised a ring.
        let (most, least) = (
            Reservations::most(role),
            u16::from(role.is_virtual()).into(),
        );
        Ok(FuncResourceQcapsResponse {
            max_msix: most.vectors.into(),
            min_rsscos_ctx: least,
            max_rsscos_ctx: most.rss_contexts.into(),
            min_vnics: least,
            max_vnics: most.vnics.into(),
            min_cmpl_rings: least,
            max_cmpl_rings: most.completion_rings.into(),
            min_tx_rings: least,
            max_tx_rings: most.tx_rings.into(),
            min_rx_rings: least,
            max_rx_rings: most.rx_rings.into(),
            min_stat_ctx: least,
            max_stat_ctx: most.stat_contexts.into(),
            min_l2_ctxs: least,
            max_l2_ctxs: role.share16(profile::MAX_FILTERS).into(),
            ..FuncResourceQcapsResponse::default()
        })
    }

    pub(super) fn health_registers(
        &mut self,
        _request: &ErrorRecoveryQcfgRequest,
    ) -> Outcome<ErrorRecoveryQcfgResponse> {
        let at = |address| Location::Grc(address).encode().into();
        let (least, most) = (u32::from(RESET_WAIT.0), u32::from(RESET_WAIT.1));
        let mut reply = ErrorRecoveryQcfgResponse {
            flags: ErrorRecoveryQcfgResponse::FLAGS_HOST.into(),
            driver_polling_freq: HEALTH_PERIOD.into(),
            master_func_wait_period: MASTER_WAIT.into(),
            normal_func_wait_period: OTHERS_WAIT.into(),
            master_func_wait_period_after_reset: least.into(),
            max_bailout_time_after_reset: most.into(),
            fw_health_status_reg: at(grc::STATUS),
            fw_heartbeat_reg: at(grc::HEARTBEAT),
            fw_reset_cnt_reg: at(grc::RESET_COUNT),
            reset_inprogress_reg: at(grc::RESET_IN_PROGRESS),
            reset_inprogress_reg_mask: 1.into(),
            ..ErrorRecoveryQcfgResponse::default()
        };
        if self.firmware.recovery == Recovery::Coprocessor {
            reply.flags.set(ErrorRecoveryQcfgResponse::FLAGS_CO_CPU);
            return Ok(reply);
        }
        reply.reg_array_cnt = RESET_SEQUENCE.len() as u8;
        for (index, (register, value, delay)) in RESET_SEQUENCE.into_iter().enumerate() {
            reply.reset_reg[index].set(register.encode());
            reply.reset_reg_val[index].set(value);
            reply.delay_after_reset[index] = delay;
        }
        Ok(reply)
    }

    fn has_pacing(&self) -> bool {
        self.host.chip == Chip::P7 && !self.host.role.is_virtual()
    }

    pub(super) fn pacing(
        &mut self,
        _request: &FuncDbrPacingQcfgRequest,
    ) -> Outcome<FuncDbrPacingQcfgResponse> {
        if !self.has_pacing() {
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
