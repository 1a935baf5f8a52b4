//! Processes on a socket wire share memory, and outlive each other.

mod processes;

use nix::sys::signal::Signal;
use processes::{CTL, PMD, Sandbox, eventually};

#[test]
fn the_others_go_on_when_a_process_is_stopped_or_killed() {
    let sandbox = Sandbox::new();
    let start = |host: u8, peer: u8| {
        let flags = format!(
            "-d sim:socket=wire --ip 192.0.2.{host}/24 --ipoib 198.51.100.{host}/24 \
             --peer 192.0.2.{peer} --control {host}.sock --cache-source off"
        );
        sandbox.start(PMD, &flags)
    };
    let reaches = |from: u8, to: u8| {
        let ping = format!("--control {from}.sock ping -c 1 198.51.100.{to}");
        eventually(|| (sandbox.run(CTL, &ping).status == Some(0)).then_some(()));
    };
    let listener = start(1, 2);
    eventually(|| sandbox.path("wire").exists().then_some(()));
    let (second, third) = (start(2, 1), start(3, 2));
    reaches(3, 2);
    assert_eq!(
        [&listener, &second].map(|host| host.mappings_of("bnxt-sim-wire")),
        [2, 1]
    );

    third.signal(Signal::SIGSTOP);
    reaches(2, 1);
    third.signal(Signal::SIGKILL);
    eventually(|| (listener.mappings_of("bnxt-sim-wire") == 1).then_some(()));

    listener.signal(Signal::SIGKILL);
    let fourth = start(4, 2);
    reaches(4, 2);
    assert_eq!(
        [&second, &fourth].map(|host| host.mappings_of("bnxt-sim-wire")),
        [1, 1]
    );
}
