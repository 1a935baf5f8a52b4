//! One polling thread's share of a NIC.

use std::fmt;
use std::rc::Rc;

use bnxt_diag::{Gauge, Probe};
use bnxt_driver::CompletionChannel;
use bnxt_fabric::ControlHandle;

use crate::activity::Activity;
use crate::cache::{CoreMonitor, Sampler};
use crate::ipoib::{DataPath, IdleDataPath};
use crate::pools::{Pools, PoolsMemory};
use crate::stopper::Running;
use crate::verbs::Verbs;
use crate::{Packet, Result, affinity};

/// A core that has not been started. Move it to the thread that will poll it.
pub struct Port {
    pub(crate) index: usize,
    pub(crate) cpu: Option<usize>,
    pub(crate) pools: PoolsMemory,
    pub(crate) ipoib: Option<IdleDataPath>,
    pub(crate) cache: Option<CoreMonitor>,
    pub(crate) control: ControlHandle,
    pub(crate) running: Running,
    pub(crate) channel: CompletionChannel,
    pub(crate) activity: Activity,
}

impl Port {
    /// Its position among the NIC's cores.
    pub fn index(&self) -> usize {
        self.index
    }

    /// Makes the calling thread this core's, and pins it if the core was given a CPU.
    pub fn start(self) -> Result<Core> {
        let Self {
            index,
            cpu,
            pools,
            ipoib,
            cache,
            control,
            running,
            channel,
            activity,
        } = self;
        let probe = control.hub().core_probe(index);
        let occupancy = cache.and_then(|cache| cache.watch_this_core(index, cpu));
        if let Some(cpu) = cpu.filter(|_| !control.backend.clock.is_virtual()) {
            affinity::pin_to(cpu)?;
            probe.set_cpu(cpu);
        }
        let pools = Rc::new(Pools::new(pools));
        probe.set(
            Gauge::BuffersTotal,
            (pools.small.total() + pools.large.total()) as u64,
        );
        let mut core = Core {
            index,
            ipoib: ipoib
                .map(|idle| DataPath::new(idle, Rc::clone(&pools), control.backend.clock.clone())),
            pools,
            verbs: None,
            busy_polls: 0,
            probe,
            _occupancy: occupancy,
            announcements_seen: control.announcements(),
            control,
            running,
            channel,
            activity,
        };
        core.publish();
        core.activity.resume(&core.control);
        core.control.core_started();
        Ok(core)
    }
}

/// The queues and buffers of one thread, which shares them with no other.
///
/// Call [`poll`](Self::poll) in a loop. On a card, polling, sending and receiving make no
/// allocation, but for some errors' messages, take no lock and make no system call. An idle core may
/// [`wait`](Self::wait).
// With the verbs first, one register addresses both them and the core.
#[repr(C)]
pub struct Core {
    /// None until it makes a queue.
    pub(crate) verbs: Option<Verbs>,
    index: usize,
    pub(crate) pools: Rc<Pools>,
    pub(crate) ipoib: Option<DataPath>,
    pub(crate) busy_polls: u8,
    pub(crate) probe: Probe,
    _occupancy: Option<Sampler>,
    pub(crate) control: ControlHandle,
    running: Running,
    /// Signalled by all that may end a wait.
    pub(crate) channel: CompletionChannel,
    pub(crate) activity: Activity,
    /// [`ControlHandle::announcements`] when it last prepared to wait.
    pub(crate) announcements_seen: u64,
}

impl Core {
    /// Its position among the NIC's cores.
    pub fn index(&self) -> usize {
        self.index
    }

    /// False once the [`Stopper`](crate::Stopper) has been used, the NIC has been closed, or
    /// another core of [`Nic::run`](crate::Nic::run) has failed.
    #[inline]
    pub fn running(&self) -> bool {
        self.running.is_running()
    }

    /// An empty packet with room for `capacity` bytes, unless no such buffer is free.
    ///
    /// Up to 4,096 bytes come from the pool of [`buffers`](crate::NicBuilder::buffers), and up to
    /// 65,536 from that of [`large_buffers`](crate::NicBuilder::large_buffers).
    #[inline]
    pub fn alloc(&self, capacity: usize) -> Option<Packet> {
        self.pools.alloc(capacity).map(Packet)
    }

    /// Does a bounded amount of pending work, and returns how much. It never waits.
    ///
    /// Fails with [`DeviceLost`](crate::ErrorKind::DeviceLost) or
    /// [`Closed`](crate::ErrorKind::Closed) once the device can no longer be used.
    #[inline]
    pub fn poll(&mut self) -> Result<usize> {
        // Read first: whatever was flushed before the failure was announced is then reaped below.
        let usable = self.control.check_usable();
        let work = self.poll_link();
        self.publish();
        usable?;
        Ok(work)
    }

    #[inline(always)]
    pub(crate) fn poll_link(&mut self) -> usize {
        let backend = &self.control.backend;
        let mut work = usize::from(backend.is_simulated() && backend.step_software_nic());
        if let Some(ipoib) = &mut self.ipoib {
            work += ipoib.poll();
        }
        work
    }

    /// Brings the counters and the levels of the pools up to date.
    pub(crate) fn publish(&mut self) {
        let free = self.pools.small.free() + self.pools.large.free();
        self.probe.set(Gauge::BuffersFree, free as u64);
        let posted = self.verbs.as_mut().map_or(0, Verbs::publish);
        let posted = posted + self.ipoib.as_ref().map_or(0, DataPath::posted_packets);
        self.probe.set(Gauge::BuffersPosted, posted as u64);
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        self.close_ipoib();
        self.close_verbs();
    }
}

impl fmt::Debug for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Port({})", self.index)
    }
}

impl fmt::Debug for Core {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Core({})", self.index)
    }
}
