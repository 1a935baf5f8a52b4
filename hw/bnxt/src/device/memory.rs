//! Protection domains and memory regions.

use bnxt_hsi::rcfw::{AllocateMrw, FuncAttributes, Paging, RegisterMr, key_kind, mr_access};

use super::Device;
use crate::error::{at_least, at_most};
use crate::firmware::Held;
use crate::queues::{PageList, PageUse};
use crate::{Error, MemoryKey, MrSpec, PAGE_SHIFT, PdId};

/// As many as Linux has. They cost firmware nothing.
const MAX_PDS: u32 = 65_536;
/// Regions are listed in hugepages where their addresses allow it.
const HUGEPAGE_SHIFT: u32 = 21;
/// The pages that a list of two levels holds.
const MAX_PAGES: u64 = 512 * 512;

impl Device {
    /// A protection domain, which lasts as long as the device.
    pub fn alloc_pd(&mut self) -> Result<PdId, Error> {
        if self.pds == MAX_PDS {
            return Err(Error::Exhausted {
                step: "allocating a protection domain",
                objects: "domains",
                limit: MAX_PDS,
            });
        }
        self.pds += 1;
        Ok(PdId(self.pds - 1))
    }

    /// Registers a region. Its memory must stay out of other use until it is deregistered.
    pub fn register_mr(&mut self, spec: &MrSpec) -> Result<MemoryKey, Error> {
        self.firmware.begin("registering memory");
        self.firmware
            .check_room("memory regions", Held::Mr(MemoryKey(0)), self.limits.mrs)?;
        let page_shift = self.region_page_shift(spec)?;
        let pages = PageList::build(
            self.dma(),
            spec.iova,
            spec.len as usize,
            page_shift,
            PageUse::Plain,
            0,
        )?;
        let access = [
            (true, mr_access::LOCAL_WRITE),
            (spec.access.read, mr_access::REMOTE_READ),
            (spec.access.write, mr_access::REMOTE_WRITE),
            (spec.access.atomic, mr_access::REMOTE_ATOMIC),
        ];
        let mut command = RegisterMr {
            access: super::bits(&access),
            log2_pbl_pg_size: (PAGE_SHIFT as u16).into(),
            pbl: pages.address().iova.into(),
            va: spec.address.into(),
            mr_size: spec.len.into(),
            ..Default::default()
        };
        command.set_paging(Paging {
            level: pages.address().level,
            page_shift,
        });
        match self.register(spec.pd, command) {
            Ok(key) => {
                self.mrs.insert(key, pages);
                Ok(key)
            }
            Err(error) => {
                if error.frees_memory() {
                    pages.release();
                }
                Err(error)
            }
        }
    }

    /// The card finds a byte's place in its page from the address that work requests use.
    fn region_page_shift(&self, spec: &MrSpec) -> Result<u32, Error> {
        let step = self.firmware.step;
        let agreeing_bits = (spec.address ^ spec.iova).trailing_zeros();
        let Some(page_shift) = [HUGEPAGE_SHIFT, PAGE_SHIFT]
            .into_iter()
            .find(|&shift| shift <= agreeing_bits)
        else {
            return Err(self.firmware.unsupported(
                format!(
                    "the memory at {:#x} is to be called {:#x}",
                    spec.iova, spec.address
                ),
                "Choose an address at the same offset in its page",
            ));
        };
        let listable = (MAX_PAGES - 1) << page_shift;
        let addressable = u64::MAX - spec.address.max(spec.iova);
        at_least(step, "the size of the region", spec.len, 1)?;
        at_most(
            step,
            "the size of the region",
            spec.len,
            self.limits.mr_size.min(listable).min(addressable),
        )?;
        Ok(page_shift)
    }

    fn register(&mut self, pd: PdId, mut command: RegisterMr) -> Result<MemoryKey, Error> {
        if self.attributes.dev_cap_flags.get() & FuncAttributes::CAP_MR_REGISTER_ALLOC != 0 {
            command.header.flags = RegisterMr::FLAG_ALLOCATE.into();
            command.key = pd.0.into();
            let key = MemoryKey(self.firmware.command(command)?.xid.get());
            self.firmware.hold(Held::Mr(key));
            return Ok(key);
        }
        let allocate = AllocateMrw {
            handle: command.pbl,
            kind: key_kind::MR,
            pd_id: pd.0.into(),
            ..Default::default()
        };
        command.key = self.firmware.command(allocate)?.xid;
        let key = MemoryKey(command.key.get());
        self.firmware.hold(Held::Mr(key));
        match self.firmware.command(command) {
            Ok(_) => Ok(key),
            Err(error) => Err(self.firmware.unwind(Held::Mr(key), error)),
        }
    }

    /// Ends all access through `key`.
    pub fn deregister_mr(&mut self, key: MemoryKey) -> Result<(), Error> {
        self.firmware.begin("deregistering memory");
        self.firmware.release(Held::Mr(key))?;
        if let Some(pages) = self.mrs.remove(&key) {
            pages.release();
        }
        Ok(())
    }
}
