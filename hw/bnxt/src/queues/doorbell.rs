//! Ringing doorbells without flooding the card's doorbell FIFO.

use bnxt_hsi::doorbell::{Doorbell, EPOCH, Kind};
use bnxt_vfio::{Bar, DoorbellRegister};

/// Doorbells between two looks at a FIFO that is keeping up; Linux looks as often.
const CALM_INTERVAL: u32 = 512;
/// The FIFO level above which ringing waits, as in Linux.
const THRESHOLD: u32 = 250;
/// The most looks that one doorbell waits for. Then it is rung anyway.
const MAX_LOOKS: u32 = 32;
/// The longest pause between two looks, in spins.
const MAX_PAUSE: u32 = 256;

/// Where a card that wants its doorbells paced shows the room in their FIFO.
#[derive(Clone, Debug)]
pub struct Pacing {
    /// The BAR with the register.
    pub bar: Bar,
    /// The register's offset in it.
    pub offset: usize,
    /// The entries that the FIFO holds.
    pub depth: u32,
    /// The register's bits that count free entries.
    pub room_mask: u32,
    /// Where those bits start.
    pub room_shift: u32,
}

impl Pacing {
    /// The entries in the FIFO. A card that is gone reads as all ones, and so as empty.
    pub fn level(&self) -> u32 {
        let room = (self.bar.read32(self.offset) & self.room_mask).unbounded_shr(self.room_shift);
        self.depth.saturating_sub(room)
    }

    /// Waits, with a bound, for the FIFO to drain. Returns whether it had to.
    fn wait(&self) -> bool {
        let mut looks = 0;
        while looks < MAX_LOOKS && self.level() > THRESHOLD {
            (0..(1 << looks).min(MAX_PAUSE.into())).for_each(|_: u64| std::hint::spin_loop());
            looks += 1;
        }
        looks > 0
    }
}

/// One thread's doorbell register, for all of its queues.
#[derive(Debug)]
pub struct DoorbellWriter {
    register: DoorbellRegister,
    /// Doorbells until the next look at the FIFO.
    countdown: u32,
    interval: u32,
    pacing: Option<Pacing>,
    waits: u64,
}

impl DoorbellWriter {
    /// Rings `register`, paced if the card asks for it.
    pub fn new(register: DoorbellRegister, pacing: Option<Pacing>) -> Self {
        Self {
            register,
            countdown: 1,
            interval: CALM_INTERVAL,
            pacing,
            waits: 0,
        }
    }

    /// Publishes all earlier writes to rings, and rings.
    #[inline(always)]
    pub fn ring(&mut self, doorbell: Doorbell) {
        self.countdown -= 1;
        if self.countdown == 0 {
            return self.pace_and_ring(doorbell);
        }
        self.register.ring(doorbell.0);
    }

    /// How many doorbells have had to wait for the FIFO.
    pub fn waits(&self) -> u64 {
        self.waits
    }

    /// Congestion makes every doorbell look first; calm doubles the interval back.
    #[cold]
    #[inline(never)]
    fn pace_and_ring(&mut self, doorbell: Doorbell) {
        if self.pacing.as_ref().is_some_and(Pacing::wait) {
            self.waits += 1;
            self.interval = 1;
        } else {
            self.interval = (self.interval * 2).min(CALM_INTERVAL);
        }
        self.countdown = self.interval;
        self.register.ring(doorbell.0);
    }
}

/// Turns one ring's free-running count into its doorbell.
///
/// The count's lap bit is the epoch. Adding ones in the gap between their places carries it there.
#[derive(Debug)]
pub(super) struct QueueDoorbell {
    /// The doorbell at index 0, with the gap filled.
    filled: u64,
    not_gap: u64,
    index_mask: u32,
    /// The index and the lap bit.
    lap_mask: u32,
}

impl QueueDoorbell {
    /// `size` is a power of two.
    pub(super) fn new(kind: Kind, size: u32) -> Self {
        let gap = EPOCH - u64::from(size);
        Self {
            filled: Doorbell::roce(kind, 0).0 | gap,
            not_gap: !gap,
            index_mask: size - 1,
            lap_mask: 2 * size - 1,
        }
    }

    pub(super) fn set_id(&mut self, id: u32) {
        self.filled = Doorbell::roce(self.at(0).kind(), id).0 | !self.not_gap;
    }

    pub(super) fn id(&self) -> u32 {
        self.at(0).xid()
    }

    #[inline(always)]
    pub(super) fn size(&self) -> u32 {
        self.index_mask + 1
    }

    #[inline(always)]
    pub(super) fn index(&self, count: u32) -> u32 {
        count & self.index_mask
    }

    #[inline(always)]
    pub(super) fn at(&self, count: u32) -> Doorbell {
        Doorbell((u64::from(count & self.lap_mask) + self.filled) & self.not_gap)
    }
}
