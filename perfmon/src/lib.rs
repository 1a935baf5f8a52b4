//! L3 occupancy and memory bandwidth, read through pinned helper threads.
//!
//! Internal to bnxt-pmd: this interface may change in any release.

#![forbid(unsafe_code)]
