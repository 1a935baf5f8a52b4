//! A VFIO container: the IOMMU domain of one function.

use std::fs::File;
use std::io;
use std::ops::RangeInclusive;
use std::sync::{Arc, Weak};

use bnxt_dma::{HostPages, Iommu, Mapping};

use crate::host::{Function, Host};
use crate::{Problem, ioctl};

/// For kernels that report no ranges: above every x86 reserved window, and within 39 bits.
const SAFE_RANGE: RangeInclusive<u64> = 1 << 32..=(1 << 39) - 1;

/// Why the kernel refuses pages whose protection allows the access.
const UNPINNABLE: &str = "the kernel pins neither a file's pages beyond its end, nor DAX memory, nor \
    for writing a shared mapping of a file on disk. Register the file read-only, map it privately, \
    or keep it on tmpfs or hugetlbfs";

pub(crate) struct Container {
    file: File,
    /// Open for as long as the function is.
    group: Weak<File>,
    ranges: Vec<RangeInclusive<u64>>,
    host: Host,
}

impl Container {
    /// A new container that holds `group`, until that file and its devices are closed.
    pub fn new(host: &Host, function: &Function, group: &Arc<File>) -> Result<Self, Problem> {
        let address = function.address;
        let file = host.open_container()?;
        if !ioctl::has_type1_iommu(&file).unwrap_or(false) {
            let cause = "VFIO has no type 1 IOMMU driver";
            return Err(Problem::new(cause, "Load it").by("sudo modprobe vfio_iommu_type1"));
        }
        ioctl::join_container(group, &file).map_err(|reason| {
            Problem::refused(format!("claiming the IOMMU group of {address}"), reason)
        })?;
        ioctl::set_type1_iommu(&file).map_err(|reason| {
            let step = format!("attaching {address} to the IOMMU");
            match reason.raw_os_error() {
                Some(libc::EPERM) => Problem::new(
                    format!("{step}: {reason}, most likely as interrupt remapping is off"),
                    "Turn it on in the firmware's settings, and boot without intremap=off",
                ),
                _ => Problem::refused(step, reason),
            }
        })?;
        let ranges = ioctl::iova_ranges(&file)
            .map_err(|reason| Problem::refused("reading the IOMMU's address ranges", reason))?
            .unwrap_or_else(|| vec![SAFE_RANGE]);
        Ok(Self {
            file,
            group: Arc::downgrade(group),
            ranges,
            host: host.clone(),
        })
    }
}

// SAFETY: only the device touches the memory, and the kernel pins it while the device can.
unsafe impl Iommu for Container {
    fn ranges(&self) -> Vec<RangeInclusive<u64>> {
        self.ranges.clone()
    }

    fn map(&self, iova: u64, memory: &Arc<Mapping>) -> io::Result<()> {
        ioctl::map_dma(&self.file, iova, memory).map_err(|reason| {
            self.host
                .explain_map_failure(memory.len() as u64, &reason)
                .into()
        })
    }

    fn pin(&self, iova: u64, pages: HostPages) -> io::Result<()> {
        ioctl::pin(&self.file, iova, &pages).map_err(|reason| match reason.raw_os_error() {
            Some(libc::EFAULT | libc::EOPNOTSUPP) => {
                let obstacle = pages.obstacle().unwrap_or_else(|| UNPINNABLE.to_owned());
                io::Error::new(io::ErrorKind::InvalidInput, obstacle)
            }
            _ => (self.host.explain_map_failure(pages.size() as u64, &reason)).into(),
        })
    }

    fn unmap(&self, iova: u64, len: usize) -> io::Result<()> {
        match ioctl::unmap_dma(&self.file, iova, len) {
            // iommufd says this of a range that is not mapped.
            Err(reason) if reason.kind() == io::ErrorKind::NotFound => Ok(()),
            // Closing the function has ended its DMA, and emptied the container.
            Err(_) if self.group.strong_count() == 0 => Ok(()),
            result => result.inspect_err(|reason| {
                tracing::warn!(
                    "unmapping {len} bytes at IOVA {iova:#x}: {reason}; they stay pinned"
                );
            }),
        }
    }
}
