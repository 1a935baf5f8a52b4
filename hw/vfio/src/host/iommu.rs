//! The IOMMU, and who shares a function's group.

use super::{Function, Host, parse_hex};
use crate::Problem;

/// Drivers that leave a group usable, since they do no DMA of the kernel's; likewise `*vfio*`.
const HARMLESS_DRIVERS: [&str; 2] = ["pci-stub", "pcieport"];
/// In VT-d's capability register: the number of address bits, less one.
const VTD_WIDTH_SHIFT: u32 = 16;
const VTD_WIDTH_MASK: u64 = 0x3f;

impl Host {
    /// The function's IOMMU group, or why it has none.
    pub(super) fn check_iommu(&self, function: &Function) -> Result<u32, Problem> {
        function.iommu_group.ok_or_else(|| {
            let describes = |table| self.has(&format!("/sys/firmware/acpi/tables/{table}"));
            let (culprit, remedy) = if describes("DMAR") {
                ("the kernel has not enabled it", "Add `intel_iommu=on iommu=pt` to the kernel's command line, and reboot")
            } else if describes("IVRS") {
                ("the kernel has not enabled it", "Remove `amd_iommu=off` and `iommu=off` from the kernel's command line, and reboot")
            } else {
                ("the firmware reports none", "Turn on VT-d or AMD-Vi in the firmware's settings, or give the virtual machine an IOMMU")
            };
            let address = function.address;
            Problem::new(format!("the IOMMU is off for {address}: {culprit}"), remedy)
        })
    }

    /// One problem for each other function that keeps VFIO from using the group.
    pub(super) fn group_conflicts(&self, function: &Function, group: u32) -> Vec<Problem> {
        let members = self.list(&format!("/sys/kernel/iommu_groups/{group}/devices"));
        let others = members
            .into_iter()
            .filter(|&member| member != function.address);
        others
            .filter_map(|member| conflict(function, group, &self.function(member).ok()?))
            .collect()
    }

    /// Describes the addresses that the IOMMU offers.
    pub(super) fn check_address_space(&self, function: &Function) -> Result<String, Problem> {
        let regions = self.read(&function.file("iommu_group/reserved_regions"));
        if let Some(window) = regions
            .lines()
            .find_map(|line| line.strip_suffix(" direct"))
        {
            return Err(Problem::new(
                format!(
                    "the firmware claims the addresses {} for its own use of {}, so the kernel \
                     may refuse to lend the card",
                    window.replace(' ', " to "),
                    function.address
                ),
                "Turn off the slot's shared memory (RMRR) in the firmware's settings",
            ));
        }
        let width = parse_hex(&self.read(&function.file("iommu/intel-iommu/cap")))
            .map(|register| (register >> VTD_WIDTH_SHIFT & VTD_WIDTH_MASK) + 1)
            .map(|bits| format!("{bits} address bits; "));
        let windows = regions.lines().count();
        Ok(format!(
            "{}reserved windows to avoid: {windows}",
            width.unwrap_or_default()
        ))
    }
}

fn conflict(function: &Function, group: u32, other: &Function) -> Option<Problem> {
    let driver = other.driver.as_deref()?;
    if driver.contains("vfio") || HARMLESS_DRIVERS.contains(&driver) {
        return None;
    }
    let (ours, theirs) = (function.address, other.address);
    let command = match other.chip() {
        Some(_) => format!("sudo pmd-ctl bind {theirs}"),
        None => format!("echo {theirs} | sudo tee {}", other.file("driver/unbind")),
    };
    let problem = Problem::new(
        format!("{ours} shares IOMMU group {group} with {theirs}, which is bound to {driver}"),
        format!(
            "Move the card to another slot or, if the kernel can do without {theirs}, take it too"
        ),
    );
    Some(problem.by(command))
}
