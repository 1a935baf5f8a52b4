//! What the parts of the card share: the way to the host's memory and interrupts.

mod gate;
mod memory;
mod notify;
mod pages;
mod ring;
mod stats;
mod table;

use std::time::Instant;

use bnxt_hsi::doorbell::Doorbell;
use bnxt_hsi::l2::ENTRY_SIZE;
use bnxt_hsi::layout::Value;
use bnxt_hsi::regs::Chip;

pub use gate::Which;
pub(crate) use gate::{Admission, CommandGate, Mishap};
pub(crate) use memory::{DmaFault, Memory};
pub use memory::{DmaTap, Transfer};
pub(crate) use notify::{Interrupts, NotificationQueue};
pub(crate) use pages::{PageList, PageListKind};
pub(crate) use ring::{Ring, Writer};
pub(crate) use stats::{StatContext, Traffic};
pub(crate) use table::Table;

use crate::log::{Channel, CommandLog, LoggedCommand};
use crate::profile;
use crate::violation::ViolationKind;

/// How many RoCE objects the backing store has room for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct ContextLimits {
    /// Not counting QP1.
    pub qps: u32,
    pub srqs: u32,
    pub cqs: u32,
    pub mrs: u32,
    pub ahs: u32,
}

pub(crate) struct Host {
    pub chip: Chip,
    pub mac: [u8; 6],
    /// The largest Ethernet payload that the wire carries.
    pub mtu: u16,
    /// The driver is a guest's, and so may pass on what its applications post.
    pub is_served: bool,
    /// The time of the current step.
    pub now: Instant,
    pub memory: Memory,
    /// `None` until the whole backing store has been handed over.
    pub context_limits: Option<ContextLimits>,
    pub notification_queues: Table<NotificationQueue>,
    pub stat_contexts: Table<StatContext>,
    pub interrupts: Interrupts,
    pub gate: CommandGate,
    pub log: CommandLog,
}

impl Host {
    pub fn new(chip: Chip, mac: [u8; 6], mtu: u16) -> Self {
        Self {
            chip,
            mac,
            mtu,
            is_served: false,
            now: Instant::now(),
            memory: Memory::default(),
            context_limits: None,
            notification_queues: Table::new(profile::FIRST_NQ_ID),
            stat_contexts: Table::new(profile::FIRST_STAT_CONTEXT_ID),
            interrupts: Interrupts::default(),
            gate: CommandGate::default(),
            log: CommandLog::default(),
        }
    }

    /// Forgets everything that the driver created.
    pub fn reset(&mut self) {
        self.context_limits = None;
        self.notification_queues.clear();
        self.stat_contexts.clear();
    }

    #[cold]
    pub fn violation(&mut self, kind: ViolationKind, message: String) {
        self.memory.violations.record(kind, message);
    }

    /// Asks what to do with the command at the head of a channel. After [`Admission::Wait`] it
    /// must stay there, to be offered again in a later step.
    pub fn admit_command(&mut self, name: &str) -> Admission {
        let admission = self.gate.admit(name, self.now);
        // What a driver was not allowed to free stays in the way of the rest of its teardown.
        let frees = name.ends_with("_FREE") || name.starts_with("DE");
        self.memory.violations.state_was_lost |= admission == Admission::Fail && frees;
        admission
    }

    pub fn log_command(
        &mut self,
        channel: Channel,
        name: &str,
        fields: Vec<(String, Value)>,
        status: u16,
    ) {
        self.log.push(LoggedCommand {
            channel,
            name: name.to_owned(),
            status,
            fields,
        });
    }

    pub fn is_nq(&self, id: u16) -> bool {
        self.notification_queues.get(id.into()).is_some()
    }

    /// Posts on a notification queue or the CREQ, setting the valid bit, and interrupts if it is
    /// armed. False, after a violation, if the queue is absent or full.
    pub fn notify(&mut self, id: u16, entry: [u8; ENTRY_SIZE]) -> bool {
        let Some(queue) = self.notification_queues.get_mut(id.into()) else {
            let message = format!("notification queue {id} was freed while something posts to it");
            self.violation(ViolationKind::InUse, message);
            return false;
        };
        queue.post(&mut self.memory, &mut self.interrupts, entry)
    }

    pub fn ring_nq(&mut self, doorbell: Doorbell) -> Result<(), &'static str> {
        if let Some(queue) = self.notification_queues.doorbell_target(doorbell.xid())? {
            queue.ring(&mut self.memory, &mut self.interrupts, self.chip, doorbell);
        }
        Ok(())
    }

    pub fn is_stat_context(&self, id: u32) -> bool {
        self.stat_contexts.get(id).is_some()
    }

    /// Adds a frame of `bytes` bytes to a statistics context.
    #[inline]
    pub fn count(&mut self, stat_context: u32, traffic: Traffic, bytes: usize) {
        if let Some(context) = self.stat_contexts.get_mut(stat_context) {
            context.count(traffic, bytes);
        }
    }
}
