//! An open card, and everything that can be asked of it.

mod address_handles;
mod arming;
mod atomics;
mod counters;
mod doorbells;
mod events;
mod function;
mod lost_doorbells;
mod memory;
mod modify_qp;
mod notification;
mod open;
mod paths;
mod probe;
mod qp;
mod queues;
mod roce;
mod vf;

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use bnxt_dma::{DmaBuf, DmaSpace};
use bnxt_hsi::rcfw::FuncAttributes;
use bnxt_hsi::regs::Chip;

pub use arming::{Arm, Arming};
pub use doorbells::DoorbellPage;
pub use lost_doorbells::DoorbellReplay;
pub use modify_qp::{QpChange, QpState, QpStatus, Transition};
pub use notification::CompletionChannel;
pub use open::path_mtu;
pub use probe::Probe;
pub use roce::Limits;

use crate::backing_store::BackingStore;
use crate::ethernet::Ethernet;
use crate::firmware::Firmware;
use crate::queues::Format;
use crate::{CommandLog, Config, Error, Event, Failure, Gid, Link, Qpn};

/// What Linux leaves of an Ethernet MTU for RoCE's headers, whichever they are.
pub(crate) const ROCE_OVERHEAD: u16 = 96;

/// What a card is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Info {
    /// The name of its PCI function.
    pub name: String,
    /// Its vendor and model.
    pub ids: bnxt_vfio::PciIds,
    /// Its generation.
    pub chip: Chip,
    /// Whether it is an SR-IOV virtual function.
    pub is_virtual: bool,
    /// Its MAC address.
    pub mac: [u8; 6],
    /// The VLAN that a virtual function's PF keeps it in. Its frames must then have no tag.
    pub imposed_vlan: Option<u16>,
    /// The version of its firmware.
    pub firmware: String,
    /// The Ethernet MTU.
    pub mtu: u16,
    /// The largest path MTU that fits in it, which is also the largest datagram.
    pub path_mtu: u16,
    /// Whether it can carry out a peer's atomic operations.
    pub atomics: bool,
}

/// An open card. Its methods wait for firmware, each for a bounded time.
///
/// Once it has failed, the card is cut off from memory: whatever stops or destroys something then
/// succeeds at once, and everything else fails. Dropping it is closing it.
pub struct Device {
    /// First, so that the card is stopped before anything else is dropped.
    firmware: Firmware,
    config: Config,
    info: Info,
    limits: Limits,
    format: Format,
    attributes: FuncAttributes,
    port_id: u16,
    ethernet: Ethernet,
    doorbells: doorbells::Doorbells,
    lost_doorbells: lost_doorbells::LostDoorbells,
    roce: roce::Engine,
    notifier: notification::Notifier,
    _backing_store: Option<BackingStore>,

    link: Link,
    /// When to ask for it, if it may have changed.
    link_query_due: Option<Instant>,
    /// Events that wait their turn: at most a few, since more are only sought when it is empty.
    events: VecDeque<Event>,
    /// The failure that has been reported.
    reported: Option<Failure>,

    gids: Vec<Gid>,
    qps: BTreeMap<Qpn, qp::Record>,
    retired_ahs: Vec<address_handles::RetiredAh>,
    registry: memory::Registry,
    /// What firmware writes the port's counters to.
    port_counters: DmaBuf,
}

impl Device {
    /// What it is.
    pub fn info(&self) -> &Info {
        &self.info
    }

    /// What it can do.
    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// The layout that its rings must have.
    pub fn format(&self) -> Format {
        self.format
    }

    /// The memory that it can reach.
    pub fn dma(&self) -> &DmaSpace {
        &self.firmware.dma
    }

    /// Its latest stages and commands.
    pub fn command_log(&self) -> &CommandLog {
        &self.config.command_log
    }

    /// The link, as of the latest [`Event::Link`].
    pub fn link(&self) -> Link {
        self.link
    }

    /// Why it must be closed, if it must.
    pub fn failure(&self) -> Option<Failure> {
        self.firmware.failure().or(self.reported)
    }

    /// Whether it has failed and its DMA could not be turned off, so that no memory may be reused.
    pub fn is_runaway(&self) -> bool {
        matches!(self.firmware.check_alive(), Err(Error::Runaway { .. }))
    }

    /// Cuts the card off from memory because the driver cannot go on, as if it had failed.
    pub fn give_up(&mut self, failure: Failure) {
        self.firmware.fail(failure);
    }

    /// Sends a copy of a frame, tag and all. Returns whether there was room for it.
    pub fn send_frame(&mut self, frame: &[u8]) -> bool {
        self.firmware.failure().is_none() && self.ethernet.send(frame)
    }

    /// The next frame received, tag and all. RoCE packets do not come this way.
    pub fn receive_frame(&mut self) -> Option<&[u8]> {
        if self.firmware.failure().is_some() {
            None
        } else {
            self.ethernet.receive()
        }
    }

    /// Receives frames to these multicast addresses from now on, and perhaps to others.
    pub fn set_multicast(&mut self, groups: &[[u8; 6]]) -> Result<(), Error> {
        self.firmware.begin("setting the multicast filter");
        self.ethernet.set_multicast(&mut self.firmware, groups)
    }

    /// Destroys what is left, stops the card's DMA and resets it, whatever goes wrong on the way.
    ///
    /// A device that has failed or is gone closes without an error. If firmware is being reset,
    /// this waits until that is over.
    pub fn close(mut self) -> Result<(), Error> {
        self.heed_unread_events();
        self.firmware.shut_down()
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        self.heed_unread_events();
    }
}

impl std::fmt::Debug for Device {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Device")
            .field("info", &self.info)
            .finish_non_exhaustive()
    }
}

/// The flags whose condition holds.
fn bits<T: Copy + Default + std::ops::BitOr<Output = T>>(flags: &[(bool, T)]) -> T {
    flags
        .iter()
        .filter(|(set, _)| *set)
        .fold(T::default(), |bits, &(_, flag)| bits | flag)
}
