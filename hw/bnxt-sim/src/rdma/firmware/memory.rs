//! Commands about memory regions and windows.

use bnxt_hsi::rcfw::{AllocateMrw, DeallocateKey, DeregisterMr, RegisterMr, key_kind, mr_access};

use super::function::{limits, registers_in_one_step};
use super::{Outcome, Refusal, done, require};
use crate::host::{Host, PageListKind};
use crate::profile;
use crate::rdma::Engine;
use crate::rdma::keys::{Backing, Region};

/// Page lists themselves are made of 4 KiB tables.
const TABLE_SHIFT: u16 = 12;

impl Engine {
    pub(super) fn allocate_key(&mut self, host: &Host, command: &AllocateMrw) -> Outcome {
        require!(
            command.kind <= key_kind::WINDOW_2B,
            "there is no key of kind {}",
            command.kind
        );
        done(self.new_key(host, command.kind, command.pd_id.get())?)
    }

    pub(super) fn deallocate_key(&mut self, command: &DeallocateKey) -> Outcome {
        let key = command.key.get();
        let kind = self
            .shared
            .keys
            .get_mut(key)
            .ok_or_else(|| Refusal::unknown("key", key))?
            .kind;
        require!(
            kind == command.kind,
            "key {key:#x} is of kind {kind}, not {}",
            command.kind
        );
        self.shared.keys.remove(key);
        done(key)
    }

    pub(super) fn register_mr(&mut self, host: &mut Host, command: &RegisterMr) -> Outcome {
        let region = region(host, command)?;
        let mut key = command.key.get();
        if command.header.flags.get() & RegisterMr::FLAG_ALLOCATE != 0 {
            require!(
                registers_in_one_step(host.chip),
                "this chip needs ALLOCATE_MRW first"
            );
            key = self.new_key(host, key_kind::MR, key)?;
        }
        let entry = self
            .shared
            .keys
            .get_mut(key)
            .filter(|entry| !entry.is_window());
        let entry = entry.ok_or_else(|| Refusal::unknown("key", key))?;
        require!(entry.region.is_none(), "key {key:#x} is registered already");
        entry.region = Some(region);
        done(key)
    }

    pub(super) fn deregister_mr(&mut self, command: &DeregisterMr) -> Outcome {
        let key = command.lkey.get();
        let region = self
            .shared
            .keys
            .get_mut(key)
            .and_then(|entry| entry.region.take());
        region.ok_or_else(|| Refusal::unknown("registered key", key))?;
        done(key)
    }

    fn new_key(&mut self, host: &Host, kind: u8, pd: u32) -> Result<u32, Refusal> {
        require!(pd < profile::MAX_PDS, "there is no protection domain {pd}");
        if self.shared.keys.count() >= limits(host)?.mrs as usize {
            return Err(Refusal::FULL);
        }
        Ok(self.shared.keys.allocate(kind, pd))
    }
}

fn region(host: &mut Host, command: &RegisterMr) -> Result<Region, Refusal> {
    let (address, length, rights) = (command.va.get(), command.mr_size.get(), command.access);
    let writes_remotely = rights & (mr_access::REMOTE_WRITE | mr_access::REMOTE_ATOMIC) != 0;
    require!(
        !writes_remotely || rights & mr_access::LOCAL_WRITE != 0,
        "remote writes need local write access"
    );
    if command.pbl == 0 && length == u64::MAX {
        return Ok(Region {
            start: 0,
            length,
            rights,
            backing: Backing::Everything,
        });
    }
    require!(
        length <= profile::MAX_MR_SIZE && address.checked_add(length).is_some(),
        "{length} bytes at {address:#x} are too many"
    );
    require!(
        command.log2_pbl_pg_size == TABLE_SHIFT,
        "its tables have 2^{} bytes",
        command.log2_pbl_pg_size
    );
    let paging = command.paging();
    let offset = address & ((1 << paging.page_shift) - 1);
    let (base, shift) = (command.pbl.get(), paging.page_shift as u8);
    let pages = host.memory.page_list(
        base,
        paging.level,
        shift,
        offset + length,
        PageListKind::Plain,
        "a memory region",
    )?;
    let start = if rights & mr_access::ZERO_BASED != 0 {
        0
    } else {
        address
    };
    Ok(Region {
        start,
        length,
        rights,
        backing: Backing::Pages { pages, offset },
    })
}
