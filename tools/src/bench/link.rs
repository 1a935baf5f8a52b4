//! One end's core, and the IPoIB link over which it reaches the other end.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use pmd::{Batch, Core, ErrorKind, Packet, UdpDatagram};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::inbound::{Inbound, Pattern};
use super::ipoib;
use super::parts::{self, Assembly};
use super::protocol::{Aborted, Answer, Envelope, Request, VERSION};

/// The ends' addresses on the IPoIB link, which no other host sees.
pub(super) const SERVER: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 51, 100, 1));
pub(super) const CLIENT: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 51, 100, 2));
pub(super) const PREFIX_LEN: u8 = 24;

/// How long the other end may be silent, or a round stand still.
pub(super) const PATIENCE: Duration = Duration::from_secs(20);
const REPEAT_AFTER: Duration = Duration::from_millis(50);
/// One-sided tests would otherwise tell the far end nothing.
const KEEP_ALIVE: Duration = Duration::from_secs(1);
/// Idle turns before the CPU is offered to the other end, which may be waiting for it.
const SPINS: u32 = 256;
/// Reading the clock would be much of a short turn, so it waits for this many turns and packets.
const CLOCK_EVERY: usize = 32;
/// After so long without work nothing is being measured, and the end naps between turns.
const DOZE_AFTER: Duration = Duration::from_millis(100);
const NAP: Duration = Duration::from_micros(200);
/// Of IPv4 and UDP.
const HEADERS_LEN: usize = 28;
const RECEIVE_BATCH: usize = 128;

/// UDP destination ports. The source port is the round's number.
pub(super) mod port {
    /// perftest's own port.
    pub const CONTROL: u16 = 18_515;
    pub const DATA: u16 = CONTROL + 1;
    /// "Every message below this number has arrived or is lost."
    pub const CREDIT: u16 = CONTROL + 2;
    /// "I have sent this many; give me credit." It follows them down the wire.
    pub const PROBE: u16 = CONTROL + 3;
    pub const ALIVE: u16 = CONTROL + 4;
    /// A part of what would go to `CONTROL`.
    pub const PART: u16 = CONTROL + 5;
}

/// What has come from the other end during one round.
#[derive(Default)]
pub(super) struct Traffic {
    pub round: u16,
    /// Of its IPoIB messages.
    pub size: usize,
    pub inbound: Inbound,
    /// The highest credit so far.
    pub credit: u64,
    /// A probe that has not been answered.
    pub probe: Option<u64>,
}

pub(super) struct Link<'a> {
    pub core: &'a mut Core,
    pub pattern: Pattern,
    pub traffic: Traffic,
    /// The time at the end of a recent turn.
    pub now: Instant,
    pub peer: IpAddr,
    arrivals: Batch,
    /// Known to a server once a client has said hello.
    token: Option<u64>,
    /// Of the latest request.
    serial: u16,
    /// The latest request or answer that this end sent.
    outgoing: Option<Vec<u8>>,
    /// Counts those messages, and the times that the latest has been sent.
    outgoing_id: u16,
    attempts: u32,
    incoming: Assembly,
    is_waiting: bool,
    request: Option<Request>,
    answer: Option<Answer>,
    last_said: Instant,
    last_heard: Instant,
    last_work: Instant,
    idle_turns: u32,
    since_clock: usize,
    spins: u32,
}

impl<'a> Link<'a> {
    /// `peer` is [`SERVER`] or [`CLIENT`].
    pub(super) fn new(core: &'a mut Core, peer: IpAddr, shares_cpu: bool) -> Self {
        let now = Instant::now();
        Self {
            core,
            pattern: Pattern::new(0, false),
            traffic: Traffic::default(),
            now,
            peer,
            arrivals: Batch::with_capacity(RECEIVE_BATCH),
            token: (peer == SERVER).then(|| fastrand::u64(..)),
            serial: 0,
            outgoing: None,
            outgoing_id: 0,
            attempts: 0,
            incoming: Assembly::default(),
            is_waiting: false,
            request: None,
            answer: None,
            last_said: now,
            last_heard: now,
            last_work: now,
            idle_turns: 0,
            since_clock: 0,
            spins: if shares_cpu { 0 } else { SPINS },
        }
    }

    /// Takes in what the last poll of the core brought, and returns how many packets that was.
    #[inline]
    pub(super) fn receive(&mut self) -> Result<usize> {
        self.core.recv(&mut self.arrivals);
        let count = self.arrivals.len();
        if count == 0 {
            return Ok(0);
        }
        self.last_heard = self.now;
        let (pattern, traffic) = (&self.pattern, &mut self.traffic);
        self.arrivals
            .retain_mut(|packet| !ipoib::take_data(packet, pattern, traffic));
        if !self.arrivals.is_empty() {
            let mut others = std::mem::replace(&mut self.arrivals, Batch::with_capacity(0));
            let handled = others
                .drain()
                .try_for_each(|packet| self.take_other(packet));
            self.arrivals = others;
            handled?;
        }
        Ok(count)
    }

    fn take_other(&mut self, packet: Packet) -> Result<()> {
        let Ok(datagram) = UdpDatagram::parse(packet) else {
            return Ok(());
        };
        let is_current = datagram.source().port() == self.traffic.round;
        let number = datagram
            .payload()
            .try_into()
            .ok()
            .filter(|_| is_current)
            .map(u64::from_be_bytes);
        match (datagram.destination().port(), number) {
            (port::CREDIT, Some(credit)) => self.traffic.credit = self.traffic.credit.max(credit),
            (port::PROBE, Some(_)) => self.traffic.probe = self.traffic.probe.max(number),
            (port::CONTROL, _) => self.take_message(datagram.payload())?,
            (port::PART, _) => {
                if let Some(message) = self.incoming.add(datagram.payload()) {
                    self.take_message(&message)?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn take_message(&mut self, payload: &[u8]) -> Result<()> {
        match self.peer {
            SERVER => self.take_answer(payload),
            _ => self.take_request(payload),
        }
    }

    fn take_answer(&mut self, payload: &[u8]) -> Result<()> {
        let Envelope {
            token,
            serial,
            body,
            ..
        } = open(payload)?;
        match body {
            _ if self.token != Some(token) => {}
            Answer::Abort(reason) => bail!(Aborted {
                end: "server",
                reason
            }),
            answer if self.is_waiting && serial == self.serial => {
                (self.is_waiting, self.answer) = (false, Some(answer))
            }
            _ => {}
        }
        Ok(())
    }

    fn take_request(&mut self, payload: &[u8]) -> Result<()> {
        let Envelope {
            token,
            serial,
            body,
            ..
        } = open(payload)?;
        if matches!(body, Request::Hello { .. }) {
            self.token.get_or_insert(token);
        }
        match body {
            _ if self.token != Some(token) || serial < self.serial => {}
            _ if serial == self.serial => self.repeat()?,
            Request::Abort(reason) => bail!(Aborted {
                end: "client",
                reason
            }),
            request => (self.serial, self.request, self.outgoing) = (serial, Some(request), None),
        }
        Ok(())
    }

    /// Ends a turn in which there was this much work: keeps time, and keeps in touch.
    #[inline]
    pub(super) fn rest(&mut self, work: usize) -> Result<()> {
        ensure!(self.core.running(), "stopped before the test was over");
        if work > 0 {
            (self.idle_turns, self.last_work) = (0, self.now);
        } else if self.idle_turns < self.spins {
            self.idle_turns += 1;
        } else if self.now - self.last_work < DOZE_AFTER {
            thread::yield_now();
            self.since_clock = CLOCK_EVERY;
        } else {
            thread::sleep(NAP);
            self.since_clock = CLOCK_EVERY;
        }
        self.since_clock += 1 + work;
        if self.since_clock < CLOCK_EVERY {
            return Ok(());
        }
        (self.now, self.since_clock) = (Instant::now(), 0);
        let interval = if self.is_waiting {
            REPEAT_AFTER
        } else {
            KEEP_ALIVE
        };
        if self.now > self.last_said + interval {
            self.keep_in_touch()
        } else {
            Ok(())
        }
    }

    /// A turn in which this end only waits.
    pub(super) fn idle(&mut self) -> Result<()> {
        let work = self.core.poll()? + self.receive()?;
        self.rest(work)
    }

    #[cold]
    fn keep_in_touch(&mut self) -> Result<()> {
        self.last_said = self.now;
        if self.token.is_none() {
            return Ok(());
        }
        if self.now - self.last_heard > PATIENCE {
            bail!(match (self.peer, self.serial) {
                (SERVER, 1) =>
                    "no server answered; start it first, with the same test and no HOST".to_owned(),
                (SERVER, _) => format!("nothing has come from the server for {PATIENCE:?}"),
                _ => format!("nothing has come from the client for {PATIENCE:?}"),
            });
        }
        if self.is_waiting {
            self.repeat()
        } else {
            self.signal(port::ALIVE, 0).map(drop)
        }
    }

    /// Sends a credit or a probe. False means that there is no room for it now.
    pub(super) fn signal(&mut self, port: u16, number: u64) -> Result<bool> {
        let to = SocketAddr::new(self.peer, port);
        had_room(
            self.core
                .send_udp(self.traffic.round, to, &number.to_be_bytes()),
        )
    }

    fn repeat(&mut self) -> Result<()> {
        let Some(message) = &self.outgoing else {
            return Ok(());
        };
        // Every other attempt is in parts, since the other end's MTU may be the smaller.
        let is_whole =
            HEADERS_LEN + message.len() <= self.core.mtu() && self.attempts.is_multiple_of(2);
        self.attempts += 1;
        let mut send = |port, payload: &[u8]| {
            had_room(
                self.core
                    .send_udp(port, SocketAddr::new(self.peer, port), payload),
            )
            .map(drop)
        };
        match is_whole {
            true => send(port::CONTROL, message),
            false => {
                parts::split(self.outgoing_id, message).try_for_each(|part| send(port::PART, &part))
            }
        }
    }

    fn say(&mut self, body: impl Serialize) -> Result<()> {
        let (token, serial) = (self.token.unwrap_or_default(), self.serial);
        self.outgoing = Some(serde_json::to_vec(&Envelope {
            version: VERSION,
            token,
            serial,
            body,
        })?);
        (self.outgoing_id, self.attempts) = (self.outgoing_id.wrapping_add(1), 0);
        self.last_said = self.now;
        self.repeat()
    }

    /// Sends the client's next request. Take turns until there is an [`answer`](Self::answer).
    pub(super) fn ask(&mut self, request: &Request) -> Result<()> {
        (self.serial, self.is_waiting, self.answer) = (self.serial + 1, true, None);
        self.say(request)
    }

    pub(super) fn answer(&mut self) -> Option<Answer> {
        self.answer.take()
    }

    /// The request that the server must [`reply`](Self::reply) to.
    pub(super) fn request(&mut self) -> Option<Request> {
        self.request.take()
    }

    /// Whether a request or an answer is waiting to be taken.
    #[inline]
    pub(super) fn has_message(&self) -> bool {
        self.request.is_some() || self.answer.is_some()
    }

    pub(super) fn reply(&mut self, answer: &Answer) -> Result<()> {
        self.say(answer)
    }

    /// Starts counting for the next round. Both ends number them alike.
    pub(super) fn begin_round(&mut self, size: usize) {
        self.traffic = Traffic {
            round: self.traffic.round + 1,
            size,
            ..Traffic::default()
        };
    }
}

fn open<T: DeserializeOwned>(payload: &[u8]) -> Result<Envelope<T>> {
    let envelope = serde_json::from_slice::<Envelope<T>>(payload).ok();
    let understood = envelope.filter(|envelope| envelope.version == VERSION);
    understood.context("the other end cannot be understood; run the same release on both")
}

fn had_room(sent: pmd::Result<()>) -> Result<bool> {
    match sent {
        Err(error) if error.kind() == ErrorKind::Exhausted => Ok(false),
        sent => Ok(sent.map(|()| true)?),
    }
}
