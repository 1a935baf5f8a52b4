//! Tests of the real code, with stand-ins for the registers and for the kernel's side of resctrl.

mod cpus;
mod guest;
mod helpers;
mod msr;
mod resctrl;
mod stand_in;

use std::time::{Duration, Instant};

use crate::{DomainError, Options, Reading, Target};

/// Far beyond any delay of a loaded machine, for tests that are not about time.
const PATIENCE: Duration = Duration::from_secs(20);

fn patient() -> Options {
    Options {
        deadline: PATIENCE,
        ..Options::default()
    }
}

fn root() -> Target {
    Target::Group("/".into())
}

fn figures(reading: &Reading) -> Vec<Result<u64, DomainError>> {
    reading.domains.iter().map(|(_, figure)| *figure).collect()
}

fn eventually(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "it never happened");
        std::thread::sleep(Duration::from_millis(2));
    }
}

fn failure<T>(result: Result<T, crate::Error>) -> String {
    result.err().expect("a failure").to_string()
}
