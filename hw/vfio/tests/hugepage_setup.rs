//! `hugepage-setup.sh` on a stand-in for sysfs, with stand-ins for `mount` and `umount`.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use tempfile::TempDir;

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../hugepage-setup.sh");
const SMALL: &str = "hugepages-2048kB";
const LARGE: &str = "hugepages-1048576kB";
const FAKE_MOUNT: &str = r#"#!/bin/sh
echo "nodev $6 $2 rw,$4 0 0" >>"$PMD_SYSROOT/proc/mounts"
"#;
const FAKE_UMOUNT: &str = r#"#!/bin/sh
sed -i "\# $1 #d" "$PMD_SYSROOT/proc/mounts"
"#;

/// A machine with nodes 0 and 2, and no pages.
struct Machine(TempDir);

impl Machine {
    fn new() -> Self {
        let machine = Self(TempDir::new().unwrap());
        machine.write(
            "proc/meminfo",
            "MemAvailable: 8388608 kB\nHugepagesize: 2048 kB\n",
        );
        machine.write("proc/mounts", "");
        for size in [SMALL, LARGE] {
            machine.write(
                &format!("sys/kernel/mm/hugepages/{size}/nr_hugepages"),
                "0\n",
            );
            machine.set_pages(0, size, 0, 0);
            machine.set_pages(2, size, 0, 0);
        }
        for (name, script) in [("bin/mount", FAKE_MOUNT), ("bin/umount", FAKE_UMOUNT)] {
            machine.write(name, script);
            fs::set_permissions(machine.path(name), PermissionsExt::from_mode(0o755)).unwrap();
        }
        machine
    }

    fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    fn write(&self, path: &str, text: &str) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), text).unwrap();
    }

    fn set_pages(&self, node: u32, size: &str, total: u32, free: u32) {
        self.write(&counter(node, size, "nr"), &format!("{total}\n"));
        self.write(&counter(node, size, "free"), &format!("{free}\n"));
    }

    fn pages(&self, size: &str) -> [u32; 2] {
        let read = |node| fs::read_to_string(self.path(&counter(node, size, "nr"))).unwrap();
        [0, 2].map(|node| read(node).trim().parse().unwrap())
    }

    /// Runs the script, checks its status, and returns what it printed.
    #[track_caller]
    fn run(&self, arguments: &str, status: i32) -> String {
        let path = format!(
            "{}:{}",
            self.path("bin").display(),
            env::var("PATH").unwrap()
        );
        let output = Command::new(SCRIPT)
            .args(arguments.split_whitespace())
            .arg("--directory")
            .arg(self.path("huge"))
            .env("PMD_SYSROOT", self.0.path())
            .env("PATH", path)
            .output()
            .unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert_eq!(output.status.code(), Some(status), "{arguments}: {text}");
        text
    }
}

fn counter(node: u32, size: &str, name: &str) -> String {
    format!("sys/devices/system/node/node{node}/hugepages/{size}/{name}_hugepages")
}

#[test]
fn setup_reserves_on_every_node_and_mounts_once() {
    let machine = Machine::new();
    let first = machine.run("--setup 64M", 0);
    assert_eq!(machine.pages(SMALL), [32, 32]);
    assert_eq!(first.matches("are mounted on").count(), 1, "{first}");
    assert_eq!(machine.run("--setup 64M", 0), first);
    assert_eq!(machine.run("", 0), first);

    assert!(machine.run("-m -p 1G", 1).contains("add --unmount"));
    for _ in 0..2 {
        assert!(machine.run("-u -s", 0).contains("not mounted"));
    }
}

#[test]
fn a_node_and_a_page_size_can_be_chosen() {
    let machine = Machine::new();
    machine.run("-n 2 -p 1G -r 2G", 0);
    assert_eq!(
        (machine.pages(SMALL), machine.pages(LARGE)),
        ([0, 0], [0, 2])
    );
}

#[test]
fn a_size_may_be_spelt_in_many_ways() {
    let machine = Machine::new();
    for size in ["2G", "2GiB", "2gb", "2048M", "02097152k", "2147483648"] {
        machine.set_pages(0, SMALL, 0, 0);
        machine.run(&format!("-n 0 --reserve={size}"), 0);
        assert_eq!(machine.pages(SMALL), [1024, 0], "{size}");
    }
}

#[test]
fn pages_in_use_are_spared() {
    let machine = Machine::new();
    for arguments in ["--clear", "--reserve 8M"] {
        machine.set_pages(0, SMALL, 100, 90);
        let text = machine.run(arguments, 0);
        assert!(text.contains("keeping 10 pages of 2M on node 0"), "{text}");
        assert_eq!(machine.pages(SMALL)[0], 10);
    }
}

#[test]
fn a_short_grant_fails() {
    let machine = Machine::new();
    // This counter takes any number, and reads as none.
    let stuck = machine.path(&counter(2, SMALL, "nr"));
    fs::remove_file(&stuck).unwrap();
    symlink("/dev/null", stuck).unwrap();
    let text = machine.run("--reserve 64M", 1);
    assert!(text.contains("of 32 pages of 2M on node 2"), "{text}");
    assert!(text.contains("hugepagesz=2M hugepages=2:32"), "{text}");
}

#[test]
fn a_mistake_is_explained_and_changes_nothing() {
    let machine = Machine::new();
    machine.set_pages(0, SMALL, 4, 4);
    for (arguments, status, message) in [
        ("-c -r lots", 2, "such as 512M"),
        ("-c -r 3M", 2, "not a multiple"),
        ("-c -r 512", 2, "did you mean 512M"),
        ("-c --bogus", 2, "--help"),
        ("-c 1G", 2, "unexpected argument"),
        ("-r 64G", 1, "only 8192M of memory is available"),
        ("-c -n 1", 1, "this machine has: 0 2"),
        ("-c -p 16M", 1, "it has: 1G 2M"),
    ] {
        let text = machine.run(arguments, status);
        assert!(text.contains(message), "{arguments}: {text}");
        assert_eq!(machine.pages(SMALL), [4, 0]);
    }
}

#[test]
fn its_version_is_the_workspace_version() {
    let expected = concat!("hugepage-setup.sh ", env!("CARGO_PKG_VERSION"), "\n");
    assert_eq!(Machine::new().run("--version", 0), expected);
}
