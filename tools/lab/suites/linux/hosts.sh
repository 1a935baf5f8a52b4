# shellcheck shell=bash
# Two hosts in one guest: `near` has the first card, and `far` has the last, in a namespace of that
# name. Each one's interface has its name.

readonly FAR=192.0.2.2
readonly IN_FAR=(nsenter --net=/run/netns/far)
readonly EXCHANGE_PORT=18515

# both COMMAND...: runs a command on each host, with HOST and NUMBER (1 or 2) replaced.
both() {
  local near=("${@//HOST/near}") far=("${@//HOST/far}")
  "${near[@]//NUMBER/1}"
  "${IN_FAR[@]}" "${far[@]//NUMBER/2}"
}

has_carrier() { [[ $(ip link show near) == *LOWER_UP* && $(ip -n far link show far) == *LOWER_UP* ]]; }

load_bnxt_en() {
  modprobe bnxt_en
  [[ -e /run/netns/far ]] || ip netns add far
  ip link set "$(interface_of "${CARDS[0]}")" name near
  ip link set "$(interface_of "${CARDS[-1]}")" netns far name far
  both ip address add 192.0.2.NUMBER/24 dev HOST
  both ip address add 2001:db8::NUMBER/64 dev HOST nodad
  both ip link set HOST up
  wait_until 20 has_carrier
}

# rdma_device INDEX: prints the name of that card's RDMA device.
rdma_device() {
  local folders=("/sys/bus/pci/devices/${CARDS[$1]}"/infiniband/*)
  echo "${folders[0]##*/}"
}

# gid_index INDEX ENDING: prints the index of that card's RoCEv2 GID that ends so.
gid_index() {
  local port index
  port=/sys/class/infiniband/$(rdma_device "$1")/ports/1
  for index in {0..15}; do
    if [[ $(<"$port/gids/$index") == *$2 && $(<"$port/gid_attrs/types/$index") == 'RoCE v2' ]]; then
      echo "$index"
      return
    fi
  done 2>/dev/null
  return 1
}

# Notes each card's device and GIDs, for `use_devices`. Both hosts get their addresses in the same
# order, so the indices hold for both.
find_devices() {
  local v4 v6
  v4=$(gid_index 0 :ffff:c000:0201) && v6=$(gid_index 0 0db8:0000:0000:0000:0000:0000:0001) || return
  echo "NEAR_DEVICE=$(rdma_device 0) FAR_DEVICE=$(rdma_device -1) GID_V4=$v4 GID_V6=$v6" >"$SCRATCH/devices"
}

# shellcheck source=/dev/null
use_devices() { source "$SCRATCH/devices"; }

load_bnxt_re() {
  # QEMU's root ports do not complete PCIe atomics, so Linux would not offer RDMA atomics.
  setpci -d 14e4: CAP_EXP+28.w=0040:0040
  modprobe -a ib_uverbs rdma_ucm bnxt_re
  wait_until 20 find_devices
}

server_listens() {
  local table port
  printf -v port %04X "$EXCHANGE_PORT"
  is_running server || return 0
  for table in "/proc/$(pid_of server)"/net/tcp{,6}; do
    [[ ! $(<"$table") =~ :$port\ 0+:0000\ 0A ]] || return 0
  done
  return 1
}

# start_server COMMAND...: starts a program on `far`, and waits for it to listen on TCP.
start_server() {
  ! is_running server || stop server KILL || true
  start server "${IN_FAR[@]}" "$@"
  wait_until 60 server_listens
}

# pair PATTERN TOOL FLAG...: runs a tool as server on `far` and as client on `near`.
pair() {
  use_devices
  start_server "${@:2}" -d "$FAR_DEVICE"
  expect_output "$1" "${@:2}" -d "$NEAR_DEVICE" "$FAR"
  finish server
}

# pingpong KIND GID_VARIABLE ITERATIONS [FLAG]...
pingpong() {
  use_devices
  pair "^$3 iters in" "ibv_$1_pingpong" -g "${!2}" -n "$3" --chk "${@:4}"
  [[ $(<"$OUT/server.log") != *'invalid data'* ]]
}

take_kernel_log() { dmesg --read-clear --decode | tee -a "$OUT/dmesg-earlier.log" >"$SCRATCH/dmesg"; }

# Emulation makes the kernel complain about its clocks, so a line counts if it is from one of the
# drivers or shows a fault.
has_no_complaint() {
  local drivers='(bnxt|QPLIB|infiniband|\(null\))' serious='^kern *:(emerg|alert|crit|err|warn)'
  ! grep -E "$serious.*$drivers|$drivers.*[Tt]ime(d )?out|WARNING|BUG|Call Trace|DMAR" "$SCRATCH/dmesg"
}

kernel_log_is_clean() {
  take_kernel_log
  grep -q 'bnxt_re.*Device registered' "$SCRATCH/dmesg"
  has_no_complaint
}

has_logged() { [[ $(dmesg) == *$1* ]]; }

# total FIELD: prints the sum of a counter over both cards.
total() { jq -s "map(.counters.$1) | add" "$OUT"/report[01].json; }
