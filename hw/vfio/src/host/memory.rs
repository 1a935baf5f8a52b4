//! The limits on memory for DMA: memlock, the number of mappings, and hugepages.

use std::io;

use bnxt_dma::{Bytes, HugepageSupply};

use super::{Host, parse_hex};
use crate::Problem;

const STATUS: &str = "/proc/self/status";
const MAPPING_LIMIT: &str = "/sys/module/vfio_iommu_type1/parameters/dma_entry_limit";
const DEFAULT_MAPPING_LIMIT: u32 = 65_535;
/// Regions are mapped whole, so this many serve any usual configuration.
const AMPLE_MAPPINGS: u32 = 1024;
const CAP_IPC_LOCK: u32 = 14;
const KIB: u64 = 1024;

impl Host {
    /// Says why the IOMMU refused to map `len` more bytes.
    pub fn explain_map_failure(&self, len: u64, reason: &io::Error) -> Problem {
        let known = match reason.raw_os_error() {
            Some(libc::ENOMEM) => self.check_memlock(len).err(),
            Some(libc::ENOSPC) => Some(self.too_few_mappings()),
            _ => None,
        };
        known.unwrap_or_else(|| Problem::refused("the kernel refused", reason))
    }

    /// Whether this process may lock `more` bytes.
    pub(super) fn check_memlock(&self, more: u64) -> Result<String, Problem> {
        let capabilities = self
            .field(STATUS, "CapEff:")
            .and_then(|mask| parse_hex(&mask));
        if capabilities.is_some_and(|mask| mask >> CAP_IPC_LOCK & 1 == 1) {
            return Ok("no limit applies to this privileged process".to_owned());
        }
        let number = |path, label| self.field(path, label)?.parse::<u64>().ok();
        let Some(limit) = number("/proc/self/limits", "Max locked memory").map(Bytes) else {
            return Ok("unlimited".to_owned());
        };
        let needed = Bytes(more + number(STATUS, "VmLck:").unwrap_or(0) * KIB);
        let figures = format!("the memlock limit is {limit}, and at least {needed} is needed");
        if needed <= limit {
            return Ok(figures);
        }
        let remedy = "Raise it with LimitMEMLOCK=infinity in a systemd unit, with \
                      `ulimit -l unlimited` where /etc/security/limits.conf allows, or for this shell";
        Err(Problem::new(figures, remedy).by("sudo prlimit --memlock=unlimited --pid $$"))
    }

    fn mapping_limit(&self) -> u32 {
        self.read(MAPPING_LIMIT)
            .parse()
            .unwrap_or(DEFAULT_MAPPING_LIMIT)
    }

    fn too_few_mappings(&self) -> Problem {
        let limit = self.mapping_limit();
        let raised = limit.saturating_mul(2).max(DEFAULT_MAPPING_LIMIT);
        Problem::new(
            format!("VFIO allows only {limit} DMA mappings"),
            "Register fewer and larger regions, or raise the limit",
        )
        .by(format!("echo {raised} | sudo tee {MAPPING_LIMIT}"))
    }

    pub(super) fn check_mappings(&self) -> Result<String, Problem> {
        match self.mapping_limit() {
            ..AMPLE_MAPPINGS => Err(self.too_few_mappings()),
            limit => Ok(format!("VFIO allows {limit}")),
        }
    }

    pub(super) fn check_hugepages(
        &self,
        node: Option<u32>,
        needed: u64,
    ) -> Result<String, Problem> {
        let supply = HugepageSupply::measure(&self.root, node, Bytes(needed));
        match supply.command() {
            None => Ok(supply.to_string()),
            Some(command) => Err(Problem::new(supply.to_string(), "Reserve more").by(command)),
        }
    }
}
