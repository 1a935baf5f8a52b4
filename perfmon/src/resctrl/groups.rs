//! Finding, making and removing monitoring groups.
//!
//! Ours are named `bnxt-pmd-PID-N`, and their folders are locked for as long as they are in use.
//! A lock ends with its process in whatever PID namespace, so an unlocked one is a leftover.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::errno::Errno;

use crate::machine::{Machine, numbered_entries, text};
use crate::{Error, format_cpu_list, parse_cpu_list};

const PREFIX: &str = "bnxt-pmd-";
const MON_GROUPS: &str = "mon_groups";
/// How long another monitor may keep us from making a group.
const TURN_LIMIT: Duration = Duration::from_secs(2);
const TURN_POLL: Duration = Duration::from_millis(5);

/// The folder of the group that a user calls `name`.
pub(super) fn find(root: &Path, name: &str) -> Result<PathBuf, Error> {
    let relative = Path::new(name.trim_matches('/'));
    let inside = relative
        .components()
        .all(|part| matches!(part, Component::Normal(_)));
    let monitoring = relative
        .parent()
        .zip(relative.file_name())
        .map(|(control, name)| root.join(control).join(MON_GROUPS).join(name));
    [Some(root.join(relative)), monitoring]
        .into_iter()
        .flatten()
        .find(|folder| inside && folder.join("mon_data").is_dir())
        .ok_or_else(|| Error::NoSuchGroup(name.to_owned()))
}

pub(super) enum Members {
    Cpus(Vec<usize>),
    Threads(Vec<usize>),
}

impl Members {
    /// The `wanted` threads of the process that has thread `id`.
    pub fn threads(
        machine: &dyn Machine,
        id: u32,
        wanted: impl Fn(u32) -> bool,
    ) -> Result<Self, Error> {
        let all = numbered_entries(&machine.path(&format!("/proc/{id}/task")), "");
        let threads: Vec<_> = all
            .iter()
            .filter(|(tid, _)| wanted(*tid))
            .map(|(tid, _)| *tid as usize)
            .collect();
        if threads.is_empty() {
            Err(Error::NoSuchProcess(id))
        } else {
            Ok(Self::Threads(threads))
        }
    }

    fn ids(&self) -> &[usize] {
        let (Self::Cpus(ids) | Self::Threads(ids)) = self;
        ids
    }

    fn file(&self, group: &Path) -> PathBuf {
        group.join(match self {
            Self::Cpus(_) => "cpus_list",
            Self::Threads(_) => "tasks",
        })
    }

    /// Those of them that `group` holds.
    fn held_by(&self, group: &Path) -> Vec<usize> {
        let list = text(&self.file(group));
        let held = match self {
            Self::Cpus(_) => parse_cpu_list(&list).unwrap_or_default(),
            Self::Threads(_) => list.lines().filter_map(|line| line.parse().ok()).collect(),
        };
        self.ids()
            .iter()
            .copied()
            .filter(|id| held.contains(id))
            .collect()
    }

    fn describe(&self, id: usize) -> String {
        match self {
            Self::Cpus(_) => format!("CPU {id}"),
            Self::Threads(_) => format!("thread {id}"),
        }
    }

    fn join(&self, group: &Path) -> Result<(), Error> {
        let file = self.file(group);
        let write = |line: String| {
            File::options()
                .append(true)
                .open(&file)
                .and_then(|mut file| io::Write::write_all(&mut file, line.as_bytes()))
        };
        let joined = match self {
            Self::Cpus(cpus) => write(format_cpu_list(cpus) + "\n"),
            Self::Threads(threads) => {
                threads
                    .iter()
                    .try_for_each(|tid| match write(format!("{tid}\n")) {
                        // It has ended meanwhile.
                        Err(error) if error.raw_os_error() == Some(Errno::ESRCH as i32) => Ok(()),
                        written => written,
                    })
            }
        };
        joined.map_err(Error::io("writing", &file))
    }
}

/// A group that we made. Dropping it returns its members to their control group.
pub(super) struct OwnGroup {
    machine: Arc<dyn Machine>,
    path: PathBuf,
    lock: Option<File>,
}

impl OwnGroup {
    pub fn create(
        machine: &Arc<dyn Machine>,
        root: &Path,
        members: &Members,
    ) -> Result<Self, Error> {
        // Else another monitor could take our group for a leftover before we have locked it.
        let _turn = lock(root, TURN_LIMIT).map_err(Error::io("locking", root))?;
        let controls: Vec<_> = subfolders(root)
            .filter(|path| path.join(MON_GROUPS).is_dir())
            .collect();
        for control in controls.iter().map(PathBuf::as_path).chain([root]) {
            reclaim_leftovers(&**machine, control);
        }

        // A group must lie below its members' control group, whose class of service they keep.
        let control = controls
            .iter()
            .find(|control| !members.held_by(control).is_empty());
        if control.is_some_and(|control| members.held_by(control).len() < members.ids().len()) {
            return Err(Error::MixedControlGroups);
        }
        let parent = control.map_or(root, PathBuf::as_path).join(MON_GROUPS);
        // Taking a member away would falsify the other group's figures.
        for other in subfolders(&parent) {
            if let Some(&id) = members.held_by(&other).first() {
                let group = other
                    .strip_prefix(root)
                    .unwrap_or(&other)
                    .display()
                    .to_string();
                return Err(Error::AlreadyGrouped {
                    member: members.describe(id),
                    group,
                });
            }
        }

        let name = |number| parent.join(format!("{PREFIX}{}-{number}", std::process::id()));
        let path = name((0..).take_while(|&number| name(number).exists()).count());
        machine
            .make_group(&path)
            .map_err(|error| match error.kind() {
                io::ErrorKind::StorageFull => Error::NoFreeRmid(
                    text(&root.join("info/L3_MON/num_rmids"))
                        .parse()
                        .unwrap_or(0),
                ),
                io::ErrorKind::ResourceBusy => Error::OnlyDirtyRmids,
                _ => Error::io("making", &path)(error),
            })?;
        let mut group = Self {
            machine: Arc::clone(machine),
            path,
            lock: None,
        };
        group.lock =
            Some(lock(&group.path, Duration::ZERO).map_err(Error::io("locking", &group.path))?);
        members.join(&group.path)?;
        Ok(group)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for OwnGroup {
    fn drop(&mut self) {
        // It is gone already if resctrl was unmounted; otherwise the next monitor reclaims it.
        let _ = self.machine.remove_group(&self.path);
    }
}

fn reclaim_leftovers(machine: &dyn Machine, control: &Path) {
    let is_ours = |group: &PathBuf| {
        let numbers = group
            .file_name()
            .and_then(|name| name.to_str()?.strip_prefix(PREFIX)?.split_once('-'));
        numbers.is_some_and(|(pid, number)| {
            pid.parse::<u32>().is_ok() && number.parse::<u32>().is_ok()
        })
    };
    for group in subfolders(&control.join(MON_GROUPS)).filter(is_ours) {
        if lock(&group, Duration::ZERO).is_ok() {
            // One that cannot be removed only holds on to its RMID.
            let _ = machine.remove_group(&group);
        }
    }
}

fn subfolders(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries
        .map(|entry| entry.path())
        .filter(|path| path.is_dir())
}

fn lock(folder: &Path, limit: Duration) -> io::Result<File> {
    let (file, deadline) = (File::open(folder)?, Instant::now() + limit);
    loop {
        match file.try_lock() {
            Err(TryLockError::WouldBlock) if Instant::now() < deadline => {
                std::thread::sleep(TURN_POLL)
            }
            locked => return locked.map(|()| file).map_err(io::Error::from),
        }
    }
}
