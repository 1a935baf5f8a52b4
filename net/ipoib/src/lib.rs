//! IP over InfiniBand: headers, neighbours and both modes, without I/O.
//!
//! Internal to bnxt-pmd: this interface may change in any release.

#![forbid(unsafe_code)]
