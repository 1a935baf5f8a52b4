//! Just enough HTTP for a scraper, under the same limits as the control socket.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::sync::Arc;

use crate::serve::{self, Answer, CLIENT_TIMEOUT, Service};
use crate::worker::Worker;
use crate::{Error, Hub};

/// Reads `PORT` or `:PORT`, which mean loopback, or `ADDRESS:PORT`.
pub fn parse_address(text: &str) -> Result<SocketAddr, Error> {
    let text = text.trim();
    let port = text.strip_prefix("localhost").unwrap_or(text);
    match port.strip_prefix(':').unwrap_or(text).parse::<u16>() {
        Ok(port) => Ok((Ipv4Addr::LOCALHOST, port).into()),
        Err(_) => text.parse().map_err(|_| Error::BadAddress(text.to_owned())),
    }
}

/// The thread that serves `/metrics`. Dropping it stops the thread.
#[derive(Debug)]
pub struct HttpServer {
    address: SocketAddr,
    _worker: Worker,
}

impl HttpServer {
    /// Listens on `address`. It asks for no credentials, and can change nothing.
    pub fn start(hub: Arc<Hub>, address: SocketAddr) -> Result<Self, Error> {
        let listen = || {
            let listener = TcpListener::bind(address)?;
            listener.set_nonblocking(true)?;
            Ok((listener.local_addr()?, listener))
        };
        let (address, listener) = listen().map_err(|reason| Error::Listen { address, reason })?;
        let service = MetricsService { listener, hub };
        let body = move |stop| serve::run(&service, &stop, CLIENT_TIMEOUT);
        let _worker = Worker::spawn("pmd-metrics", body)?;
        Ok(Self { address, _worker })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

struct MetricsService {
    listener: TcpListener,
    hub: Arc<Hub>,
}

fn response(status: &str, body: &str, send_body: bool) -> Answer {
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n",
        body.len()
    );
    let bytes = (head + if send_body { body } else { "" }).into_bytes();
    Answer { bytes, last: true }
}

impl Service for MetricsService {
    type Stream = TcpStream;
    type Session = ();
    const TERMINATOR: &[u8] = b"\r\n\r\n";

    fn listener(&self) -> impl AsFd {
        &self.listener
    }

    fn accept(&self) -> io::Result<Option<(TcpStream, ())>> {
        let (stream, _) = self.listener.accept()?;
        stream.set_nonblocking(true)?;
        Ok(Some((stream, ())))
    }

    fn answer(&self, (): &mut (), request: &[u8]) -> Answer {
        let mut words = request.split(|byte| b" ?".contains(byte));
        let method = words.next().unwrap_or_default();
        let send_body = method != b"HEAD";
        match (method, words.next()) {
            (b"GET" | b"HEAD", Some(b"/metrics")) => {
                let text = super::render(&self.hub.status(), &self.hub.stats());
                response("200 OK", &text, send_body)
            }
            (b"GET" | b"HEAD", _) => response("404 Not Found", "Try /metrics.\n", send_body),
            _ => response("405 Method Not Allowed", "Try GET /metrics.\n", true),
        }
    }

    fn too_long(&self) -> Answer {
        response("431 Request Header Fields Too Large", "", true)
    }
}
