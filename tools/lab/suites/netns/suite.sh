# shellcheck shell=bash
# Two `pmd --tun` processes on software NICs, in network namespaces of this host. No guest.

((EUID == 0)) || die "the netns suite makes network namespaces, so run it as root"
use_host_packages iproute2 iputils-ping jq socat tshark
use_tools pmd pmd-ctl
host_checks checks.sh
