# shellcheck shell=bash
# Linux's own bnxt_en and bnxt_re, and rdma-core's tools, on two software NICs that share a wire.

stage_survivor() {
  [[ -e $STAGE/bin/survivor ]] ||
    gcc --sysroot="$ROOT" -B "$ROOT/usr/lib/x86_64-linux-gnu" -O1 -Wall -Wextra \
      -o "$STAGE/bin/survivor" "$LAB/suites/linux/survivor.c" -libverbs
}

ensure_root
use_host_packages gcc
exclusively stage_survivor

for card in 0 1; do
  add_card "seed=$card" --command-log "@OUT@/commands$card.jsonl" \
    --report "@OUT@/report$card.json" --faults "@OUT@/faults$card"
done
guest_checks guest.sh

use_examples compare_bring_up
title="compare_bring_up: our commands differ from Linux's only as docs/bring-up.md says"
if "$STAGE/bin/compare_bring_up" "$CHIP" "$OUT/commands0.jsonl" "$REPO/docs/bring-up.md" \
  &>"$OUT/compared.log"; then
  report ok "$title" "$(<"$OUT/compared.log")"
else
  report_failure "$title" "see the log" "$OUT/compared.log"
fi
