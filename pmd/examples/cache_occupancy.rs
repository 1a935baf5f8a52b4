//! Shows a loop's share of the L3 cache growing with its working set. It needs no NIC.
//!
//! ```text
//! sudo mount -t resctrl resctrl /sys/fs/resctrl
//! cargo build --release --example cache_occupancy && sudo target/release/examples/cache_occupancy
//! ```

use std::hint::black_box;
use std::time::{Duration, Instant};

use pmd::cache::Monitor;

const CACHE_LINE: usize = 64;

fn main() -> pmd::Result<()> {
    let monitor = Monitor::builder().open()?;
    let sampler = monitor
        .watch_this_thread()?
        .sample(Duration::from_millis(100))?;

    for mebibytes in [2, 8, 32] {
        let mut memory = vec![0u8; mebibytes << 20];
        let start = Instant::now();
        while start.elapsed() < Duration::from_secs(1) {
            black_box(&mut memory)
                .iter_mut()
                .step_by(CACHE_LINE)
                .for_each(|byte| *byte ^= 1);
        }
        // This never waits, so it would do inside a polling loop too.
        match sampler.latest() {
            Some(sum) if sum.complete => {
                println!("{mebibytes} MiB touched: {} bytes held", sum.bytes)
            }
            Some(sum) => println!("{mebibytes} MiB touched: at least {} bytes held", sum.bytes),
            None => println!("{mebibytes} MiB touched: no domain answered"),
        }
    }
    Ok(())
}
