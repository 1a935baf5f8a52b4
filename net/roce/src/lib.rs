//! RoCEv2 headers, ICRC and transport, as silicon does them.
//!
//! Internal to bnxt-pmd: this interface may change in any release.

#![forbid(unsafe_code)]
