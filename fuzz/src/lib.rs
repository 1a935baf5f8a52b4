//! Harnesses for every input that comes from outside, for libFuzzer and proptest.
//!
//! Each [`Target`] of [`TARGETS`] takes any bytes, and panics if they show a fault.
//! `docs/testing.md` says how to run them.
//!
//! Internal to bnxt-pmd: this interface may change in any release.

#![forbid(unsafe_code)]

mod control;
mod device;
mod frames;
mod hosts;
mod input;
mod mads;
mod neighbours;
mod tamper;

/// One kind of input.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    /// What `fuzz/run` calls it.
    pub name: &'static str,
    /// Tries one input.
    pub run: fn(&[u8]),
    /// Inputs that get past the first checks.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

const fn target(name: &'static str, run: fn(&[u8]), seeds: fn() -> Vec<Vec<u8>>) -> Target {
    Target { name, run, seeds }
}

/// All of them.
pub const TARGETS: [Target; 8] = [
    target("frames", frames::parse, frames::seeds),
    target("mads", mads::run, mads::seeds),
    target("neighbours", neighbours::run, neighbours::seeds),
    target("control", control::run, control::seeds),
    target("wire", frames::between_hosts, tamper::seeds),
    target("completions", device::completions, tamper::seeds),
    target("firmware", device::firmware, tamper::seeds),
    target("card", device::card, device::card_seeds),
];

impl Target {
    /// The target of that name.
    pub fn named(name: &str) -> Option<Self> {
        TARGETS.into_iter().find(|target| target.name == name)
    }
}
