//! One host with one core, for examples whose peer is another program.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use pmd::verbs::{Completion, QpOptions};
use pmd::{Cidr, Core, Nic};

/// How long a silent peer is waited for.
pub const PATIENCE: Duration = Duration::from_secs(60);
/// A real poller would spin. These examples share their CPUs with their peers.
pub const NAP: Duration = Duration::from_micros(500);

#[derive(Debug, thiserror::Error)]
#[error("the peer has been silent for {PATIENCE:?}")]
pub struct Silence;

#[derive(clap::Args)]
pub struct Options {
    /// A PCI address bound to vfio-pci, or sim:OPTION,...
    #[arg(short, long, default_value = "auto")]
    device: String,
    /// This host's address on the Ethernet, such as 192.0.2.1/24
    #[arg(long)]
    ip: Cidr,
}

pub struct Host {
    pub core: Core,
    nic: Nic,
}

impl Host {
    pub fn open(options: &Options) -> Result<Self> {
        let nic = Nic::builder(&options.device, options.ip)
            .queue_pairs(16)
            .buffers(64)
            .open()?;
        Ok(Self {
            core: nic.ports()?.remove(0).start()?,
            nic,
        })
    }

    /// Polls until `wanted` makes something of a completion. Any failure becomes an error.
    pub fn until<T>(&mut self, mut wanted: impl FnMut(&Completion) -> Option<T>) -> Result<T> {
        let start = Instant::now();
        loop {
            let mut completions = Vec::new();
            self.core
                .poll_with(|completion| completions.push(completion))?;
            if let Some(found) = completions.iter().find_map(&mut wanted) {
                return Ok(found);
            }
            for completion in completions {
                match completion {
                    Completion::Failed { status, .. } => bail!(status),
                    Completion::Closed { .. } => bail!("the connection has closed"),
                    _ => {}
                }
            }
            ensure!(start.elapsed() < PATIENCE, Silence);
            thread::sleep(NAP);
        }
    }

    pub fn close(self) -> Result<()> {
        drop(self.core);
        Ok(self.nic.close()?)
    }
}

/// Resends after 268 ms, which a peer in software needs on a busy machine.
pub fn reliable() -> QpOptions {
    QpOptions::reliable().ack_timeout(16)
}

/// Letters that differ by position and by round.
pub fn pattern(len: usize, round: usize) -> Vec<u8> {
    (0..len)
        .map(|at| b'a' + ((at + at / 251 + round) % 26) as u8)
        .collect()
}
