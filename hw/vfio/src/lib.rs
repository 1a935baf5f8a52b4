//! A PCI function owned through VFIO, and the host set-up around it.
//!
//! Internal to bnxt-pmd: this interface may change in any release.

#[allow(unsafe_code)]
mod bar;
mod function;

pub use bar::{Bar, DoorbellRegister, Registers};
pub use function::{PciFunction, PciIds};
