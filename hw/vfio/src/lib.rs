//! A PCI function owned through VFIO, and the host set-up around it.
//!
//! Internal to bnxt-pmd: this interface may change in any release.
