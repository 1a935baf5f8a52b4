//! What a card has done.

use serde::Serialize;

use crate::{RdmaCounters, wire};

/// Totals since the card was made; no reset clears them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Counters {
    /// Including those too many to keep.
    pub violations: u64,
    /// Firmware commands answered, on both channels.
    pub commands: u64,
    /// Function-level resets.
    pub resets: u64,
    /// Doorbells taken from the FIFO.
    pub doorbells: u64,
    /// Of those, the ones for RoCE's work queues and completion queues.
    pub roce_doorbells: u64,
    /// Doorbells lost, on purpose or to a full FIFO.
    pub doorbells_dropped: u64,
    /// Reads of the doorbell FIFO's register.
    pub pacing_reads: u64,
    /// The 64-byte lines that each fetch of a RoCE work request touched.
    pub descriptor_lines: u64,
    /// Entries written to RoCE completion queues.
    pub cqes: u64,
    /// MSI-X interrupts.
    pub interrupts: u64,
    /// Frames that came while the link was down or the card was not working.
    pub rx_offline: u64,
    /// Other frames taken off the wire.
    pub rx_frames: u64,
    /// Their bytes.
    pub rx_bytes: u64,
    /// Of those frames, too long for the wire's MTU or the VNIC.
    pub rx_oversize: u64,
    /// Of those frames, wanted by no filter.
    pub rx_filtered: u64,
    /// Of those frames, for an Ethernet ring that had no buffer.
    pub rx_no_buffer: u64,
    /// Of those frames, delivered to an Ethernet ring.
    pub rx_ethernet: u64,
    /// Frames from Ethernet rings, after segmentation.
    pub tx_ethernet: u64,
    /// RoCE traffic.
    pub rdma: RdmaCounters,
    /// What became of all frames sent.
    pub wire: wire::Counters,
}
