//! The pmd, pmd-ctl, pmd-run, pmd-bench and pmd-sim commands.
//!
//! [`daemon`], [`ctl`], [`bench`](mod@bench) and [`sim`] are one command each, with an `Args` that clap fills
//! in. They print through [`output`], and hear of Ctrl-C through [`interrupt`].
//!
//! Internal to bnxt-pmd: this interface may change in any release.

#![forbid(unsafe_code)]

pub mod bench;
pub mod ctl;
pub mod daemon;
pub mod interrupt;
mod logging;
pub mod output;
pub mod run;
pub mod sim;
