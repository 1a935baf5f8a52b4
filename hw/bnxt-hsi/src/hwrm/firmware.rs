//! Firmware's version, clock and health, and the board's inventory.

use super::{RequestHeader, ResponseHeader};
use crate::layout;
use crate::layout::{U16, U32, U64};

layout! {
    /// Exchanges interface versions; the first command of all.
    pub struct VerGetRequest: 24 {
        header: RequestHeader,
        hwrm_intf_maj: u8,
        hwrm_intf_min: u8,
        hwrm_intf_upd: u8,
        _reserved0: [u8; 5],
    }

    /// The reply to [`VerGetRequest`].
    pub struct VerGetResponse: 176 {
        header: ResponseHeader,
        hwrm_intf_maj_8b: u8,
        hwrm_intf_min_8b: u8,
        hwrm_intf_upd_8b: u8,
        _reserved0: [u8; 1],
        hwrm_fw_maj_8b: u8,
        hwrm_fw_min_8b: u8,
        hwrm_fw_bld_8b: u8,
        _reserved1: [u8; 9],
        dev_caps_cfg: U32,
        roce_fw_maj_8b: u8,
        roce_fw_min_8b: u8,
        roce_fw_bld_8b: u8,
        _reserved2: [u8; 1],
        hwrm_fw_name: [u8; 16],
        _reserved3: [u8; 32],
        active_pkg_name: [u8; 16],
        roce_fw_name: [u8; 16],
        chip_num: U16,
        chip_rev: u8,
        chip_metal: u8,
        _reserved4: [u8; 2],
        max_req_win_len: U16,
        max_resp_len: U16,
        def_req_timeout: U16,
        flags: u8,
        _reserved5: [u8; 2],
        always_1: u8,
        hwrm_intf_major: U16,
        hwrm_intf_minor: U16,
        hwrm_intf_build: U16,
        hwrm_intf_patch: U16,
        hwrm_fw_major: U16,
        hwrm_fw_minor: U16,
        hwrm_fw_build: U16,
        hwrm_fw_patch: U16,
        _reserved6: [u8; 16],
        roce_fw_major: U16,
        roce_fw_minor: U16,
        roce_fw_build: U16,
        roce_fw_patch: U16,
        max_ext_req_len: U16,
        max_req_timeout: U16,
        _reserved7: [u8; 3],
        valid: u8,
    }

    /// Sets the clock that firmware's own log uses.
    pub struct FwSetTimeRequest: 32 {
        header: RequestHeader,
        year: U16,
        month: u8,
        day: u8,
        hour: u8,
        minute: u8,
        second: u8,
        _reserved0: [u8; 1],
        millisecond: U16,
        zone: U16,
        _reserved1: [u8; 4],
    }

    /// Resets one of the card's processors, or the whole chip.
    pub struct FwResetRequest: 24 {
        header: RequestHeader,
        embedded_proc_type: u8,
        selfrst_status: u8,
        host_idx: u8,
        flags: u8,
        _reserved0: [u8; 4],
    }

    /// Asks where the health registers are. Periods are in tenths of a second.
    pub struct ErrorRecoveryQcfgRequest: 24 {
        header: RequestHeader,
        _reserved0: [u8; 8],
    }

    /// The reply to [`ErrorRecoveryQcfgRequest`].
    pub struct ErrorRecoveryQcfgResponse: 208 {
        header: ResponseHeader,
        flags: U32,
        driver_polling_freq: U32,
        master_func_wait_period: U32,
        normal_func_wait_period: U32,
        master_func_wait_period_after_reset: U32,
        max_bailout_time_after_reset: U32,
        fw_health_status_reg: U32,
        fw_heartbeat_reg: U32,
        fw_reset_cnt_reg: U32,
        reset_inprogress_reg: U32,
        reset_inprogress_reg_mask: U32,
        _reserved0: [u8; 3],
        reg_array_cnt: u8,
        reset_reg: [U32; 16],
        reset_reg_val: [U32; 16],
        delay_after_reset: [u8; 16],
        err_recovery_cnt_reg: U32,
        _reserved1: [u8; 3],
        valid: u8,
    }

    /// Asks about the flash.
    pub struct NvmGetDevInfoRequest: 24 {
        header: RequestHeader,
        flags: u8,
        _reserved0: [u8; 7],
    }

    /// Looks for an item in the flash.
    pub struct NvmFindDirEntryRequest: 32 {
        header: RequestHeader,
        enables: U32,
        dir_idx: U16,
        dir_type: U16,
        dir_ordinal: U16,
        dir_ext: U16,
        opt_ordinal: u8,
        _reserved0: [u8; 3],
    }

    /// Reads a setting from the flash.
    pub struct NvmGetVariableRequest: 40 {
        header: RequestHeader,
        dest_data_addr: U64,
        data_len: U16,
        option_num: U16,
        dimensions: U16,
        index_0: U16,
        index_1: U16,
        index_2: U16,
        index_3: U16,
        flags: u8,
        _reserved0: [u8; 1],
    }

    /// Lists the self-tests.
    pub struct SelftestQlistRequest: 16 {
        header: RequestHeader,
    }

    /// The reply to [`SelftestQlistRequest`].
    pub struct SelftestQlistResponse: 280 {
        header: ResponseHeader,
        num_tests: u8,
        available_tests: u8,
        offline_tests: u8,
        _reserved0: [u8; 1],
        test_timeout: U16,
        _reserved1: [u8; 265],
        valid: u8,
    }

    /// Reads the temperature, in degrees Celsius.
    pub struct TempMonitorQueryRequest: 16 {
        header: RequestHeader,
    }

    /// The reply to [`TempMonitorQueryRequest`].
    pub struct TempMonitorQueryResponse: 24 {
        header: ResponseHeader,
        temp: u8,
        _reserved0: [u8; 14],
        valid: u8,
    }

    /// Counts the port's LEDs.
    pub struct PortLedQcapsRequest: 24 {
        header: RequestHeader,
        port_id: U16,
        _reserved0: [u8; 6],
    }

    /// The reply to [`PortLedQcapsRequest`].
    pub struct PortLedQcapsResponse: 48 {
        header: ResponseHeader,
        num_leds: u8,
        _reserved0: [u8; 38],
        valid: u8,
    }
}

impl VerGetResponse {
    pub const DEV_CAPS_CFG_SHORT_CMD_SUPPORTED: u32 = 1 << 2;
    pub const DEV_CAPS_CFG_SHORT_CMD_REQUIRED: u32 = 1 << 3;
    pub const DEV_CAPS_CFG_KONG_MB_CHNL_SUPPORTED: u32 = 1 << 4;
    pub const FLAGS_DEV_NOT_RDY: u8 = 1 << 0;
    pub const FLAGS_EXT_VER_AVAIL: u8 = 1 << 1;
}

impl ErrorRecoveryQcfgResponse {
    pub const FLAGS_HOST: u32 = 1 << 0;
    pub const FLAGS_CO_CPU: u32 = 1 << 1;
}

impl FwResetRequest {
    pub const EMBEDDED_PROC_TYPE_CHIP: u8 = 6;
    pub const SELFRST_STATUS_SELFRSTASAP: u8 = 1;
    pub const FLAGS_RESET_GRACEFUL: u8 = 1 << 0;
}
