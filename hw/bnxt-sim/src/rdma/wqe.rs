//! A copy of a work request, and the movement of data through its scatter/gather list.

use bnxt_hsi::wqe::{HEADER_SLOTS, SLOT_SIZE, Sge, VARIABLE_MAX_SGES};
use bnxt_roce::rc::Denial;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::keys::{AccessError, Claim, Keys};
use crate::host::{DmaFault, Memory, PageList};

pub(super) const HEADER_SIZE: usize = HEADER_SLOTS * SLOT_SIZE;
/// The usual request has one entry, and is fetched in one read before its size is known.
pub(super) const USUAL_SLOTS: u32 = HEADER_SLOTS as u32 + 1;

/// The slots in a 64-byte line.
const LINE_SLOTS: u32 = 64 / SLOT_SIZE as u32;

/// Only as many slots are current as were last read.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Wqe {
    header: [u8; HEADER_SIZE],
    pub body: [Sge; VARIABLE_MAX_SGES],
}

impl Wqe {
    pub fn new() -> Self {
        Self::new_zeroed()
    }

    /// Copies `slots` slots from slot `first` of a ring of `ring_slots`, wrapping at its end.
    #[inline(always)]
    pub fn load(
        &mut self,
        memory: &mut Memory,
        ring: &PageList,
        ring_slots: u32,
        first: u32,
        slots: u32,
    ) -> Result<(), DmaFault> {
        const WHAT: &str = "a work request";
        let offset = u64::from(first) * SLOT_SIZE as u64;
        let bytes = &mut self.as_mut_bytes()[..slots as usize * SLOT_SIZE];
        memory.descriptor_lines += u64::from((first % LINE_SLOTS + slots).div_ceil(LINE_SLOTS));
        if first + slots <= ring_slots {
            return memory.read_paged(ring, offset, bytes, WHAT);
        }
        let (before, after) = bytes.split_at_mut((ring_slots - first) as usize * SLOT_SIZE);
        memory.read_paged(ring, offset, before, WHAT)?;
        memory.read_paged(ring, 0, after, WHAT)
    }

    /// The header, seen as a `T`.
    #[inline(always)]
    pub fn header<T: FromBytes + IntoBytes>(&self) -> T {
        let mut header = T::new_zeroed();
        header.as_mut_bytes().copy_from_slice(&self.header);
        header
    }
}

/// A scatter/gather list, and the right by which it is used.
#[derive(Clone, Copy)]
pub(super) struct Buffers<'a> {
    pub entries: &'a [Sge],
    pub claim: Claim,
}

impl Buffers<'_> {
    #[inline(always)]
    pub fn capacity(&self) -> u64 {
        let length = |entry: &Sge| u64::from(entry.length.get());
        match self.entries {
            [only] => length(only),
            entries => entries.iter().map(length).sum(),
        }
    }

    /// Checks every entry's key and range.
    #[inline]
    pub fn check(&self, keys: &Keys) -> Result<(), Denial> {
        let mut entries = self.entries.iter().filter(|entry| entry.length != 0);
        entries.try_for_each(|entry| {
            keys.check(
                self.claim,
                entry.lkey.get(),
                entry.address.get(),
                entry.length.get(),
            )
        })
    }

    #[inline(always)]
    pub fn gather(
        &self,
        memory: &mut Memory,
        keys: &Keys,
        offset: u32,
        into: &mut [u8],
    ) -> Result<(), AccessError> {
        if let Some((key, address)) = self.in_first(offset, into.len()) {
            return keys.read(memory, self.claim, key, address, into);
        }
        let claim = self.claim;
        Self::each_piece(
            self.entries,
            offset,
            into.len(),
            move |key, address, piece| keys.read(memory, claim, key, address, &mut into[piece]),
        )
    }

    #[inline(always)]
    pub fn scatter(
        &self,
        memory: &mut Memory,
        keys: &Keys,
        offset: u32,
        bytes: &[u8],
    ) -> Result<(), AccessError> {
        if let Some((key, address)) = self.in_first(offset, bytes.len()) {
            return keys.write(memory, self.claim, key, address, bytes);
        }
        let claim = self.claim;
        Self::each_piece(
            self.entries,
            offset,
            bytes.len(),
            move |key, address, piece| keys.write(memory, claim, key, address, &bytes[piece]),
        )
    }

    /// The key and address of a transfer that is not empty and lies in the first entry.
    #[inline(always)]
    fn in_first(&self, offset: u32, length: usize) -> Option<(u32, u64)> {
        let first = self.entries.first()?;
        let fits = length != 0 && offset as usize + length <= first.length.get() as usize;
        fits.then(|| {
            (
                first.lkey.get(),
                first.address.get().wrapping_add(offset.into()),
            )
        })
    }

    /// Calls `visit` with the key, address and range within the transfer of each piece. It does
    /// not borrow `self`, so that callers can keep that in registers.
    #[inline(never)]
    fn each_piece(
        entries: &[Sge],
        mut skip: u32,
        length: usize,
        mut visit: impl FnMut(u32, u64, std::ops::Range<usize>) -> Result<(), AccessError>,
    ) -> Result<(), AccessError> {
        let (mut entries, mut done) = (entries.iter(), 0);
        while done < length {
            let entry = entries.next().ok_or(Denial::Range)?;
            if skip >= entry.length.get() {
                skip -= entry.length.get();
                continue;
            }
            let part = (length - done).min((entry.length.get() - skip) as usize);
            visit(
                entry.lkey.get(),
                entry.address.get().wrapping_add(skip.into()),
                done..done + part,
            )?;
            (done, skip) = (done + part, 0);
        }
        Ok(())
    }
}
