//! Whole networks under random traffic and faults, on virtual time. A run depends on its seed alone.
//!
//! `PMD_SEEDS=17` or `PMD_SEEDS=0..10000` runs other seeds than the usual few.

mod packets;
mod pattern;
mod sockets;
mod verbs;
mod world;

use std::ops::Range;
use std::panic;

use world::World;

const USUAL_SEEDS: Range<u32> = 0..12;

fn seeds() -> Range<u32> {
    let Ok(text) = std::env::var("PMD_SEEDS") else {
        return USUAL_SEEDS;
    };
    let number = |text: &str| text.parse::<u32>().expect("PMD_SEEDS is N or FIRST..END");
    match text.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&text)..number(&text) + 1,
    }
}

#[test]
fn networks_survive_random_faults() {
    let fails = |&seed: &u32| {
        let run = panic::catch_unwind(|| World::new(seed).run());
        match &run {
            Ok(summary) => println!("seed {seed}: {summary}"),
            Err(_) => println!("seed {seed} FAILED"),
        }
        run.is_err()
    };
    let failed: Vec<u32> = seeds().filter(fails).collect();
    assert!(
        failed.is_empty(),
        "seeds {failed:?} failed; repeat one with \
         `PMD_SEEDS={} cargo test -p bnxt-pmd --test simulation networks_survive -- --nocapture`",
        failed[0]
    );
}

#[test]
fn a_seed_repeats_its_run() {
    let seed = seeds().start + 1;
    assert_eq!(World::new(seed).run(), World::new(seed).run());
}

/// These seeds put messages behind a bad CQE on a shared queue.
#[test]
fn messages_that_are_withheld_are_counted() {
    for seed in [251, 413] {
        World::new(seed).run();
    }
}
