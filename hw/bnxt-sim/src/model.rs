//! One function of the card, and one step of its work.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bnxt_hsi::doorbell::{self, Doorbell, Kind, Path};
use bnxt_hsi::hwrm::AsyncEvent;
use bnxt_hsi::rcfw::mailbox;
use bnxt_hsi::regs::{self, Location};
use bnxt_vfio::EventFd;

use crate::ethernet::{Ethernet, LARGEST_HEADER};
use crate::fault::Fault;
use crate::firmware::{Firmware, Session};
use crate::host::Host;
use crate::pci::{ConfigSpace, Domain, Frontend};
use crate::rdma::Engine;
use crate::recovery::{Condition, Recovery, ResetControl};
use crate::recurring::Recurrence;
use crate::role::Role;
use crate::sriov::Family;
use crate::wire::{Mac, Port};
use crate::{Counters, Options, ViolationKind, profile};

/// How often the heartbeat, the carrier and the statistics are seen to.
const TICK: Duration = Duration::from_millis(20);
pub(crate) const FRAMES_PER_STEP: usize = 64;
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
    pub reset_control: ResetControl,
    /// The bridges on the way to the host pass PCIe atomics on.
    pub routes_atomics: bool,
    pub family: Option<Box<Family>>,
    /// The faults of the whole card, on a virtual function whose physical one is modelled too.
    pub faults_for_parent: Option<Vec<Fault>>,
    pub doorbells_to_drop: u32,
    pub is_bus_master_stuck: bool,
    /// Faults that wait for the next step, because they need the time or DMA.
    pub due_faults: Vec<Fault>,
    pub fifo_stalled_until: Option<Instant>,
    /// What the alarms signal, once somebody has slept.
    pub sleeper: Option<EventFd>,
    /// It has been stepped since the last step in the background.
    pub is_polled: bool,
    recurrence: Option<Recurrence>,
    next_tick: Option<Instant>,
    counters: Counters,
}

impl Model {
    pub fn new(
        frontend: Arc<Frontend>,
        options: &Options,
        role: Role,
        mac: Mac,
        port: Port,
    ) -> Self {
        let chip = options.chip;
        let wire_mtu = options.mtu.into_iter().chain(port.mtu()).min();
        let wire_mtu = wire_mtu.map(|mtu| mtu.min(profile::MAX_MTU));
        let firmware = Firmware::new(options, role);
        let mut host = Host::new(chip, role, mac, wire_mtu.unwrap_or(profile::MAX_MTU));
        host.loops_back = firmware.link.loops_back();
        if role.is_virtual() {
            (host.mac, host.imposed_vlan) = (options.mac.unwrap_or_default(), options.vlan);
        }
        let mut model = Self {
            frontend,
            config: ConfigSpace::new(chip, role, mac),
            domain: Domain::default(),
            host,
            firmware,
            ethernet: Ethernet::new(role),
            engine: Engine::new(role),
            port,
            wire_mtu,
            condition: Condition::Running,
            reset_control: ResetControl::default(),
            routes_atomics: options.routes_atomics,
            family: None,
            faults_for_parent: None,
            doorbells_to_drop: 0,
            is_bus_master_stuck: false,
            due_faults: Vec::new(),
            fifo_stalled_until: None,
            recurrence: (options.fault)
                .map(|fault| Recurrence::new(fault, options.fault_period, options.wire.seed)),
            sleeper: None,
            is_polled: false,
            next_tick: None,
            counters: Counters::default(),
        };
        model.announce_link();
        model.review_atomics();
        model
    }

    pub fn counters(&self) -> Counters {
        Counters {
            violations: self.host.memory.violations.total,
            descriptor_lines: self.host.memory.descriptor_lines,
            cqes: self.host.memory.cqes,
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
        if let Some(family) = &mut self.family {
            worked |= family.relay(now);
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
        self.sense_link();
        self.update_vfs();
        if self.can_work() {
            for context in self.host.stat_contexts.iter_mut() {
                context.report_if_due(&mut self.host.memory, now);
            }
            self.firmware.backing_store.touch(&mut self.host.memory);
        }
    }

    /// The port that is on the wire, where this function has it.
    pub fn outer_port(&self) -> &Port {
        self.family
            .as_ref()
            .map_or(&self.port, |family| &family.wire)
    }

    pub fn sense_link(&mut self) {
        let has_carrier =
            self.outer_port().has_carrier() && self.host.parent.is_none_or(|pf| pf.has_link);
        self.firmware.link.sense(has_carrier, self.host.now);
        self.announce_link();
    }

    pub fn announce_link(&mut self) {
        let link = &mut self.firmware.link;
        self.port.set_link(link.reaches_wire());
        if let Some(family) = &mut self.family {
            family.wire.set_link(link.reaches_wire());
        }
        if let Some(is_up) = link.take_change() {
            let state = if is_up { AsyncEvent::LINK_UP } else { 0 };
            self.firmware
                .events
                .raise(AsyncEvent::LINK_STATUS_CHANGE, state);
        }
    }

    /// Posts an event at once, before the card loses its way to the driver.
    pub fn post_event(&mut self, id: u16, data: u32) {
        if self.can_work() {
            self.firmware.events.raise(id, data);
            self.firmware.events.post(&mut self.host);
        }
    }

    /// A virtual function has no setting of its own.
    pub fn review_atomics(&mut self) {
        let is_enabled = self
            .host
            .parent
            .map_or(self.config.requests_atomics(), |pf| pf.does_atomics);
        self.host.does_atomics = is_enabled && self.routes_atomics;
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
        self.update_vfs();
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
            if self.doorbells_to_drop == 0 || !self.drop_doorbell(Doorbell(value)) {
                self.doorbell(offset, Doorbell(value));
            }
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
        self.firmware.events.report_doorbell_drop();
        let message = format!("{dropped} doorbells were rung while the FIFO was full");
        self.host.violation(ViolationKind::Doorbell, message);
    }

    /// Loses the doorbell, if it is of a RoCE work queue or CQ.
    #[cold]
    fn drop_doorbell(&mut self, doorbell: Doorbell) -> bool {
        let is_lost = doorbell.path() == Some(Path::Roce)
            && matches!(
                doorbell.kind(),
                Kind::Sq | Kind::Rq | Kind::Srq | Kind::Cq | Kind::CqArmSolicited | Kind::CqArmAll
            );
        if is_lost {
            self.doorbells_to_drop -= 1;
            self.counters.doorbells_dropped += 1;
            self.firmware.events.report_doorbell_drop();
        }
        is_lost
    }

    fn doorbell(&mut self, offset: u32, doorbell: Doorbell) {
        let host = &mut self.host;
        let page = (offset as usize)
            .checked_sub(host.role.first_doorbell_page(host.chip))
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
                self.counters.roce_doorbells += 1;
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
            _ if !self.condition.is_on_the_bus() => true,
            _ if self.write_recovery_register(offset, value) => true,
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
        if !self.condition.is_on_the_bus() {
            return;
        }
        if let Ok(word) = bytes.try_into() {
            self.write_reset_register(Location::Config(offset as u32), u32::from_le_bytes(word));
        }
        if self.config.write(offset, bytes).wants_reset {
            self.reset_with_config();
        }
        self.review_atomics();
    }

    /// A function-level reset after which nobody restores configuration space.
    pub fn reset_with_config(&mut self) {
        self.config.reset();
        self.review_atomics();
        self.reset();
    }

    /// Forgets all that a driver has set up, and all that it has asked for.
    pub fn lose_state(&mut self) {
        self.host.reset();
        self.ethernet = Ethernet::new(self.host.role);
        self.engine.reset();
        self.firmware.restart();
        for _ in 0..self.frontend.doorbells.len() {
            self.frontend.doorbells.pop();
        }
        self.frontend.doorbells_dropped.store(0, Relaxed);
    }

    /// A function-level reset.
    pub fn reset(&mut self) {
        if !self.condition.is_on_the_bus() {
            return;
        }
        self.counters.resets += 1;
        self.lose_state();
        if self.firmware.recovery == Recovery::Flr && !self.has_real_parent() {
            self.enter(Condition::Running);
        }
        if self.condition == Condition::Running {
            self.host.gate.open();
            self.host.memory.violations.state_was_lost = false;
        }
        self.frontend.close_windows();
        self.update_vfs();
    }
}
