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
use crate::role::Role;
use crate::sriov::{Parent, PfDriver};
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

impl ContextLimits {
    pub const LARGEST: Self = Self {
        qps: profile::MAX_QPS,
        srqs: profile::MAX_SRQS,
        cqs: profile::MAX_CQS,
        mrs: profile::MAX_MRS,
        ahs: profile::MAX_AHS,
    };

    pub fn share(self, role: Role) -> Self {
        self.combine(self, |total, _| role.share(total))
    }

    /// No more than `quota`, where that is not zero.
    pub fn within(self, quota: Self) -> Self {
        self.combine(
            quota,
            |own, quota| if quota == 0 { own } else { own.min(quota) },
        )
    }

    fn combine(self, other: Self, each: impl Fn(u32, u32) -> u32) -> Self {
        Self {
            qps: each(self.qps, other.qps),
            srqs: each(self.srqs, other.srqs),
            cqs: each(self.cqs, other.cqs),
            mrs: each(self.mrs, other.mrs),
            ahs: each(self.ahs, other.ahs),
        }
    }
}

/// The VLAN priority of RoCE datagrams, for each DSCP.
pub(crate) type Priorities = [u8; 64];

pub(crate) struct Host {
    pub chip: Chip,
    pub role: Role,
    /// Of a virtual function.
    pub parent: Option<Parent>,
    pub mac: [u8; 6],
    /// The VLAN that a virtual function has been put into.
    pub imposed_vlan: Option<u16>,
    pub priorities: Priorities,
    /// RoCE frames to `mac` come back.
    pub loops_back: bool,
    /// PCIe atomics are enabled, and reach the host's memory.
    pub does_atomics: bool,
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
    pub fn new(chip: Chip, role: Role, mac: [u8; 6], mtu: u16) -> Self {
        let parent = role.is_virtual().then(|| Parent::stand_in(PfDriver::Up));
        Self {
            chip,
            role,
            parent,
            mac,
            imposed_vlan: None,
            priorities: [0; _],
            loops_back: true,
            does_atomics: true,
            mtu,
            is_served: false,
            now: Instant::now(),
            memory: Memory::default(),
            context_limits: parent.and_then(|pf| pf.contexts),
            notification_queues: role.table(profile::FIRST_NQ_ID, profile::MSIX_VECTORS),
            stat_contexts: role.table(profile::FIRST_STAT_CONTEXT_ID, profile::MAX_RINGS),
            interrupts: Interrupts::default(),
            gate: CommandGate::default(),
            log: CommandLog::default(),
        }
    }

    /// Forgets everything that the driver created.
    pub fn reset(&mut self) {
        self.context_limits = self.parent.and_then(|pf| pf.contexts);
        self.notification_queues.clear();
        self.stat_contexts.clear();
        self.interrupts.forget_pending();
    }

    #[cold]
    pub fn violation(&mut self, kind: ViolationKind, message: String) {
        self.memory.violations.record(kind, message);
    }

    /// Asks what to do with the command at the head of a channel. After [`Admission::Wait`] it
    /// must stay there, to be offered again in a later step.
    pub fn admit_command(&mut self, channel: Channel, name: &str) -> Admission {
        let admission = self.gate.admit(channel, name, self.now);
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
