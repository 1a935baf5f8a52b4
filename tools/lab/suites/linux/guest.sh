# shellcheck shell=bash

# shellcheck source=hosts.sh
source "$LIB/../suites/linux/hosts.sh"

readonly FAR_V6=2001:db8::2
# On Ethernet with an MTU of 1500.
readonly PATH_MTU=1024
# More than any check sends.
readonly ALL_FRAMES=1000000

ethernet_binds() {
  local card
  dmesg --clear
  load_bnxt_en
  for card in "${CARDS[@]}"; do [[ $(driver_of "$card") == bnxt_en ]]; done
  expect_output 'firmware-version: [0-9.]+/pkg pmd-sim' ethtool -i near
}

# pings MTU: full-sized packets pass, unfragmented.
pings() {
  both ip link set HOST mtu "$1"
  wait_until 20 has_carrier
  ping -q -c 3 -i 0.05 -w 30 -M 'do' -s $(($1 - 28)) "$FAR"
  ping -q -c 3 -i 0.05 -w 30 -M 'do' -s $(($1 - 48)) "$FAR_V6"
}

# The receiver checks the checksums that the sending card has filled in.
tcp_is_intact() {
  local address
  head -c 2M /dev/urandom >"$SCRATCH/sent"
  expect_output 'tcp-segmentation-offload: on' ethtool -k near
  for address in "$FAR" "[$FAR_V6]"; do
    start_server socat -u "TCP6-LISTEN:$EXCHANGE_PORT,reuseaddr" "CREATE:$SCRATCH/received"
    socat -u -b 65536 "OPEN:$SCRATCH/sent" "TCP:$address:$EXCHANGE_PORT"
    finish server
    cmp "$SCRATCH"/{sent,received}
  done
  expect_output 'TcpInCsumErrors +0 ' "${IN_FAR[@]}" nstat -asz TcpInCsumErrors
}

vlan_pings() {
  modprobe 8021q
  both ip link add link HOST name tagged up type vlan id 7
  both ip address add 198.51.100.NUMBER/24 dev tagged
  ping -q -c 3 -i 0.05 -w 30 198.51.100.2
  both ip link delete tagged
}

# ports_are_active PATH_MTU
ports_are_active() {
  local device
  use_devices
  for device in "$NEAR_DEVICE" "$FAR_DEVICE"; do
    expect_output 'state:\s+PORT_ACTIVE' ibv_devinfo -d "$device"
    output_has "active_mtu:\s+$1 "
  done
}

roce_binds() {
  load_bnxt_re
  ports_are_active 1024
}

# perftest TOOL SIZE ITERATIONS [FLAG]...
perftest() {
  use_devices
  pair "^ +$2 +$3 " "ib_$1" -F -x "$GID_V4" -s "$2" -n "$3" "${@:4}"
}

cm_listens() { ! is_running server || [[ $("${IN_FAR[@]}" rdma resource show cm_id) == *LISTEN* ]]; }

# rpings ADDRESS COUNT SIZE
rpings() {
  ! is_running server || stop server KILL || true
  start server "${IN_FAR[@]}" rping -s -V -a "$1" -C "$2" -S "$3"
  wait_until 60 cm_listens
  rping -c -V -v -a "$1" -C "$2" -S "$3" >"$SCRATCH/pings"
  (($(grep -c '^ping data' "$SCRATCH/pings") == $2))
  finish server
}

# lossy FRAMES COMMAND...: runs a check while each card loses 1% of its next so many frames.
lossy() {
  local sent lost retransmitted
  sent=$(total wire.sent) lost=$(total wire.lost) retransmitted=$(total rdma.retransmitted)
  trap 'inject wire 0 1' EXIT
  inject "wire loss=0.01 $1" 0 1
  "${@:2}"
  inject wire 0 1
  trap - EXIT
  echo "lost $(($(total wire.lost) - lost)) frames and sent $(($(total wire.sent) - sent))"
  (($(total wire.lost) > lost && $(total rdma.retransmitted) > retransmitted))
}

jumbo_rdma_works() {
  ports_are_active 4096
  pingpong rc GID_V4 50 -m 4096 -s 65536
  pingpong ud GID_V4 50 -s 4096
}

survivor_is_flushed() {
  use_devices
  start_server ibv_rc_pingpong -d "$FAR_DEVICE" -g "$GID_V4" -s 64
  survivor "$NEAR_DEVICE" "$GID_V4" "$FAR" "$EXCHANGE_PORT" "$(pid_of server)"
}

resizes_and_drains() {
  use_devices
  fickle "$NEAR_DEVICE" "$GID_V4" >/dev/null
}

counters_reach_linux() {
  use_devices
  (($(<"/sys/class/infiniband/$NEAR_DEVICE/ports/1/hw_counters/rx_pkts") > 0))
  (($(</sys/class/net/near/statistics/tx_bytes) > 0))
}

unloads() {
  rmmod bnxt_re bnxt_en
  [[ ! -e /sys/module/bnxt_re && ! -e /sys/module/bnxt_en ]]
}

reloads() {
  unloads
  load_bnxt_en
  load_bnxt_re
  pingpong rc GID_V4 50
}

# bnxt_re looks at the priority when it loads, and then only twice a minute.
priority_works() {
  unloads
  load_bnxt_en
  both dcb ets set dev HOST tc-tsa 0:ets 1:ets tc-bw 0:50 1:50 prio-tc all:0 3:1
  both dcb pfc set dev HOST prio-pfc all:off 3:on
  both dcb app add dev HOST dgram-port-prio 4791:3 dscp-prio 26:3
  wait_until 20 has_carrier
  load_bnxt_re
  pingpong rc GID_V4 50
}

link_flaps() {
  inject link-down 1
  wait_until 20 has_logged 'far: NIC Link is Down'
  inject link-up 1
  wait_until 20 has_carrier
  ping -q -c 1 -w 30 "$FAR"
}

far_is_active() { [[ $("${IN_FAR[@]}" ibv_devinfo -d "$(rdma_device 1)" 2>&1) == *PORT_ACTIVE* ]]; }

survives_firmware_reset() {
  inject firmware-reset 1
  wait_until 20 has_logged 'Solicited firmware reset event'
  wait_until 60 has_logged 'Device registered with IB'
  wait_until 20 far_is_active
  find_devices
  pingpong rc GID_V4 50
}

unloads_quietly() {
  # What the injected faults caused does not count.
  take_kernel_log
  unloads
  take_kernel_log
  has_no_complaint
}

# check_with_clean_end TITLE SUFFIX SIZE MESSAGES COMMAND...: with a suffix, the loss lasts for as
# many frames as so many messages fill. Acknowledgements and resent frames count too, so it is over
# before those messages are. The pingpong tools and rping need that: they exit without waiting for
# the peer, and so do not survive the loss of a last acknowledgement or of the request to disconnect.
check_with_clean_end() {
  local per_message=$(($3 / PATH_MTU))
  local frames=$((per_message * $4))
  if [[ $2 ]]; then
    check "$1$2 in each card's first $frames frames" lossy "$frames" "${@:5}"
  else
    check "$1" "${@:5}"
  fi
}

# reliable_checks SUFFIX: the tools that use RC; with a suffix, under loss.
reliable_checks() {
  local suffix=$1 throughout=() size=16384 rping_size=60000 rounds=100 srq_lossy=0
  # The other QPs go on while one waits to resend, so the clean end must outlast that wait.
  local srq_clean=3000
  [[ ! $suffix ]] || throughout=(lossy "$ALL_FRAMES") srq_lossy=12000
  check_with_clean_end "ibv_rc_pingpong: polled" "$suffix" $size $((rounds - 1)) \
    pingpong rc GID_V4 $rounds -s $size
  check_with_clean_end "ibv_rc_pingpong: with events, over IPv6" "$suffix" $size $((rounds - 1)) \
    pingpong rc GID_V6 $rounds -s $size -e
  CHECK_TIMEOUT=300 check_with_clean_end "ibv_srq_pingpong: 16 QPs" "$suffix" $size $srq_lossy \
    pingpong srq GID_V4 $((srq_lossy + srq_clean)) -s $size
  check_with_clean_end "rping -V: connects and verifies" "$suffix" $rping_size $((rounds - 1)) \
    rpings "$FAR" $rounds $rping_size
  check "ib_send_bw: 16 KiB messages$suffix" "${throughout[@]}" perftest send_bw 16384 200
  check "ib_write_bw: 16 KiB messages$suffix" "${throughout[@]}" perftest write_bw 16384 200
  check "ib_read_bw: 16 KiB messages$suffix" "${throughout[@]}" perftest read_bw 16384 200
  check "ib_atomic_bw: fetch and add$suffix" "${throughout[@]}" perftest atomic_bw 8 1000
}

checks() {
  check "bnxt_en: binds to both cards, and the link comes up" ethernet_binds
  check "ping: IPv4 and IPv6 at MTU 1500" pings 1500
  check "socat: TCP with checksum and segmentation offload is intact" tcp_is_intact
  check "ping: on a VLAN" vlan_pings
  check "ibv_devinfo: bnxt_re binds, and both ports are active" roce_binds
  check "ibv_ud_pingpong: IPv4" pingpong ud GID_V4 100 -s 1024
  check "ibv_ud_pingpong: with events, over IPv6" pingpong ud GID_V6 100 -s 1024 -e
  reliable_checks ''
  check "ib_write_lat: inline" perftest write_lat 64 20 -I 64
  check "ib_atomic_lat: compare and swap" perftest atomic_lat 8 20 -A CMP_AND_SWAP
  reliable_checks ', with 1% loss'
  check "libibverbs: a killed peer gives a retry error, then flushes" survivor_is_flushed
  check "libibverbs: posts in RESET, resizes a CQ and drains a QP" resizes_and_drains
  check "sysfs: both drivers read the card's counters" counters_reach_linux
  check "ping: IPv4 and IPv6 at MTU 9000" pings 9000
  check "ibv_rc_pingpong, ibv_ud_pingpong: path MTU 4096" jumbo_rdma_works
  check "rmmod, modprobe: both modules unload and load again" reloads
  check "dcb: RoCE works with a priority, a DSCP and PFC" priority_works
  check "dmesg: no warning, error or timeout from either module" kernel_log_is_clean
  check "bnxt_en: follows the link down and up" link_flaps
  check "bnxt_en, bnxt_re: recover from a firmware reset" survives_firmware_reset
  check "rmmod: both modules unload, with nothing in dmesg" unloads_quietly
}
