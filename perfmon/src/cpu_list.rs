//! Lists of CPUs as the kernel writes them: `0-3,8`.

use std::collections::BTreeSet;

/// The most that Linux can be built for.
const MAX_CPUS: usize = 8192;

/// The CPUs in a list, in order and each once. `None` if it is not a list.
pub fn parse_cpu_list(text: &str) -> Option<Vec<usize>> {
    let mut cpus = BTreeSet::new();
    for range in text.trim().split_terminator(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last): (usize, usize) = (first.parse().ok()?, last.parse().ok()?);
        if first > last || last >= MAX_CPUS {
            return None;
        }
        cpus.extend(first..=last);
    }
    Some(cpus.into_iter().collect())
}

/// A list that [`parse_cpu_list`] and the kernel read.
pub fn format_cpu_list(cpus: &[usize]) -> String {
    let range = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    cpus.chunk_by(|a, b| a.checked_add(1) == Some(*b))
        .map(range)
        .collect::<Vec<_>>()
        .join(",")
}
