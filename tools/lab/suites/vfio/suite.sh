# shellcheck shell=bash
# The unchanged tools on the kernel's vfio-pci and IOMMU, with two cards on one wire.

use_tools pmd pmd-ctl pmd-bench pmd-sim
add_card
add_card
guest_checks guest.sh
