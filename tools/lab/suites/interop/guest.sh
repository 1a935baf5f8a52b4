# shellcheck shell=bash
# Our examples run on card 0. The stock tools run on $PEER: bnxt_re or rxe.

declare -rA OURS=([IPv4]=192.0.2.1/24 [IPv6]=2001:db8::1/64)
declare -rA THEIRS=([IPv4]=192.0.2.2/24 [IPv6]=2001:db8::2/64)
declare -rA THEIR_GID=([IPv4]=0000:0000:0000:0000:0000:ffff:c000:0202
  [IPv6]=2001:0db8:0000:0000:0000:0000:0000:0002)
readonly VIRTIO=0000:00:10.0
# The pingpong tools swap their endpoints over TCP, which here is loopback.
readonly TCP_PORT=18515
# Messages take several packets and end in a padded one.
readonly RC_SIZE=20001 UD_SIZE=1001

checks() {
  local family
  check "vfio-pci: takes our card" take_card
  check "$PEER: has an active port" "start_$PEER"
  for family in IPv4 IPv6; do
    check "ibv_ud_pingpong on $PEER: $family, we are the client" pingpong_client ud "$family" 20
    check "ibv_ud_pingpong on $PEER: $family, we are the server" pingpong_server ud "$family" 20
    reliable_checks "$family" "$family" 5
  done
  check "lab: the wire loses 1% each way" lose_frames
  # Recovery does not depend on the family, so each chip takes one.
  [[ $CHIP == p5 ]] && family=IPv4 || family=IPv6
  reliable_checks "$family, 1% loss" "$family" 25
  check "lab: frames were lost each way" frames_were_lost
  check "dmesg: no warning or error from the RDMA stack" kernel_is_quiet
}

# reliable_checks CONDITIONS FAMILY ROUNDS
reliable_checks() {
  check "ibv_rc_pingpong on $PEER: $1, we are the client" pingpong_client rc "${@:2}"
  check "ibv_rc_pingpong on $PEER: $1, we are the server" pingpong_server rc "${@:2}"
  check "rping on $PEER: $1, we connect and it reads and writes" rping_client "${@:2}"
  check "rping on $PEER: $1, we listen, read and write" rping_server "${@:2}"
}

take_card() {
  hugepage-setup.sh --setup 128M
  pmd-ctl bind "${CARDS[0]}"
}

start_bnxt_re() {
  modprobe -a bnxt_en bnxt_re rdma_ucm
  configure "$(interface_of "${CARDS[1]}")"
  await_port
}

start_rxe() {
  modprobe -a virtio_net rdma_rxe rdma_ucm
  configure "$(virtio_interface)"
  rdma link add rxe0 type rxe netdev "$(virtio_interface)"
  await_port
}

virtio_interface() { ls "/sys/bus/pci/devices/$VIRTIO"/virtio*/net; }

configure() {
  ip link set lo up
  ip link set "$1" up
  ip address add "${THEIRS[IPv4]}" dev "$1"
  ip address add "${THEIRS[IPv6]}" dev "$1" nodad
}

await_port() {
  wait_until 60 gid_index IPv4
  wait_until 60 gid_index IPv6
  wait_until 60 grep -q ACTIVE /sys/class/infiniband/*/ports/1/state
  dmesg --clear
}

# gid_index FAMILY: prints the index of the far end's RoCEv2 GID.
gid_index() {
  local port index
  port=$(echo /sys/class/infiniband/*/ports/1)
  for index in {0..7}; do
    if [[ $(<"$port/gids/$index") == "${THEIR_GID[$1]}" &&
      $(<"$port/gid_attrs/types/$index") == 'RoCE v2' ]]; then
      echo "$index"
      return
    fi
  done
  return 1
}

# describe_pingpong rc|ud FAMILY ROUNDS: sets the commands of both ends.
describe_pingpong() {
  local size=$RC_SIZE flags=()
  [[ $1 == rc ]] || size=$UD_SIZE flags=(--ud)
  # With events, it leaves the CPU to the emulated hardware.
  THEIR_COMMAND=("ibv_$1_pingpong" --events -g "$(gid_index "$2")" -s "$size" -n "$3" -p "$TCP_PORT")
  OUR_COMMAND=(verbs_pingpong -d "${CARDS[0]}" --ip "${OURS[$2]}" "${flags[@]}" -s "$size" -n "$3"
    "127.0.0.1:$TCP_PORT")
}

tcp_listens() { grep -q ":$(printf %04X "$TCP_PORT") 0*:0000 0A" /proc/net/tcp /proc/net/tcp6; }

pingpong_client() {
  describe_pingpong "$@"
  serve tcp_listens "${THEIR_COMMAND[@]}"
  expect_output "verified $3 messages" "${OUR_COMMAND[@]}"
  expect_output "$3 iters" finish server
}

pingpong_server() {
  describe_pingpong "$@"
  serve tcp_listens "${OUR_COMMAND[@]}" --server
  expect_output "$3 iters" "${THEIR_COMMAND[@]}" 127.0.0.1
  expect_output "verified $3 messages" finish server
}

cm_listens() { [[ $(rdma resource show cm_id) == *LISTEN* ]]; }

we_listen() { grep -q listening "$OUT/server.log"; }

# rping_client FAMILY ROUNDS
rping_client() {
  serve cm_listens rping -s -a "${THEIRS[$1]%/*}" -S "$RC_SIZE"
  expect_output "verified $2 rounds" cm_ping -d "${CARDS[0]}" --ip "${OURS[$1]}" -S "$RC_SIZE" -C "$2" \
    "${THEIRS[$1]%/*}"
  expect_output 'DISCONNECT EVENT' finish server
}

rping_server() {
  serve we_listen cm_ping -d "${CARDS[0]}" --ip "${OURS[$1]}" -C "$2"
  # It prints a round only once it has compared the two buffers.
  rping -c -V -v -a "${OURS[$1]%/*}" -S "$RC_SIZE" -C "$2" >"$SCRATCH/rounds"
  (($(grep -c '^ping data' "$SCRATCH/rounds") == $2))
  expect_output "served $2 rounds" finish server 90
  # It asks only once to disconnect, so on a lossy wire that may never arrive.
  [[ -e $SCRATCH/lossy ]] || output_has 'the client has disconnected'
}

# serve READY COMMAND...: starts a server, in place of any that a failed check has left.
serve() {
  if is_running server; then stop server KILL || true; fi
  start server "${@:2}"
  wait_until 60 "$1"
}

lose_frames() {
  touch "$SCRATCH/lossy"
  echo 'wire loss=0.01' >>"$OUT/faults0"
  if [[ $PEER == rxe ]]; then
    tc qdisc add dev "$(virtio_interface)" root netem loss 1%
  else
    echo 'wire loss=0.01' >>"$OUT/faults1"
  fi
}

frames_were_lost() {
  jq -e '.counters.wire.lost > 0' "$OUT/report0.json"
  if [[ $PEER == rxe ]]; then
    expect_output 'dropped [1-9]' tc -s qdisc show dev "$(virtio_interface)"
  else
    jq -e '.counters.wire.lost > 0' "$OUT/report1.json"
  fi
}

kernel_is_quiet() {
  ! dmesg --level warn+ | grep -iE 'bnxt|rxe|rdma|infiniband|ib_|DMAR|WARNING'
}
