//! Notification queues: how an armed CQ or SRQ reaches a thread that sleeps.
//!
//! An armed queue posts one entry on its NQ, which raises that NQ's MSI-X vector. Whoever drains
//! the NQ enables the queue for arming again, and passes the entry's toggle to whoever arms it.
//! One NQ is drained by [`Device::poll_event`]; each [`CompletionChannel`] has another, while
//! vectors last.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use bnxt_hsi::cqe::{Notification, notification};
use bnxt_hsi::doorbell::{Doorbell, Kind};
use bnxt_hsi::rcfw::NQ_ID_MASK;
use bnxt_vfio::{DoorbellRegister, EventFd};
use zerocopy::transmute;

use super::Device;
use super::arming::{Arming, Notifications};
use super::function::vector;
use crate::error::at_most;
use crate::firmware::{Firmware, Held};
use crate::ring::{Dialect, Ring};
use crate::{Config, CqId, Error, Event, SrqId};

/// The most entries taken between two doorbells. A queue posts no second entry before its first has
/// been taken, so an NQ needs this much room beyond an entry for each of its queues.
const BUDGET: u32 = 128;
/// The size of Linux's NQs.
const MAX_ENTRIES: u32 = 128 * 1024;
/// The CQs on a channel's own NQ, which then fills one page. Any more are relayed.
const CHANNEL_CQS: u32 = 127;
/// How long Linux waits for the last notifications of a destroyed CQ.
const DESTROY_WAIT: Duration = Duration::from_millis(10);
/// A device that has failed raises no interrupt, but its recovery goes by the clock.
const FAILED_SLEEP: Duration = Duration::from_millis(100);

/// A queue that notifies.
struct Subscriber {
    queue: Held,
    notifications: Notifications,
    /// Its channel's descriptor, if it has a channel.
    channel: Option<EventFd>,
    /// It is being destroyed, so its id must not be rung.
    is_retired: bool,
}

struct Nq {
    ring: Ring,
    privileged: DoorbellRegister,
    /// By handle. No handle is used twice, so a late entry reaches no successor.
    subscribers: BTreeMap<u64, Subscriber>,
}

#[derive(Clone)]
struct SharedNq(Arc<Mutex<Nq>>);

impl SharedNq {
    fn create(
        firmware: &mut Firmware,
        privileged: &DoorbellRegister,
        queues: u32,
        vector: u16,
    ) -> Result<Self, Error> {
        let entries = (queues + BUDGET + 1).min(MAX_ENTRIES);
        let doorbell = (privileged, Dialect::Roce);
        let ring = Ring::create_nq(firmware, Held::RoceNq, doorbell, entries, vector)?;
        ring.notify(Kind::NqArm);
        Ok(Self(Arc::new(Mutex::new(Nq {
            ring,
            privileged: privileged.clone(),
            subscribers: BTreeMap::new(),
        }))))
    }

    fn lock(&self) -> MutexGuard<'_, Nq> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Nq {
    /// Takes a bounded number of entries, and arms the NQ, which interrupts again if any are left.
    fn drain(&mut self, mut notified: impl FnMut(&Subscriber)) {
        let mut taken = 0;
        while taken < BUDGET
            && let Some(entry) = self.ring.pop()
        {
            taken += 1;
            let entry: Notification = transmute!(entry);
            let handle =
                u64::from(entry.handle_high.get()) << u32::BITS | u64::from(entry.handle_low.get());
            let kind = entry.type_toggle & notification::KIND_MASK;
            // Linux ignores the other kinds too.
            if let (notification::CQ | notification::SRQ, Some(subscriber)) =
                (kind, self.subscribers.get(&handle))
            {
                (subscriber.notifications).record(entry.type_toggle >> notification::TOGGLE_SHIFT);
                if !subscriber.is_retired {
                    subscriber.enable(&self.privileged);
                    notified(subscriber);
                }
            }
        }
        if taken > 0 {
            self.ring.notify(Kind::NqArm);
        }
    }
}

impl Subscriber {
    fn enable(&self, privileged: &DoorbellRegister) {
        let doorbell = match self.queue {
            Held::Cq(cq) => Doorbell::roce(Kind::CqArmEnable, cq.0),
            Held::Srq(srq) => Doorbell::roce(Kind::SrqArmEnable, srq.0),
            _ => return,
        };
        privileged.ring(doorbell.with_toggle(self.notifications.toggle()).0);
    }

    /// Tells its channel, or else `events`.
    fn announce(&self, events: &mut VecDeque<Event>) {
        match (&self.channel, self.queue) {
            (Some(channel), _) => channel.signal(),
            (None, Held::Cq(cq)) => events.push_back(Event::CqNotified(cq)),
            (None, Held::Srq(srq)) => events.push_back(Event::SrqLimitReached(srq)),
            (None, _) => {}
        }
    }
}

/// A descriptor that becomes readable when one of its armed CQs has a completion.
///
/// To sleep: [`acknowledge`](Self::acknowledge), arm each CQ, look at each again, and then wait.
#[derive(Clone)]
pub struct CompletionChannel {
    event_fd: EventFd,
    /// Without one, [`Device::poll_event`] relays its notifications.
    nq: Option<SharedNq>,
}

impl CompletionChannel {
    /// The descriptor. Anything else that should end the wait may signal it too.
    pub fn event_fd(&self) -> &EventFd {
        &self.event_fd
    }

    /// Whether the card interrupts it directly.
    pub fn has_own_vector(&self) -> bool {
        self.nq.is_some()
    }

    /// Makes the descriptor unreadable, and lets the CQs that have notified be armed again.
    pub fn acknowledge(&self) {
        self.event_fd.clear();
        if let Some(nq) = &self.nq {
            nq.lock().drain(|_| {});
        }
    }
}

impl std::fmt::Debug for CompletionChannel {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "CompletionChannel({:?})", self.event_fd)
    }
}

/// What firmware must be told of a new queue's notifications.
pub(super) struct Subscription {
    pub handle: u64,
    pub nq_id: u16,
    nq: SharedNq,
    channel: Option<EventFd>,
}

/// A device's interrupts and its NQs for RoCE.
pub(super) struct Notifier {
    /// By MSI-X vector.
    interrupts: Vec<EventFd>,
    unused_vector: u16,
    common: SharedNq,
    last_handle: u64,
    /// The NQ and the handle of each CQ and SRQ.
    homes: BTreeMap<Held, (SharedNq, u64)>,
}

impl Notifier {
    pub(super) fn start(
        firmware: &mut Firmware,
        config: &Config,
        privileged: &DoorbellRegister,
        interrupts: Vec<EventFd>,
    ) -> Result<Self, Error> {
        let queues = 2 * config.max_qps + config.max_srqs;
        Ok(Self {
            interrupts,
            unused_vector: vector::COUNT,
            common: SharedNq::create(firmware, privileged, queues, vector::ROCE_NQ)?,
            last_handle: 0,
            homes: BTreeMap::new(),
        })
    }

    /// Arms each NQ again, and enables each of its queues for arming.
    pub(super) fn ring_again(&self) {
        self.common.lock().ring.notify(Kind::NqArm);
        for (nq, handle) in self.homes.values() {
            let nq = nq.lock();
            nq.ring.notify(Kind::NqArm);
            nq.subscribers[handle].enable(&nq.privileged);
        }
    }

    /// For a queue that is about to be created.
    pub(super) fn subscription(&mut self, channel: Option<&CompletionChannel>) -> Subscription {
        let own = channel.and_then(|channel| channel.nq.as_ref());
        let nq = own
            .filter(|nq| nq.lock().subscribers.len() < CHANNEL_CQS as usize)
            .unwrap_or(&self.common);
        self.last_handle += 1;
        Subscription {
            handle: self.last_handle,
            nq_id: nq.lock().ring.id() & NQ_ID_MASK,
            nq: nq.clone(),
            channel: channel.map(|channel| channel.event_fd.clone()),
        }
    }

    /// Lets a queue that has been created be armed.
    pub(super) fn subscribe(&mut self, subscription: Subscription, queue: Held) {
        let Subscription { handle, nq, .. } = subscription;
        let subscriber = Subscriber {
            queue,
            notifications: Notifications::default(),
            channel: subscription.channel,
            is_retired: false,
        };
        subscriber.enable(&nq.lock().privileged);
        nq.lock().subscribers.insert(handle, subscriber);
        self.homes.insert(queue, (nq, handle));
    }
}

impl Device {
    /// A channel for the CQs of one thread. It lasts as long as the device. The first
    /// [`Config::channels`] get an MSI-X vector of their own, if the function has that many.
    pub fn create_channel(&mut self) -> Result<CompletionChannel, Error> {
        self.firmware.begin("creating a completion channel");
        let vector = self.notifier.unused_vector;
        let Some(event_fd) = self.notifier.interrupts.get(usize::from(vector)).cloned() else {
            let event_fd = self.firmware.pci(|_| EventFd::new())?;
            return Ok(CompletionChannel { event_fd, nq: None });
        };
        let privileged = self.doorbells.privileged();
        let nq = SharedNq::create(&mut self.firmware, privileged, CHANNEL_CQS, vector)?;
        self.notifier.unused_vector += 1;
        Ok(CompletionChannel {
            event_fd,
            nq: Some(nq),
        })
    }

    /// What the owner of `cq` needs in order to arm it.
    pub fn arming(&self, cq: CqId) -> Result<Arming, Error> {
        self.notifications(Held::Cq(cq)).map(Arming::new)
    }

    fn notifications(&self, queue: Held) -> Result<Notifications, Error> {
        let (nq, handle) = self.home(queue)?;
        Ok(nq.lock().subscribers[&handle].notifications.clone())
    }

    fn home(&self, queue: Held) -> Result<(SharedNq, u64), Error> {
        let home = self.notifier.homes.get(&queue).cloned();
        home.ok_or_else(|| self.firmware.no_such(queue))
    }

    /// Asks for one [`Event::SrqLimitReached`] when fewer than `limit` requests are left in `srq`.
    /// A limit of 0 takes the wish back.
    pub fn arm_srq(&mut self, srq: SrqId, limit: u32) -> Result<(), Error> {
        let step = self.firmware.begin("setting an SRQ's limit");
        self.firmware.check_alive()?;
        at_most(step, "the limit", limit, self.limits.srq_depth)?;
        // The card ignores a doorbell whose toggle an entry has overtaken.
        self.collect_notifications();
        let toggle = self.notifications(Held::Srq(srq))?.toggle();
        let doorbell = Doorbell::roce(Kind::SrqArm, srq.0).with_index(limit);
        (self.doorbells.privileged()).ring(doorbell.with_toggle(toggle).0);
        Ok(())
    }

    /// The descriptors that become readable when [`poll_event`](Self::poll_event) or
    /// [`receive_frame`](Self::receive_frame) has something. They never change.
    pub fn interrupts(&self) -> Vec<EventFd> {
        self.notifier.interrupts[..vector::COUNT.into()].to_vec()
    }

    /// Clears and arms the [`interrupts`](Self::interrupts), and says when the device needs a poll
    /// even without one. `None` if it needs one now.
    pub fn prepare_sleep(&mut self) -> Option<Instant> {
        for interrupt in &self.notifier.interrupts[..vector::COUNT.into()] {
            interrupt.clear();
        }
        if self.reported.is_some() {
            return Some(self.firmware.now() + FAILED_SLEEP);
        }
        let is_busy = !self.events.is_empty()
            || self.firmware.failure().is_some()
            || self.firmware.has_roce_events()
            || self.notifier.common.lock().ring.peek(0).is_some()
            || !self.ethernet.arm();
        self.firmware.next_health_check().filter(|_| !is_busy)
    }

    pub(super) fn collect_notifications(&mut self) {
        let mut nq = self.notifier.common.lock();
        nq.drain(|subscriber| subscriber.announce(&mut self.events));
    }

    /// Destroys a CQ or an SRQ, which notifies nobody afterwards.
    pub(super) fn destroy_subscriber(&mut self, queue: Held) -> Result<(), Error> {
        let (nq, handle) = self.home(queue)?;
        let retire = |is_retired| {
            let mut nq = nq.lock();
            let subscriber = nq.subscribers.get_mut(&handle);
            subscriber.expect("it has a home").is_retired = is_retired;
        };
        retire(true);
        let destroyed = match queue {
            Held::Cq(cq) => self.destroy_cq_and_wait(cq, &nq, handle),
            _ => self.firmware.release(queue),
        };
        if destroyed.is_err() {
            retire(false);
            let nq = nq.lock();
            nq.subscribers[&handle].enable(&nq.privileged);
            return destroyed;
        }
        nq.lock().subscribers.remove(&handle);
        self.notifier.homes.remove(&queue);
        self.events.retain(|event| match *event {
            Event::CqNotified(cq) => queue != Held::Cq(cq),
            Event::SrqLimitReached(srq) => queue != Held::Srq(srq),
            _ => true,
        });
        Ok(())
    }

    /// Takes the CQ's last notifications off its NQ, whose room is counted by the CQs that exist.
    fn destroy_cq_and_wait(&mut self, cq: CqId, nq: &SharedNq, handle: u64) -> Result<(), Error> {
        let Some(total) = self.firmware.destroy_cq(cq)? else {
            return Ok(());
        };
        let deadline = self.firmware.now() + DESTROY_WAIT;
        loop {
            let mut locked = nq.lock();
            locked.drain(|subscriber| subscriber.announce(&mut self.events));
            let seen = locked.subscribers[&handle].notifications.count();
            drop(locked);
            if seen == total || self.firmware.now() >= deadline {
                return Ok(());
            }
            self.firmware.relax();
        }
    }
}
