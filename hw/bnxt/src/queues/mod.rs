//! The rings of work queues and completion queues, and their doorbells. [`qp`](crate::qp) makes
//! queues of them.
//!
//! A ring is allocated first, then described to firmware, and then given the id that firmware
//! chose. Rings deal in addresses and own no payload: whoever posts an address keeps its buffer
//! out of use until the request completes. Dropping a ring keeps its memory out of use; `release`
//! it once firmware has destroyed the queue.

mod completion;
mod doorbell;
mod page_list;
mod receive;
mod request;
#[allow(unsafe_code)]
mod ring;
mod search;
mod send;
mod snapshot;
#[cfg(test)]
pub(crate) mod tests;

pub use bnxt_hsi::cqe::GRH_SIZE;
pub use bnxt_hsi::layout::Value;
pub use bnxt_hsi::wqe::{PSN_MASK, QPN_MASK};
pub use completion::{Completion, CompletionRing, Cqe, Head, RecvCompletion, Shape};
pub use doorbell::{DoorbellWriter, Pacing};
pub use page_list::{PageList, PageUse, RingAddress};
pub use receive::{ReceiveRing, SharedReceiveRing};
pub use request::{Destination, Opcode, Operation, Remote, Request, Sge};
pub(crate) use send::STATIC_RESERVE;
pub use send::{Position, SendRing, SendShape};
pub use snapshot::{SNAPSHOT_BYTES, Snapshot, WqeCopy};

/// How a QP's work requests are laid out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WqeMode {
    /// Each takes 128 bytes.
    Static,
    /// Each send takes the 16-byte slots that it needs.
    Variable,
}

impl WqeMode {
    /// The most SGEs that a QP's WQE can have.
    pub const fn max_sges(self) -> u32 {
        match self {
            Self::Static => bnxt_hsi::wqe::STATIC_MAX_SGES as u32,
            Self::Variable => bnxt_hsi::wqe::VARIABLE_MAX_SGES as u32,
        }
    }

    /// The name in dumps.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Static => "static",
            Self::Variable => "variable",
        }
    }
}

/// The ring layouts that a device asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Format {
    /// The layout of work requests.
    pub wqe_mode: WqeMode,
    /// Whether retransmission uses the MSN table, rather than the PSN search table.
    pub msn_table: bool,
}

/// A ring could not be made.
#[derive(Debug, thiserror::Error)]
pub enum RingError {
    /// A size is outside what the ring's format can hold.
    #[error("{field} is {value}, but this card takes {least} to {limit}")]
    Size {
        /// What was asked for.
        field: &'static str,
        /// The size that was asked for.
        value: u32,
        /// The least that it may be.
        least: u32,
        /// The most that it may be.
        limit: u32,
    },
    /// There was no memory for it.
    #[error(transparent)]
    Memory(#[from] bnxt_dma::Error),
}

fn check_size(field: &'static str, value: u32, least: u32, limit: u32) -> Result<(), RingError> {
    if (least..=limit).contains(&value) {
        return Ok(());
    }
    Err(RingError::Size {
        field,
        value,
        least,
        limit,
    })
}
