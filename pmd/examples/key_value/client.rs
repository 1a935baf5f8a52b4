//! Fetches values until it is stopped, and connects again whenever the server has gone.

use std::hash::{DefaultHasher, Hasher};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use pmd::verbs::{Completion, OwnedPool, QueuePair, Remote, Request};
use pmd::{Core, Packet};
use zerocopy::FromBytes;

use crate::protocol::{self, MAX_SMALL_VALUE, MAX_VALUE, Reply, SERVER};

/// Between two rounds of requests, and two attempts to connect.
const PAUSE: Duration = Duration::from_millis(300);

struct Client {
    core: Core,
    /// Large values are read into this, and used where they land.
    pool: OwnedPool<Vec<u8>>,
    /// Completions that have been polled and not yet looked at, newest first.
    completions: Vec<Completion>,
}

pub fn run(wire: &Path, host: u8, keys: &[String]) -> Result<()> {
    let nic = crate::builder(wire, host)?.open()?;
    crate::stop_on_signal(&nic)?;
    let core = nic.ports()?.remove(0).start()?;
    let mut client = Client {
        pool: core.register_pool(vec![0; MAX_VALUE], MAX_VALUE)?,
        core,
        completions: Vec::new(),
    };
    while client.core.running() {
        let qp = client.core.create_qp(protocol::options())?;
        if let Err(error) = client.fetch_rounds(qp, keys) {
            println!("disconnected: {error}");
        }
        client.close(qp)?;
        std::thread::sleep(PAUSE);
    }
    drop(client);
    Ok(nic.close()?)
}

/// What the client prints of a value.
pub fn summary(key: &str, value: &[u8]) -> String {
    let mut hasher = DefaultHasher::new();
    hasher.write(value);
    format!("{key}: {} bytes, hash {:x}", value.len(), hasher.finish())
}

impl Client {
    fn fetch_rounds(&mut self, qp: QueuePair, keys: &[String]) -> Result<()> {
        self.core.connect(qp, SERVER.into(), b"")?;
        self.core.wait_connected(qp, Duration::MAX)?;
        println!("connected");
        while self.core.running() {
            for key in keys {
                self.fetch(qp, key, |value| println!("{}", summary(key, value)))?;
            }
            std::thread::sleep(PAUSE);
        }
        Ok(())
    }

    fn fetch(&mut self, qp: QueuePair, key: &str, consume: impl FnOnce(&[u8])) -> Result<()> {
        let longest_reply = size_of::<Reply>() + MAX_SMALL_VALUE;
        self.core.receives(qp)?.try_fill(0, 1, longest_reply)?;
        let mut request = self.core.alloc(key.len()).context("no buffer is free")?;
        request.extend_from_slice(key.as_bytes())?;
        self.core.sends(qp)?.post(Request::send(), request)?;

        let message = self.next_packet()?;
        let (reply, value) = Reply::ref_from_prefix(&message)
            .ok()
            .context("the reply is too short")?;
        let len = reply.len.get() as usize;
        if len <= MAX_SMALL_VALUE {
            consume(value);
            return Ok(());
        }
        let read = Request::read(Remote::new(reply.address.get(), reply.key.get()));
        let buffer = self.pool.alloc(len).context("the value is too long")?;
        self.core.sends(qp)?.post(read.signalled(), buffer)?;
        consume(&self.next_packet()?);
        Ok(())
    }

    /// The next message, or the buffer of the next read.
    fn next_packet(&mut self) -> Result<Packet> {
        match self.next_completion()? {
            Completion::Received { packet, .. } | Completion::Done { packet, .. } => {
                packet.context("it was posted without a packet")
            }
            Completion::Failed { status, .. } => bail!("{}", status.name()),
            other => {
                self.completions.push(other);
                bail!("the connection has closed")
            }
        }
    }

    /// Returns once the card has handed every buffer back.
    fn close(&mut self, qp: QueuePair) -> Result<()> {
        self.core.close_qp(qp)?;
        while !matches!(self.next_completion()?, Completion::Closed { .. }) {}
        Ok(())
    }

    fn next_completion(&mut self) -> Result<Completion> {
        loop {
            if let Some(completion) = self.completions.pop() {
                return Ok(completion);
            }
            let polled = &mut self.completions;
            if self.core.poll_with(|found| polled.insert(0, found))? == 0 {
                self.core.wait(Duration::MAX)?;
            }
        }
    }
}
