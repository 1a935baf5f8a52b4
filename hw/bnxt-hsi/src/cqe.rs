//! Completion queue entries, and the notifications that announce them.

use crate::layout;
use crate::layout::{U16, U32, U64};
use crate::wqe::TAG_MASK;

/// The size of every CQE.
pub const SIZE: usize = 32;
/// Where `type_toggle` lies in every CQE. The card writes it last.
pub const TYPE_TOGGLE_OFFSET: usize = 24;
/// The bit of `type_toggle` that is 1 on the first lap, and flips on each.
pub const TOGGLE: u8 = 0x01;
/// The bits of `type_toggle` that hold a [`kind`].
pub const KIND_MASK: u8 = 0x1e;
/// The status of a successful CQE of any kind.
pub const STATUS_OK: u8 = 0;
/// In a [`Terminal`], the index of a queue that this CQ does not serve.
pub const NO_INDEX: u16 = 0xffff;
/// The room for the IP header at the start of a datagram's buffer, which its length includes.
pub const GRH_SIZE: usize = 40;

/// The kinds of CQE, in place within `type_toggle`.
pub mod kind {
    /// [`Request`](super::Request).
    pub const REQUEST: u8 = 0x0 << 1;
    /// [`ReceiveRc`](super::ReceiveRc).
    pub const RECEIVE_RC: u8 = 0x1 << 1;
    /// [`ReceiveUd`](super::ReceiveUd).
    pub const RECEIVE_UD: u8 = 0x2 << 1;
    /// [`Terminal`](super::Terminal).
    pub const TERMINAL: u8 = 0xe << 1;
    /// The end of a CQ that has been resized.
    pub const CUT_OFF: u8 = 0xf << 1;
}

/// Failures in a [`Request`]'s `status`.
#[allow(missing_docs, reason = "the names are those of the verbs")]
pub mod request_status {
    pub const BAD_RESPONSE: u8 = 1;
    pub const LOCAL_LENGTH: u8 = 2;
    pub const LOCAL_QP_OPERATION: u8 = 3;
    pub const LOCAL_PROTECTION: u8 = 4;
    pub const MEMORY_OPERATION: u8 = 5;
    pub const REMOTE_INVALID_REQUEST: u8 = 6;
    pub const REMOTE_ACCESS: u8 = 7;
    pub const REMOTE_OPERATION: u8 = 8;
    pub const RNR_RETRIES_EXCEEDED: u8 = 9;
    pub const RETRIES_EXCEEDED: u8 = 10;
    pub const FLUSHED: u8 = 11;
}

/// Failures in the `status` of a [`ReceiveRc`] or a [`ReceiveUd`].
#[allow(missing_docs, reason = "the names are those of the verbs")]
pub mod receive_status {
    pub const LOCAL_ACCESS: u8 = 1;
    pub const LOCAL_LENGTH: u8 = 2;
    pub const LOCAL_PROTECTION: u8 = 3;
    pub const LOCAL_QP_OPERATION: u8 = 4;
    pub const MEMORY_OPERATION: u8 = 5;
    pub const REMOTE_INVALID_REQUEST: u8 = 6;
    pub const FLUSHED: u8 = 7;
    pub const HARDWARE_FLUSHED: u8 = 8;
}

/// Bits of the `flags` of a [`ReceiveRc`] or a [`ReceiveUd`].
pub mod receive_flags {
    /// The buffer came from a shared receive queue.
    pub const SRQ: u16 = 0x01;
    /// `immediate` holds an immediate.
    pub const IMMEDIATE: u16 = 0x02;
    /// RC: `immediate` holds the key that was invalidated.
    pub const INVALIDATE: u16 = 0x04;
    /// RC: an RDMA write with an immediate, which leaves the buffer untouched.
    pub const RDMA_WRITE: u16 = 0x08;
    /// UD: the bits that give the IP version.
    pub const IP_VERSION_MASK: u16 = 0x30;
    /// UD: the IPv4 header fills the last 20 bytes of the header room.
    pub const IPV4: u16 = 0x20;
    /// UD: the IPv6 header fills the header room.
    pub const IPV6: u16 = 0x30;
    /// UD: `metadata` holds a VLAN tag.
    pub const VLAN: u16 = 0x40;
}

layout! {
    /// What all CQEs share.
    pub struct Base: 32 { _body: [u8; 24], type_toggle: u8, status: u8, _tail: [u8; 6] }

    /// Completes the send WQEs before `sq_consumer`.
    pub struct Request: 32 {
        qp_handle: U64,
        /// Counts WQEs, modulo the send queue's size. After a failure in variable mode it is the
        /// first slot of the WQE that failed.
        sq_consumer: U16,
        _reserved0: [u8; 14],
        type_toggle: u8,
        status: u8,
        _reserved1: [u8; 6],
    }

    /// Completes a receive on an RC QP.
    pub struct ReceiveRc: 32 {
        length: U32,
        immediate: U32,
        qp_handle: U64,
        mr_handle: U64,
        type_toggle: u8,
        status: u8,
        flags: U16,
        /// The receive's tag, within [`TAG_MASK`].
        tag: U32,
    }

    /// Completes a receive on a UD or GSI QP.
    pub struct ReceiveUd: 32 {
        /// Within [`ReceiveUd::LENGTH_MASK`].
        length: U16,
        metadata: U16,
        immediate: U32,
        qp_handle: U64,
        source_mac: [u8; 6],
        source_qpn_low: U16,
        type_toggle: u8,
        status: u8,
        flags: U16,
        /// The top byte of the source QPN, above the receive's tag.
        source_qpn_high_tag: U32,
    }

    /// The last CQE of a QP that has entered the error state.
    pub struct Terminal: 32 {
        qp_handle: U64,
        /// The sends before this one succeeded; or [`NO_INDEX`].
        sq_consumer: U16,
        rq_consumer: U16,
        _reserved0: [u8; 12],
        type_toggle: u8,
        status: u8,
        _reserved1: [u8; 6],
    }

    /// An entry of a notification queue: an armed CQ has a completion, or an SRQ is low.
    pub struct Notification: 16 {
        /// A [`notification`] kind, below the toggle that the next arming must echo.
        type_toggle: u8,
        event: u8,
        _reserved: U16,
        handle_low: U32,
        /// Bit 0 is 1 on the first lap, and flips on each.
        valid: U32,
        handle_high: U32,
    }
}

/// Codes of a [`Notification`].
pub mod notification {
    /// The bits of `type_toggle` that hold the kind.
    pub const KIND_MASK: u8 = 0x3f;
    /// Where the two-bit toggle lies in `type_toggle`.
    pub const TOGGLE_SHIFT: u32 = 6;
    /// The kind for a completion queue.
    pub const CQ: u8 = 0x30;
    /// The kind for a shared receive queue.
    pub const SRQ: u8 = 0x32;
    /// The `event` of a shared receive queue that fell below its limit.
    pub const SRQ_THRESHOLD: u8 = 1;
}

impl ReceiveUd {
    /// The bits of `length` that count.
    pub const LENGTH_MASK: u16 = 0x3fff;

    /// The sender's QP number.
    #[inline]
    pub fn source_qpn(&self) -> u32 {
        (self.source_qpn_high_tag.get() >> 24) << 16 | u32::from(self.source_qpn_low.get())
    }

    /// The receive's tag.
    #[inline]
    pub fn tag(&self) -> u32 {
        self.source_qpn_high_tag.get() & TAG_MASK
    }

    /// Sets the sender's QP number and the receive's tag, which share a field.
    #[inline]
    pub fn set_source_and_tag(&mut self, source_qpn: u32, tag: u32) {
        self.source_qpn_low = (source_qpn as u16).into();
        self.source_qpn_high_tag = ((source_qpn >> 16) << 24 | tag & TAG_MASK).into();
    }
}
