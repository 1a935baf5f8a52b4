//! Faults that last: each is logged once, and stays in `pmd-ctl status` until it is over.

use std::collections::BTreeSet;
use std::sync::Arc;

use bnxt_diag::Hub;

/// The warnings that one part of the program has raised. Dropping it withdraws them.
pub struct Warnings {
    hub: Arc<Hub>,
    raised: BTreeSet<String>,
}

impl Warnings {
    /// None yet.
    pub fn new(hub: &Arc<Hub>) -> Self {
        Self {
            hub: Arc::clone(hub),
            raised: BTreeSet::new(),
        }
    }

    /// Raises those of `current` that are new, and withdraws those that it lacks.
    pub fn replace(&mut self, current: BTreeSet<String>) {
        for text in self.raised.difference(&current) {
            self.hub.set_warning(text, None);
            tracing::info!("this is over: {text}");
        }
        for text in current.difference(&self.raised) {
            self.hub.set_warning(text, Some(text.clone()));
            tracing::warn!("{text}");
        }
        self.raised = current;
    }
}

impl Drop for Warnings {
    fn drop(&mut self) {
        for text in &self.raised {
            self.hub.set_warning(text, None);
        }
    }
}
