//! The resctrl source, on real files.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use nix::errno::Errno;
use nix::sys::stat::Mode;

use super::stand_in::{SMALL, StandIn, write};
use super::{eventually, failure, figures, patient, root};
use crate::DomainError::{self, Busy, Gone, TimedOut, Unavailable, Unreadable};
use crate::machine::Machine;
use crate::{Monitor, Options, Source, Target, Traffic};

/// A machine with resctrl mounted, and process 40, whose threads are 40 and 41.
fn mounted() -> (Arc<StandIn>, PathBuf) {
    let machine = StandIn::new(SMALL);
    let tree = machine.path("/sys/fs/resctrl");
    machine.write(
        "/proc/mounts",
        "proc /proc proc rw 0 0\nresctrl /sys/fs/resctrl resctrl rw 0 0",
    );
    machine.write("/sys/fs/info", "");
    machine.make_group(&tree).unwrap();
    write(&tree.join("info/L3_MON/num_rmids"), "192");
    fs::create_dir(tree.join("mon_groups")).unwrap();
    for (id, tid) in [(40, 40), (40, 41), (41, 40), (41, 41)] {
        machine.write(&format!("/proc/{id}/task/{tid}/stat"), "");
    }
    (machine, tree)
}

fn own_group(control: &std::path::Path, number: u32) -> PathBuf {
    control.join(format!(
        "mon_groups/bnxt-pmd-{}-{number}",
        std::process::id()
    ))
}

fn open_tree(tree: &std::path::Path, options: Options) -> Result<Monitor, crate::Error> {
    Monitor::open(&Options {
        resctrl: Some(tree.to_owned()),
        ..options
    })
}

#[test]
fn the_goresctrl_fixture_reads_as_its_files_say() {
    let Some(tree) = bnxt_vectors::path("resctrl") else {
        return;
    };
    let group = open_tree(&tree, patient()).unwrap().watch(&root()).unwrap();
    let reading = group.occupancy();
    assert_eq!(
        figures(&reading),
        [32_440_320, 28_901_376, 34_406_400, 31_260_672].map(Ok)
    );
    assert_eq!(
        (reading.total(), reading.is_complete()),
        (Some(127_008_768), true)
    );
    let look = || group.counters(Traffic::Total).unwrap();
    let earlier = look();
    assert_eq!(figures(&look().rate_since(&earlier)), [Ok(0); 4]);
}

#[test]
fn words_junk_and_sparse_ids_are_told_apart() {
    let tree = tempfile::tempdir().unwrap();
    let domains = [
        ("00", "4096", Ok(4096)),
        ("02", "Unavailable", Err(Unavailable)),
        ("17", "Error", Err(DomainError::Error)),
        ("20", "", Err(Unreadable)),
        ("104", "0", Ok(0)),
        ("105", "-1", Err(Unreadable)),
    ];
    for (id, line, _) in domains {
        write(
            &tree
                .path()
                .join(format!("mon_data/mon_L3_{id}/llc_occupancy")),
            line,
        );
    }
    write(
        &tree
            .path()
            .join("mon_data/mon_L3_00/mon_sub_L3_01/llc_occupancy"),
        "1024",
    );
    let group = open_tree(tree.path(), patient())
        .unwrap()
        .watch(&root())
        .unwrap();
    let reading = group.occupancy();
    assert_eq!(
        reading.domains,
        domains.map(|(id, _, figure)| (id.parse().unwrap(), figure))
    );
    assert_eq!(
        (reading.total(), reading.is_complete()),
        (Some(4096), false)
    );
    assert!(group.counters(Traffic::Total).is_none());
}

#[test]
fn a_file_whose_read_blocks_holds_up_only_its_domain() {
    let (_machine, tree) = mounted();
    let file = tree.join("mon_data/mon_L3_00/llc_occupancy");
    let pipe = tree.join("pipe");
    nix::unistd::mkfifo(&pipe, Mode::S_IRWXU).unwrap();
    let holder = fs::File::options()
        .read(true)
        .write(true)
        .open(&pipe)
        .unwrap();
    fs::rename(&pipe, &file).unwrap();
    let group = open_tree(&tree, Options::default())
        .unwrap()
        .watch(&root())
        .unwrap();
    assert_eq!(group.occupancy().domains[0], (0, Err(TimedOut)));
    eventually(|| figures(&group.occupancy()) == [Err(Busy), Ok(64)]);

    write(&pipe, "222");
    fs::rename(&pipe, &file).unwrap();
    std::io::Write::write_all(&mut &holder, b"111\n").unwrap();
    drop(holder);
    eventually(|| {
        let figure = group.occupancy().domains[0].1;
        assert_ne!(figure, Ok(111), "the late answer");
        figure == Ok(222)
    });
}

#[test]
fn a_kernel_that_is_stuck_does_not_block_the_end() {
    let (machine, tree) = mounted();
    let group = machine
        .open(&patient())
        .unwrap()
        .watch(&Target::Thread(41))
        .unwrap();
    let stuck = machine.resctrl_lock.lock().unwrap();
    drop(group);
    drop(stuck);
    eventually(|| !own_group(&tree, 0).exists());
}

#[test]
fn groups_of_threads_and_cpus_are_made_and_removed() {
    let (machine, tree) = mounted();
    let monitor = machine.open(&patient()).unwrap();
    assert_eq!(monitor.source(), Source::Resctrl);
    for (target, file, members) in [
        (Target::Process(40), "tasks", "40\n41\n"),
        (Target::Thread(41), "tasks", "41\n"),
        (Target::Cpus(vec![1, 2, 3, 6]), "cpus_list", "1-3,6\n"),
    ] {
        let group = monitor.watch(&target).unwrap();
        assert_eq!(
            fs::read_to_string(own_group(&tree, 0).join(file)).unwrap(),
            members
        );
        assert_eq!(group.occupancy().total(), Some(128));
        drop(group);
        eventually(|| !own_group(&tree, 0).exists());
    }
    assert!(failure(monitor.watch(&Target::Process(7))).contains("no process or thread 7"));
    assert!(machine.state().registers.is_empty());
}

#[test]
fn members_keep_their_control_group_and_are_taken_from_no_other_monitor() {
    let (machine, tree) = mounted();
    let control = tree.join("gold");
    write(&control.join("tasks"), "41");
    fs::create_dir(control.join("mon_groups")).unwrap();
    let monitor = machine.open(&patient()).unwrap();
    assert!(failure(monitor.watch(&Target::Process(40))).contains("different resctrl control"));
    let _group = monitor.watch(&Target::Thread(41)).unwrap();
    assert!(own_group(&control, 0).exists());

    let message = failure(monitor.watch(&Target::Thread(41)));
    assert!(message.starts_with("thread 41 is already in"), "{message}");
    let named = message.split('`').nth(1).unwrap();
    for name in [named, &named.replace("mon_groups/", "")] {
        assert!(
            monitor
                .watch(&Target::Group(name.into()))
                .unwrap()
                .occupancy()
                .is_complete()
        );
    }
    for name in ["silver", "../resctrl", "info"] {
        assert!(failure(monitor.watch(&Target::Group(name.into()))).contains("has no group"));
    }
}

#[test]
fn only_our_own_leftovers_are_reclaimed() {
    let (machine, tree) = mounted();
    let [leftover, others @ ..] = ["bnxt-pmd-1-0", "web", "bnxt-pmd-notes", "bnxt-pmd-1-x"]
        .map(|name| tree.join("mon_groups").join(name));
    let _live = machine
        .open(&patient())
        .unwrap()
        .watch(&Target::Thread(40))
        .unwrap();
    others
        .iter()
        .chain([&leftover])
        .for_each(|group| machine.make_group(group).unwrap());
    write(&leftover.join("tasks"), "41");

    let _group = machine
        .open(&patient())
        .unwrap()
        .watch(&Target::Thread(41))
        .unwrap();
    assert!(!leftover.exists());
    assert!(
        others
            .iter()
            .chain(&[own_group(&tree, 0), own_group(&tree, 1)])
            .all(|group| group.exists())
    );
}

#[test]
fn no_free_rmid_and_no_resctrl_are_named() {
    let (machine, tree) = mounted();
    let monitor = machine.open(&patient()).unwrap();
    for (errno, reason) in [
        (Errno::ENOSPC, "all 192 RMIDs"),
        (Errno::EBUSY, "still tags"),
        (Errno::EACCES, "as root"),
    ] {
        machine.state().mkdir_error = Some(errno);
        assert!(failure(monitor.watch(&Target::Thread(41))).contains(reason));
    }

    let group = monitor.watch(&root()).unwrap();
    fs::remove_dir_all(tree.join("mon_data")).unwrap();
    assert_eq!(figures(&group.occupancy()), [Err(Gone); 2]);
    assert!(failure(machine.open(&patient())).contains("llc_occupancy"));
    fs::remove_dir_all(&tree).unwrap();
    machine.write("/proc/mounts", "");
    let resctrl = Options {
        source: Some(Source::Resctrl),
        ..patient()
    };
    assert!(failure(machine.open(&resctrl)).contains("mount -t resctrl"));
}

#[test]
fn polling_cpus_that_the_kernel_may_read_on_are_warned_of() {
    let (machine, _) = mounted();
    let warnings = |polling_cpus: &[usize]| {
        let options = Options {
            polling_cpus: polling_cpus.to_vec(),
            ..patient()
        };
        machine.open(&options).unwrap().warnings().concat()
    };
    machine.write("/sys/devices/system/cpu/nohz_full", "2,4-7");
    assert_eq!(warnings(&[2]), "");
    assert!(warnings(&[1, 2, 5]).contains("polling CPUs 1,5;"));
}
