//! An idle `pmd` lets its CPUs sleep.

mod processes;

use std::time::{Duration, Instant};

use processes::{CTL, PMD, Sandbox, eventually};

const MOST_WAKE_UPS_A_SECOND: f64 = 50.0;

#[test]
fn with_one_peer_its_threads_together_wake_under_50_times_a_second() {
    let sandbox = Sandbox::new();
    let start = |flags| sandbox.start(PMD, &format!("-d sim:socket=wire --idle sleep {flags}"));
    let _peer = start("--ip 192.0.2.2/24 --ipoib 198.51.100.2/24 --control 2.sock");
    let host =
        start("--ip 192.0.2.1/24 --ipoib 198.51.100.1/24 --peer 192.0.2.2 --state-dir state");
    let is_answered = || sandbox.run(CTL, "ping -c 1 198.51.100.2").status == Some(0);
    eventually(|| is_answered().then_some(()));
    std::thread::sleep(Duration::from_secs(1));

    let (before, began) = (host.sleeps(), Instant::now());
    std::thread::sleep(Duration::from_secs(4));
    let rate = (host.sleeps() - before) as f64 / began.elapsed().as_secs_f64();
    println!("{rate:.1} wake-ups a second");
    assert!((1.0..MOST_WAKE_UPS_A_SECOND).contains(&rate), "{rate}");
    eventually(|| is_answered().then_some(()));
}
