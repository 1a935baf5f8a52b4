//! The whole card, and one step of its work.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bnxt_hsi::doorbell::{self, Doorbell, Kind, Path};
use bnxt_hsi::hwrm::AsyncEvent;
use bnxt_hsi::rcfw::mailbox;
use bnxt_hsi::regs;
use bnxt_vfio::EventFd;

use crate::ethernet::{Ethernet, LARGEST_HEADER};
use crate::fault::{Condition, Fault};
use crate::firmware::{Firmware, Session};
use crate::host::Host;
use crate::pci::{ConfigSpace, Domain, Frontend};
use crate::rdma::Engine;
use crate::recurring::Recurrence;
use crate::wire::{Mac, Port};
use crate::{Counters, Options, ViolationKind, profile};

/// How often the heartbeat, the carrier and the statistics are seen to.
const TICK: Duration = Duration::from_millis(20);
const FRAMES_PER_STEP: usize = 64;
/// The two addresses and a VLAN tag.
const FILTERED_BYTES: usize = 16;

pub(crate) struct Model {
    pub frontend: Arc<Frontend>,
    pub config: ConfigSpace,
    pub domain: Domain,
    pub host: Host,
    pub firmware: Firmware,
    pub ethernet: Ethernet,
    pub engine: Engine,
    pub port: Port,
    pub wire_mtu: Option<u16>,
    pub condition: Condition,
    /// Faults that wait for the next step, because they need the time or DMA.
    pub due_faults: Vec<Fault>,
    pub fifo_stalled_until: Option<Instant>,
    /// What the alarms signal, once somebody has slept.
    pub sleeper: Option<EventFd>,
    recurrence: Option<Recurrence>,
    next_tick: Option<Instant>,
    counters: Counters,
}

impl Model {
    pub fn new(frontend: Arc<Frontend>, options: &Options, mac: Mac, mut port: Port) -> Self {
        let chip = options.chip;
        let wire_mtu = options.mtu.into_iter().chain(port.mtu()).min();
        let wire_mtu = wire_mtu.map(|mtu| mtu.min(profile::MAX_MTU));
        let firmware = Firmware::new(chip);
        port.set_link(firmware.link.is_up());
        Self {
            frontend,
            config: ConfigSpace::new(chip, mac),
            domain: Domain::default(),
            host: Host::new(chip, mac, wire_mtu.unwrap_or(profile::MAX_MTU)),
            firmware,
            ethernet: Ethernet::default(),
            engine: Engine::new(),
            port,
            wire_mtu,
            condition: Condition::Running,
            due_faults: Vec::new(),
            fifo_stalled_until: None,
            recurrence: (options.fault)
                .map(|fault| Recurrence::new(fault, options.fault_period, options.wire.seed)),
            sleeper: None,
            next_tick: None,
            counters: Counters::default(),
        }
    }

    pub fn counters(&self) -> Counters {
        Counters {
            violations: self.host.memory.violations.total,
            commands: self.host.log.total,
            interrupts: self.host.interrupts.raised,
            rdma: self.engine.counters(),
            wire: self.port.tx.counters(),
            rx_offline: self.counters.rx_offline + self.port.rx.refused(),
            ..self.counters
        }
    }

    pub fn step(&mut self, now: Instant) -> bool {
        self.host.now = now;
        let mut worked = !self.due_faults.is_empty() && self.apply_due_faults();
        if self.next_tick.is_none_or(|tick| now >= tick) {
            self.tick();
        }
        if !self.can_work() {
            return self.discard_work() || worked;
        }
        worked |= self.take_doorbells();
        if self.firmware.has_work() {
            worked |= self.run_firmware();
        }
        worked |= self
            .ethernet
            .transmit(&mut self.host, &mut self.port.tx, &mut self.counters);
        worked |= self.engine.step(&mut self.host, &mut self.port.tx);
        self.port.tx.flush(now);
        if self.port.rx.may_have_frames() {
            // Another thread may have posted a buffer and then caused one of these frames.
            worked |= self.take_doorbells();
            worked |= self.receive();
        }
        worked
    }

    pub fn can_work(&self) -> bool {
        self.config.is_bus_master() && self.condition.is_alive()
    }

    #[cold]
    fn tick(&mut self) {
        let now = self.host.now;
        self.next_tick = Some(now + TICK);
        self.advance_condition();
        if let Some(recurrence) = &mut self.recurrence {
            let is_in_service =
                self.condition == Condition::Running && self.engine.is_initialized();
            self.due_faults.extend(recurrence.poll(is_in_service, now));
        }
        self.firmware.link.sense(self.port.has_carrier(), now);
        self.announce_link();
        if self.can_work() {
            for context in self.host.stat_contexts.iter_mut() {
                context.report_if_due(&mut self.host.memory, now);
            }
            self.firmware.backing_store.touch(&mut self.host.memory);
        }
    }

    pub fn announce_link(&mut self) {
        if let Some(is_up) = self.firmware.link.take_change() {
            self.port.set_link(is_up);
            let state = if is_up { AsyncEvent::LINK_UP } else { 0 };
            self.firmware
                .events
                .raise(AsyncEvent::LINK_STATUS_CHANGE, state);
        }
    }

    #[cold]
    fn run_firmware(&mut self) -> bool {
        let worked = Session {
            firmware: &mut self.firmware,
            host: &mut self.host,
            ethernet: &mut self.ethernet,
            engine: &mut self.engine,
            counters: Counters {
                wire: self.port.tx.counters(),
                ..self.counters
            },
        }
        .serve();
        self.announce_link();
        self.firmware.events.post(&mut self.host) || worked
    }

    /// What a card that cannot do DMA does with its input.
    #[cold]
    fn discard_work(&mut self) -> bool {
        let is_at_fault = self.condition.is_alive();
        let mut was_asked = self.firmware.mailbox.discard();
        for _ in 0..self.frontend.doorbells.len() {
            let kind = self
                .frontend
                .doorbells
                .pop()
                .map(|(_, value)| Doorbell(value).kind());
            was_asked |= kind == Some(Kind::Sq);
        }
        if was_asked && is_at_fault && !self.config.was_bus_master() {
            let message = "work was submitted before bus mastering was turned on".to_owned();
            self.host.violation(ViolationKind::BusMaster, message);
        }
        self.port.tx.flush(self.host.now);
        let missed = &mut self.counters.rx_offline;
        self.port.rx.poll(FRAMES_PER_STEP, |_| *missed += 1) > 0
    }

    fn take_doorbells(&mut self) -> bool {
        if self.fifo_stalled_until.is_some() && self.fifo_is_stalled() {
            return false;
        }
        let mut taken = 0;
        // Popping from an empty queue costs a fence.
        while taken < self.frontend.doorbells.capacity()
            && !self.frontend.doorbells.is_empty()
            && let Some((offset, value)) = self.frontend.doorbells.pop()
        {
            self.doorbell(offset, Doorbell(value));
            taken += 1;
        }
        self.counters.doorbells += taken as u64;
        if self.frontend.doorbells_dropped.load(Relaxed) != 0 {
            self.report_dropped_doorbells();
        }
        taken > 0
    }

    #[cold]
    fn report_dropped_doorbells(&mut self) {
        let dropped = self.frontend.doorbells_dropped.swap(0, Relaxed);
        self.counters.doorbells_dropped += dropped;
        self.firmware.events.raise(
            AsyncEvent::ERROR_REPORT,
            AsyncEvent::ERROR_TYPE_DOORBELL_DROP,
        );
        let message = format!("{dropped} doorbells were rung while the FIFO was full");
        self.host.violation(ViolationKind::Doorbell, message);
    }

    fn doorbell(&mut self, offset: u32, doorbell: Doorbell) {
        let host = &mut self.host;
        let page = (offset as usize)
            .checked_sub(profile::first_doorbell_page(host.chip))
            .filter(|offset| offset.is_multiple_of(doorbell::PAGE_SIZE))
            .map(|offset| offset / doorbell::PAGE_SIZE);
        let wants_valid = host.chip == regs::Chip::P7 || doorbell.path() == Some(Path::Roce);
        let outcome = match (page, doorbell.path(), doorbell.kind()) {
            (None, _, _) => Err("is not at the start of a doorbell page"),
            (_, _, Kind::Null) => Ok(()),
            (_, None, _) => Err("names no path"),
            _ if wants_valid && !doorbell.valid() => Err("lacks the valid bit"),
            (Some(0), _, Kind::Nq | Kind::NqArm | Kind::NqMask) => host.ring_nq(doorbell),
            (Some(0), Some(Path::L2), _) => self.ethernet.doorbell(host, doorbell),
            (Some(page), Some(Path::Roce), _) => {
                self.engine.doorbell(host, page as u32, doorbell);
                Ok(())
            }
            _ => Err("is not on the first page"),
        };
        if let Err(problem) = outcome {
            let (value, kind) = (doorbell.0, doorbell.kind());
            let message = format!("{kind:?} doorbell {value:#x} at {offset:#x} {problem}");
            host.violation(ViolationKind::Doorbell, message);
        }
    }

    fn receive(&mut self) -> bool {
        let Self {
            port,
            host,
            ethernet,
            engine,
            counters,
            ..
        } = self;
        // Filters look no further than the VLAN tag, and a burst's frames are mostly alike.
        let mut last_admitted = None;
        let taken = port.rx.poll(FRAMES_PER_STEP, |frame| {
            let start = frame.first_chunk::<FILTERED_BYTES>().copied();
            if start != last_admitted {
                last_admitted = start.filter(|_| ethernet.admits_roce(frame));
            }
            counters.rx_frames += 1;
            counters.rx_bytes += frame.len() as u64;
            if frame.len() > usize::from(host.mtu) + LARGEST_HEADER {
                counters.rx_oversize += 1;
            } else if !(last_admitted.is_some() && engine.receive(host, frame)) {
                ethernet.receive(host, frame, counters);
            }
        });
        taken > 0
    }

    /// A write to BAR0.
    pub fn write_register(&mut self, offset: usize, value: u32) {
        let is_known = match offset {
            _ if !self.condition.is_alive() => true,
            regs::HWRM_TRIGGER => {
                self.firmware.mailbox.trigger(&mut self.host, value);
                true
            }
            mailbox::INIT..=mailbox::TRIGGER => {
                self.engine.write_register(&mut self.host, offset, value);
                true
            }
            _ => self.firmware.mailbox.write(offset, value),
        };
        if !is_known {
            let message = format!("{value:#x} was written to {offset:#x}, which is no register");
            self.host.violation(ViolationKind::Register, message);
        }
    }

    /// A write to configuration space.
    pub fn write_config(&mut self, offset: usize, bytes: &[u8]) {
        if self.condition != Condition::Removed && self.config.write(offset, bytes).wants_reset {
            self.reset_with_config();
        }
    }

    /// A function-level reset after which nobody restores configuration space.
    pub fn reset_with_config(&mut self) {
        self.config.reset();
        self.reset();
    }

    /// Forgets all that a driver has set up, and all that it has asked for.
    pub fn lose_state(&mut self) {
        self.host.reset();
        self.ethernet = Ethernet::default();
        self.engine.reset();
        self.firmware.restart();
        for _ in 0..self.frontend.doorbells.len() {
            self.frontend.doorbells.pop();
        }
        self.frontend.doorbells_dropped.store(0, Relaxed);
    }

    /// A function-level reset. It cures every fault of firmware.
    pub fn reset(&mut self) {
        if self.condition == Condition::Removed {
            return;
        }
        self.counters.resets += 1;
        self.lose_state();
        self.recover();
        self.frontend.close_windows();
        self.host.memory.violations.state_was_lost = false;
    }
}
