//! A latency distribution as text.

use hdrhistogram::Histogram;

use super::outcome::NANOSECONDS_PER_MICROSECOND;
use crate::output::{row, table};

const BUCKETS: i32 = 12;
const BAR_WIDTH: f64 = 40.0;
/// Everything slower shares the last line, so that one outlier does not squeeze the rest.
const LAST_QUANTILE: f64 = 0.999;
const EIGHTHS: [&str; 8] = ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"];

/// A bar for each of some ranges that grow by a constant factor.
pub(super) fn render(nanoseconds: &Histogram<u64>) -> String {
    let least = nanoseconds.min().max(1) as f64;
    let span = nanoseconds.value_at_quantile(LAST_QUANTILE) as f64 / least;
    let edge = |index| (least * span.powf(f64::from(index) / f64::from(BUCKETS))).round() as u64;
    let edges = (1..=BUCKETS).map(edge).chain([nanoseconds.max()]);
    let mut edges: Vec<_> = edges
        .map(|edge| nanoseconds.highest_equivalent(edge))
        .collect();
    edges.dedup();

    let count = |(index, &edge): (usize, &u64)| {
        let from = index.checked_sub(1).map_or(0, |before| edges[before] + 1);
        nanoseconds.count_between(from, edge)
    };
    let counts: Vec<_> = edges.iter().enumerate().map(count).collect();
    let tallest = counts.iter().copied().max().unwrap_or(1);
    let mut rows = vec![row!["up to usec", "count", "sum"]];
    let mut so_far = 0;
    for (&edge, count) in edges.iter().zip(counts) {
        so_far += count;
        rows.push(row![
            format!("{:.2}", edge as f64 / NANOSECONDS_PER_MICROSECOND),
            count,
            format!("{:.2}%", 100.0 * so_far as f64 / nanoseconds.len() as f64),
            bar(count as f64 / tallest as f64),
        ]);
    }
    table(">>>", &rows)
}

/// Anything above zero leaves a mark.
fn bar(share: f64) -> String {
    let eighths = (share * BAR_WIDTH * EIGHTHS.len() as f64).ceil() as usize;
    "█".repeat(eighths / EIGHTHS.len()) + EIGHTHS[eighths % EIGHTHS.len()]
}
