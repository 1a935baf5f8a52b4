//! Ties each request to its code, name and reply.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::*;
use crate::layout::{Decode, Value};

/// A request. It starts with a [`RequestHeader`].
pub trait Command: FromBytes + IntoBytes + Immutable + Decode + Default + Copy {
    /// The header's `req_type`.
    const CODE: u16;
    /// The name in Broadcom's headers, without `HWRM_`.
    const NAME: &'static str;
    /// The reply. It starts with a [`ResponseHeader`], and firmware may send more or less of it.
    type Response: FromBytes + IntoBytes + Immutable + Decode + Default + Copy;
}

/// Reads a message of any length: missing fields are zero, and unknown ones are ignored.
pub fn read_padded<T: FromBytes + IntoBytes>(bytes: &[u8]) -> T {
    let mut message = T::new_zeroed();
    let length = bytes.len().min(size_of::<T>());
    message.as_mut_bytes()[..length].copy_from_slice(&bytes[..length]);
    message
}

macro_rules! commands {
    ($($code:literal $name:ident $request:ident -> $response:ident;)*) => {
        $(impl Command for $request {
            const CODE: u16 = $code;
            const NAME: &'static str = stringify!($name);
            type Response = $response;
        })*

        /// The code and name of every command that has a layout here.
        pub const COMMANDS: &[(u16, &str)] = &[$(($code, stringify!($name))),*];

        /// The name and fields of a request, if it has a layout here.
        pub fn decode_request(bytes: &[u8]) -> Option<(&'static str, Vec<(String, Value)>)> {
            match read_padded::<RequestHeader>(bytes).req_type.get() {
                $($code => Some((stringify!($name), read_padded::<$request>(bytes).decode())),)*
                _ => None,
            }
        }
    };
}

commands! {
    0x0000 VER_GET VerGetRequest -> VerGetResponse;
    0x000c ERROR_RECOVERY_QCFG ErrorRecoveryQcfgRequest -> ErrorRecoveryQcfgResponse;
    0x000d FUNC_DRV_IF_CHANGE FuncDrvIfChangeRequest -> FuncDrvIfChangeResponse;
    0x000f FUNC_VF_CFG FuncVfCfgRequest -> EmptyResponse;
    0x0011 FUNC_RESET FuncResetRequest -> EmptyResponse;
    0x0015 FUNC_QCAPS FuncQcapsRequest -> FuncQcapsResponse;
    0x0016 FUNC_QCFG FuncQcfgRequest -> FuncQcfgResponse;
    0x0017 FUNC_CFG FuncCfgRequest -> EmptyResponse;
    0x001a FUNC_DRV_UNRGTR FuncDrvUnrgtrRequest -> EmptyResponse;
    0x001d FUNC_DRV_RGTR FuncDrvRgtrRequest -> FuncDrvRgtrResponse;
    0x0020 PORT_PHY_CFG PortPhyCfgRequest -> EmptyResponse;
    0x0023 PORT_QSTATS PortQstatsRequest -> PortQstatsResponse;
    0x0027 PORT_PHY_QCFG PortPhyQcfgRequest -> PortPhyQcfgResponse;
    0x002a PORT_PHY_QCAPS PortPhyQcapsRequest -> PortPhyQcapsResponse;
    0x002f PORT_LED_QCAPS PortLedQcapsRequest -> PortLedQcapsResponse;
    0x0030 QUEUE_QPORTCFG QueueQportcfgRequest -> QueueQportcfgResponse;
    0x0035 QUEUE_PFCENABLE_QCFG QueuePfcenableQcfgRequest -> QueuePfcenableQcfgResponse;
    0x0036 QUEUE_PFCENABLE_CFG QueuePfcenableCfgRequest -> EmptyResponse;
    0x0037 QUEUE_PRI2COS_QCFG QueuePri2cosQcfgRequest -> QueuePri2cosQcfgResponse;
    0x0038 QUEUE_PRI2COS_CFG QueuePri2cosCfgRequest -> EmptyResponse;
    0x0039 QUEUE_COS2BW_QCFG QueueCos2bwQcfgRequest -> QueueCos2bwQcfgResponse;
    0x003a QUEUE_COS2BW_CFG QueueCos2bwCfgRequest -> EmptyResponse;
    0x003b QUEUE_DSCP_QCAPS QueueDscpQcapsRequest -> QueueDscpQcapsResponse;
    0x003c QUEUE_DSCP2PRI_QCFG QueueDscp2priQcfgRequest -> QueueDscp2priQcfgResponse;
    0x003d QUEUE_DSCP2PRI_CFG QueueDscp2priCfgRequest -> EmptyResponse;
    0x0040 VNIC_ALLOC VnicAllocRequest -> VnicAllocResponse;
    0x0041 VNIC_FREE VnicFreeRequest -> EmptyResponse;
    0x0042 VNIC_CFG VnicCfgRequest -> EmptyResponse;
    0x0046 VNIC_RSS_CFG VnicRssCfgRequest -> EmptyResponse;
    0x0048 VNIC_PLCMODES_CFG VnicPlcmodesCfgRequest -> EmptyResponse;
    0x0049 VNIC_PLCMODES_QCFG VnicPlcmodesQcfgRequest -> VnicPlcmodesQcfgResponse;
    0x004a VNIC_QCAPS VnicQcapsRequest -> VnicQcapsResponse;
    0x004b VNIC_UPDATE VnicUpdateRequest -> EmptyResponse;
    0x0050 RING_ALLOC RingAllocRequest -> RingAllocResponse;
    0x0051 RING_FREE RingFreeRequest -> EmptyResponse;
    0x0053 RING_CMPL_RING_CFG_AGGINT_PARAMS RingCmplRingCfgAggintParamsRequest -> EmptyResponse;
    0x0054 RING_AGGINT_QCAPS RingAggintQcapsRequest -> RingAggintQcapsResponse;
    0x0070 VNIC_RSS_COS_LB_CTX_ALLOC VnicRssCosLbCtxAllocRequest -> VnicRssCosLbCtxAllocResponse;
    0x0071 VNIC_RSS_COS_LB_CTX_FREE VnicRssCosLbCtxFreeRequest -> EmptyResponse;
    0x0090 CFA_L2_FILTER_ALLOC CfaL2FilterAllocRequest -> CfaL2FilterAllocResponse;
    0x0091 CFA_L2_FILTER_FREE CfaL2FilterFreeRequest -> EmptyResponse;
    0x0093 CFA_L2_SET_RX_MASK CfaL2SetRxMaskRequest -> EmptyResponse;
    0x00b0 STAT_CTX_ALLOC StatCtxAllocRequest -> StatCtxAllocResponse;
    0x00b1 STAT_CTX_FREE StatCtxFreeRequest -> StatCtxFreeResponse;
    0x00b2 STAT_CTX_QUERY StatCtxQueryRequest -> StatCtxQueryResponse;
    0x00b3 STAT_CTX_CLR_STATS StatCtxClrStatsRequest -> EmptyResponse;
    0x00b4 PORT_QSTATS_EXT PortQstatsExtRequest -> PortQstatsResponse;
    0x00c0 FW_RESET FwResetRequest -> EmptyResponse;
    0x00c8 FW_SET_TIME FwSetTimeRequest -> EmptyResponse;
    0x00ca FW_SET_STRUCTURED_DATA FwSetStructuredDataRequest -> EmptyResponse;
    0x00cb FW_GET_STRUCTURED_DATA FwGetStructuredDataRequest -> FwGetStructuredDataResponse;
    0x00e0 TEMP_MONITOR_QUERY TempMonitorQueryRequest -> TempMonitorQueryResponse;
    0x0190 FUNC_RESOURCE_QCAPS FuncResourceQcapsRequest -> FuncResourceQcapsResponse;
    0x0192 FUNC_BACKING_STORE_QCAPS FuncBackingStoreQcapsRequest -> FuncBackingStoreQcapsResponse;
    0x0193 FUNC_BACKING_STORE_CFG FuncBackingStoreCfgRequest -> EmptyResponse;
    0x01a3 FUNC_BACKING_STORE_CFG_V2 FuncBackingStoreCfgV2Request -> EmptyResponse;
    0x01a6 FUNC_DBR_PACING_QCFG FuncDbrPacingQcfgRequest -> FuncDbrPacingQcfgResponse;
    0x01a8 FUNC_BACKING_STORE_QCAPS_V2 FuncBackingStoreQcapsV2Request -> FuncBackingStoreQcapsV2Response;
    0x01aa FUNC_DBR_RECOVERY_COMPLETED FuncDbrRecoveryCompletedRequest -> EmptyResponse;
    0x0200 SELFTEST_QLIST SelftestQlistRequest -> SelftestQlistResponse;
    0xfff1 NVM_GET_VARIABLE NvmGetVariableRequest -> EmptyResponse;
    0xfff6 NVM_GET_DEV_INFO NvmGetDevInfoRequest -> EmptyResponse;
    0xfff9 NVM_FIND_DIR_ENTRY NvmFindDirEntryRequest -> EmptyResponse;
}
