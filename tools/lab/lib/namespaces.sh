# shellcheck shell=bash
# `pmd --tun` hosts 1, 2 and 3: namespaces, in each of which `wire` is the software NIC's wire.

WRAPPER=()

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
  start_host "$1" pmd "${flags[@]}"
}

# start_bare HOST FLAG...: gives pmd only its device, underlay address and socket, after $WRAPPER.
start_bare() {
  start_host "$1" "${WRAPPER[@]}" pmd -d "sim:iface=wire,chip=$CHIP,seed=$1" --ip "192.0.2.$1/24" \
    --control "$SCRATCH/$1.sock" "${@:2}"
}

# start_host HOST COMMAND...
start_host() {
  # Starting empties the log, and has_no_violation needs all of them.
  [[ ! -e $OUT/pmd$1.log ]] || cat "$OUT/pmd$1.log" >>"$OUT/pmd$1-earlier.log"
  start_on "$1" "pmd$1" "${@:2}"
  wait_until 20 holds "$1" '.state == "up"' status
}

cleanup() {
  local host
  for host in 1 2 3 switch; do ip netns delete "$(namespace "$host")" 2>/dev/null || true; done
}

# fresh_namespaces HOST...: ends all that earlier checks left.
fresh_namespaces() {
  local host
  kill_started
  cleanup
  rm -rf "$SCRATCH"/state-*
  for host; do
    ip netns add "$(namespace "$host")"
    on "$host" sysctl -qw net.ipv4.icmp_echo_ignore_broadcasts=0
    on "$host" ip link set lo up
  done
}

# cable HOST OTHER_HOST OTHER_END: gives the first host its wire.
cable() {
  ip link add wire netns "$(namespace "$1")" mtu 9000 type veth \
    peer "$3" netns "$(namespace "$2")" mtu 9000
  on "$1" sysctl -qw net.ipv6.conf.wire.disable_ipv6=1
  on "$2" sysctl -qw "net.ipv6.conf.$3.disable_ipv6=1"
  on "$1" ip link set wire up
  on "$2" ip link set "$3" up
}

# fresh_switch: three hosts that run nothing yet. Host N is on portN of the namespace `switch`.
fresh_switch() {
  local host
  fresh_namespaces 1 2 3 switch
  on switch sysctl -qw net.ipv6.conf.default.disable_ipv6=1
  on switch ip link add name switch up mtu 9000 type bridge mcast_snooping 0
  for host in 1 2 3; do
    cable "$host" switch "port$host"
    on switch ip link set "port$host" master switch
  done
}

# fresh_pair MODE [SIM_OPTIONS [FLAG]...]: two hosts back to back. The flags are host 1's.
fresh_pair() {
  fresh_namespaces 1 2
  cable 1 2 wire
  start_pmd 2 "$1" "${2:-}"
  start_pmd 1 "$@"
  wait_until 20 answers 1 198.51.100.2
}

# fresh_trio MODE [SIM_OPTIONS [FLAG]...]: three hosts that know each other. The flags are host 1's.
fresh_trio() {
  fresh_switch
  start_pmd 2 "$1" "${2:-}"
  start_pmd 1 "$@"
  start_pmd 3 "$1" "${2:-}" --peer 192.0.2.1 --peer 192.0.2.2
  wait_until 20 answers 1 198.51.100.2
  wait_until 20 answers 3 198.51.100.1
  wait_until 20 answers 3 198.51.100.2
}

# pings HOST PING_ARGUMENT...: all of five are answered.
pings() { answers_each 5 on "$1" ping -i 0.05 "${@:2}"; }

# warns HOST PATTERN: its status has that warning, and so has its log.
warns() { holds "$1" "any(.warnings[]; test(\"$2\"))" status && has_logged "$1" "$2"; }

# has_logged HOST PATTERN
has_logged() { grep -qE -- "$2" "$OUT/pmd$1.log"; }

answers() { on "$1" ping -q -c 1 -W 1 "$2" >/dev/null; }

# The last check. A software NIC inside pmd only logs its violations.
has_no_violation() {
  local name mark='software NIC: violation: '
  grep -qF "$mark" "$(command -v pmd)" || fail "pmd no longer logs a violation as: $mark"
  # So that teardown counts too.
  for name in pmd{1,2,3}; do ! is_running "$name" || stop "$name"; done
  cat "$OUT"/pmd[123]*.log >"$SCRATCH/logs"
  ! grep -F "$mark" "$SCRATCH/logs" || fail "the driver broke a rule of the card"
}
