//! Virtual functions: what they get from the physical one, and the switch between them.
//!
//! A virtual machine sees each function as a device of its own, so the card acts as if the physical
//! function's driver had created the virtual ones, and answers for that driver as `bnxt_en` would.
//! The physical function takes its virtual functions' locks, and never the other way round.

use std::collections::VecDeque;
use std::mem;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use bnxt_hsi::hwrm::AsyncEvent;
use bnxt_hsi::rcfw::ModifyRoceCc;

use crate::ethernet::Ethernet;
use crate::host::ContextLimits;
use crate::model::{FRAMES_PER_STEP, Model};
use crate::recovery::Condition;
use crate::role::Role;
use crate::wire::{self, Medium, Port};
use crate::{Card, Options};

/// What the physical function's driver is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PfDriver {
    /// Its interface is up.
    Up,
    /// Its interface is down, so the requests that it must approve fail.
    Down,
    /// It has gone, and with it the memory that held every function's contexts.
    Unloaded,
}

/// What a virtual function depends on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Parent {
    pub driver: PfDriver,
    /// The virtual function's part of the backing store.
    pub contexts: Option<ContextLimits>,
    pub has_roce: bool,
    pub has_link: bool,
    pub does_atomics: bool,
    pub ecn: u8,
}

impl Parent {
    /// For a virtual function that is modelled alone.
    pub fn stand_in(driver: PfDriver) -> Self {
        let is_loaded = driver != PfDriver::Unloaded;
        Self {
            driver,
            contexts: is_loaded.then(|| ContextLimits::LARGEST.share(Role::Virtual { index: 0 })),
            has_roce: is_loaded,
            has_link: true,
            does_atomics: true,
            ecn: ModifyRoceCc::TOS_ECN_CAPABLE,
        }
    }
}

/// A physical function's virtual ones, and the way from the switch inside the card to the wire.
pub(crate) struct Family {
    pub vfs: Vec<Card>,
    pub wire: Port,
    switch: Port,
    outbound: VecDeque<Vec<u8>>,
    inbound: VecDeque<Vec<u8>>,
}

impl Family {
    /// Makes a physical function with its virtual ones.
    pub fn build(options: &Options) -> Result<Card, wire::Error> {
        static SWITCHES: AtomicU64 = AtomicU64::new(0);
        // No option can name it, as it has a comma.
        let medium = Medium::Switch(format!("embedded,{}", SWITCHES.fetch_add(1, Relaxed)));
        let wire = Port::open(&wire::Config {
            faults: wire::Faults::default(),
            ..options.wire.clone()
        })?;
        let mut inside = options.clone();
        inside.mtu = options.mtu.into_iter().chain(wire.mtu()).min();
        (inside.wire.medium, inside.wire.pcap) = (medium.clone(), None);
        let card = Card::with_role(&inside, Role::Physical { vfs: options.vfs })?;
        (inside.mac, inside.fault) = (None, None);
        let vfs = (0..options.vfs).map(|index| Card::with_role(&inside, Role::Virtual { index }));
        let family = Self {
            vfs: vfs.collect::<Result<_, _>>()?,
            wire,
            switch: Port::open(&wire::Config {
                medium,
                ..wire::Config::default()
            })?,
            outbound: VecDeque::new(),
            inbound: VecDeque::new(),
        };
        let mut model = card.model();
        model.family = Some(Box::new(family));
        model.each_vf(|vf| vf.faults_for_parent = Some(Vec::new()));
        model.update_vfs();
        drop(model);
        Ok(card)
    }

    /// Passes frames between the switch and the wire, and says whether there were any.
    #[inline(never)]
    pub fn relay(&mut self, now: Instant) -> bool {
        relay(&mut self.switch, &mut self.outbound, &mut self.wire, now)
            | relay(&mut self.wire, &mut self.inbound, &mut self.switch, now)
    }
}

fn relay(from: &mut Port, waiting: &mut VecDeque<Vec<u8>>, to: &mut Port, now: Instant) -> bool {
    if waiting.is_empty() && from.rx.may_have_frames() {
        from.rx
            .poll(FRAMES_PER_STEP, |frame| waiting.push_back(frame.to_vec()));
    }
    let sent = waiting.iter().take_while(|frame| to.tx.send(frame)).count();
    waiting.drain(..sent);
    to.tx.flush(now);
    sent > 0
}

impl Model {
    pub(crate) fn each_vf(&self, mut visit: impl FnMut(&mut Model)) {
        for vf in self.family.iter().flat_map(|family| &family.vfs) {
            visit(&mut vf.model());
        }
    }

    /// Whether it is a virtual function whose physical one is modelled too.
    pub(crate) fn has_real_parent(&self) -> bool {
        self.faults_for_parent.is_some()
    }

    /// Tells the virtual functions how things stand, and learns what they have done.
    pub(crate) fn update_vfs(&mut self) {
        if self.family.is_none() {
            return;
        }
        let contexts = self.firmware.backing_store.total;
        let parent = Parent {
            driver: self.firmware.driver(),
            contexts: contexts.map(|total| {
                total
                    .share(Role::Virtual { index: 0 })
                    .within(self.engine.vf_quota())
            }),
            has_roce: self.engine.is_initialized(),
            has_link: self.firmware.link.is_up(),
            does_atomics: self.host.does_atomics,
            ecn: self.engine.ecn(),
        };
        let (mut registered, mut faults) = (0, Vec::new());
        self.each_vf(|vf| {
            vf.follow(parent);
            vf.firmware.dcb.clone_from(&self.firmware.dcb);
            vf.host.priorities = self.host.priorities;
            registered += u16::from(vf.firmware.is_registered);
            faults.extend(
                vf.faults_for_parent
                    .as_mut()
                    .map(mem::take)
                    .unwrap_or_default(),
            );
        });
        self.firmware.registered_vfs = registered;
        self.due_faults.append(&mut faults);
    }

    /// On a virtual function: acts on the state of the physical one.
    pub(crate) fn follow(&mut self, parent: Parent) {
        let Some(old) = self
            .host
            .parent
            .as_mut()
            .map(|old| mem::replace(old, parent))
        else {
            return;
        };
        let has_left = parent.driver == PfDriver::Unloaded && old.driver != PfDriver::Unloaded;
        if has_left && self.condition == Condition::Running {
            self.post_event(
                AsyncEvent::PF_DRVR_UNLOAD,
                crate::profile::FUNCTION_ID.into(),
            );
        }
        if old.contexts.is_some() && parent.contexts.is_none() && self.firmware.is_registered {
            self.engine.forget_objects();
            self.ethernet = Ethernet::new(self.host.role);
            self.host.memory.violations.state_was_lost = true;
        }
        self.host.context_limits = parent.contexts;
        self.review_atomics();
        if parent.has_link != old.has_link {
            self.sense_link();
        }
    }
}
