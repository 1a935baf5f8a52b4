# shellcheck shell=bash
# One `pmd --tun` under random faults, with a peer that comes and goes. No guest.

((EUID == 0)) || die "the soak suite makes network namespaces, so run it as root"
use_host_packages iproute2 iputils-ping jq socat
use_tools pmd pmd-ctl
set_variable SOAK_SECONDS "${PMD_SOAK_SECONDS:-45}"
set_variable SOAK_SEED "${PMD_SOAK_SEED:-1}"
host_checks checks.sh
