//! The rings that `RING_ALLOC` creates: Ethernet descriptors and completions, NQs and the CREQ.

use bnxt_dma::DmaBuf;
use bnxt_hsi::doorbell::{Doorbell, Kind};
use bnxt_hsi::hwrm::RingAllocRequest;
use bnxt_hsi::l2::{ENTRY_SIZE, VALID_BYTE};
use bnxt_vfio::DoorbellRegister;
use zerocopy::{Immutable, IntoBytes};

use crate::firmware::{Firmware, Held};
use crate::queues::{PageList, PageUse};
use crate::{Error, PAGE_SHIFT};

/// The size of a ring that the host fills: Linux's default.
pub(crate) const DESCRIPTORS: u32 = 512;
/// The size of a ring that the card fills: Linux's default, and more than those can cause.
pub(crate) const COMPLETIONS: u32 = 2048;

pub(crate) type Entry = [u8; ENTRY_SIZE];

/// Which form of doorbell a ring takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Dialect {
    Roce,
    /// With neither valid bit nor epoch.
    EthernetP5,
    EthernetP7,
}

/// A ring that either the host or the card fills. Its memory is never used for anything else.
pub(crate) struct Ring {
    memory: DmaBuf,
    _pages: PageList,
    /// A power of two.
    entries: u32,
    /// How many entries the host has ever written, or ever read.
    position: u32,
    id: u16,
    dialect: Dialect,
    doorbell: DoorbellRegister,
}

impl Ring {
    /// Creates the kind of ring that `role` stands for. `request` has all but its memory and type.
    pub(crate) fn create(
        firmware: &mut Firmware,
        role: fn(u16) -> Held,
        (doorbell, dialect): (&DoorbellRegister, Dialect),
        entries: u32,
        request: RingAllocRequest,
    ) -> Result<Self, Error> {
        let entries = entries.next_power_of_two();
        let memory = firmware
            .dma
            .alloc(entries as usize * ENTRY_SIZE, "a ring")?;
        let pages = PageList::build(
            &firmware.dma,
            memory.iova(),
            memory.len(),
            PAGE_SHIFT,
            PageUse::Ring,
            1,
        )?;
        let address = pages.address();
        let reply = firmware.call(RingAllocRequest {
            ring_type: role(0).ring_type(),
            length: entries.into(),
            page_tbl_addr: address.iova.into(),
            page_tbl_depth: address.level,
            page_size: PAGE_SHIFT as u8,
            ..request
        })?;
        let id = reply.ring_id.get();
        firmware.hold(role(id));
        Ok(Self {
            memory,
            _pages: pages,
            entries,
            position: 0,
            id,
            dialect,
            doorbell: doorbell.clone(),
        })
    }

    /// Creates an NQ or the CREQ, on the MSI-X `vector`.
    pub(crate) fn create_nq(
        firmware: &mut Firmware,
        role: fn(u16) -> Held,
        doorbell: (&DoorbellRegister, Dialect),
        entries: u32,
        vector: u16,
    ) -> Result<Self, Error> {
        let request = RingAllocRequest {
            logical_id: vector.into(),
            int_mode: RingAllocRequest::INT_MODE_MSIX,
            ..Default::default()
        };
        Self::create(firmware, role, doorbell, entries, request)
    }

    pub(crate) fn id(&self) -> u16 {
        self.id
    }

    pub(crate) fn entries(&self) -> u32 {
        self.entries
    }

    fn offset(&self, position: u32) -> usize {
        (position % self.entries) as usize * ENTRY_SIZE
    }

    fn on_odd_lap(&self, position: u32) -> bool {
        position & self.entries != 0
    }

    /// The entry so many after the next, if the card has written it.
    pub(crate) fn peek(&self, ahead: u32) -> Option<Entry> {
        let position = self.position.wrapping_add(ahead);
        let offset = self.offset(position);
        let valid = self.memory.load_u8(offset + VALID_BYTE) & 1 != 0;
        (valid != self.on_odd_lap(position)).then(|| self.memory.read(offset))
    }

    pub(crate) fn skip(&mut self, entries: u32) {
        self.position = self.position.wrapping_add(entries);
    }

    pub(crate) fn pop(&mut self) -> Option<Entry> {
        self.peek(0).inspect(|_| self.skip(1))
    }

    /// Writes the next descriptor. The caller knows that there is room.
    pub(crate) fn push(&mut self, descriptor: &(impl IntoBytes + Immutable)) {
        self.memory.write(self.offset(self.position), descriptor);
        self.skip(1);
    }

    /// Tells the card how far the host has come.
    pub(crate) fn notify(&self, kind: Kind) {
        self.notify_with_toggle(kind, 0);
    }

    /// As [`notify`](Self::notify), for a doorbell that arms a completion ring.
    pub(crate) fn notify_with_toggle(&self, kind: Kind, toggle: u8) {
        let (id, epoch) = (self.id.into(), self.on_odd_lap(self.position));
        let doorbell = match self.dialect {
            Dialect::Roce => Doorbell::roce(kind, id).with_epoch(epoch),
            Dialect::EthernetP5 => Doorbell::l2(kind, id),
            Dialect::EthernetP7 => Doorbell::l2(kind, id).with_valid(true).with_epoch(epoch),
        };
        self.doorbell.ring(
            doorbell
                .with_index(self.position % self.entries)
                .with_toggle(toggle)
                .0,
        );
    }
}
