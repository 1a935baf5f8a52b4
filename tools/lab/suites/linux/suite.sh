# shellcheck shell=bash
# Linux's own bnxt_en and bnxt_re, and rdma-core's tools, on two software NICs that share a wire.

# shellcheck source=machine.sh
source "$LAB/suites/linux/machine.sh"

# shellcheck source=compare.sh
source "$LAB/suites/linux/compare.sh"
compare_commands pf "$OUT/commands0.jsonl"
