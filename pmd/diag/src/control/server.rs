//! Owns the socket's path, and lets only its owner in.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use nix::unistd::Uid;

use super::client::connect;
use super::session::{Session, refusal};
use crate::lock::{Lock, OWNER_ONLY_FILE, create_directory};
use crate::serve::{self, Answer, CLIENT_TIMEOUT, MAX_REQUEST, Service};
use crate::worker::Worker;
use crate::{Error, Hub};

const REMEDY: &str = "name a --control path that this user can write to";

/// A control socket that is bound and locked, but not yet answered. Dropping it removes it.
#[derive(Debug)]
pub struct Listener {
    socket: UnixListener,
    path: PathBuf,
    _lock: Lock,
}

/// The thread that answers on a control socket. Dropping it stops the thread and removes the
/// socket.
#[derive(Debug)]
pub struct Server {
    path: PathBuf,
    _worker: Worker,
}

impl Server {
    /// Claims `path`, replacing a socket that a dead instance left there.
    pub fn bind(path: impl AsRef<Path>) -> Result<Listener, Error> {
        let path = path.as_ref();
        super::check_path(path)?;
        if let Some(parent) = path.parent() {
            create_directory(parent, REMEDY)?;
        }
        let lock = Lock::take(path, "--control")?;
        remove_stale(path)?;
        let listen = || {
            let socket = UnixListener::bind(path)?;
            fs::set_permissions(path, Permissions::from_mode(OWNER_ONLY_FILE))?;
            socket.set_nonblocking(true)?;
            Ok(socket)
        };
        Ok(Listener {
            socket: listen().map_err(Error::file("listen on", path, REMEDY))?,
            path: path.to_owned(),
            _lock: lock,
        })
    }

    /// Where it listens.
    pub fn path(&self) -> &Path {
        &self.path
    }
}

fn remove_stale(path: &Path) -> Result<(), Error> {
    let Ok(metadata) = fs::symlink_metadata(path) else {
        return Ok(());
    };
    let is_dead = || connect(path).is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused);
    if !(metadata.file_type().is_socket() && is_dead()) {
        return Err(Error::Occupied(path.to_owned()));
    }
    fs::remove_file(path).map_err(Error::file("remove the stale socket", path, REMEDY))
}

impl Listener {
    /// Answers from `hub` on a thread of its own.
    pub fn serve(self, hub: Arc<Hub>) -> Result<Server, Error> {
        self.serve_with(hub, is_owner_or_root, CLIENT_TIMEOUT)
    }

    pub(super) fn serve_with(
        self,
        hub: Arc<Hub>,
        admits: fn(Uid) -> bool,
        timeout: Duration,
    ) -> Result<Server, Error> {
        let path = self.path.clone();
        let service = ControlService {
            listener: self,
            hub,
            admits,
        };
        let body = move |stop| serve::run(&service, &stop, timeout);
        let _worker = Worker::spawn("pmd-socket", body)?;
        Ok(Server { path, _worker })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // The next instance reclaims a socket that is left behind.
        let _ = fs::remove_file(&self.path);
    }
}

pub(super) fn is_owner_or_root(user: Uid) -> bool {
    user == Uid::effective() || user.is_root()
}

struct ControlService {
    listener: Listener,
    hub: Arc<Hub>,
    admits: fn(Uid) -> bool,
}

impl Service for ControlService {
    type Stream = UnixStream;
    type Session = Session;
    const TERMINATOR: &[u8] = b"\n";

    fn listener(&self) -> impl AsFd {
        &self.listener.socket
    }

    fn accept(&self) -> io::Result<Option<(UnixStream, Session)>> {
        let (mut stream, _) = self.listener.socket.accept()?;
        stream.set_nonblocking(true)?;
        // The file's mode is not enough: it is set a moment after the bind, and can be changed.
        if (self.admits)(getsockopt(&stream, PeerCredentials)?.uid().into()) {
            return Ok(Some((stream, Session::new(Arc::clone(&self.hub)))));
        }
        let reason = "it belongs to another user; run pmd-ctl as that user or as root";
        // The client is being dropped whether or not it hears why.
        let _ = stream.write(&refusal(reason).bytes);
        Ok(None)
    }

    fn answer(&self, session: &mut Session, request: &[u8]) -> Answer {
        session.answer(request)
    }

    fn too_long(&self) -> Answer {
        refusal(format!("a request may have {MAX_REQUEST} bytes at most"))
    }
}
