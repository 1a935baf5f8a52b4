# shellcheck shell=bash
# A new user's first hour: the Debian package, on a system with systemd, udev and bnxt_en.

use_package

add_card
add_card
GUEST_INIT=systemd guest_checks guest.sh

add_card
GUEST_IOMMU=off guest_checks no-iommu.sh no-iommu
