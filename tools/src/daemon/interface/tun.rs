//! Opens the TUN interface's queues, and hands them to the cores.

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::unistd::Uid;
use tun_rs::{DeviceBuilder, SyncDevice};

use super::kernel::{Link, is};
use super::netlink::Netlink;
use crate::daemon::lock;

/// One core's end of the interface.
pub(in crate::daemon) struct Queue {
    pub device: Arc<SyncDevice>,
    /// False if it shares another core's, as two readers would reorder packets.
    pub reads: bool,
}

/// The queues of the present interface, which change when it is made again.
#[derive(Default)]
pub(in crate::daemon) struct Queues {
    generation: AtomicU64,
    devices: Mutex<Vec<Arc<SyncDevice>>>,
}

impl Queues {
    /// Grows with each change, so that a core need take the lock only then.
    #[inline]
    pub(in crate::daemon) fn generation(&self) -> u64 {
        self.generation.load(Ordering::Acquire)
    }

    pub(in crate::daemon) fn of_core(&self, core: usize) -> Option<Queue> {
        let devices = lock(&self.devices);
        Some(Queue {
            device: Arc::clone(devices.get(core).or(devices.first())?),
            reads: core < devices.len(),
        })
    }

    pub(super) fn replace(&self, devices: Vec<SyncDevice>) {
        *lock(&self.devices) = devices.into_iter().map(Arc::new).collect();
        self.generation.fetch_add(1, Ordering::Release);
    }

    /// Whether their interface still exists, in whichever network namespace.
    pub(super) fn are_attached(&self) -> bool {
        lock(&self.devices).first().is_some_and(|device| {
            let mut errors = [PollFd::new(device.as_fd(), PollFlags::empty())];
            poll(&mut errors, PollTimeout::ZERO) == Ok(0)
        })
    }
}

/// Creates the interface, or takes up a persistent one that nobody is using.
pub(super) fn open(
    netlink: &mut Netlink,
    name: &str,
    cores: usize,
) -> Result<(Link, Vec<SyncDevice>)> {
    let mut look = || (netlink.link_named(name)).with_context(|| format!("looking for {name}"));
    let is_multi_queue = match look()?.map(|link| link.tun) {
        None => cores > 1,
        Some(None) => bail!("{name} exists and is not a TUN interface; choose another --tun"),
        Some(Some(tun)) => {
            ensure!(tun.is_persistent && tun.queues == 0, in_use(name));
            tun.is_multi_queue
        }
    };
    let count = if is_multi_queue { cores } else { 1 };
    let open_queue = |_| {
        let builder = DeviceBuilder::new().name(name).multi_queue(is_multi_queue);
        let queue = builder.offload(true).inherit_enable_state().build_sync()?;
        queue.set_nonblocking(true)?;
        Ok(queue)
    };
    let queues: io::Result<Vec<_>> = (0..count).map(open_queue).collect();
    let queues = queues.map_err(|reason| explain(name, reason))?;
    let link = look()?.with_context(|| format!("{name} was deleted as soon as it was opened"))?;
    // The kernel lets anyone join a multi-queue interface, and two may have started together.
    ensure!(
        link.tun.is_some_and(|tun| tun.queues <= count),
        in_use(name)
    );
    if count < cores {
        tracing::warn!("{name} has one queue, so one core sends; make it with `multi_queue`");
    }
    Ok((link, queues))
}

fn in_use(name: &str) -> Error {
    anyhow!(
        "the TUN interface {name} is in use by another process; stop that, or choose another --tun"
    )
}

fn explain(name: &str, reason: io::Error) -> Error {
    let remedy = match reason.kind() {
        _ if is(&reason, Errno::EBUSY) => return in_use(name),
        _ if is(&reason, Errno::EACCES) => {
            "Open its driver to all: `sudo chmod 666 /dev/net/tun`".into()
        }
        io::ErrorKind::PermissionDenied => format!(
            "--tun needs CAP_NET_ADMIN (run as root, or set AmbientCapabilities=CAP_NET_ADMIN in \
             the unit), or an interface made for this user: `sudo ip tuntap add {} mode tun \
             multi_queue user {}`",
            shell_words::quote(name),
            Uid::effective()
        ),
        io::ErrorKind::NotFound => "Load the driver with `sudo modprobe tun`".into(),
        _ => {
            "If another process or another kind of interface has that name, choose a new one".into()
        }
    };
    anyhow!("opening the TUN interface {name}: {reason}. {remedy}")
}
