//! The card as a driver sees it: above all, that it notices each kind of mistake.

mod bench;
mod ethernet;
mod faults;
mod firmware;
mod options;
mod pci;
mod random;
mod recovery;
mod server;
mod sriov;
