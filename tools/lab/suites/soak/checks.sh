# shellcheck shell=bash

# shellcheck source=tools/lab/lib/namespaces.sh
source "$LIB/namespaces.sh"

WIRE=loss=0.005,reorder=0.005,dup=0.005,corrupt=0.005
SAMPLES=$OUT/samples
# The dump ring and the allocator's caches take this much as they fill.
SLACK_KIB=8192

start_peer() {
  start_pmd 2 "$1" "$WIRE,seed=$RANDOM"
  start_on 2 echo socat -T 5 TCP-LISTEN:5000,reuseaddr,fork PIPE
}

restart_peer() {
  local signals=(KILL TERM) modes=(cm cm ud)
  stop echo || true
  stop pmd2 "${signals[RANDOM % 2]}" || true
  start_peer "${modes[RANDOM % 3]}"
}

# A fault may cut the echo short, but what comes back must be what was sent.
echoes() {
  head -c $((RANDOM * 8)) /dev/urandom >"$SCRATCH/sent"
  on 1 timeout 2 socat -t 2 - TCP:198.51.100.2:5000 <"$SCRATCH/sent" >"$SCRATCH/echoed" 2>/dev/null || true
  cmp -n "$(stat -c %s "$SCRATCH/echoed")" "$SCRATCH/sent" "$SCRATCH/echoed"
  stat -c %s "$SCRATCH/echoed" >>"$OUT/echoed"
}

# A line of seconds, KiB of data, descriptors and threads, unless the device is being reopened.
sample() {
  local process descriptors line failures
  process=/proc/$(pid_of pmd1)
  holds 1 '.state == "up"' status || return 0
  failures=$(ctl 1 stats --json | jq .counters.device_failures)
  descriptors=("$process"/fd/*)
  line=$(awk -v fds=${#descriptors[@]} '/^VmData/ { kib = $2 } /^Threads/ { print kib, fds, $2 }' \
    "$process/status")
  if holds 1 ".counters.device_failures == $failures" stats; then echo "$SECONDS $line" >>"$SAMPLES"; fi
}

soaks() {
  RANDOM=$SOAK_SEED
  fresh_pair cm "$WIRE,fault=random,every=5"
  stop pmd2
  start_peer cm
  SECONDS=0
  while ((SECONDS < SOAK_SECONDS)); do
    echoes
    on 1 ping -q -c 5 -i 0.01 -W 0.2 -s $((RANDOM * 2 % 65000)) 198.51.100.2 >/dev/null || true
    sample
    ((RANDOM % 20)) || restart_peer
    is_running pmd1
  done
  ctl 1 stats
  awk '{ bytes += $1 } END { print bytes, "bytes echoed"; exit bytes == 0 }' "$OUT/echoed"
  holds 1 '.counters.device_failures + .counters.link_changes > 0' stats
  wait_until 40 answers 1 198.51.100.2
}

# sorted COLUMN FROM TO: the samples of a period.
sorted() {
  awk -v column="$1" -v from="$2" -v to="$3" '$1 >= from && $1 < to { print $column }' "$SAMPLES" |
    sort -n
}

# For memory: a leak raises the least value, and a passing peak does not.
least() { sed -n 1p; }

# For counts, which dip for a moment as a failing device is closed.
median() { awk '{ values[NR] = $1 } END { print values[int((NR + 1) / 2)] }'; }

# stays_flat COLUMN SLACK least|median: in the last third of the run, against the first.
stays_flat() {
  local third=$((SOAK_SECONDS / 3)) first last
  first=$(sorted "$1" 0 "$third" | "$3")
  last=$(sorted "$1" $((2 * third)) $((2 * SOAK_SECONDS)) | "$3")
  echo "first ${first:?no samples}, last ${last:?no samples}"
  ((last <= first + $2))
}

checks() {
  CHECK_TIMEOUT=$((SOAK_SECONDS + 120)) \
    check "pmd --tun: $SOAK_SECONDS s of random faults from seed $SOAK_SEED, with every echo intact" soaks
  check "pmd: memory stays flat" stays_flat 2 "$SLACK_KIB" least
  check "pmd: descriptors stay flat" stays_flat 3 0 median
  check "pmd: threads stay flat" stays_flat 4 0 median
  check "pmd: exits cleanly afterwards" stop pmd1
  check "pmd: no software NIC has recorded a violation" has_no_violation
}
