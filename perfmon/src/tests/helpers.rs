//! Where reads run, and what happens when they are slow, stuck or many.

use std::sync::{Arc, Barrier, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use super::stand_in::{Model, SMALL, StandIn};
use super::{eventually, figures, patient, root};
use crate::DomainError::{Busy, HelperDied, TimedOut};
use crate::machine::Machine;
use crate::source::Event::Occupancy;
use crate::{DEFAULT_DEADLINE, Options, Sampler, Summary, Target};

/// Reads in cache 1 hang until the returned sender is dropped.
fn jam(machine: &StandIn) -> mpsc::Sender<()> {
    let (release, released) = mpsc::channel();
    let released = Mutex::new(released);
    machine.after_read(move |machine, cpu| {
        if machine.cache_of(cpu) == 1 {
            let _ = released.lock().unwrap().recv();
        }
    });
    release
}

#[test]
fn helpers_run_in_their_domains_and_off_polling_cpus_where_they_can() {
    let machine = StandIn::new(SMALL);
    machine.write("/sys/devices/system/cpu/nohz_full", "1");
    let monitor = machine
        .open(&Options {
            source: Some(crate::Source::Msr),
            polling_cpus: vec![0, 4, 5, 6, 7],
            ..patient()
        })
        .unwrap();
    monitor.watch(&root()).unwrap().occupancy();
    let mut places: Vec<_> = machine
        .state()
        .reads
        .iter()
        .map(|(cpu, on, _)| (*cpu, *on))
        .collect();
    places.sort_unstable();
    assert_eq!(places, [(2, Some(2)), (4, Some(4))]);
    assert!(matches!(monitor.warnings(), [warning] if warning.contains("domain 1 (4-7)")));
}

#[test]
fn a_pinned_caller_reads_its_own_domain_after_asking_the_others() {
    let machine = StandIn::new(SMALL);
    let group = machine.open(&patient()).unwrap().watch(&root()).unwrap();
    machine.pin(6);
    machine.after_read(|machine, _| eventually(|| machine.state().reads.len() == 2));
    assert!(group.occupancy().is_complete());
    let state = machine.state();
    let mine = state
        .reads
        .iter()
        .filter(|(.., thread)| thread.id() == thread::current().id());
    assert_eq!(mine.map(|(cpu, ..)| *cpu).collect::<Vec<_>>(), [6]);
}

#[test]
fn eight_domains_of_30_ms_finish_together() {
    let machine = StandIn::new(Model { caches: 8, ..SMALL });
    let all_reading = Arc::new(Barrier::new(8));
    machine.after_read(move |_, _| {
        all_reading.wait();
        thread::sleep(Duration::from_millis(30));
    });
    // In turn they would take 240 ms. A loaded machine may need a few tries.
    let group = machine.open(&patient()).unwrap().watch(&root()).unwrap();
    eventually(|| {
        let start = Instant::now();
        assert!(group.occupancy().is_complete());
        start.elapsed() < DEFAULT_DEADLINE
    });
}

#[test]
fn a_stuck_helper_holds_a_read_until_the_deadline_and_no_longer() {
    // A loaded machine may need a few tries, and only a monitor's first read waits.
    eventually(|| {
        let machine = StandIn::new(SMALL);
        let group = machine
            .open(&Options::default())
            .unwrap()
            .watch(&root())
            .unwrap();
        let _release = jam(&machine);
        let start = Instant::now();
        assert_eq!(group.occupancy().domains[1], (1, Err(TimedOut)));
        let elapsed = start.elapsed();
        assert!(elapsed >= DEFAULT_DEADLINE, "{elapsed:?}");
        elapsed < 2 * DEFAULT_DEADLINE
    });
}

#[test]
fn a_stuck_helper_is_named_and_recovers() {
    let machine = StandIn::new(SMALL);
    machine.set(0, 0, Occupancy, 3);
    machine.set(1, 0, Occupancy, 4);
    let group = machine
        .open(&Options::default())
        .unwrap()
        .watch(&root())
        .unwrap();
    eventually(|| group.occupancy().is_complete());
    let release = jam(&machine);
    assert_eq!(group.occupancy().domains[1], (1, Err(TimedOut)));

    eventually(|| figures(&group.occupancy()) == [Ok(3000), Err(Busy)]);
    let stuck_reads = || {
        machine
            .state()
            .reads
            .iter()
            .filter(|(cpu, ..)| *cpu == 4)
            .count()
    };
    let before = stuck_reads();
    for _ in 0..1000 {
        let reading = group.occupancy();
        assert_eq!(
            (reading.domains[1].1, reading.is_complete()),
            (Err(Busy), false)
        );
    }

    machine.set(1, 0, Occupancy, 5);
    drop(release);
    eventually(|| {
        let figure = group.occupancy().domains[1].1;
        assert_ne!(figure, Ok(4000), "the late answer");
        figure == Ok(5000)
    });
    assert!(stuck_reads() < before + 100, "requests piled up");
    let state = machine.state();
    let threads: std::collections::HashSet<_> =
        state.reads.iter().map(|(.., thread)| thread.id()).collect();
    assert_eq!(threads.len(), 2);
}

#[test]
fn a_stuck_helper_does_not_block_the_end() {
    let machine = StandIn::new(SMALL);
    let monitor = machine.open(&Options::default()).unwrap();
    let release = jam(&machine);
    let sampler = Sampler::start(monitor.watch(&root()).unwrap(), Duration::ZERO, |_| {}).unwrap();
    eventually(|| machine.state().reads.iter().any(|(cpu, ..)| *cpu == 4));
    drop((sampler, monitor));

    drop(release);
    eventually(|| Arc::strong_count(&machine) == 1);
}

#[test]
fn a_dead_helper_is_named() {
    let machine = StandIn::new(SMALL);
    machine.after_read(|_, cpu| {
        if cpu == 4 {
            std::panic::resume_unwind(Box::new(()));
        }
    });
    let group = machine.open(&patient()).unwrap().watch(&root()).unwrap();
    for _ in 0..2 {
        assert_eq!(figures(&group.occupancy()), [Ok(0), Err(HelperDied)]);
    }
}

#[test]
fn concurrent_readers_each_get_their_own_groups_figures() {
    let machine = StandIn::new(SMALL);
    let monitor = machine.open(&patient()).unwrap();
    let groups = [1, 2, 3].map(|cpu| monitor.watch(&Target::Cpus(vec![cpu])).unwrap());
    machine.after_read(|_, _| thread::yield_now());
    thread::scope(|scope| {
        for (rmid, group) in (1..).zip(&groups) {
            (0..2).for_each(|cache| machine.set(cache, rmid, Occupancy, rmid));
            for pinned in [false, true] {
                let machine = &machine;
                scope.spawn(move || {
                    // On the helper's own CPU, so that they contend for one selection.
                    assert!(!pinned || machine.pin(0));
                    (0..50).for_each(|_| {
                        assert_eq!(figures(&group.occupancy()), [Ok(rmid * 1000); 2])
                    });
                });
            }
        }
    });
}

#[test]
fn a_polling_core_sees_the_latest_sum_without_waiting() {
    let machine = StandIn::new(SMALL);
    let release = jam(&machine);
    let group = machine.open(&patient()).unwrap().watch(&root()).unwrap();
    let sampler = Sampler::start(group, Duration::from_millis(1), |_| {}).unwrap();
    assert_eq!(sampler.latest(), None);

    drop(release);
    eventually(|| {
        sampler.latest()
            == Some(Summary {
                bytes: 0,
                complete: true,
            })
    });
    machine.set(0, 0, Occupancy, 9);
    machine.set(1, 0, Occupancy, 1 << 62);
    eventually(|| {
        sampler.latest()
            == Some(Summary {
                bytes: 9000,
                complete: false,
            })
    });
}
