# shellcheck shell=bash
# Linux's own bnxt_en and bnxt_re, and rdma-core's tools, on two software NICs that share a wire.

ensure_root
install_packages gcc
gcc --sysroot="$ROOT" -B "$ROOT/usr/lib/x86_64-linux-gnu" -O1 -Wall -Wextra \
  -o "$STAGE/bin/survivor" "$LAB/suites/linux/survivor.c" -libverbs

for card in 0 1; do
  add_card "seed=$card" --command-log "@OUT@/commands$card.jsonl" \
    --report "@OUT@/report$card.json" --faults "@OUT@/faults$card"
done
guest_checks guest.sh
