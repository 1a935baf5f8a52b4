//! Commands about completion queues and shared receive queues.

use super::{Header, SideHeader};
use crate::layout::{U16, U32, U64};

/// The bits of an NQ's ring id that a CQ or an SRQ can name.
pub const NQ_ID_MASK: u16 = 0x0fff;

crate::layout! {
    /// Creates a CQ. The reply's `xid` is its id.
    pub struct CreateCq: 56 {
        header: Header,
        /// Echoed in NQ entries.
        handle: U64,
        /// See [`Paging::to_queue_field`](super::Paging::to_queue_field).
        pg_size_lvl: U32,
        /// The NQ in bits 11:0; above them, the offset of the first entry in its page.
        fco_nq_id: U32,
        dpi: U32,
        /// In entries.
        cq_size: U32,
        pbl: U64,
        steering_tag: U16,
        _reserved: [u8; 6],
    }

    /// Destroys a CQ. The reply is a [`DestroyCqReply`](super::DestroyCqReply).
    pub struct DestroyCq: 24 { header: Header, cq_id: U32, _pad: U32 }

    /// Moves a CQ to a new ring. The old one ends with a cut-off entry, which a doorbell answers.
    pub struct ResizeCq: 40 {
        header: Header,
        cq_id: U32,
        /// The entries from bit [`ResizeCq::SIZE_AT`] on; below them, as in [`CreateCq`].
        size_pg_size_lvl: U32,
        pbl: U64,
        /// The offset of the first entry in its page.
        fco: U32,
        _pad: U32,
    }

    /// Creates an SRQ. The reply's `xid` is its id.
    pub struct CreateSrq: 56 {
        header: Header,
        /// Echoed in NQ entries.
        handle: U64,
        /// See [`Paging::to_queue_field`](super::Paging::to_queue_field).
        pg_size_lvl: U16,
        nq_id: U16,
        /// In entries.
        srq_size: U16,
        srq_fwo: U16,
        dpi: U32,
        pd_id: U32,
        pbl: U64,
        steering_tag: U16,
        _reserved: [u8; 6],
    }

    /// Destroys an SRQ.
    pub struct DestroySrq: 24 { header: Header, srq_id: U32, _pad: U32 }

    /// Asks for an SRQ's attributes.
    pub struct QuerySrq: 24 { header: Header, srq_id: U32, _pad: U32 }

    /// The answer to [`QuerySrq`].
    pub struct SrqAttributes: 32 { header: SideHeader, xid: U32, srq_limit: U16, _reserved: [u8; 18] }
}

impl CreateCq {
    /// Header flag: overwrite old entries instead of reporting an overrun.
    pub const FLAG_NO_OVERFLOW_DETECTION: u16 = 0x1;
}

impl ResizeCq {
    /// Where the count of entries starts in `size_pg_size_lvl`.
    pub const SIZE_AT: u32 = 5;
}
