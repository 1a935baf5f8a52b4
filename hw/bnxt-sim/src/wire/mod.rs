//! What the software NIC's port is plugged into.
//!
//! No call blocks. Like a fabric with priority flow control, a wire pushes back when its far end is
//! slow, and discards only once that end has been stuck for [`STALL_LIMIT`].

mod alarm;
mod cache;
mod capture;
mod faults;
mod iface;
mod receiver;
mod ring;
mod socket;
mod switch;
#[cfg(test)]
mod tests;
mod transmitter;
#[allow(unsafe_code)]
mod wait;

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

pub(crate) use alarm::Alarm;
pub use faults::{Faults, Tap, Verdict};
pub use receiver::Receiver;
pub use transmitter::{Counters, Transmitter};
pub(crate) use wait::wait_readable;

/// An Ethernet address.
pub type Mac = [u8; 6];

/// The longest frame that any wire carries, without its FCS.
pub const MAX_FRAME: usize = 9728;

/// How long a far end may accept nothing before frames for it are discarded, so that one dead
/// host cannot hold up traffic to the others.
pub const STALL_LIMIT: Duration = Duration::from_millis(500);

/// The two addresses and the EtherType; also the shortest frame.
const ETHERNET_HEADER: usize = 14;

/// The kinds of wire.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Medium {
    /// Nothing: frames are discarded.
    #[default]
    Unplugged,
    /// This process's switch of that name, made on first use.
    Switch(String),
    /// A Linux interface.
    Iface(String),
    /// A Unix socket, framed as QEMU's `-netdev stream`; between software NICs, shared memory.
    Socket(PathBuf),
}

/// How to open a [`Port`].
#[derive(Clone, Debug, Default)]
pub struct Config {
    /// What it is plugged into.
    pub medium: Medium,
    /// The address that a switch learns before the port has sent anything.
    pub mac: Mac,
    /// What happens to the frames that it sends.
    pub faults: Faults,
    /// Decides which frames the faults hit.
    pub seed: u64,
    /// Where to record both directions.
    pub pcap: Option<PathBuf>,
}

/// Why a port could not be opened.
#[derive(Debug, thiserror::Error)]
#[error("cannot {step}: {source}; {remedy}")]
pub struct Error {
    step: String,
    source: io::Error,
    remedy: &'static str,
}

/// One end of a wire.
pub struct Port {
    /// The sending half.
    pub tx: Transmitter,
    /// The receiving half.
    pub rx: Receiver,
    iface: Option<Arc<iface::Iface>>,
}

impl Port {
    /// Plugs a new port in.
    pub fn open(config: &Config) -> Result<Self, Error> {
        use receiver::Source;
        use transmitter::Sink;

        let mut iface = None;
        let (sink, source) = match &config.medium {
            Medium::Unplugged => (Sink::Unplugged, Source::Unplugged),
            Medium::Switch(name) => {
                let (uplink, inbox) = switch::join(name, config.mac);
                (Sink::Switch(uplink), Source::Switch(inbox))
            }
            Medium::Iface(name) => {
                let opened = iface.insert(Arc::new(iface::Iface::open(name)?));
                (Sink::Iface(opened.clone()), Source::Iface(opened.clone()))
            }
            Medium::Socket(path) => {
                let socket = Arc::new(Mutex::new(socket::Socket::open(path)?));
                let sender = socket::Sender::new(socket.clone());
                (Sink::Socket(sender), Source::Socket(socket))
            }
        };
        let capture = config
            .pcap
            .as_deref()
            .map(capture::Capture::create)
            .transpose()?;
        let tx = Transmitter::new(sink, config, capture.clone());
        Ok(Self {
            tx,
            rx: Receiver::new(source, capture),
            iface,
        })
    }

    /// The MTU that the wire dictates, if it does.
    pub fn mtu(&self) -> Option<u16> {
        self.iface.as_ref().map(|iface| iface.mtu())
    }

    /// Whether the wire has a carrier. On an interface this is a system call.
    pub fn has_carrier(&self) -> bool {
        self.iface.as_ref().is_none_or(|iface| iface.is_running())
    }

    /// Takes the link up or down. While it is down, frames are lost in both directions.
    pub fn set_link(&mut self, up: bool) {
        self.tx.set_link(up);
        self.rx.set_link(up);
    }
}

/// Tells a slow far end from a dead one.
#[derive(Default)]
struct Stall {
    since: Option<Instant>,
}

impl Stall {
    /// Notes that the far end is full, and says whether it has been for too long.
    fn is_stuck(&mut self, now: Instant) -> bool {
        now.saturating_duration_since(*self.since.get_or_insert(now)) >= STALL_LIMIT
    }

    fn clear(&mut self) {
        self.since = None;
    }
}

/// Locks state that stays consistent even if a holder panicked.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
