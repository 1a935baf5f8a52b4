//! Finds where two logs differ: in commands, in values and in order.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use crate::log::Command;
use crate::scenario::Phases;

#[derive(Debug)]
pub struct Difference {
    /// The command's title.
    pub command: String,
    /// Empty if the difference is about the whole command.
    pub field: String,
    /// What we do that Linux never did.
    pub ours: BTreeSet<String>,
    /// What Linux does instead.
    pub linux: BTreeSet<String>,
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list =
            |values: &BTreeSet<String>| Vec::from_iter(values.iter().take(8).cloned()).join(", ");
        let subject = format!("{} {}", self.command, self.field);
        write!(
            f,
            "{}: ours {}; Linux's {}",
            subject.trim_end(),
            list(&self.ours),
            list(&self.linux)
        )
    }
}

/// Every value of every field, by command.
type Usage<'a> = BTreeMap<String, BTreeMap<&'a str, BTreeSet<String>>>;

fn usage<'a>(commands: impl IntoIterator<Item = &'a Command>) -> Usage<'a> {
    let mut usage = Usage::new();
    for command in commands {
        let fields = usage.entry(command.title()).or_default();
        for (field, value) in command.values() {
            fields.entry(field).or_default().insert(value);
        }
    }
    usage
}

fn whole(command: &str, ours: &str, linux: &str) -> Difference {
    Difference {
        command: command.into(),
        field: String::new(),
        ours: [ours.into()].into(),
        linux: [linux.into()].into(),
    }
}

pub fn find(phases: &Phases, linux_log: &[Command]) -> Vec<Difference> {
    let ours = usage(
        [&phases.start, &phases.work, &phases.stop]
            .into_iter()
            .flatten(),
    );
    let linux = usage(linux_log);
    let unsent = linux.keys().filter(|command| !ours.contains_key(*command));
    let mut differences: Vec<_> = unsent
        .map(|command| whole(command, "not sent", "sent"))
        .collect();
    for (command, fields) in &ours {
        let Some(linux_fields) = linux.get(command) else {
            differences.push(whole(command, "sent", "not sent"));
            continue;
        };
        for (&field, values) in fields {
            let linux = linux_fields.get(field).cloned().unwrap_or_default();
            if !values.is_subset(&linux) {
                differences.push(Difference {
                    command: command.clone(),
                    field: field.into(),
                    ours: values - &linux,
                    linux,
                });
            }
        }
    }
    let life = plain_life(linux_log);
    for phase in [&phases.start, &phases.stop] {
        let mut titles: Vec<_> = phase
            .iter()
            .map(Command::title)
            .filter(|title| linux.contains_key(title))
            .collect();
        titles.dedup();
        differences.extend(
            out_of_order(&titles, &life).map(|command| whole(command, "moved", "elsewhere")),
        );
    }
    differences
}

/// The titles of one stay of Linux's drivers, in which the interface came up only once. Over
/// several, any order occurs.
fn plain_life(log: &[Command]) -> Vec<String> {
    let titles: Vec<_> = log.iter().map(Command::title).collect();
    let count = |life: &[String], name| life.iter().filter(|title| *title == name).count();
    let mut lives = titles.split_inclusive(|title| title == "FUNC_DRV_UNRGTR");
    let plain =
        lives.find(|life| count(life, "VNIC_ALLOC") == 1 && count(life, "INITIALIZE_FW") == 1);
    plain.unwrap_or_default().to_vec()
}

/// The fewest of `ours` that must go for the rest to come in the same order in `theirs`.
fn out_of_order<'a>(ours: &'a [String], theirs: &[String]) -> impl Iterator<Item = &'a str> {
    // `common[i][j]` is the length of the longest common subsequence from `i` and `j` on.
    let mut common = vec![vec![0; theirs.len() + 1]; ours.len() + 1];
    for i in (0..ours.len()).rev() {
        for j in (0..theirs.len()).rev() {
            common[i][j] = if ours[i] == theirs[j] {
                common[i + 1][j + 1] + 1
            } else {
                common[i + 1][j].max(common[i][j + 1])
            };
        }
    }
    let mut moved = Vec::new();
    let (mut i, mut j) = (0, 0);
    while i < ours.len() {
        if theirs.get(j) == Some(&ours[i]) {
            (i, j) = (i + 1, j + 1);
        } else if j < theirs.len() && common[i][j + 1] == common[i][j] {
            j += 1;
        } else {
            moved.push(ours[i].as_str());
            i += 1;
        }
    }
    moved.into_iter()
}
