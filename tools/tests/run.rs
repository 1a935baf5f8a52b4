//! `pmd-run` as a launcher. The lab runs real programs on the library itself.

mod processes;

use std::fs;

use processes::{Finished, Sandbox};

/// An installed `pmd-run`, with an empty file for its library, which the loader passes over.
struct Installed(Sandbox);

impl Installed {
    fn new() -> Self {
        let sandbox = Sandbox::new();
        // Not `fs::copy`: another test's child could inherit the open file, and so keep it busy.
        let mut install = sandbox.command("install", "-D -t bin");
        assert!(
            install
                .arg(env!("CARGO_BIN_EXE_pmd-run"))
                .status()
                .unwrap()
                .success()
        );
        fs::create_dir_all(sandbox.path("lib/bnxt-pmd")).unwrap();
        fs::write(sandbox.path("lib/bnxt-pmd/libibverbs.so"), "").unwrap();
        Self(sandbox)
    }

    fn run(&self, arguments: &str) -> Finished {
        self.0
            .run(self.0.path("bin/pmd-run").to_str().unwrap(), arguments)
    }
}

#[test]
fn it_becomes_the_program_with_its_flags_in_the_environment() {
    let installed = Installed::new();
    let flags = "-d sim -d sim:chip=p5 --ip 192.0.2.1/24 --priority 3 --pfc --control here";
    let names = "PMD_DEVICE PMD_IP PMD_PFC PMD_CONTROL LD_PRELOAD";
    let printed = installed.run(&format!("{flags} printenv {names}")).stdout;
    let path = |name| installed.0.path(name).display().to_string();
    let (control, library) = (path("here"), path("lib/bnxt-pmd/libibverbs.so"));
    assert_eq!(
        printed,
        format!("sim;sim:chip=p5\n;192.0.2.1/24\ntrue\n{control}\n{library}\n")
    );
}

#[test]
fn the_status_and_the_later_flags_are_the_programs() {
    let installed = Installed::new();
    assert_eq!(installed.run("-d sim -- false").status, Some(1));
    assert_eq!(installed.run("-d sim echo -d --ip").stdout, "-d --ip\n");
    assert_eq!(installed.run("-d sim no-such-program").status, Some(127));
    assert_eq!(installed.run("-d sim /dev/null").status, Some(126));
}

#[test]
fn a_wrong_flag_is_named_before_the_program_starts() {
    let installed = Installed::new();
    for (flags, message) in [
        (
            "-d sim --ip 192.0.2.1",
            "--ip: `192.0.2.1` needs a prefix length",
        ),
        ("-d 3b:00.0", "--ip: 0000:3b:00.0 needs its address"),
        (
            "-d sim --ip 192.0.2.1/24 --ip 192.0.2.2/24",
            "--ip: there are 2 addresses for 1",
        ),
        ("-d eth0", "--device: `eth0` names no device"),
        ("-d sim --mtu 10", "--mtu: an MTU of 10 is out of range"),
        ("-d sim --vlan x", "--vlan: `x` is not a whole number"),
        ("-d sim --pfc", "--pfc: PFC needs a priority"),
        (
            "-d sim --log-level loud",
            "--log-level: `loud` is not one of",
        ),
    ] {
        let finished = installed.run(&format!("{flags} echo started"));
        assert_eq!(
            (finished.status, finished.stdout.as_str()),
            (Some(2), ""),
            "{flags}"
        );
        assert!(finished.stderr.contains(message), "{}", finished.stderr);
    }
}

#[test]
fn a_missing_library_gets_the_command_that_builds_it() {
    let installed = Installed::new();
    fs::remove_dir_all(installed.0.path("lib")).unwrap();
    let finished = installed.run("-d sim true");
    assert_eq!(finished.status, Some(1));
    let target = format!(
        "--target-dir {}",
        installed.0.path("lib/bnxt-pmd").display()
    );
    assert!(finished.stderr.contains(&target), "{}", finished.stderr);
}
