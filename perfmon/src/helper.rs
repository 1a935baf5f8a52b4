//! One thread for each domain, and the hand-off of reads to them.
//!
//! Requests and answers travel only through the standard library's channels. Every request has an
//! answer channel of its own, so a late answer has no way to reach a later request.

use std::sync::mpsc::{
    Receiver, RecvTimeoutError, SyncSender, TryRecvError, TrySendError, sync_channel,
};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use crate::machine::Machine;
use crate::source::{Answer, Event, Probe};
use crate::topology::Topology;
use crate::{DomainError, Error};

/// Requests that wait for one helper. Each reader has at most one, so this bounds readers at once.
const MAX_WAITING: usize = 256;

struct Request {
    probe: Arc<dyn Probe>,
    event: Event,
    deadline: Instant,
    answer: SyncSender<Answer>,
}

struct Helper {
    domain: u32,
    requests: SyncSender<Request>,
    /// The answer channel of a request that timed out. While it is silent, the helper is stuck.
    overdue: Mutex<Option<Receiver<Answer>>>,
}

/// The threads end once this is dropped and their reads have returned. Nobody waits for that.
pub(crate) struct Helpers {
    machine: Arc<dyn Machine>,
    topology: Topology,
    helpers: Vec<Helper>,
    deadline: Duration,
}

impl Helpers {
    pub fn start(
        machine: Arc<dyn Machine>,
        topology: Topology,
        domains: &[u32],
        polling: &[usize],
        deadline: Duration,
    ) -> Result<Self, Error> {
        let start =
            |&domain| Helper::start(&machine, domain, topology.helper_cpus(domain, polling));
        let helpers = domains.iter().map(start).collect::<Result<_, _>>()?;
        Ok(Self {
            machine,
            topology,
            helpers,
            deadline,
        })
    }

    /// Asks every domain at once, and returns when all have answered or the deadline has passed.
    pub fn read(&self, probe: &Arc<dyn Probe>, event: Event) -> Vec<(u32, Answer)> {
        let here = self
            .machine
            .pinned_cpu()
            .and_then(|cpu| Some((self.topology.cache_of(cpu)?, cpu)));
        let deadline = Instant::now() + self.deadline;
        let (own, remote): (Vec<_>, Vec<_>) = self
            .helpers
            .iter()
            .partition(|helper| here.is_some_and(|(id, _)| id == helper.domain));
        let ask = |helper| (helper, Helper::ask(helper, probe, event, deadline));

        let mut asked: Vec<_> = remote.into_iter().map(ask).collect();
        let mut answers = Vec::with_capacity(self.helpers.len());
        if let (Some(&helper), Some((domain, cpu))) = (own.first(), here) {
            match probe.read_directly(domain, cpu, event) {
                Some(answer) => answers.push((domain, answer)),
                None => asked.push(ask(helper)),
            }
        }
        answers.extend(asked.into_iter().map(|(helper, channel)| {
            (
                helper.domain,
                channel.and_then(|channel| helper.wait(channel, deadline)),
            )
        }));
        answers.sort_by_key(|(domain, _)| *domain);
        answers
    }
}

impl Helper {
    fn start(machine: &Arc<dyn Machine>, domain: u32, cpus: Vec<usize>) -> Result<Self, Error> {
        let (requests, inbox) = sync_channel(MAX_WAITING);
        let machine = Arc::clone(machine);
        thread::Builder::new()
            .name(format!("pmd-l3-{domain}"))
            .spawn(move || serve(&*machine, domain, &cpus, &inbox))
            .map_err(Error::Thread)?;
        Ok(Self {
            domain,
            requests,
            overdue: Mutex::new(None),
        })
    }

    fn ask(
        &self,
        probe: &Arc<dyn Probe>,
        event: Event,
        deadline: Instant,
    ) -> Result<Receiver<Answer>, DomainError> {
        if self.is_stuck() {
            return Err(DomainError::Busy);
        }
        let (answer, channel) = sync_channel(1);
        match self.requests.try_send(Request {
            probe: Arc::clone(probe),
            event,
            deadline,
            answer,
        }) {
            Ok(()) => Ok(channel),
            Err(TrySendError::Full(_)) => Err(DomainError::Busy),
            Err(TrySendError::Disconnected(_)) => Err(DomainError::HelperDied),
        }
    }

    fn wait(&self, channel: Receiver<Answer>, deadline: Instant) -> Answer {
        match channel.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            Ok(answer) => answer,
            Err(RecvTimeoutError::Disconnected) => Err(DomainError::HelperDied),
            Err(RecvTimeoutError::Timeout) => {
                *self.overdue() = Some(channel);
                Err(DomainError::TimedOut)
            }
        }
    }

    /// Drops the late answer, if it has come.
    fn is_stuck(&self) -> bool {
        let mut overdue = self.overdue();
        overdue.take_if(|channel| !matches!(channel.try_recv(), Err(TryRecvError::Empty)));
        overdue.is_some()
    }

    fn overdue(&self) -> MutexGuard<'_, Option<Receiver<Answer>>> {
        self.overdue.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn serve(machine: &dyn Machine, domain: u32, cpus: &[usize], inbox: &Receiver<Request>) {
    let pin = || cpus.iter().copied().find(|&cpu| machine.pin(cpu));
    pin();
    for request in inbox {
        let answer = if Instant::now() < request.deadline {
            // Pinned anew each time, since the kernel moves a thread whose CPU goes offline.
            request.probe.read(domain, pin(), request.event)
        } else {
            Err(DomainError::TimedOut)
        };
        // The reader may have given up.
        let _ = request.answer.try_send(answer);
    }
}
