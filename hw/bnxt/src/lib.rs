//! The driver for Broadcom's P5 and P7 RoCE cards.
//!
//! Internal to bnxt-pmd: this interface may change in any release.

pub mod queues;
