//! The table of known differences.

use anyhow::{Result, bail, ensure};

use crate::difference::Difference;

pub const HEADING: &str = "| Commands | Fields | Ours | Only | Why |";
/// As a row's value: whatever it is, for a size or count that is ours to choose.
const ANY_VALUE: &str = "own";

const CONDITIONS: [&str; 4] = ["P5", "P7", "PF", "VF"];

pub struct Row<'a> {
    commands: Vec<&'a str>,
    /// One empty name, for a row about whole commands.
    fields: Vec<&'a str>,
    values: Vec<&'a str>,
    /// What a comparison must be for the row to apply: any of [`CONDITIONS`].
    only: Vec<&'a str>,
}

pub fn parse(manual: &str) -> Result<Vec<Row<'_>>> {
    let lines = manual.lines().skip_while(|line| *line != HEADING).skip(2);
    lines
        .take_while(|line| line.starts_with('|'))
        .map(row)
        .collect()
}

fn row(line: &str) -> Result<Row<'_>> {
    let cells: Vec<_> = line.split('|').map(str::trim).collect();
    let ["", commands, fields, values, only, why, ""] = cells[..] else {
        bail!("a malformed row: {line}")
    };
    ensure!(!why.is_empty(), "a row without a reason: {line}");
    let mut only = list(only);
    only.retain(|condition| !condition.is_empty());
    ensure!(
        only.iter().all(|condition| CONDITIONS.contains(condition)),
        "an unknown condition: {line}"
    );
    Ok(Row {
        commands: list(commands),
        fields: list(fields),
        values: list(values),
        only,
    })
}

fn list(cell: &str) -> Vec<&str> {
    cell.split(',')
        .map(|item| item.trim().trim_matches('`'))
        .collect()
}

/// A name without a variant stands for all of them.
fn names(name: &str, difference: &Difference) -> bool {
    difference
        .command
        .strip_prefix(name)
        .is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

impl Row<'_> {
    fn explains(&self, difference: &Difference) -> bool {
        self.commands.iter().any(|name| names(name, difference))
            && self.fields.contains(&difference.field.as_str())
            && (self.values == [ANY_VALUE]
                || difference
                    .ours
                    .iter()
                    .all(|value| self.values.contains(&value.as_str())))
    }
}

/// A line for each difference that no row explains, and for each name in a row that explains none.
pub fn check(rows: &[Row], chip: &str, function: &str, differences: &[Difference]) -> Vec<String> {
    let holds = |condition: &&str| {
        [chip, function]
            .iter()
            .any(|fact| fact.eq_ignore_ascii_case(condition))
    };
    let rows: Vec<_> = rows
        .iter()
        .filter(|row| row.only.iter().all(holds))
        .collect();
    let unlisted = differences
        .iter()
        .filter(|difference| !rows.iter().any(|row| row.explains(difference)));
    let mut problems: Vec<_> = unlisted
        .map(|difference| format!("unlisted: {difference}"))
        .collect();
    // A VF does less, so the common rows are kept from going stale by the PF's comparison.
    for row in rows
        .into_iter()
        .filter(|row| function == "pf" || row.only.contains(&"VF"))
    {
        let explained: Vec<_> = differences
            .iter()
            .filter(|difference| row.explains(difference))
            .collect();
        let commands = row
            .commands
            .iter()
            .filter(|name| !explained.iter().any(|difference| names(name, difference)));
        let fields = row.fields.iter().filter(|name| {
            !name.is_empty()
                && !explained
                    .iter()
                    .any(|difference| difference.field == **name)
        });
        problems.extend(
            commands
                .chain(fields)
                .map(|name| format!("stale: {name}, in the row of {}", row.commands.join(", "))),
        );
    }
    problems
}
