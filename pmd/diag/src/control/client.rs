//! Asks a running instance.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr};
use serde::de::DeserializeOwned;

use super::PeerChange;
use super::protocol::{CaptureBatch, DumpPage, Request, Response, TraceBatch, Versioned};
use crate::dump::{AnyRecord, Dump};
use crate::{DumpLevel, Error, Neighbour, PingOutcome, Resources, Stats, Status, TraceClasses};

/// How long to wait for the server at each step.
const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_ANSWER: u64 = 256 << 20;
/// How often to reconnect when the server has dropped this client for another.
const RECONNECTS: usize = 20;
const PING_POLL: Duration = Duration::from_millis(2);

/// Like `UnixStream::connect`, but gives up on a server whose backlog stays full.
pub(super) fn connect(path: &Path) -> io::Result<UnixStream> {
    let (family, flags) = (AddressFamily::Unix, SockFlag::SOCK_CLOEXEC);
    let stream = UnixStream::from(socket::socket(family, SockType::Stream, flags, None)?);
    stream.set_write_timeout(Some(TIMEOUT))?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    socket::connect(stream.as_raw_fd(), &UnixAddr::new(path)?)?;
    Ok(stream)
}

fn was_dropped(error: &io::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof)
}

/// A connection to a control socket. It reconnects by itself, except during a trace or capture.
#[derive(Debug)]
pub struct Client {
    path: PathBuf,
    stream: BufReader<UnixStream>,
}

impl Client {
    /// Connects to the socket at `path`.
    pub fn connect(path: impl Into<PathBuf>) -> Result<Self, Error> {
        let path = path.into();
        let stream = connect(&path).map_err(|error| unreachable(&path, error))?;
        let stream = BufReader::new(stream);
        Ok(Self { path, stream })
    }

    fn exchange(&mut self, request: &Request) -> io::Result<Vec<u8>> {
        match self.stream.get_mut().write_all(&Versioned::line(request)) {
            // The server may have said why before it hung up.
            Err(error) if !was_dropped(&error) => return Err(error),
            _ => {}
        }
        let mut line = Vec::new();
        let mut limited = (&mut self.stream).take(MAX_ANSWER);
        limited.read_until(b'\n', &mut line)?;
        match line.last() {
            Some(b'\n') => Ok(line),
            _ => Err(ErrorKind::UnexpectedEof.into()),
        }
    }

    fn ask<T: DeserializeOwned>(&mut self, request: Request) -> Result<T, Error> {
        use Request::{CaptureRead, PingRead, TraceRead};
        let mut reconnects = match request {
            TraceRead | CaptureRead | PingRead => 0,
            _ => RECONNECTS,
        };
        let line = loop {
            match self.exchange(&request) {
                Ok(line) => break line,
                Err(error) if was_dropped(&error) && reconnects > 0 => reconnects -= 1,
                Err(error) => return Err(unreachable(&self.path, error)),
            }
            *self = Self::connect(&self.path)?;
        };
        match serde_json::from_slice::<Versioned<_>>(&line).map(|answer| answer.body) {
            Ok(Response::Ok(value)) => Ok(value),
            Ok(Response::Error(reason)) => Err(Error::Refused(reason)),
            Err(error) => Err(Error::BadAnswer {
                path: self.path.clone(),
                reason: error.to_string(),
            }),
        }
    }

    /// What the instance is, and whether it is up.
    pub fn status(&mut self) -> Result<Status, Error> {
        self.ask(Request::Status)
    }

    /// Every counter.
    pub fn stats(&mut self) -> Result<Stats, Error> {
        self.ask(Request::Stats)
    }

    /// The neighbours on both links.
    pub fn neighbours(&mut self) -> Result<Vec<Neighbour>, Error> {
        self.ask(Request::Neighbours)
    }

    /// The live QPs, listeners and regions, and the traffic with each peer.
    pub fn resources(&mut self) -> Result<Resources, Error> {
        self.ask(Request::Resources)
    }

    /// The listed peers, after `change`.
    pub fn peers(&mut self, change: PeerChange) -> Result<Vec<IpAddr>, Error> {
        self.ask(Request::Peers(change))
    }

    /// Has the instance read its configuration again, and gives the keys that have changed.
    pub fn reload(&mut self) -> Result<Vec<String>, Error> {
        self.ask(Request::Reload)
    }

    /// The dump ring, up to the record that was newest when the call began.
    pub fn dump(&mut self) -> Result<Dump, Error> {
        let mut dump = Dump::default();
        let (mut from, mut stop) = (0, u64::MAX);
        while from < stop {
            let mut page: DumpPage<AnyRecord> = self.ask(Request::Dump { from })?;
            stop = stop.min(page.end);
            let overwritten = page.overwritten.min(stop.saturating_sub(from));
            page.records
                .truncate(stop.saturating_sub(from + overwritten) as usize);
            dump.overwritten += overwritten;
            if page.records.is_empty() {
                break;
            }
            page.records.into_iter().for_each(|record| dump.add(record));
            from = page.next;
        }
        Ok(dump)
    }

    /// The dump level, after changing it to `set` if that is given.
    pub fn dump_level(&mut self, set: Option<DumpLevel>) -> Result<DumpLevel, Error> {
        self.ask(Request::DumpLevel { set })
    }

    /// The trace classes that stay on, after changing them to `set` if that is given.
    pub fn trace_classes(&mut self, set: Option<TraceClasses>) -> Result<TraceClasses, Error> {
        self.ask(Request::TraceClasses { set })
    }

    /// Switches `classes` on for as long as this client lives. With `history`, the first read
    /// also returns what the rings already hold.
    pub fn start_trace(&mut self, classes: TraceClasses, history: bool) -> Result<(), Error> {
        self.ask(Request::TraceStart { classes, history })
    }

    /// What was traced since the last call, in any class that is on.
    pub fn read_trace(&mut self) -> Result<TraceBatch, Error> {
        self.ask(Request::TraceRead)
    }

    /// Captures the first `snap_len` payload bytes of each packet for as long as this client lives.
    pub fn start_capture(&mut self, snap_len: usize) -> Result<(), Error> {
        self.ask(Request::CaptureStart { snap_len })
    }

    /// What was captured since the last call.
    pub fn read_capture(&mut self) -> Result<CaptureBatch, Error> {
        self.ask(Request::CaptureRead)
    }

    /// Has the instance send one echo request. None means that no reply came within `timeout`.
    pub fn ping(
        &mut self,
        address: IpAddr,
        size: u16,
        timeout: Duration,
    ) -> Result<Option<PingOutcome>, Error> {
        self.ask::<()>(Request::PingStart { address, size })?;
        let start = Instant::now();
        loop {
            let outcome: Option<PingOutcome> = self.ask(Request::PingRead)?;
            if outcome.is_some() || start.elapsed() >= timeout {
                return Ok(outcome);
            }
            thread::sleep(PING_POLL);
        }
    }
}

fn unreachable(path: &Path, error: io::Error) -> Error {
    let (reason, remedy) = match error.kind() {
        ErrorKind::PermissionDenied => (error, "run pmd-ctl as the instance's user or as root"),
        ErrorKind::WouldBlock => (
            ErrorKind::TimedOut.into(),
            "the process may be stopped or starved of CPU",
        ),
        _ if was_dropped(&error) => (
            io::Error::other("it closed the connection"),
            "it has exited, or this client was too slow to read",
        ),
        _ => (error, "check that pmd is running with that --control path"),
    };
    Error::file("reach the instance at", path, remedy)(reason)
}
