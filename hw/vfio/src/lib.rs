//! A PCI function owned through VFIO, and the host set-up around it.
//!
//! Internal to bnxt-pmd: this interface may change in any release.

mod address;
#[allow(unsafe_code)]
mod bar;
#[allow(unsafe_code)]
mod container;
mod device;
mod event_fd;
pub mod express;
mod function;
pub mod host;
#[allow(unsafe_code)]
mod ioctl;
mod problem;

pub use address::PciAddress;
pub use bar::{Bar, DoorbellRegister, Registers};
pub use device::VfioFunction;
pub use event_fd::EventFd;
pub use function::{PciFunction, PciIds};
pub use problem::Problem;
