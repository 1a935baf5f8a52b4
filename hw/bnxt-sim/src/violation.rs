//! Things that a driver did and a card would not have put up with.

use std::fmt;

use serde::Serialize;

/// Only this many are kept; the first is usually the cause of the rest.
const MAX_KEPT: usize = 256;

/// The rule that was broken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ViolationKind {
    /// DMA outside every mapping.
    Dma,
    /// Work was submitted while bus mastering was off.
    BusMaster,
    /// A malformed page list.
    PageList,
    /// Context memory that is missing, too small or not initialised.
    BackingStore,
    /// A command before one that it depends on.
    Order,
    /// A command with an impossible field, or one that names nothing.
    Command,
    /// Something was freed while in use.
    InUse,
    /// An access to a register that does not exist, or of the wrong width.
    Register,
    /// A doorbell with a wrong page, id, index or epoch, or one too many for the FIFO.
    Doorbell,
    /// A malformed descriptor, work request or PSN table entry.
    Descriptor,
    /// A ring that the card writes had no room.
    Overflow,
    /// Something that only the physical function, or the master function, may do.
    Privilege,
}

/// One broken rule.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Violation {
    /// Which rule.
    pub kind: ViolationKind,
    /// What happened, with the values.
    pub message: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.kind, self.message)
    }
}

#[derive(Default)]
pub(crate) struct Violations {
    pub kept: Vec<Violation>,
    pub total: u64,
    /// The card lost its state by itself, so the driver cannot be blamed for naming what is gone.
    pub state_was_lost: bool,
}

impl Violations {
    #[cold]
    pub fn record(&mut self, kind: ViolationKind, message: String) {
        if !self.state_was_lost || matches!(kind, ViolationKind::Dma | ViolationKind::Privilege) {
            self.record_always(kind, message);
        }
    }

    /// For a rule that holds whatever the card has lost.
    pub fn record_always(&mut self, kind: ViolationKind, message: String) {
        self.total += 1;
        if self.kept.len() < MAX_KEPT {
            let violation = Violation { kind, message };
            tracing::error!("software NIC: violation: {violation}");
            self.kept.push(violation);
        }
    }
}
