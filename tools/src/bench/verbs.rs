//! Messages as work requests, on QPs and regions that last for one round.
//!
//! Each end has a source region that holds the whole pattern, so any message is a slice of it, and
//! a landing region with a slot for each message that may be in flight unchecked.

use std::net::IpAddr;
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use pmd::verbs::{
    Access, Completion, Endpoint, Host, QpOptions, QueuePair, Region, Remote, Request,
};
use serde::{Deserialize, Serialize};

use super::args::Workload;
use super::link::{Link, PATIENCE};
use super::measure::{Flow, Transport};
use super::plan::{Metric, Operation, Round};

const QKEY: u32 = 0x1111_1111;
/// What the card puts before a datagram.
const GRH_LEN: usize = 40;
const CACHE_LINE: usize = 64;
/// Room for the completions of one poll.
const COMPLETIONS: usize = 256;

/// What the other end must know about this one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Introduction {
    address: IpAddr,
    qpn: u32,
    psn: u32,
    mtu: u16,
    /// The address and key of the region that the test's operation works on.
    target: (u64, u32),
    /// The number and first PSN of each QP after the first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    more: Vec<(u32, u32)>,
}

/// One QP, and how far its messages have got.
struct Channel {
    qp: QueuePair,
    /// The other end's QP, for datagrams.
    remote_qpn: u32,
    /// Requests since the last that was signalled.
    unsignalled: u64,
    /// One more than the last request that was signalled, and than the last that is done.
    signalled: u64,
    done: u64,
    /// The next message that should arrive.
    expected: u64,
}

/// How the arrival of a message is noticed.
#[derive(Clone, Copy, PartialEq)]
enum Arrival {
    /// By a receive's completion. A write that is to be checked has an immediate for that.
    Receive,
    /// By watching its last byte change, as perftest does.
    LastByte,
    /// By the completion of the request itself.
    Completion,
}

pub(super) struct Queue {
    channels: Vec<Channel>,
    flow: Flow,
    operation: Operation,
    arrival: Arrival,
    size: usize,
    is_datagram: bool,
    is_inline: bool,
    signal_every: u64,
    source: Region,
    landing: Region,
    slots: u64,
    /// Where datagrams go.
    destination: Option<Host>,
    target: Remote,
    /// Each receive's id, length and immediate, between being reaped and being posted again.
    received: Vec<(u64, usize, Option<u32>)>,
    scratch: Vec<u8>,
}

/// The last byte of a `write_lat` message. It is never zero, as fresh memory is.
fn marker(sequence: u64) -> u8 {
    (sequence % u64::from(u8::MAX)) as u8 + 1
}

/// A receive's id is its QP's index, then its slot's.
#[inline]
fn split_id(id: u64) -> (usize, u64) {
    ((id >> u32::BITS) as usize, id & u64::from(u32::MAX))
}

fn stride(size: usize) -> usize {
    (GRH_LEN + size).next_multiple_of(CACHE_LINE)
}

impl Queue {
    /// Makes this end's QPs and regions.
    pub(super) fn new(
        link: &mut Link,
        round: Round,
        workload: &Workload,
        flow: Flow,
    ) -> Result<Self> {
        let Round { test, size, .. } = round;
        let arrival = match (test.operation, test.metric) {
            (Operation::Send, _) => Arrival::Receive,
            (Operation::Write, Metric::Latency) => Arrival::LastByte,
            (Operation::Write, _) if workload.verify => Arrival::Receive,
            _ => Arrival::Completion,
        };
        let (is_datagram, inline) = (!workload.is_reliable(), workload.inline_size.unwrap_or(0));
        let access = Access::READ | Access::WRITE | Access::ATOMIC;
        let options = if is_datagram {
            QpOptions::datagram(QKEY)
        } else {
            QpOptions::reliable().remote_access(access)
        };
        let window = flow.window / flow.qps;
        // QPs share the whole window out by the batch.
        let receives = window.next_multiple_of(if flow.qps > 1 { flow.batch } else { 1 });
        let options = options
            .send_depth(workload.tx_depth())
            .receive_depth(receives as u32)
            .inline(inline);
        let new_channel = |index| {
            Ok(Channel {
                qp: link.core.create_qp(options.clone())?,
                remote_qpn: 0,
                unsignalled: 0,
                signalled: 0,
                done: 0,
                expected: index * flow.batch,
            })
        };
        let channels = (0..flow.qps).map(new_channel).collect::<Result<_>>()?;
        let is_in_place = test.metric == Metric::Latency && arrival != Arrival::Receive;
        let slots = if workload.verify && !is_in_place {
            receives * flow.qps
        } else {
            1
        };
        // A batch must always find room behind the requests that have had no signal.
        let longest_silence = window.min(workload.tx_depth().into()) - flow.batch + 1;
        let mut queue = Self {
            channels,
            flow,
            operation: test.operation,
            arrival,
            size,
            is_datagram,
            is_inline: size <= inline as usize,
            signal_every: workload
                .cq_mod
                .map_or(flow.batch, u64::from)
                .min(longest_silence),
            source: link
                .core
                .register(link.pattern.whole().len(), Access::READ)?,
            landing: link.core.register(
                slots as usize * stride(size),
                Access::WRITE | Access::ATOMIC,
            )?,
            slots,
            destination: None,
            target: Remote::new(0, 0),
            received: Vec::with_capacity(COMPLETIONS),
            scratch: link.pattern.of(0, size).to_vec(),
        };
        queue.source.write(0, link.pattern.whole())?;
        if arrival == Arrival::Receive {
            let ids = (0..receives * flow.qps).map(|slot| (slot / receives) << u32::BITS | slot);
            queue.received.extend(ids.map(|id| (id, 0, None)));
            queue.post_receives(link)?;
        }
        Ok(queue)
    }

    #[inline]
    fn slot(&self, index: u64) -> usize {
        if self.slots == 1 {
            0
        } else {
            (index % self.slots) as usize * stride(self.size)
        }
    }

    fn post_receives(&mut self, link: &mut Link) -> Result<()> {
        for run in self
            .received
            .chunk_by(|a, b| split_id(a.0).0 == split_id(b.0).0)
        {
            let mut receives = link.core.receives(self.channels[split_id(run[0].0).0].qp)?;
            for &(id, ..) in run {
                let offset = self.slot(split_id(id).1);
                receives.post_slice(id, self.landing.slice(offset, GRH_LEN + self.size)?)?;
            }
        }
        self.received.clear();
        Ok(())
    }

    /// Whether the `len` bytes at `offset` are those of message `sequence`, if that is checked.
    #[inline]
    fn is_intact(&mut self, link: &Link, sequence: u64, offset: usize, len: usize) -> Result<bool> {
        if !link.pattern.verifies {
            return Ok(true);
        }
        let bytes = &mut self.scratch[..len];
        self.landing.read(offset, bytes)?;
        Ok(link.pattern.matches(sequence, len, bytes))
    }

    fn take_receives(&mut self, link: &mut Link) -> Result<()> {
        let before = link.traffic.inbound;
        for index in 0..self.received.len() {
            let (id, len, immediate) = self.received[index];
            let (qp, slot) = split_id(id);
            let expected = &mut self.channels[qp].expected;
            let sequence = immediate.map_or(*expected, |bits| before.widen(bits));
            *expected = self.flow.next_on_qp(sequence).max(*expected);
            let offset = match self.operation {
                Operation::Write => self.slot(sequence),
                _ => self.slot(slot) + if self.is_datagram { GRH_LEN } else { 0 },
            };
            let is_intact = len == self.size && self.is_intact(link, sequence, offset, len)?;
            link.traffic.inbound.accept(sequence, is_intact);
        }
        // One QP may overtake another, and credit must wait for the slowest.
        let reached = |qp: usize| self.channels[qp].expected;
        link.traffic.inbound.next = self.flow.first_outstanding(before.next, reached);
        self.post_receives(link)
    }

    fn take_write(&mut self, link: &mut Link) -> Result<()> {
        let (sequence, mut last) = (link.traffic.inbound.next, [0]);
        self.landing.read(self.size - 1, &mut last)?;
        if last == [marker(sequence)] {
            let is_intact = self.is_intact(link, sequence, 0, self.size - 1)?;
            link.traffic.inbound.accept(sequence, is_intact);
        }
        Ok(())
    }

    fn take_completions(&mut self, link: &mut Link) -> Result<()> {
        let next = link.traffic.inbound.next;
        for sequence in next..self
            .flow
            .first_outstanding(next, |qp| self.channels[qp].done)
        {
            let offset = self.slot(sequence);
            let is_intact = match self.operation {
                Operation::Atomic => self.landing.load(offset)? == sequence,
                _ => self.is_intact(link, sequence, offset, self.size)?,
            };
            link.traffic.inbound.accept(sequence, is_intact);
        }
        Ok(())
    }

    /// `destination` comes apart from `self`, so that the request borrows no other field.
    #[inline]
    fn request<'a>(
        &self,
        destination: Option<(&'a Host, u32)>,
        sequence: u64,
        source_offset: usize,
    ) -> Request<'a> {
        let slot = || self.target.offset(self.slot(sequence) as u64);
        match (self.operation, destination) {
            (_, Some((host, qpn))) => {
                Request::send_to(host.address(qpn, QKEY)).immediate(sequence as u32)
            }
            (Operation::Read, _) => Request::read(self.target.offset(source_offset as u64)),
            (Operation::Atomic, _) => Request::fetch_add(self.target, 1),
            (Operation::Write, _) => match self.arrival {
                Arrival::Receive => Request::write(slot()).immediate(sequence as u32),
                _ => Request::write(self.target),
            },
            _ => Request::send(),
        }
    }

    /// Polls until `look` has found what it waits for in a completion of each QP.
    fn wait_for(
        &self,
        link: &mut Link,
        what: &str,
        mut look: impl FnMut(Completion) -> Option<Result<()>>,
    ) -> Result<()> {
        let (start, mut found) = (link.now, Vec::new());
        loop {
            let work = link
                .core
                .poll_with(|completion| found.extend(look(completion)))?;
            if found.len() >= self.channels.len() || found.iter().any(Result::is_err) {
                return found.into_iter().collect();
            }
            let work = work + link.receive()?;
            link.rest(work)?;
            ensure!(
                link.now - start < PATIENCE,
                "the QP did not {what} in {PATIENCE:?}"
            );
        }
    }
}

impl Transport for Queue {
    fn introduce(&self, link: &mut Link) -> Result<Option<Introduction>> {
        let Endpoint {
            address,
            qpn,
            psn,
            mtu,
            ..
        } = link.core.endpoint(self.channels[0].qp)?;
        let others = self.channels[1..]
            .iter()
            .map(|channel| link.core.endpoint(channel.qp));
        let more = others.map(|other| other.map(|other| (other.qpn, other.psn)));
        let more = more.collect::<pmd::Result<_>>()?;
        let region = if self.operation == Operation::Read {
            &self.source
        } else {
            &self.landing
        };
        let target = (region.remote().address, region.remote().key);
        Ok(Some(Introduction {
            address,
            qpn,
            psn,
            mtu,
            target,
            more,
        }))
    }

    fn connect(&mut self, link: &mut Link, other: Option<Introduction>) -> Result<()> {
        let Introduction {
            address,
            qpn,
            psn,
            mtu,
            target,
            more,
        } = other.context("the other end has no QP")?;
        ensure!(
            1 + more.len() == self.channels.len(),
            "the other end does not know -q; run the same release on both"
        );
        for (channel, (qpn, psn)) in self
            .channels
            .iter_mut()
            .zip([(qpn, psn)].into_iter().chain(more))
        {
            channel.remote_qpn = qpn;
            if !self.is_datagram {
                link.core
                    .connect_qp(channel.qp, Endpoint::new(address, qpn, psn, mtu))?;
            }
        }
        self.target = Remote::new(target.0, target.1);
        while self.is_datagram {
            if let Some(host) = link.core.resolve(address)? {
                self.destination = Some(host);
                return Ok(());
            }
            link.idle()?;
        }
        self.wait_for(link, "connect", |completion| match completion {
            Completion::Connected { .. } => Some(Ok(())),
            Completion::ConnectFailed { error, .. } => Some(Err(error.into())),
            _ => None,
        })
    }

    #[inline]
    fn post(&mut self, link: &mut Link, sequences: Range<u64>, is_last: bool) -> Result<u64> {
        let (count, end) = (sequences.end - sequences.start, sequences.end);
        let qp = self.flow.qp_of(sequences.start);
        let destination =
            (self.destination.as_ref()).map(|host| (host, self.channels[qp].remote_qpn));
        let mut sends = link.core.sends(self.channels[qp].qp)?;
        if (sends.room() as u64) < count {
            return Ok(0);
        }
        for sequence in sequences {
            let offset = link.pattern.offset(sequence);
            let mut request = self.request(destination, sequence, offset).id(sequence);
            let channel = &mut self.channels[qp];
            channel.unsignalled += 1;
            if channel.unsignalled >= self.signal_every || (is_last && sequence + 1 == end) {
                request = request.signalled();
                (channel.signalled, channel.unsignalled) = (sequence + 1, 0);
            }
            let mut bytes = link.pattern.of(sequence, self.size);
            let slice = match (self.operation, self.arrival) {
                (Operation::Read | Operation::Atomic, _) => {
                    self.landing.slice(self.slot(sequence), self.size)?
                }
                (_, Arrival::LastByte) => {
                    let changed = if link.pattern.verifies {
                        0
                    } else {
                        self.size - 1
                    };
                    self.scratch[changed..].copy_from_slice(&bytes[changed..]);
                    self.scratch[self.size - 1] = marker(sequence);
                    self.source.write(changed, &self.scratch[changed..])?;
                    bytes = &self.scratch;
                    self.source.slice(0, self.size)?
                }
                _ => self.source.slice(offset, self.size)?,
            };
            if self.is_inline {
                sends.post_inline(request, bytes)?
            } else {
                sends.post_slice(request, slice)?
            }
        }
        Ok(count)
    }

    #[inline]
    fn poll(&mut self, link: &mut Link) -> Result<usize> {
        let mut failure = None;
        let work = link.core.poll_with(|completion| match completion {
            Completion::Done { id, .. } => self.channels[self.flow.qp_of(id)].done = id + 1,
            Completion::Received {
                id, len, immediate, ..
            } => self.received.push((id, len, immediate)),
            Completion::Failed { status, .. }
            | Completion::Closed {
                error: Some(status),
                ..
            } => {
                failure.get_or_insert(status);
            }
            _ => {}
        })?;
        if let Some(status) = failure {
            bail!("a QP failed with {status}");
        }
        match self.arrival {
            Arrival::Receive if self.received.is_empty() => {}
            Arrival::Receive => self.take_receives(link)?,
            Arrival::LastByte => self.take_write(link)?,
            Arrival::Completion => self.take_completions(link)?,
        }
        Ok(work)
    }

    fn drain(&mut self, link: &mut Link) -> Result<()> {
        loop {
            let before = link.traffic.inbound.received;
            if self.poll(link)? == 0 && before == link.traffic.inbound.received {
                return Ok(());
            }
        }
    }

    fn is_sending(&self) -> bool {
        self.channels
            .iter()
            .any(|channel| channel.done < channel.signalled)
    }

    fn is_one_sided(&self) -> bool {
        self.arrival == Arrival::Completion
    }

    fn close(&mut self, link: &mut Link) -> Result<()> {
        for channel in &self.channels {
            link.core.close_qp(channel.qp)?;
        }
        self.wait_for(link, "close", |completion| {
            matches!(completion, Completion::Closed { .. }).then_some(Ok(()))
        })
    }
}
