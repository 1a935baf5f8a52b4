//! A send queue: fetching and checking its requests, and reporting their completion.

use bnxt_hsi::cqe;
use bnxt_hsi::rcfw::requester_error;
use bnxt_hsi::wqe::{
    self, HEADER_SLOTS, MsnSearch, PsnSearch, SLOT_SIZE, STATIC_SLOTS, VARIABLE_MAX_SGES, flags,
    kind,
};
use bnxt_roce::Psn;
use zerocopy::{FromBytes, IntoBytes, transmute};

use super::Shared;
use super::cq::Completion;
use super::failure::SendError;
use super::keys::{AccessError, Claim, Keys, LOCAL_READ};
use super::position::{Position, WorkRing};
use super::qp::Identity;
use super::wqe::{Buffers, USUAL_SLOTS, Wqe};
use crate::host::{DmaFault, Host, Memory, PageList};

/// The sizes that `CREATE_QP` gives a send queue.
#[derive(Clone, Copy, Debug)]
pub(super) struct Geometry {
    /// In slots if `is_variable`, else in requests. Doorbells count the same way.
    pub size: u32,
    pub is_variable: bool,
    pub max_entries: usize,
    pub table: SearchTable,
}

/// What follows the requests, to tell hardware where a PSN lies when it has to resend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SearchTable {
    None,
    Psn,
    Msn,
}

impl Geometry {
    #[inline]
    fn slots_per_index(&self) -> u32 {
        if self.is_variable {
            1
        } else {
            STATIC_SLOTS as u32
        }
    }

    #[inline]
    fn ring_slots(&self) -> u32 {
        self.size * self.slots_per_index()
    }

    fn msn_entries(&self) -> u32 {
        self.size.next_power_of_two() >> u32::from(self.is_variable)
    }

    /// The bytes in the ring and its table.
    pub fn bytes(&self) -> u64 {
        let table = match self.table {
            SearchTable::None => 0,
            SearchTable::Psn => self.size as usize * size_of::<PsnSearch>(),
            SearchTable::Msn => self.msn_entries() as usize * size_of::<MsnSearch>(),
        };
        (self.ring_slots() as usize * SLOT_SIZE + table) as u64
    }
}

/// Names a request that has been fetched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Work {
    /// Where it starts, as a doorbell counts.
    index: u32,
    slots: u8,
    flags: u8,
}

pub(super) struct SendQueue {
    pub ring: WorkRing,
    pub cq: u32,
    pub geometry: Geometry,
    /// The request that was last read, which `loaded` names.
    pub wqe: Wqe,
    loaded: Option<Work>,
    /// A request came before RTS, when the host could not know its PSNs.
    pub was_posted_early: bool,
    pages: PageList,
    /// Flags that every request has.
    forced_flags: u8,
    /// The next request to start.
    next: Position,
    next_msn: u32,
    /// No request has been checked since the QP was reset.
    may_restart_msn: bool,
    /// How many requests have completed, modulo the size; and that count as of the last signalled
    /// one, and as of the last report.
    completed: u32,
    signalled: u32,
    reported: u32,
}

impl SendQueue {
    pub fn new(pages: PageList, geometry: Geometry, cq: u32, signals_all: bool) -> Self {
        Self {
            ring: WorkRing::new(geometry.size),
            cq,
            geometry,
            wqe: Wqe::new(),
            loaded: None,
            was_posted_early: false,
            pages,
            forced_flags: if signals_all { flags::SIGNAL } else { 0 },
            next: Position::default(),
            next_msn: 0,
            may_restart_msn: false,
            completed: 0,
            signalled: 0,
            reported: 0,
        }
    }

    /// The MSN table may go on where it was, as in Linux, or start again. What a card does is not known.
    pub fn reset(&mut self) {
        self.may_restart_msn = true;
        self.ring.reset();
        (self.next, self.was_posted_early) = (self.ring.consumer, false);
        (self.completed, self.signalled, self.reported, self.loaded) = (0, 0, 0, None);
    }

    #[inline]
    pub fn has_request(&self) -> bool {
        self.next != self.ring.producer
    }

    /// Whether a request has been posted and not completed.
    pub fn is_busy(&self) -> bool {
        self.ring.consumer != self.ring.producer
    }

    /// How many requests need no flush, modulo the size.
    pub fn finished(&self) -> u16 {
        self.completed as u16
    }

    /// Reads the next request and checks its size. It stays next until [`Self::start`].
    #[inline(always)]
    pub fn fetch(&mut self, memory: &mut Memory) -> Result<Work, SendError> {
        self.loaded = None;
        self.load(memory, self.next.index, USUAL_SLOTS)?;
        let header: wqe::Send = self.wqe.header();
        // These kinds have a fixed size, and other uses for the field.
        let slots = match header.wqe_type {
            kind::COMPARE_AND_SWAP | kind::FETCH_AND_ADD => USUAL_SLOTS as u8,
            kind::BIND | kind::LOCAL_INVALIDATE | kind::FAST_REGISTER => HEADER_SLOTS as u8,
            _ => header.wqe_size,
        };
        let work = Work {
            index: self.next.index,
            slots,
            flags: header.flags | self.forced_flags,
        };
        let most = if self.geometry.is_variable {
            HEADER_SLOTS + VARIABLE_MAX_SGES
        } else {
            STATIC_SLOTS
        };
        if !(HEADER_SLOTS..=most).contains(&slots.into()) {
            return Err(SendError::malformed(
                requester_error::WQE_FORMAT,
                format!("has {slots} slots"),
            ));
        }
        if self.span(work) > self.ring.producer.after(self.next, self.ring.size) {
            let problem = format!(
                "has {slots} slots, and the doorbell is at {}",
                self.ring.producer
            );
            return Err(SendError::malformed(
                requester_error::PRODUCER_MISMATCH,
                problem,
            ));
        }
        if u32::from(slots) > USUAL_SLOTS {
            self.load(memory, work.index, slots.into())?;
        }
        self.loaded = Some(work);
        Ok(work)
    }

    /// Checks that the fetched request's data adds up to `length`.
    #[inline(always)]
    pub fn check_length(&self, work: Work, claim: Claim, length: u32) -> Result<(), SendError> {
        let buffers = self.buffers(work, claim);
        let entries = buffers.entries.len();
        let is_consistent = if work.flags & flags::INLINE != 0 {
            claim.rights == LOCAL_READ && (length as usize).div_ceil(SLOT_SIZE) == entries
        } else {
            entries <= self.geometry.max_entries && buffers.capacity() == u64::from(length)
        };
        if is_consistent {
            Ok(())
        } else {
            Err(self.inconsistent(work, buffers, length))
        }
    }

    #[cold]
    fn inconsistent(&self, work: Work, buffers: Buffers<'_>, length: u32) -> SendError {
        let problem = format!(
            "has flags {:#x} and length {length}, but {} slots of data that as entries add up to {}, \
             on a QP made for {} entries",
            work.flags,
            buffers.entries.len(),
            buffers.capacity(),
            self.geometry.max_entries
        );
        SendError::malformed(requester_error::WQE_FORMAT, problem)
    }

    /// Checks the keys of the fetched request.
    #[inline]
    pub fn check_keys(&self, keys: &Keys, work: Work, claim: Claim) -> Result<(), AccessError> {
        if work.flags & flags::INLINE == 0 {
            self.buffers(work, claim).check(keys)?;
        }
        Ok(())
    }

    /// Checks the table's entry for the fetched request, which takes the PSNs `first..next`.
    /// Hardware would read it only to resend, when a mistake is hardest to find.
    #[inline]
    pub fn check_search_entry(
        &mut self,
        memory: &mut Memory,
        work: Work,
        first: Psn,
        next: Psn,
    ) -> Result<(), SendError> {
        let found = if self.geometry.table == SearchTable::Msn {
            let mut entry: MsnSearch = self.search_entry(memory, self.next_msn)?;
            if std::mem::take(&mut self.may_restart_msn)
                && (entry.start_psn(), entry.start_slot()) != (first.get(), 0)
            {
                self.next_msn = 0;
                entry = self.search_entry(memory, 0)?;
            }
            (entry.start_psn(), entry.next_psn(), entry.start_slot())
        } else {
            let entry: PsnSearch = self.search_entry(memory, work.index)?;
            (entry.start_psn(), entry.next_psn(), entry.start_slot.get())
        };
        // In static mode Linux's kernel driver counts slots here, and its library requests.
        let slot = work.index * self.geometry.slots_per_index();
        if ![slot, work.index]
            .iter()
            .any(|start| found == (first.get(), next.get(), *start as u16))
        {
            let (table, (found_first, found_next, found_slot)) = (self.geometry.table, found);
            let problem = format!(
                "takes the PSNs {first} to {next} at slot {slot}, but the {table:?} table has \
                 {found_first:#08x} to {found_next:#08x} at slot {found_slot}"
            );
            return Err(SendError::malformed(
                requester_error::RETRANSMIT_SETUP,
                problem,
            ));
        }
        self.next_msn = (self.next_msn + 1) & (self.geometry.msn_entries() - 1);
        Ok(())
    }

    /// Moves past the fetched request.
    #[inline]
    pub fn start(&mut self, work: Work) {
        self.next.advance(self.span(work), self.ring.size);
    }

    /// Reads a started request again, as hardware does: the host must not have reused its slots.
    #[inline]
    pub fn reload(&mut self, memory: &mut Memory, work: Work) -> Result<(), DmaFault> {
        if self.loaded.replace(work) != Some(work) {
            self.load(memory, work.index, work.slots.into())?;
        }
        Ok(())
    }

    /// The loaded request's scatter/gather list.
    #[inline(always)]
    pub fn buffers(&self, work: Work, claim: Claim) -> Buffers<'_> {
        Buffers {
            entries: &self.wqe.body[..usize::from(work.slots) - HEADER_SLOTS],
            claim,
        }
    }

    /// Fetches part of the loaded request's payload.
    #[inline(always)]
    pub fn gather(
        &self,
        memory: &mut Memory,
        keys: &Keys,
        owner: &Identity,
        work: Work,
        offset: u32,
        into: &mut [u8],
    ) -> Result<(), AccessError> {
        if work.flags & flags::INLINE == 0 {
            return self
                .buffers(work, owner.claim(LOCAL_READ))
                .gather(memory, keys, offset, into);
        }
        // Inline data is shorter than any MTU, so it is never split.
        into.copy_from_slice(&self.wqe.body.as_bytes()[..into.len()]);
        Ok(())
    }

    /// Retires the oldest request.
    #[inline]
    pub fn complete(&mut self, work: Work) {
        self.ring.consumer.advance(self.span(work), self.ring.size);
        self.completed = self.count_after(self.completed);
        if work.flags & flags::SIGNAL != 0 {
            self.signalled = self.completed;
        }
    }

    /// Writes one entry for all the signalled requests that have completed since the last.
    #[inline]
    pub fn report(&mut self, host: &mut Host, shared: &mut Shared, owner: &Identity) {
        if self.signalled != self.reported {
            self.reported = self.signalled;
            self.post(host, shared, owner, self.reported, cqe::STATUS_OK);
        }
    }

    /// Completes the oldest request with a failure.
    pub fn report_failure(
        &mut self,
        host: &mut Host,
        shared: &mut Shared,
        owner: &Identity,
        status: u8,
    ) {
        // Linux's library blames the oldest request that it has not seen complete.
        self.signalled = self.completed;
        self.report(host, shared, owner);
        self.completed = self.count_after(self.completed);
        let index = if self.geometry.is_variable {
            self.ring.consumer.index
        } else {
            self.completed
        };
        self.post(host, shared, owner, index, status);
    }

    fn post(&self, host: &mut Host, shared: &mut Shared, owner: &Identity, index: u32, status: u8) {
        let entry = cqe::Request {
            qp_handle: owner.handle.into(),
            sq_consumer: (index as u16).into(),
            type_toggle: cqe::kind::REQUEST,
            status,
            ..cqe::Request::default()
        };
        let is_solicited = status != cqe::STATUS_OK;
        shared.cqs.post(
            host,
            shared.creq,
            Completion::new(self.cq, owner, is_solicited),
            transmute!(entry),
        );
    }

    #[inline]
    fn count_after(&self, count: u32) -> u32 {
        if count + 1 == self.ring.size {
            0
        } else {
            count + 1
        }
    }

    /// How far a request moves the doorbell's index.
    #[inline]
    fn span(&self, work: Work) -> u32 {
        if self.geometry.is_variable {
            work.slots.into()
        } else {
            1
        }
    }

    #[inline(always)]
    fn load(&mut self, memory: &mut Memory, index: u32, slots: u32) -> Result<(), DmaFault> {
        let first = index * self.geometry.slots_per_index();
        self.wqe.load(
            memory,
            &self.pages,
            self.geometry.ring_slots(),
            first,
            slots,
        )
    }

    #[inline]
    fn search_entry<T: FromBytes + IntoBytes>(
        &self,
        memory: &mut Memory,
        index: u32,
    ) -> Result<T, DmaFault> {
        let offset =
            self.geometry.ring_slots() as usize * SLOT_SIZE + index as usize * size_of::<T>();
        let mut entry = T::new_zeroed();
        memory.read_paged(
            &self.pages,
            offset as u64,
            entry.as_mut_bytes(),
            "a PSN or MSN table entry",
        )?;
        Ok(entry)
    }
}
