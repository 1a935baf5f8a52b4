//! Runs the real commands, as an ordinary user would, in a directory of their own.

#![allow(dead_code, reason = "each test program uses a part")]

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

pub const PMD: &str = env!("CARGO_BIN_EXE_pmd");
pub const CTL: &str = env!("CARGO_BIN_EXE_pmd-ctl");
pub const BENCH: &str = env!("CARGO_BIN_EXE_pmd-bench");
/// Only a hang takes this long, however loaded the machine.
const PATIENCE: Duration = Duration::from_secs(120);

/// Waits until `attempt` gives something.
#[track_caller]
pub fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(start.elapsed() < PATIENCE, "it never happened");
        thread::sleep(Duration::from_millis(10));
    }
}

/// The working and runtime directory of some processes, which sees no other test's.
pub struct Sandbox {
    directory: TempDir,
    started: AtomicUsize,
}

impl Sandbox {
    pub fn new() -> Self {
        // Not `TMPDIR`, which may be too long for a socket's address.
        Self {
            directory: TempDir::new_in("/tmp").unwrap(),
            started: AtomicUsize::new(0),
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn command(&self, program: &str, arguments: &str) -> Command {
        let mut command = Command::new(program);
        command
            .args(arguments.split_whitespace())
            .stdin(Stdio::null());
        command
            .current_dir(&self.directory)
            .env("PMD_RUNTIME_DIR", self.path("run"));
        command
    }

    pub fn start(&self, program: &str, arguments: &str) -> Process {
        let number = self.started.fetch_add(1, Ordering::Relaxed);
        let [stdout, stderr] = ["out", "err"].map(|name| self.path(&format!("{number}.{name}")));
        let mut command = self.command(program, arguments);
        command
            .stdout(File::create(&stdout).unwrap())
            .stderr(File::create(&stderr).unwrap());
        Process {
            child: command.spawn().unwrap(),
            arguments: arguments.into(),
            stdout,
            stderr,
        }
    }

    pub fn run(&self, program: &str, arguments: &str) -> Finished {
        self.start(program, arguments).finish()
    }
}

/// A running command, which is killed if the test ends first.
pub struct Process {
    child: Child,
    arguments: String,
    stdout: PathBuf,
    stderr: PathBuf,
}

impl Process {
    /// How often its threads have gone to sleep.
    pub fn sleeps(&self) -> u64 {
        let threads = fs::read_dir(format!("/proc/{}/task", self.child.id())).unwrap();
        let sleeps = |thread: io::Result<fs::DirEntry>| {
            let status = fs::read_to_string(thread.ok()?.path().join("status")).ok()?;
            let count = status
                .lines()
                .find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
            count?.trim().parse::<u64>().ok()
        };
        threads.filter_map(sleeps).sum()
    }

    /// How many of its memory mappings have `name` in theirs.
    pub fn mappings_of(&self, name: &str) -> usize {
        let maps = fs::read_to_string(format!("/proc/{}/maps", self.child.id())).unwrap();
        maps.matches(name).count()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id().cast_signed()), signal).unwrap();
    }

    #[track_caller]
    pub fn wait_until_it_says(&self, text: &str) {
        eventually(|| {
            fs::read_to_string(&self.stderr)
                .unwrap()
                .contains(text)
                .then_some(())
        });
    }

    #[track_caller]
    pub fn finish(mut self) -> Finished {
        Finished {
            status: eventually(|| self.child.try_wait().unwrap()).code(),
            arguments: self.arguments.clone(),
            stdout: fs::read_to_string(&self.stdout).unwrap(),
            stderr: fs::read_to_string(&self.stderr).unwrap(),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // It may have ended already.
        let _ = self.child.kill().and_then(|()| self.child.wait());
        if thread::panicking() {
            let log = fs::read_to_string(&self.stderr).unwrap_or_default();
            eprintln!("`{}` said:\n{log}", self.arguments);
        }
    }
}

#[derive(Debug)]
pub struct Finished {
    pub arguments: String,
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    /// The standard output of a command that must have succeeded.
    #[track_caller]
    pub fn text(self) -> String {
        assert_eq!(self.status, Some(0), "{self:#?}");
        self.stdout
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.text()).expect("standard output is one JSON object")
    }

    #[track_caller]
    pub fn assert_fails(&self, status: i32, message: &str) {
        assert!(
            self.status == Some(status) && self.stderr.contains(message),
            "{self:#?}"
        );
    }
}

#[track_caller]
pub fn assert_contains(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no `{part}` in:\n{text}");
    }
}
