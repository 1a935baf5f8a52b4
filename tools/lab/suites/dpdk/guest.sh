# shellcheck shell=bash
# testpmd forwards what one port receives to the other. Both are on one wire, so its first burst
# goes round and round.

readonly BURST=32

checks() {
  check "dpdk-testpmd: starts both ports, and their links come up" starts
  check "dpdk-testpmd: forwards between the cards" forwards
  check "dpdk-testpmd: shows the cards' statistics" shows_statistics
  check "dpdk-testpmd: hears of a link that goes down and up" sees_flap
  check "dpdk-testpmd: stops and closes both ports" quits
}

has_printed() { grep -qE -- "$1" "$OUT/testpmd.log"; }

has_answered() { tail -n "+$1" "$OUT/testpmd.log" | grep -qE -- "$2"; }

# ask PATTERN COMMAND: types the command, and leaves the answer in OUTPUT once it has that match.
ask() {
  local from
  from=$(($(wc -l <"$OUT/testpmd.log") + 1))
  echo "$2" >"$SCRATCH/input"
  wait_until 30 has_answered "$from" "$1"
  OUTPUT=$(tail -n "+$from" "$OUT/testpmd.log")
}

# link_is PORT up|down
link_is() { ask 'Link speed' "show port info $1" && output_has "Link status: $2"; }

# number_after LABEL: prints the first in OUTPUT.
number_after() { grep -oPm1 "$1 *\K[0-9]+" <<<"$OUTPUT"; }

has_started() { has_printed 'testpmd>' || ! is_running testpmd; }

starts() {
  local card
  hugepage-setup.sh --setup 256M
  modprobe vfio-pci
  for card in "${CARDS[@]}"; do
    echo vfio-pci >"/sys/bus/pci/devices/$card/driver_override"
    echo "$card" >/sys/bus/pci/drivers_probe
  done
  mkfifo "$SCRATCH/input"
  # shellcheck disable=SC2016 # The inner shell expands them.
  start testpmd sh -c 'exec "$@" <>"$0"' "$SCRATCH/input" stdbuf -oL \
    dpdk-testpmd -l 0-1 --in-memory --no-telemetry -- -i --total-num-mbufs=8192 --burst=$BURST
  wait_until 90 has_started
  is_running testpmd || finish testpmd
  link_is 0 up
  link_is 1 up
}

has_gone_round() { (($(reported "$1" .counters.rx_ethernet) > 4 * BURST)); }

forwards() {
  ask 'packet forwarding' 'start tx_first'
  wait_until 30 has_gone_round 0
  wait_until 30 has_gone_round 1
  ask '^Done' stop
  OUTPUT=${OUTPUT#*Accumulated}
  (($(number_after RX-packets:) > 8 * BURST && $(number_after TX-packets:) > 8 * BURST))
}

# counts_agree PORT
counts_agree() {
  ask Tx-bps "show port stats $1"
  (($(number_after RX-packets:) == $(reported "$1" .counters.rx_ethernet))) &&
    (($(number_after TX-packets:) == $(reported "$1" .counters.tx_ethernet)))
}

shows_statistics() {
  wait_until 10 counts_agree 0
  wait_until 10 counts_agree 1
}

# link_goes up|down
link_goes() {
  local from
  from=$(($(wc -l <"$OUT/testpmd.log") + 1))
  inject "link-$1" 1
  wait_until 20 has_answered "$from" 'Port 1: link state change event'
  link_is 1 "$1"
}

sees_flap() {
  link_goes down
  link_goes up
}

quits() {
  echo quit >"$SCRATCH/input"
  expect_output 'Port 1 is closed' finish testpmd
}
