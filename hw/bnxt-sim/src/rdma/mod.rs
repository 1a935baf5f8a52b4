//! The RDMA half of the card: RoCE firmware, queues and transport.
//!
//! Doorbells and received frames only change state and mark QPs as ready. [`Engine::step`] runs
//! firmware and timers, then lets the ready QPs send in turn, so idle QPs cost nothing.

mod counters;
mod cq;
mod doorbells;
mod failure;
mod fault;
mod firmware;
mod keys;
mod outlet;
mod path;
mod position;
mod qp;
mod receive;
mod receive_queue;
mod schedule;
mod send;
mod send_queue;
#[cfg(test)]
mod tests;
mod wqe;

use bnxt_hsi::regs::Chip;

pub use counters::RdmaCounters;
pub use fault::{CqeDamage, RdmaFault};

use crate::host::{ContextLimits, Host, Table};
use crate::profile;
use crate::role::Role;
use crate::wire::Transmitter;
use counters::Statistics;
use cq::CompletionQueues;
use failure::Cause;
use firmware::Channel;
use keys::Keys;
use outlet::{Loopback, Outlet};
use path::{AddressHandle, Gid};
use qp::Qps;
use receive_queue::Srq;
use schedule::Schedule;
use send::Turn;

/// The most frames that one step sends, so that receiving is never put off for long.
const FRAMES_PER_STEP: usize = 64;

/// Everything but the QPs, so that a QP can use it.
struct Shared {
    cqs: CompletionQueues,
    srqs: Table<Srq>,
    keys: Keys,
    gids: Table<Gid>,
    ahs: Table<AddressHandle>,
    statistics: Statistics,
    /// The ring that takes replies and events.
    creq: u16,
    /// The ECN bits that congestion control adds to new paths.
    ecn: u8,
    controls_congestion: bool,
}

impl Shared {
    fn new(role: Role) -> Self {
        Self {
            cqs: CompletionQueues::new(role),
            srqs: role.table(profile::FIRST_SRQ_ID, profile::MAX_SRQS),
            keys: Keys::new(role),
            gids: role.table(profile::FIRST_GID_INDEX, profile::MAX_GIDS),
            ahs: role.table(profile::FIRST_AH_ID, profile::MAX_AHS),
            statistics: Statistics::default(),
            creq: 0,
            ecn: 0,
            controls_congestion: false,
        }
    }
}

pub(crate) struct Engine {
    role: Role,
    channel: Channel,
    is_initialized: bool,
    /// What `INITIALIZE_FW` allows each virtual function.
    vf_quota: ContextLimits,
    qps: Qps,
    shared: Shared,
    schedule: Schedule,
    loopback: Loopback,
}

impl Engine {
    pub fn new(role: Role) -> Self {
        Self {
            role,
            vf_quota: ContextLimits::default(),
            channel: Channel::default(),
            is_initialized: false,
            qps: Qps::new(role),
            shared: Shared::new(role),
            schedule: Schedule::default(),
            loopback: Loopback::default(),
        }
    }

    /// Forgets everything that the driver created.
    pub fn reset(&mut self) {
        self.forget_objects();
        self.channel = Channel::default();
    }

    pub fn is_initialized(&self) -> bool {
        self.is_initialized
    }

    /// Whether a command or a QP waits for its turn.
    pub fn has_work(&self) -> bool {
        self.channel.has_commands() || self.schedule.ready_count() > 0
    }

    /// No QP's timer expires before this.
    pub fn next_timer(&self) -> Option<std::time::Instant> {
        self.schedule.next_timer()
    }

    pub fn vf_quota(&self) -> ContextLimits {
        self.vf_quota
    }

    pub fn ecn(&self) -> u8 {
        self.shared.ecn
    }

    pub fn uses_nq(&self, id: u16) -> bool {
        self.is_initialized
            && (self.shared.creq == id
                || self.shared.cqs.table.iter().any(|cq| cq.notifier.nq == id)
                || self.shared.srqs.iter().any(|srq| srq.notifier.nq == id))
    }

    pub fn uses_stat_context(&self, id: u32) -> bool {
        self.is_initialized && self.shared.statistics.context == id
    }

    pub fn counters(&self) -> RdmaCounters {
        self.shared.statistics.counters()
    }

    /// Does a bounded amount of what is due at `host.now`, and says whether there was any.
    #[inline]
    pub fn step(&mut self, host: &mut Host, wire: &mut Transmitter) -> bool {
        let mut has_worked = self.channel.has_commands() && self.run_commands(host);
        while let Some(number) = self.schedule.pop_expired(host.now, &mut self.qps) {
            self.expire(host, number);
            has_worked = true;
        }
        has_worked |= self.schedule.ready_count() > 0 && self.transmit(host, wire);
        if self.shared.cqs.has_new_failure() {
            self.fail_users_of_failed_cqs(host);
        }
        has_worked
    }

    fn expire(&mut self, host: &mut Host, number: u32) {
        if let Some(qp) = self.qps.get_mut(number) {
            qp.expire(host, &mut self.shared);
            self.schedule.wake(qp);
        }
    }

    fn transmit(&mut self, host: &mut Host, wire: &mut Transmitter) -> bool {
        let own_mac = host.loops_back.then_some(host.mac);
        let mut outlet = Outlet::new(wire, &mut self.loopback, own_mac, FRAMES_PER_STEP);
        let mut has_worked = false;
        for _ in 0..self.schedule.ready_count() {
            let Some(qp) = self.schedule.pop_ready(&mut self.qps) else {
                continue;
            };
            match qp.take_turn(host, &mut self.shared, &mut outlet) {
                Turn::Done => has_worked = true,
                Turn::Interrupted => self.schedule.wake(qp),
            }
            self.schedule.watch(qp);
            if outlet.budget() == 0 {
                break;
            }
        }
        has_worked |= outlet.budget() < FRAMES_PER_STEP;
        if !self.loopback.is_empty() {
            let mut frames = std::mem::take(&mut self.loopback);
            frames.drain(|frame| _ = self.receive(host, frame));
            self.loopback = frames;
        }
        has_worked
    }

    #[cold]
    fn fail_users_of_failed_cqs(&mut self, host: &mut Host) {
        // Failing a QP writes to its other CQ, which may overrun in turn.
        while let Some(cq) = self.shared.cqs.take_new_failure() {
            for qp in self.qps.iter_mut().filter(|qp| qp.uses_cq(cq)) {
                qp.fail(host, &mut self.shared, Cause::CqOverrun(cq));
            }
        }
    }

    /// Counters and planned faults belong to the card, and so stay.
    pub fn forget_objects(&mut self) {
        let old = std::mem::replace(&mut self.shared, Shared::new(self.role));
        self.shared.creq = old.creq;
        self.shared.statistics = old.statistics;
        self.shared.cqs.planned = old.cqs.planned;
        self.qps = Qps::new(self.role);
        self.schedule = Schedule::default();
        self.is_initialized = false;
    }
}

/// Whether RC send queues are followed by an MSN table rather than a PSN table.
fn has_msn_table(chip: Chip) -> bool {
    chip == Chip::P7
}
