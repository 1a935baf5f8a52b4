//! Layouts and codes that the host shares with the card's firmware.
//!
//! Internal to bnxt-pmd: this interface may change in any release.

#![forbid(unsafe_code)]

pub mod cqe;
pub mod doorbell;
pub mod hwrm;
pub mod l2;
pub mod layout;
pub mod rcfw;
pub mod regs;
pub mod wqe;
