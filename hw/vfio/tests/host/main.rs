//! The host's checks and changes, on folders that stand in for sysfs and procfs.

mod binding;
mod faults;
mod finding;
mod machine;
