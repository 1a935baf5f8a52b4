//! Counters, traces, QP dumps and the control socket that serves them.
//!
//! Internal to bnxt-pmd: this interface may change in any release.

#![forbid(unsafe_code)]
