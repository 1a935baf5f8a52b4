//! What firmware posts on completion rings and notification queues.

use crate::layout;
use crate::layout::{U16, U32};

layout! {
    /// Says that the request with this sequence id has been answered.
    pub struct CommandDone: 16 {
        kind: U16,
        sequence_id: U16,
        _reserved0: [u8; 4],
        valid: U32,
        _reserved1: [u8; 4],
    }

    /// An event that the driver registered for.
    pub struct AsyncEvent: 16 {
        kind: U16,
        event_id: U16,
        event_data2: U32,
        valid: u8,
        /// In [`Self::RESET_NOTIFY`]: the least time to wait, in tenths of a second.
        timestamp_lo: u8,
        /// In [`Self::RESET_NOTIFY`]: the most time to wait, in tenths of a second.
        timestamp_hi: U16,
        event_data1: U32,
    }
}

impl AsyncEvent {
    pub const LINK_STATUS_CHANGE: u16 = 0x0;
    pub const LINK_SPEED_CHANGE: u16 = 0x2;
    pub const LINK_SPEED_CFG_CHANGE: u16 = 0x6;
    pub const PORT_PHY_CFG_CHANGE: u16 = 0x7;
    pub const RESET_NOTIFY: u16 = 0x8;
    pub const ERROR_RECOVERY: u16 = 0x9;
    pub const PF_DRVR_UNLOAD: u16 = 0x20;
    pub const VF_CFG_CHANGE: u16 = 0x33;
    pub const ERROR_REPORT: u16 = 0x45;

    /// In `event_data1` of [`Self::LINK_STATUS_CHANGE`].
    pub const LINK_UP: u32 = 1 << 0;

    /// In `event_data1` of [`Self::RESET_NOTIFY`].
    pub const RESET_REASON_MASK: u32 = 0xff << 8;
    pub const RESET_REASON_MANAGEMENT: u32 = 1 << 8;
    pub const RESET_REASON_FATAL: u32 = 2 << 8;

    /// In `event_data1` of [`Self::ERROR_RECOVERY`].
    pub const RECOVERY_MASTER_FUNC: u32 = 1 << 0;
    pub const RECOVERY_ENABLED: u32 = 1 << 1;

    /// In `event_data1` of [`Self::VF_CFG_CHANGE`].
    pub const VF_MAC_CHANGE: u32 = 1 << 2;
    pub const VF_VLAN_CHANGE: u32 = 1 << 3;

    /// In `event_data1` of [`Self::ERROR_REPORT`].
    pub const ERROR_TYPE_MASK: u32 = 0xff;
    pub const ERROR_TYPE_DOORBELL_DROP: u32 = 4;
    pub const DOORBELL_DROP_EPOCH_SHIFT: u32 = 8;
}
