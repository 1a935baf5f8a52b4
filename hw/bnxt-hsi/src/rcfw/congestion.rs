//! Congestion control, the one command that is wrapped in TLVs.

use super::{Header, SLOT_SIZE, SideHeader};
use crate::layout::{U16, U32, U64};

crate::layout! {
    /// Precedes each part of a TLV command.
    pub struct TlvHeader: 16 {
        discriminator: U16,
        _reserved: u8,
        flags: u8,
        kind: U16,
        /// Of this part, in bytes, without this header.
        length: U16,
        /// Of the whole command. In its first header only.
        total_slots: u8,
        _pad: [u8; 7],
    }

    /// Sets the function's congestion control.
    pub struct ModifyRoceCc: 176 {
        tlv: TlvHeader,
        header: Header,
        modify_mask: U32,
        enable_cc: u8,
        g: u8,
        num_phases_per_state: u8,
        pkts_per_phase: u8,
        init_cr: U16,
        init_tr: U16,
        /// DSCP in bits 7:2, ECN in bits 1:0.
        tos: u8,
        alt_vlan_pcp: u8,
        alt_tos_dscp: U16,
        rtt: U16,
        tcp_cp: U16,
        cc_mode: u8,
        tx_queue: u8,
        inactivity_th: U16,
        time_per_phase: u8,
        _reserved: [u8; 23],
        gen1_tlv: TlvHeader,
        gen1_modify_mask: U64,
        /// Tuning that only applies as far as the mask above selects it.
        gen1_parameters: [u8; 72],
    }

    /// Asks for the settings of congestion control.
    pub struct QueryRoceCc: 16 { header: Header }

    /// The answer to [`QueryRoceCc`].
    pub struct RoceCc: 48 {
        tlv: TlvHeader,
        header: SideHeader,
        enable_cc: u8,
        /// DSCP in bits 7:2, ECN in bits 1:0.
        tos: u8,
        _tuning: [u8; 22],
    }
}

impl TlvHeader {
    /// Stands where a plain command has its opcode and size.
    pub const DISCRIMINATOR: u16 = 0x8000;
    /// Flag: another part follows.
    pub const MORE: u8 = 0x1;
    /// Flag: firmware must fail the command if it does not know this part.
    pub const REQUIRED: u8 = 0x2;
    /// Kind: a CMDQ command.
    pub const ROCE_COMMAND: u16 = 0x3;
    /// Kind: the first extension of [`ModifyRoceCc`].
    pub const MODIFY_CC_GEN1: u16 = 0x5;
}

impl ModifyRoceCc {
    /// Mask: `enable_cc` applies.
    pub const MASK_ENABLE_CC: u32 = 0x1;
    /// Mask: the ECN bits of `tos` apply.
    pub const MASK_TOS_ECN: u32 = 0x20;
    /// The ECN bits of `tos` that let switches mark a packet.
    pub const TOS_ECN_CAPABLE: u8 = 1;

    pub(super) const BASE_LEN: u8 = 56;
    const GEN1_LEN: u16 = 80;

    /// A command that changes nothing, with both TLV headers filled in.
    pub fn framed() -> Self {
        let part = |kind: u16, length: u16, flags| TlvHeader {
            discriminator: TlvHeader::DISCRIMINATOR.into(),
            flags,
            kind: kind.into(),
            length: length.into(),
            ..TlvHeader::default()
        };
        let first = part(
            TlvHeader::ROCE_COMMAND,
            Self::BASE_LEN.into(),
            TlvHeader::REQUIRED | TlvHeader::MORE,
        );
        Self {
            tlv: TlvHeader {
                total_slots: (size_of::<Self>() / SLOT_SIZE) as u8,
                ..first
            },
            gen1_tlv: part(
                TlvHeader::MODIFY_CC_GEN1,
                Self::GEN1_LEN,
                TlvHeader::REQUIRED,
            ),
            ..Self::default()
        }
    }
}
