//! The program that `fuzz/run` builds around libFuzzer. `PMD_FUZZ_TARGET` names its target.
//!
//! Built in the usual way, it runs the target on each file that it is given.

#![cfg_attr(fuzzing, no_main)]

use std::{env, fs, process};

use bnxt_fuzz::{TARGETS, Target};

/// With no target, lists them and exits.
fn chosen_target() -> Target {
    let name = env::var("PMD_FUZZ_TARGET").ok();
    name.as_deref().and_then(Target::named).unwrap_or_else(|| {
        if let Some(name) = &name {
            eprintln!("error: there is no target `{name}`. The targets are:");
        }
        for target in TARGETS {
            println!("{}", target.name);
        }
        process::exit(name.is_some().into())
    })
}

#[cfg(fuzzing)]
static TARGET: std::sync::LazyLock<Target> = std::sync::LazyLock::new(chosen_target);

#[cfg(fuzzing)]
libfuzzer_sys::fuzz_target!(init: write_seeds(*TARGET), |input: &[u8]| (TARGET.run)(input));

#[cfg(fuzzing)]
fn write_seeds(target: Target) {
    if let Ok(corpus) = env::var("PMD_FUZZ_SEEDS") {
        for (index, seed) in (target.seeds)().iter().enumerate() {
            fs::write(format!("{corpus}/seed-{index}"), seed).expect("the corpus is writable");
        }
    }
}

#[cfg(not(fuzzing))]
fn main() -> std::io::Result<()> {
    let target = chosen_target();
    for path in env::args_os().skip(1) {
        (target.run)(&fs::read(path)?);
    }
    Ok(())
}
