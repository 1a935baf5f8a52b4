//! The pmd, pmd-ctl, pmd-bench and pmd-sim commands.
//!
//! Internal to bnxt-pmd: this interface may change in any release.

#![forbid(unsafe_code)]

pub mod bench;
pub mod ctl;
pub mod daemon;
pub mod interrupt;
mod logging;
pub mod output;
pub mod sim;
