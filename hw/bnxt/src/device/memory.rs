//! Protection domains and memory regions.

use std::collections::{BTreeMap, BTreeSet};

use bnxt_dma::{DeviceAccess, Pinned};
use bnxt_hsi::rcfw::{AllocateMrw, FuncAttributes, Paging, RegisterMr, key_kind, mr_access};

use super::Device;
use crate::error::{at_least, at_most};
use crate::firmware::Held;
use crate::queues::{PageList, PageUse};
use crate::{Error, MemoryKey, MrSpec, PAGE_SHIFT, PdId, RemoteAccess};

/// As many as Linux has. They cost firmware nothing.
const MAX_PDS: u32 = 65_536;
/// Regions are listed in hugepages where their addresses allow it.
const HUGEPAGE_SHIFT: u32 = 21;

/// The protection domains and regions that exist.
#[derive(Default)]
pub(super) struct Registry {
    /// How many domains have ever existed at once.
    pds: u32,
    freed_pds: BTreeSet<PdId>,
    mrs: BTreeMap<MemoryKey, (PdId, PageList)>,
}

impl Device {
    /// A protection domain.
    pub fn alloc_pd(&mut self) -> Result<PdId, Error> {
        let registry = &mut self.registry;
        if let Some(pd) = registry.freed_pds.pop_first() {
            return Ok(pd);
        }
        if registry.pds == MAX_PDS {
            return Err(Error::Exhausted {
                step: "allocating a protection domain",
                objects: "domains",
                limit: MAX_PDS,
            });
        }
        registry.pds += 1;
        Ok(PdId(registry.pds - 1))
    }

    /// Frees a protection domain whose QPs, SRQs and address handles have been destroyed. It
    /// refuses one with a region, which the domain's next owner could otherwise reach.
    pub fn free_pd(&mut self, pd: PdId) -> Result<(), Error> {
        self.firmware.begin("freeing a protection domain");
        let registry = &mut self.registry;
        if registry.mrs.values().any(|(owner, _)| *owner == pd) {
            let problem = format!("{pd:?} still has a memory region");
            Err(self.firmware.unsupported(problem, "Deregister it first"))
        } else if pd.0 < registry.pds && registry.freed_pds.insert(pd) {
            Ok(())
        } else {
            let problem = format!("{pd:?} does not exist");
            Err(self.firmware.unsupported(problem, "Free each domain once"))
        }
    }

    /// Registers a region. Its memory must stay out of other use until it is deregistered.
    pub fn register_mr(&mut self, spec: &MrSpec) -> Result<MemoryKey, Error> {
        self.register_region(spec, DeviceAccess::ReadWrite)
    }

    /// Registers the application's memory, which must stay pinned until it is deregistered.
    ///
    /// Work requests and peers call its first byte `address`, which must have that byte's offset in
    /// its page. Receives and reads may write to it only if it is pinned for writing.
    pub fn register_pinned(
        &mut self,
        pd: PdId,
        memory: &Pinned,
        address: u64,
        access: RemoteAccess,
    ) -> Result<MemoryKey, Error> {
        let spec = MrSpec {
            pd,
            iova: memory.iova(),
            len: memory.size() as u64,
            address,
            access,
        };
        self.register_region(&spec, memory.access())
    }

    fn register_region(&mut self, spec: &MrSpec, local: DeviceAccess) -> Result<MemoryKey, Error> {
        self.firmware.begin("registering memory");
        let is_writable = local == DeviceAccess::ReadWrite;
        if !is_writable && (spec.access.write || spec.access.atomic) {
            return Err(self.firmware.unsupported(
                "peers are to write to memory that is read-only",
                "Allow them only to read, or make the region writable",
            ));
        }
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
            (is_writable, mr_access::LOCAL_WRITE),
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
                self.registry.mrs.insert(key, (spec.pd, pages));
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
        let addressable = u64::MAX - spec.address.max(spec.iova);
        at_least(step, "the size of the region", spec.len, 1)?;
        at_most(
            step,
            "the size of the region",
            spec.len,
            self.limits.mr_size.min(addressable),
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
        if let Some((_, pages)) = self.registry.mrs.remove(&key) {
            pages.release();
        }
        Ok(())
    }
}
