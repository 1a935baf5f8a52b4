# shellcheck shell=bash
# Two `pmd --tun` hosts, 1 and 2: namespaces joined by a veth pair, their software NICs' wire.

namespace() { echo "pmd-${SCRATCH##*.}-$1"; }

on() { ip netns exec "$(namespace "$1")" "${@:2}"; }

# start_on HOST NAME COMMAND...
start_on() { start "$2" ip netns exec "$(namespace "$1")" "${@:3}"; }

ctl() { pmd-ctl --control "$SCRATCH/$1.sock" "${@:2}"; }

# holds HOST JQ_FILTER COMMAND...: the filter is true of what pmd-ctl prints.
holds() { ctl "$1" "${@:3}" --json 2>/dev/null | jq -e "$2" >/dev/null; }

# start_pmd HOST MODE [SIM_OPTIONS [FLAG]...]: only host 1 lists its peer.
start_pmd() {
  local flags=(-d "sim:iface=wire,chip=$CHIP,seed=$1${3:+,$3}" --mode "$2" --tun ib0
    --ip "192.0.2.$1/24" --ipoib "198.51.100.$1/24" --ipoib "2001:db8::$1/64"
    --control "$SCRATCH/$1.sock" --state-dir "$SCRATCH/state-$1" "${@:4}")
  (($1 != 1)) || flags+=(--peer 192.0.2.2)
  # Starting empties the log, and has_no_violation needs all of them.
  [[ ! -e $OUT/pmd$1.log ]] || cat "$OUT/pmd$1.log" >>"$OUT/pmd$1-earlier.log"
  start_on "$1" "pmd$1" pmd "${flags[@]}"
  wait_until 20 holds "$1" '.state == "up"' status
}

cleanup() {
  local host
  for host in 1 2; do ip netns delete "$(namespace "$host")" 2>/dev/null || true; done
}

# fresh_pair MODE [SIM_OPTIONS [FLAG]...]: the flags are host 1's.
fresh_pair() {
  local host
  kill_started
  cleanup
  rm -rf "$SCRATCH"/state-*
  for host in 1 2; do ip netns add "$(namespace "$host")"; done
  ip link add wire netns "$(namespace 1)" mtu 9000 type veth peer wire netns "$(namespace 2)" mtu 9000
  for host in 1 2; do
    on "$host" sysctl -qw net.ipv6.conf.wire.disable_ipv6=1 net.ipv4.icmp_echo_ignore_broadcasts=0
    on "$host" ip link set wire up
    on "$host" ip link set lo up
  done
  start_pmd 2 "$1" "${2:-}"
  start_pmd 1 "$@"
  wait_until 20 answers 1 198.51.100.2
}

answers() { on "$1" ping -q -c 1 -W 1 "$2" >/dev/null; }

# The last check. A software NIC inside pmd only logs its violations.
has_no_violation() {
  local name mark='software NIC: violation: '
  grep -qF "$mark" "$(command -v pmd)" || fail "pmd no longer logs a violation as: $mark"
  # So that teardown counts too.
  for name in pmd1 pmd2; do ! is_running "$name" || stop "$name"; done
  cat "$OUT"/pmd[12]*.log >"$SCRATCH/logs"
  ! grep -F "$mark" "$SCRATCH/logs" || fail "the driver broke a rule of the card"
}
