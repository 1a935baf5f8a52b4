//! One thread serving many sockets, none of which can make it wait.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags};

use crate::worker::Stop;

/// The longest request, in bytes.
pub const MAX_REQUEST: usize = 4096;
/// The most clients at once. One more displaces the least useful.
pub const MAX_CLIENTS: usize = 64;
/// How long a client has to take an answer and send its next whole request.
pub const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);
/// Few enough that a newcomer is heard several times before a flood can displace it.
const ACCEPTS_PER_TURN: usize = 8;
/// The pause after `accept` fails, as it does while descriptors are short.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(50);

/// What to send, and whether to hang up afterwards.
pub struct Answer {
    /// The whole answer.
    pub bytes: Vec<u8>,
    /// Whether to hang up.
    pub last: bool,
}

/// A protocol of requests and answers.
pub(crate) trait Service {
    type Stream: Read + Write + AsFd;
    /// What is remembered about a client until it goes.
    type Session;
    /// What ends a request.
    const TERMINATOR: &[u8];

    /// The non-blocking socket that clients arrive on.
    fn listener(&self) -> impl AsFd;
    /// The next client, non-blocking; none if it was turned away.
    fn accept(&self) -> io::Result<Option<(Self::Stream, Self::Session)>>;
    fn answer(&self, session: &mut Self::Session, request: &[u8]) -> Answer;
    /// The farewell to a client whose request exceeds [`MAX_REQUEST`].
    fn too_long(&self) -> Answer;
}

struct Client<S: Service> {
    stream: S::Stream,
    session: S::Session,
    input: Vec<u8>,
    /// The answer being sent, and how much of it has gone.
    output: Option<(Answer, usize)>,
    /// Whether it has ever sent a whole request.
    proven: bool,
    last_request: Instant,
}

impl<S: Service> Client<S> {
    fn request_len(&self) -> Option<usize> {
        let mut windows = self.input.windows(S::TERMINATOR.len());
        Some(windows.position(|window| window == S::TERMINATOR)? + S::TERMINATOR.len())
    }

    /// A request that was sent early is answered when there is room to write.
    fn interest(&self) -> PollFlags {
        if self.output.is_some() || self.request_len().is_some() {
            PollFlags::POLLOUT
        } else {
            PollFlags::POLLIN
        }
    }

    /// Serves at most one request. Returns whether to keep the client.
    fn advance(&mut self, service: &S) -> bool {
        self.try_advance(service).unwrap_or_else(|error| {
            matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
        })
    }

    fn try_advance(&mut self, service: &S) -> io::Result<bool> {
        if self.interest() == PollFlags::POLLIN {
            let mut buffer = [0; MAX_REQUEST];
            let room = MAX_REQUEST - self.input.len();
            match self.stream.read(&mut buffer[..room])? {
                0 => return Ok(false),
                count => self.input.extend_from_slice(&buffer[..count]),
            }
        }
        if self.output.is_none() {
            self.output = self.next_answer(service).map(|answer| (answer, 0));
        }
        let Some((answer, sent)) = &mut self.output else {
            return Ok(true);
        };
        *sent += self.stream.write(&answer.bytes[*sent..])?;
        let finished = self
            .output
            .take_if(|(answer, sent)| *sent == answer.bytes.len());
        Ok(!finished.is_some_and(|(answer, _)| answer.last))
    }

    fn next_answer(&mut self, service: &S) -> Option<Answer> {
        let Some(len) = self.request_len() else {
            return (self.input.len() == MAX_REQUEST).then(|| service.too_long());
        };
        let answer = service.answer(&mut self.session, &self.input[..len]);
        self.input.drain(..len);
        self.proven = true;
        self.last_request = Instant::now();
        Some(answer)
    }
}

/// Serves clients, giving each `timeout` between requests, until told to stop.
pub(crate) fn run<S: Service>(service: &S, stop: &Stop, timeout: Duration) {
    let mut clients: Vec<Client<S>> = Vec::new();
    let listener = service.listener();
    loop {
        let longest_idle = clients.iter().map(|c| c.last_request.elapsed()).max();
        let patience = longest_idle.map_or(Duration::MAX, |idle| timeout.saturating_sub(idle));
        let watches = clients
            .iter()
            .map(|c| PollFd::new(c.stream.as_fd(), c.interest()));
        let mut watches: Vec<_> = watches.collect();
        watches.push(PollFd::new(listener.as_fd(), PollFlags::POLLIN));
        if stop.wait(&mut watches, patience) {
            return;
        }
        let ready: Vec<_> = watches.iter().map(|fd| fd.any() != Some(false)).collect();
        let mut ready = ready.into_iter();
        clients.retain_mut(|client| {
            let alive = ready.next() != Some(true) || client.advance(service);
            alive && client.last_request.elapsed() < timeout
        });
        if ready.next() == Some(true) {
            admit(service, &mut clients);
        }
    }
}

fn admit<S: Service>(service: &S, clients: &mut Vec<Client<S>>) {
    for _ in 0..ACCEPTS_PER_TURN {
        match service.accept() {
            Ok(Some((stream, session))) => {
                if clients.len() == MAX_CLIENTS {
                    displace(clients);
                }
                clients.push(Client {
                    stream,
                    session,
                    input: Vec::new(),
                    output: None,
                    proven: false,
                    last_request: Instant::now(),
                });
            }
            Ok(None) => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => return,
            Err(_) => {
                displace(clients);
                return std::thread::sleep(ACCEPT_BACKOFF);
            }
        }
    }
}

/// Drops the longest-silent client, sparing those that have made a request while it can.
fn displace<S: Service>(clients: &mut Vec<Client<S>>) {
    let worth = |&index: &usize| (clients[index].proven, clients[index].last_request);
    if let Some(index) = (0..clients.len()).min_by_key(worth) {
        clients.swap_remove(index);
    }
}
