# shellcheck shell=bash
# `near` is the physical function and `far` the second card. While Linux has virtual function N,
# that is the interface vfN in a namespace of that name, at 192.0.2.1N.

# shellcheck source=../linux/hosts.sh
source "$LIB/../suites/linux/hosts.sh"
# shellcheck source=ours.sh
source "$LIB/../suites/vf/ours.sh"

readonly NEAR=192.0.2.1
readonly GIVEN_MAC=02:00:00:00:01:01

checks() {
  check "bnxt_en, bnxt_re: bind to the physical function and the second card" pf_binds
  check "bnxt_en, bnxt_re: bind to both virtual functions" vfs_bind
  check "ibv_devinfo: a virtual function has fewer QPs" vf_has_less
  check "ping: from a virtual function to the other, the physical one and the wire" vf_pings
  check "ibv_rc_pingpong: a virtual function and the second card" vf_pingpong rc far -s 16384
  check "ibv_ud_pingpong: a virtual function and the second card" vf_pingpong ud far -s 1024
  check "ibv_rc_pingpong: both virtual functions, with events" vf_pingpong rc vf1 -s 16384 -e
  check "ibv_ud_pingpong: both virtual functions" vf_pingpong ud vf1 -s 1024
  check "ibv_srq_pingpong: a virtual function and the second card" vf_pingpong srq far -s 4096 -q 2
  check "sysfs: bnxt_re reads a virtual function's counters" vf_counts
  check "ibv_rc_pingpong: the physical function and the second card" pingpong rc GID_V4 20
  check "dmesg: no warning, error or timeout from either module" kernel_log_is_clean
  check "bnxt_en: a virtual function follows the port's link" vf_follows_link
  check "bnxt_en: takes the MAC address that it is given, and is refused another" vf_takes_mac
  check "bnxt_en: an administered VLAN keeps virtual functions to themselves" vlan_confines
  check "bnxt_en, bnxt_re: leave the virtual functions, with nothing in dmesg" vfs_unbind
  our_checks
  check "bnxt_en: a virtual function hears that the physical one's driver has gone" pf_leaves
}

# in_space NAME COMMAND...
in_space() { nsenter "--net=/run/netns/$1" "${@:2}"; }

# linux_driver bind|unbind INDEX
linux_driver() { echo "${CARDS[$2]}" >"/sys/bus/pci/drivers/bnxt_en/$1"; }

# As on a real card, the physical function is up before its virtual ones get a driver.
pf_binds() {
  dmesg --clear
  echo 0 >/sys/bus/pci/drivers_autoprobe
  modprobe bnxt_en
  echo 1 >/sys/bus/pci/drivers_autoprobe
  linux_driver bind 0
  linux_driver bind -1
  load_bnxt_en
  load_bnxt_re
}

# vf_link_is NUMBER PATTERN
vf_link_is() { [[ $(ip -n "vf$1" link show "vf$1") == *$2* ]]; }

# vf_gid NUMBER
vf_gid() { gid_index $(($1 + 1)) ":ffff:c000:020$(printf %x $((10 + $1)))"; }

# bind_vf NUMBER: RoCE starts once the interface is up, as in the suite linux.
bind_vf() {
  local device
  echo 0 >/sys/bus/auxiliary/drivers_autoprobe
  linux_driver bind $(($1 + 1))
  [[ -e /run/netns/vf$1 ]] || ip netns add "vf$1"
  ip link set "$(interface_of "${CARDS[$1 + 1]}")" netns "vf$1" name "vf$1"
  ip -n "vf$1" address add "192.0.2.1$1/24" dev "vf$1"
  ip -n "vf$1" link set "vf$1" up
  wait_until 20 vf_link_is "$1" LOWER_UP
  for device in "/sys/bus/pci/devices/${CARDS[$1 + 1]}"/bnxt_en.rdma.*; do
    echo "${device##*/}" >/sys/bus/auxiliary/drivers_probe
  done
  wait_until 20 vf_gid "$1"
}

# The first stay is the plain one with whose order ours is compared.
vfs_bind() {
  bind_vf 0
  linux_driver unbind 1
  bind_vf 0
  bind_vf 1
}

most_qps() { ibv_devinfo -v -d "$(rdma_device "$1")" | awk '$1 == "max_qp:" { print $2 }'; }

vf_has_less() { (($(most_qps 1) < $(most_qps 0) && $(most_qps 0) < $(most_qps -1))); }

# reaches ADDRESS: from the first virtual function.
reaches() { in_space vf0 ping -q -c 1 -w 30 "$1"; }

vf_pings() {
  reaches 192.0.2.11
  reaches "$NEAR"
  reaches "$FAR"
}

# vf_pingpong KIND far|vf1 FLAG...: the first virtual function is the client.
vf_pingpong() {
  local tool=("ibv_$1_pingpong" -n 20 --chk "${@:3}") address=$FAR server
  use_devices
  server=(-d "$FAR_DEVICE" -g "$GID_V4")
  [[ $2 == far ]] || address=192.0.2.11 server=(-d "$(rdma_device 2)" -g "$(vf_gid 1)")
  start server nsenter "--net=/run/netns/$2" "${tool[@]}" "${server[@]}"
  wait_until 60 server_listens
  expect_output '^20 iters in' in_space vf0 "${tool[@]}" -d "$(rdma_device 1)" -g "$(vf_gid 0)" "$address"
  finish server
  [[ $(<"$OUT/server.log") != *'invalid data'* ]]
}

vf_counts() { (($(<"/sys/class/infiniband/$(rdma_device 1)/ports/1/hw_counters/tx_pkts") > 0)); }

vf_follows_link() {
  inject link-down 0
  wait_until 20 vf_link_is 0 NO-CARRIER
  inject link-up 0
  reaches "$FAR"
}

vf_takes_mac() {
  inject "vf-mac $GIVEN_MAC" 0.vf1
  wait_until 20 vf_link_is 1 $GIVEN_MAC
  expect_result 2 'Cannot assign requested address' ip -n vf1 link set vf1 address 02:00:00:00:01:02
  ip -n vf0 neighbour flush all
  reaches 192.0.2.11
}

is_cut_off() { ! in_space vf0 ping -q -c 1 -W 1 "$FAR"; }

vlan_confines() {
  inject 'vf-vlan 100' 0.vf0 0.vf1
  reaches 192.0.2.11
  is_cut_off
  inject 'vf-vlan 0' 0.vf0 0.vf1
  reaches "$FAR"
}

vfs_unbind() {
  take_kernel_log
  linux_driver unbind 1
  linux_driver unbind 2
  take_kernel_log
  has_no_complaint
  cp "$OUT/commands0.jsonl.vf0" "$OUT/linux-vf.jsonl"
}

pf_leaves() {
  bind_vf 0
  linux_driver unbind 0
  # The orphan's driver would wait a minute for each ring that it frees.
  touch /run/skip-shutdown
  wait_until 20 has_logged 'Receive PF driver unload event'
}
