//! The host's checks and changes, on folders that stand in for sysfs and procfs.

mod atomics;
mod binding;
mod faults;
mod finding;
mod machine;
mod sriov;
