//! Runs a server and three clients as processes, and checks every kind of value after each mishap.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::client::summary;

const CLIENT_HOSTS: [&str; 3] = ["11", "12", "13"];
const VALUE_LENGTHS: [(&str, usize); 3] = [("small", 40), ("medium", 5000), ("large", 300_000)];

pub fn run() -> Result<()> {
    // Ctrl-C reaches the children too. Their end then ends this process, which tidies up.
    signal_hook::flag::register(signal_hook::consts::SIGINT, Arc::default())?;
    let folder = tempfile::tempdir()?;
    let path = |name| folder.path().join(name).display().to_string();
    let (wire, store) = (path("wire"), path("store"));

    let (mut file, mut summaries) = (std::fs::File::create(&store)?, Vec::new());
    for (key, len) in VALUE_LENGTHS {
        let value: String = std::iter::repeat_with(fastrand::alphanumeric)
            .take(len)
            .collect();
        writeln!(file, "{key} {value}")?;
        summaries.push(summary(key, value.as_bytes()));
    }
    let start_server = || {
        let mut server = Process::start("server", &["serve", &wire, &store])?;
        server.expect("listens").map(|()| server)
    };
    let start_client = |host| {
        let keys = VALUE_LENGTHS.map(|(key, _)| key);
        Process::start(host, &[&["get", &wire, host], &keys[..]].concat())
    };
    let check = |client: &mut Process| {
        client.expect("connected")?;
        summaries.iter().try_for_each(|line| client.expect(line))
    };

    let mut server = start_server()?;
    let mut clients = Vec::new();
    for host in CLIENT_HOSTS {
        clients.push(start_client(host)?);
    }
    clients.iter_mut().try_for_each(check)?;

    println!("\nA client is killed, and starts again.");
    drop(clients.remove(0));
    server.expect(&format!("host {} is lost", CLIENT_HOSTS[0]))?;
    let mut restarted = start_client(CLIENT_HOSTS[0])?;
    check(&mut restarted)?;
    clients.push(restarted);

    println!("\nThe server is killed, and starts again.");
    drop(server);
    let mut server = start_server()?;
    clients.iter_mut().try_for_each(check)?;

    println!("\nEach gets Ctrl-C.");
    for client in &mut clients {
        client.interrupt()?;
        server.expect("has left")?;
    }
    server.interrupt()
}

/// A child, which is killed when this is dropped.
struct Process {
    name: &'static str,
    child: Child,
    output: BufReader<ChildStdout>,
}

impl Process {
    fn start(name: &'static str, arguments: &[&str]) -> Result<Self> {
        let mut child = Command::new(std::env::current_exe()?)
            .args(arguments)
            .stdout(Stdio::piped())
            .spawn()?;
        let output = BufReader::new(child.stdout.take().context("it has no output")?);
        Ok(Self {
            name,
            child,
            output,
        })
    }

    /// Skips to the line that has these words, and shows it.
    fn expect(&mut self, words: &str) -> Result<()> {
        for line in (&mut self.output).lines() {
            let line = line?;
            if format!(" {line}").contains(&format!(" {words}")) {
                println!("{:>6}: {line}", self.name);
                return Ok(());
            }
        }
        bail!("{} ended before it said `{words}`", self.name)
    }

    fn interrupt(&mut self) -> Result<()> {
        kill(Pid::from_raw(self.child.id().try_into()?), Signal::SIGINT)?;
        let status = self.child.wait()?;
        ensure!(status.success(), "{} ended with {status}", self.name);
        Ok(())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
