//! The registers that work without the card's lock: all reads, and the doorbells.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use bnxt_hsi::regs::{self, Chip, GrcWindow, Location, firmware_status};
use crossbeam_queue::ArrayQueue;

use crate::profile;
use crate::wire::Alarm;

const WINDOWS: [GrcWindow; 2] = [GrcWindow::PACING, GrcWindow::HEALTH];

/// Where this card has things in its internal register space.
pub(crate) mod grc {
    pub const STATUS: u32 = 0x0320_4120;
    pub const HEARTBEAT: u32 = 0x0320_4130;
    pub const RESET_COUNT: u32 = 0x0320_4140;
    /// Always zero: while the chip resets, nothing can be read.
    pub const RESET_IN_PROGRESS: u32 = 0x0320_4150;
    pub const FIFO: u32 = 0x0450_71a8;
    pub const FIFO_ROOM_SHIFT: u8 = 15;
    pub const FIFO_ROOM_MASK: u32 = 0xffff << FIFO_ROOM_SHIFT;
}

pub(crate) struct Frontend {
    pub chip: Chip,
    /// Each doorbell's offset and value.
    pub doorbells: ArrayQueue<(u32, u64)>,
    pub foreign_doorbells: AtomicU32,
    /// Since the last step.
    pub doorbells_dropped: AtomicU64,
    pub pacing_reads: AtomicU64,
    /// Reads give all ones: for good, or during a reset.
    pub is_removed: AtomicBool,
    pub status: AtomicU32,
    pub heartbeat: AtomicU32,
    pub firmware_resets: AtomicU32,
    /// Raised by whatever may give a sleeping card work or a timer, but for its wire.
    pub alarm: Alarm,
    /// Each BAR that a driver has mapped holds a clone.
    pub mapping: Arc<()>,
    window_pages: [AtomicU32; WINDOWS.len()],
}

impl Frontend {
    pub fn new(chip: Chip) -> Self {
        Self {
            chip,
            doorbells: ArrayQueue::new(profile::doorbell_fifo_depth(chip) as usize),
            foreign_doorbells: AtomicU32::default(),
            doorbells_dropped: AtomicU64::default(),
            pacing_reads: AtomicU64::default(),
            is_removed: AtomicBool::default(),
            status: AtomicU32::new(firmware_status::HEALTHY),
            heartbeat: AtomicU32::default(),
            firmware_resets: AtomicU32::default(),
            alarm: Alarm::default(),
            mapping: Arc::default(),
            window_pages: Default::default(),
        }
    }

    #[inline]
    pub fn ring(&self, offset: usize, value: u64) {
        let is_crowded_out = self.foreign_doorbells.load(Relaxed) != 0 && self.fifo_room() == 0;
        if is_crowded_out || self.doorbells.push((offset as u32, value)).is_err() {
            self.doorbells_dropped.fetch_add(1, Relaxed);
        }
        // The push was sequentially consistent.
        self.alarm.raise();
    }

    fn fifo_room(&self) -> u32 {
        let room = self.doorbells.capacity() - self.doorbells.len();
        (room as u32).saturating_sub(self.foreign_doorbells.load(Relaxed))
    }

    /// A read of BAR0.
    pub fn read(&self, offset: usize) -> u32 {
        if self.is_removed.load(Relaxed) {
            return u32::MAX;
        }
        for (window, page) in WINDOWS.iter().zip(&self.window_pages) {
            if offset == window.selector {
                return page.load(Relaxed);
            }
            if (window.base..window.base + GrcWindow::SIZE).contains(&offset) {
                return self.read_grc(page.load(Relaxed) | (offset - window.base) as u32);
            }
        }
        if offset == regs::FALLBACK_STATUS {
            self.status.load(Relaxed)
        } else {
            0
        }
    }

    fn read_grc(&self, address: u32) -> u32 {
        const STATUS_LOCATION: u32 = regs::STATUS_LOCATOR + size_of::<u32>() as u32;
        match address {
            regs::STATUS_LOCATOR => regs::STATUS_SIGNATURE,
            STATUS_LOCATION => Location::Grc(grc::STATUS).encode(),
            grc::STATUS => self.status.load(Relaxed),
            grc::HEARTBEAT => self.heartbeat.load(Relaxed),
            grc::RESET_COUNT => self.firmware_resets.load(Relaxed),
            grc::FIFO => {
                self.pacing_reads.fetch_add(1, Relaxed);
                // The bits below are another field, which a driver must mask off.
                self.fifo_room() << grc::FIFO_ROOM_SHIFT | 1
            }
            _ => 0,
        }
    }

    /// Takes a write to BAR0 if it is to a window's selector.
    pub fn select_window(&self, offset: usize, value: u32) -> bool {
        let index = WINDOWS.iter().position(|window| window.selector == offset);
        index
            .map(|index| self.window_pages[index].store(GrcWindow::page_of(value), Relaxed))
            .is_some()
    }

    pub fn close_windows(&self) {
        for page in &self.window_pages {
            page.store(0, Relaxed);
        }
    }
}
