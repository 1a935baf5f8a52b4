//! `pmd-sim` as a process: its files, its signals and its exit status.

mod processes;

use std::fs;

use nix::sys::signal::Signal;
use processes::{Process, Sandbox, eventually};
use serde_json::Value;
use vfio_user::Client;

const SIM: &str = env!("CARGO_BIN_EXE_pmd-sim");

fn serve(sandbox: &Sandbox) -> Process {
    let server = sandbox.start(SIM, "--listen card --report report --faults faults");
    server.wait_until_it_says("waits on card");
    server
}

fn report(sandbox: &Sandbox) -> Option<Value> {
    let text = fs::read_to_string(sandbox.path("report")).ok()?;
    Some(serde_json::from_str(&text).expect("a report is never seen half written"))
}

#[test]
fn it_takes_faults_and_ends_cleanly_on_a_signal() {
    for signal in [Signal::SIGINT, Signal::SIGTERM] {
        let sandbox = Sandbox::new();
        let server = serve(&sandbox);
        let second = sandbox.run(SIM, "--listen card");
        second.assert_fails(1, "card exists");

        fs::write(sandbox.path("faults"), "nonsense\nlink-down\nunfinish").unwrap();
        server.wait_until_it_says("`nonsense` is not a fault");
        eventually(|| report(&sandbox).filter(|report| report["faults_injected"] == 1));
        server.signal(signal);
        assert_eq!(server.finish().text(), "");
        assert!(!sandbox.path("card").exists());
    }
}

#[test]
fn a_violation_is_reported_and_fails_it() {
    let sandbox = Sandbox::new();
    let server = serve(&sandbox);
    let mut client = Client::new(&sandbox.path("card")).unwrap();
    client.region_write(0, 0x8000, &[1, 0, 0, 0]).unwrap();
    drop(client);
    server
        .finish()
        .assert_fails(1, "0x8000, which is no register");
    assert_eq!(
        report(&sandbox).unwrap()["violations"][0]["kind"],
        "register"
    );
}

#[test]
fn a_bad_option_is_wrong_usage() {
    let finished = Sandbox::new().run(SIM, "--listen card -d sim:chip=p6");
    finished.assert_fails(2, "expected p5 or p7");
}
