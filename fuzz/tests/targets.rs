//! Every fuzz target on its seeds, and on changed seeds.

use bnxt_fuzz::Target;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, TestRunner};

/// For the targets that start two hosts each time.
const FEW: u32 = 6;
const MANY: u32 = 500;

fn check(name: &str, cases: u32) {
    let target = Target::named(name).unwrap();
    let seeds = (target.seeds)();
    for seed in seeds.iter().take(cases as usize) {
        (target.run)(seed);
    }
    let changed = (
        select(seeds),
        vec(any::<(Index, u8)>(), 0..4),
        vec(any::<u8>(), 0..24),
    );
    let inputs = changed.prop_map(|(mut input, edits, tail)| {
        for (at, byte) in edits {
            *at.get_mut(&mut input) = byte;
        }
        [input, tail].concat()
    });
    let config = Config {
        cases,
        failure_persistence: None,
        ..Config::default()
    };
    let run = |input: Vec<u8>| {
        (target.run)(&input);
        Ok(())
    };
    TestRunner::new(config).run(&inputs, run).unwrap();
}

macro_rules! targets {
    ($($name:ident: $cases:expr,)*) => {
        $(#[test]
        fn $name() {
            check(stringify!($name), $cases);
        })*

        #[test]
        fn no_target_is_left_out() {
            assert_eq!(bnxt_fuzz::TARGETS.map(|target| target.name), [$(stringify!($name)),*]);
        }
    };
}

targets! {
    frames: MANY,
    mads: MANY,
    neighbours: MANY,
    control: MANY,
    wire: FEW,
    completions: FEW,
    firmware: FEW,
    card: FEW,
}
