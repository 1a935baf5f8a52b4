//! A strict software NIC with the card's registers, rings and DMA.
//!
//! Internal to bnxt-pmd: this interface may change in any release.

pub mod wire;
