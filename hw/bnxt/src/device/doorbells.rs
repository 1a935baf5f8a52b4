//! The pages of the doorbell BAR, and the FIFO that all of them feed.

use std::ops::Range;

use bnxt_hsi::doorbell::PAGE_SIZE;
use bnxt_hsi::hwrm::{FuncDbrPacingQcfgRequest, FuncQcapsResponse, FuncQcfgResponse};
use bnxt_hsi::regs::{Chip, GrcWindow, Location, P5_DOORBELL_OFFSET, P5_VF_DOORBELL_OFFSET};
use bnxt_vfio::DoorbellRegister;

use super::Device;
use crate::Error;
use crate::firmware::Firmware;
use crate::queues::{DoorbellWriter, Pacing};

const KIB: usize = 1024;

/// A page of doorbells, for the queues of one thread.
#[derive(Clone, Debug)]
pub struct DoorbellPage {
    index: u32,
    register: DoorbellRegister,
    pacing: Option<Pacing>,
}

impl DoorbellPage {
    /// What firmware calls it, when a queue is created.
    pub fn index(&self) -> u32 {
        self.index
    }

    /// A way to ring it.
    pub fn writer(&self) -> DoorbellWriter {
        DoorbellWriter::new(self.register.clone(), self.pacing.clone())
    }
}

pub(super) struct Doorbells {
    chip: Chip,
    /// Where page 0 is. It alone may ring Ethernet rings and NQs.
    first_page: usize,
    privileged: DoorbellRegister,
    /// The indexes of the pages that have not been handed out.
    unused: Range<u32>,
    /// Those of the pages that have come back.
    freed: Vec<u32>,
    pacing: Option<Pacing>,
}

impl Doorbells {
    pub(super) fn locate(
        firmware: &Firmware,
        chip: Chip,
        caps: &FuncQcapsResponse,
        settings: &FuncQcfgResponse,
    ) -> Result<Self, Error> {
        let bar_size = firmware.doorbells.size();
        let bytes = |kib: u16| (usize::from(kib) * KIB).next_multiple_of(PAGE_SIZE);
        let first_page = match chip {
            Chip::P5 if firmware.is_virtual => P5_VF_DOORBELL_OFFSET,
            Chip::P5 => P5_DOORBELL_OFFSET,
            Chip::P7 => bytes(settings.legacy_l2_db_size_kb.get()),
        };
        let privileged = firmware.doorbells.doorbell(first_page).ok_or_else(|| {
            firmware.implausible(format!(
                "the first doorbell is at {first_page:#x}, in a BAR of {bar_size:#x} bytes"
            ))
        })?;
        // The other pages lie after Ethernet's part of the BAR, on a card that sets one apart.
        let ethernet_end = Some(bytes(settings.l2_doorbell_bar_size_kb.get()))
            .filter(|end| (first_page + 1..bar_size).contains(end));
        let pushes = caps.flags.get() & FuncQcapsResponse::FLAGS_WCB_PUSH_MODE != 0;
        let start = match chip {
            Chip::P5 => ethernet_end.filter(|_| pushes).unwrap_or(first_page),
            Chip::P7 => ethernet_end.unwrap_or(bar_size),
        };
        let index = |offset: usize| ((offset - first_page) / PAGE_SIZE) as u32;
        Ok(Self {
            chip,
            first_page,
            privileged,
            unused: index(start) + 1..index(bar_size),
            freed: Vec::new(),
            pacing: None,
        })
    }

    pub(super) fn privileged(&self) -> &DoorbellRegister {
        &self.privileged
    }

    /// Applies firmware's count of pages, which includes the privileged one; 0 is no limit.
    pub(super) fn limit_pages(&mut self, pages: u32) {
        if let Some(others) = pages.checked_sub(1) {
            self.unused.end = self
                .unused
                .end
                .min(self.unused.start.saturating_add(others));
        }
    }

    /// Finds the FIFO's register, if the card wants its doorbells paced.
    pub(super) fn start_pacing(
        &mut self,
        firmware: &mut Firmware,
        caps: &FuncQcapsResponse,
    ) -> Result<(), Error> {
        const PACED: u32 = FuncQcapsResponse::FLAGS_EXT2_DBR_PACING_EXT_SUPPORTED
            | FuncQcapsResponse::FLAGS_EXT2_DBR_PACING_V0_SUPPORTED;
        if caps.flags_ext2.get() & PACED == 0 {
            return Ok(());
        }
        let reply = firmware.call(FuncDbrPacingQcfgRequest::default());
        let Some(reply) = firmware.optional(reply)? else {
            return Ok(());
        };
        let Location::Grc(address) = Location::decode(reply.dbr_stat_db_fifo_reg.get()) else {
            firmware
                .note("doorbells are not paced: the FIFO's register is in an unknown space".into());
            return Ok(());
        };
        firmware
            .control
            .write32(GrcWindow::PACING.selector, GrcWindow::page_of(address));
        let pacing = Pacing {
            bar: firmware.control.clone(),
            offset: GrcWindow::PACING.offset_of(address),
            depth: match reply.dbr_stat_db_max_fifo_depth.get() {
                0 => self.chip.doorbell_fifo_depth(),
                depth => depth,
            },
            room_mask: reply.dbr_stat_db_fifo_reg_fifo_room_mask.get(),
            room_shift: reply.dbr_stat_db_fifo_reg_fifo_room_shift.into(),
        };
        // A register that shows an idle card's FIFO as full would slow every doorbell for ever.
        if pacing.level() >= pacing.depth - 1 {
            firmware.note("doorbells are not paced: the FIFO's register does not work".into());
        } else {
            self.pacing = Some(pacing);
        }
        Ok(())
    }
}

impl Device {
    /// A page that no one else has; or, when there are no more, the shared first one.
    pub fn alloc_doorbell_page(&mut self) -> DoorbellPage {
        let doorbells = &mut self.doorbells;
        let own = doorbells
            .freed
            .pop()
            .or_else(|| doorbells.unused.next())
            .and_then(|index| {
                let register = self
                    .firmware
                    .doorbells
                    .doorbell(doorbells.first_page + index as usize * PAGE_SIZE)?;
                Some(DoorbellPage {
                    index,
                    register,
                    pacing: doorbells.pacing.clone(),
                })
            });
        own.unwrap_or_else(|| self.shared_doorbell_page())
    }

    /// Takes back a page that no queue uses any more.
    pub fn free_doorbell_page(&mut self, page: DoorbellPage) {
        let freed = &mut self.doorbells.freed;
        if page.index != 0 && !freed.contains(&page.index) {
            freed.push(page.index);
        }
    }

    pub(crate) fn shared_doorbell_page(&self) -> DoorbellPage {
        DoorbellPage {
            index: 0,
            register: self.doorbells.privileged.clone(),
            pacing: self.doorbells.pacing.clone(),
        }
    }
}
