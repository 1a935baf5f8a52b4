//! L3 occupancy and memory bandwidth, read through pinned helper threads.
//!
//! A [`Monitor`] has a helper for each L3 cache, called a domain. [`Monitor::watch`] makes a
//! [`Group`] of CPUs or threads, and [`Group::occupancy`] asks every domain at once, under one
//! deadline. A domain that gives no figure gives a [`DomainError`], never a zero.
//!
//! Internal to bnxt-pmd: this interface may change in any release.

#![forbid(unsafe_code)]
// Other architectures have resctrl alone.
#![cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]

mod cpu_list;
mod error;
mod helper;
mod machine;
mod monitor;
#[cfg(target_arch = "x86_64")]
mod msr;
mod reading;
mod resctrl;
mod sampler;
mod source;
#[cfg(all(test, target_arch = "x86_64"))]
mod tests;
mod topology;

pub use cpu_list::{format_cpu_list, parse_cpu_list};
pub use error::{DomainError, Error};
pub use monitor::{DEFAULT_DEADLINE, Group, Monitor, Options};
pub use reading::{Counters, MAX_COUNTER_GAP, Reading, Traffic};
pub use sampler::{Sampler, Summary};
pub use source::{Source, Target};
