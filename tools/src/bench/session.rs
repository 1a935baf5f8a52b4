//! The client's and the server's sides of a stage.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::Sender;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use hdrhistogram::Histogram;

use super::inbound::Pattern;
use super::ipoib::Packets;
use super::link::Link;
use super::measure::{Flow, Meter, Part};
use super::outcome::{Figures, Outcome, Tally};
use super::plan::{Metric, Operation, Round, Stage};
use super::protocol::{Answer, Request};
use super::verbs::{Introduction, Queue};
use crate::output::WrongUsage;

/// How long a client waits to hear that its goodbye arrived.
const GOODBYE_WAIT: Duration = Duration::from_secs(1);
/// How long a server stays for its last answer to get out.
const LINGER: Duration = Duration::from_millis(20);
const OUT_OF_TURN: &str = "the other end is out of step; run the same release on both";

/// What an end tells the thread that prints.
pub(super) enum Event {
    Met {
        stage: Stage,
        mtu: usize,
        simulated: bool,
    },
    Started(Round),
    Finished(Outcome, Option<Histogram<u64>>),
}

pub(super) struct End<'a> {
    pub link: Link<'a>,
    pub stage: Stage,
    pub simulated: bool,
    /// None for the server of a test in one process, where the client does the telling.
    pub events: Option<Sender<Event>>,
    pub progress: &'a AtomicU64,
}

impl<'a> End<'a> {
    fn tell(&self, event: Event) {
        if let Some(events) = &self.events {
            // A printer that has failed stops the cores itself.
            let _ = events.send(event);
        }
    }

    /// Makes this end's part in a round.
    fn prepare(&mut self, round: Round) -> Result<Box<dyn Part + 'a>> {
        self.progress.store(0, Ordering::Relaxed);
        self.tell(Event::Started(round));
        let workload = &self.stage.workload;
        self.link.pattern = Pattern::new(round.size, workload.verify);
        let flow = Flow::new(round, workload);
        Ok(if round.test.operation == Operation::Ipoib {
            let packets = Packets::new(&mut self.link, round.size, flow.batch as usize)?;
            Box::new(Meter::new(packets, round, flow, self.progress))
        } else {
            let queue = Queue::new(&mut self.link, round, workload, flow)?;
            Box::new(Meter::new(queue, round, flow, self.progress))
        })
    }

    /// Runs the stage against the server, and tells it how that ended.
    pub(super) fn run_client(&mut self) -> Result<()> {
        let hello = Request::Hello {
            stage: self.stage.clone(),
            simulated: self.simulated,
        };
        let Answer::Welcome { mtu, simulated } = self.call(&hello)? else {
            bail!(OUT_OF_TURN);
        };
        let result = self.run_rounds(mtu.min(self.link.core.mtu()), simulated);
        let last = result
            .as_ref()
            .map_or_else(|error| Request::Abort(brief(error)), |()| Request::Bye);
        // The results stand whether or not the server hears this.
        let _ = self.say_goodbye(&last);
        result
    }

    fn say_goodbye(&mut self, last: &Request) -> Result<()> {
        let deadline = self.link.now + GOODBYE_WAIT;
        self.link.ask(last)?;
        while self.link.answer().is_none() && self.link.now < deadline {
            self.link.idle()?;
        }
        Ok(())
    }

    fn call(&mut self, request: &Request) -> Result<Answer> {
        self.link.ask(request)?;
        loop {
            match self.link.answer() {
                Some(answer) => return Ok(answer),
                None => self.link.idle()?,
            }
        }
    }

    fn run_rounds(&mut self, mtu: usize, simulated: bool) -> Result<()> {
        let rounds = self.stage.rounds(mtu).map_err(WrongUsage)?;
        self.tell(Event::Met {
            stage: self.stage.clone(),
            mtu,
            simulated,
        });
        rounds
            .into_iter()
            .try_for_each(|round| self.lead_round(round))
    }

    fn lead_round(&mut self, round: Round) -> Result<()> {
        self.link.begin_round(round.size);
        let mut part = self.prepare(round)?;
        let ours = part.transport().introduce(&mut self.link)?;
        let Answer::Prepared(theirs) = self.call(&Request::Prepare(round, ours))? else {
            bail!(OUT_OF_TURN);
        };
        part.transport().connect(&mut self.link, theirs)?;
        self.link.ask(&Request::Start)?;
        part.follow(&mut self.link, false)?;
        ensure!(
            matches!(self.link.answer(), Some(Answer::Done)),
            OUT_OF_TURN
        );
        let samples = part.lead(&mut self.link)?;
        self.link.ask(&Request::Finish)?;
        part.follow(&mut self.link, false)?;
        let Some(Answer::Finished(theirs)) = self.link.answer() else {
            bail!(OUT_OF_TURN);
        };
        part.transport().close(&mut self.link)?;
        let outcome = self.outcome(round, part.tally(&self.link).and(theirs), samples.as_ref());
        self.call(&Request::Report(outcome.clone()))?;
        self.tell(Event::Finished(outcome, samples));
        Ok(())
    }

    fn outcome(&self, round: Round, tally: Tally, samples: Option<&Histogram<u64>>) -> Outcome {
        Outcome {
            test: round.test.name().to_owned(),
            mode: self.stage.transport().to_owned(),
            size: round.size,
            sent: tally.sent,
            received: samples.map_or(tally.received, Histogram::len),
            corrupt: tally.corrupt,
            seconds: tally.elapsed.as_secs_f64(),
            figures: samples
                .map_or_else(|| Figures::bandwidth(round.size, &tally), Figures::latency),
        }
    }

    /// Serves one client, from its hello to its goodbye.
    pub(super) fn run_server(&mut self) -> Result<()> {
        let result = self.serve();
        let last = match &result {
            Ok(()) => Answer::Done,
            Err(error) => Answer::Abort(brief(error)),
        };
        // As with the client's goodbye, a failure here changes nothing.
        let _ = self.leave(&last);
        result
    }

    fn leave(&mut self, last: &Answer) -> Result<()> {
        let deadline = self.link.now + LINGER;
        self.link.reply(last)?;
        while self.link.now < deadline {
            self.link.idle()?;
        }
        Ok(())
    }

    fn serve(&mut self) -> Result<()> {
        loop {
            match self.link.request() {
                None => self.link.idle()?,
                Some(Request::Hello { stage, simulated }) => self.welcome(stage, simulated)?,
                Some(Request::Prepare(round, theirs)) => self.follow_round(round, theirs)?,
                Some(Request::Report(outcome)) => {
                    self.link.reply(&Answer::Done)?;
                    self.tell(Event::Finished(outcome, None));
                }
                Some(Request::Bye) => return Ok(()),
                Some(_) => bail!(OUT_OF_TURN),
            }
        }
    }

    fn welcome(&mut self, theirs: Stage, is_client_simulated: bool) -> Result<()> {
        let ours = &self.stage;
        if ours.test != theirs.test {
            bail!(
                "the server runs {} and the client {}; name the same test",
                ours.name(),
                theirs.name()
            );
        } else if ours.mode() != theirs.mode() {
            bail!("the ends differ in --mode; give both the same");
        }
        let checked = ours.workload.check_client(&theirs.workload);
        checked
            .and_then(|()| theirs.workload.check(theirs.test))
            .map_err(|reason| anyhow!(reason))?;
        let room = |stage: &Stage| stage.workload.work_requests(stage.test);
        ensure!(
            room(&theirs) <= room(ours),
            "the server has no room for so many QPs; give it the client's -q, -t and -r too"
        );
        self.stage = theirs;
        let (mtu, simulated) = (self.link.core.mtu(), self.simulated || is_client_simulated);
        self.tell(Event::Met {
            stage: self.stage.clone(),
            mtu,
            simulated,
        });
        self.link.reply(&Answer::Welcome { mtu, simulated })
    }

    fn follow_round(&mut self, round: Round, theirs: Option<Introduction>) -> Result<()> {
        let fits = self.stage.sizes(self.link.core.mtu()).contains(&round.size);
        ensure!(
            fits && round.test.operation == self.stage.operation(),
            OUT_OF_TURN
        );
        self.link.begin_round(round.size);
        let mut part = self.prepare(round)?;
        let link = &mut self.link;
        let ours = part.transport().introduce(link)?;
        part.transport().connect(link, theirs)?;
        link.reply(&Answer::Prepared(ours))?;

        part.follow(link, false)?;
        ensure!(matches!(link.request(), Some(Request::Start)), OUT_OF_TURN);
        link.reply(&Answer::Done)?;
        if self.stage.workload.bidirectional {
            part.lead(link)?;
        }
        let echoes = round.test.metric == Metric::Latency && !round.test.is_fetch();
        part.follow(link, echoes)?;
        ensure!(matches!(link.request(), Some(Request::Finish)), OUT_OF_TURN);
        link.reply(&Answer::Finished(part.tally(link)))?;
        part.transport().close(link)
    }
}

/// An error's text, cut so that it fits in a datagram.
fn brief(error: &anyhow::Error) -> String {
    const MAX_CHARACTERS: usize = 300;
    format!("{error:#}").chars().take(MAX_CHARACTERS).collect()
}
