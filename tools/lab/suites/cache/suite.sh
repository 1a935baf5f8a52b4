# shellcheck shell=bash
# Cache monitoring on two packages that have the MSR device but no RDT.

use_tools pmd pmd-ctl
use_tests bnxt-perfmon
GUEST_SMP=2,sockets=2 guest_checks guest.sh
