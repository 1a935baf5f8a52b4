//! The driver against the software NIC, on both chips, with nothing in between.

#![cfg(feature = "sim")]

mod bench;
mod bring_up;
mod ethernet;
mod faults;
mod limits;
mod memory;
mod notification;
mod objects;
mod recovery;
mod vf;
