//! Memory that a device can reach: hugepage regions, IOVAs and packet pools.
//!
//! Internal to bnxt-pmd: this interface may change in any release.
