# shellcheck shell=bash
# rdma-core's own tests, against the table of those that are known to fail.

SUITE_FOLDER=$LIB/../suites/ibverbs
# shellcheck source=tools/lab/suites/ibverbs/programs.sh
source "$SUITE_FOLDER/programs.sh"

LEAST_PASSED=73

runs_all() {
  # The tests ask the kernel's `rdma` for the device's interface, and give up where it cannot answer.
  install /dev/stdin "$SCRATCH/rdma" <<<$'#!/bin/sh\necho \'[{"ifname": "pmd0", "port": 1, "netdev": "lo"}]\''
  on_sim
  PATH=$SCRATCH:$PATH "${RUN[@]}" --log-level warn "$SUITE_FOLDER/pyverbs" --dev pmd0 --gid 1 >"$OUT/outcomes.txt"
  cut -d' ' -f1 "$OUT/outcomes.txt" | sort | uniq -c
  ! grep '^crashed' "$OUT/outcomes.txt"
}

fails_only_as_listed() {
  diff <(awk -v chip="$CHIP" '$1 == chip || $1 == "both" { print $2 }' "$SUITE_FOLDER/pyverbs-failures" | sort) \
    <(awk '$1 == "failed" { print $2 }' "$OUT/outcomes.txt" | sort)
}

enough_pass() { (($(grep -c '^passed' "$OUT/outcomes.txt") >= LEAST_PASSED)); }

checks() {
  CHECK_TIMEOUT=600 check "pyverbs: no test crashes or hangs" runs_all
  check "pyverbs: the failures are those of pyverbs-failures" fails_only_as_listed
  check "pyverbs: at least $LEAST_PASSED pass" enough_pass
  check "software NIC: no violation" has_no_violation
}
