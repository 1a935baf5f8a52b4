# shellcheck shell=bash
# Linux's own bnxt_en and bnxt_re, and rdma-core's tools, on two software NICs that share a wire.

# shellcheck source=machine.sh
source "$LAB/suites/linux/machine.sh"

use_examples compare_bring_up
title="compare_bring_up: our commands differ from Linux's only as docs/bring-up.md says"
if "$STAGE/bin/compare_bring_up" "$CHIP" "$OUT/commands0.jsonl" "$REPO/docs/bring-up.md" \
  &>"$OUT/compared.log"; then
  report ok "$title" "$(<"$OUT/compared.log")"
else
  report_failure "$title" "see the log" "$OUT/compared.log"
fi
