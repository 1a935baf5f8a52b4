# shellcheck shell=bash
# The same tools at both ends: under pmd-run on card 0, and on Linux's own stack.

# shellcheck source=tools/lab/suites/interop/guest.sh
source "$LIB/../suites/interop/guest.sh"

# A row of perftest's table: the size, and then the count.
RESULT='^ *[0-9]+ +[0-9]+ +[0-9.]+ '
ROUNDS=5

# on_card FAMILY: sets RUN to the words that start a program on our card.
on_card() { RUN=(pmd-run -d "${CARDS[0]}" --ip "${OURS[$1]}" --control "$SCRATCH/ours.sock"); }

our_cm_listens() { pmd-ctl --control "$SCRATCH/ours.sock" res --json 2>/dev/null | grep '"port"'; }

# rping_pair client|server FAMILY: that is our end. A round is printed once its buffers match.
rping_pair() {
  local client=(rping -c -V -v -S "$RC_SIZE" -C "$ROUNDS") server=(rping -s -S "$RC_SIZE")
  on_card "$2"
  if [[ $1 == client ]]; then
    serve cm_listens "${server[@]}" -a "${THEIRS[$2]%/*}"
    "${RUN[@]}" "${client[@]}" -a "${THEIRS[$2]%/*}" >"$SCRATCH/rounds"
  else
    serve our_cm_listens "${RUN[@]}" "${server[@]}" -a "${OURS[$2]%/*}"
    "${client[@]}" -a "${OURS[$2]%/*}" >"$SCRATCH/rounds"
  fi
  (($(grep -c '^ping data' "$SCRATCH/rounds") == ROUNDS))
  expect_output 'DISCONNECT EVENT' finish server
}

# perftest_pair client|server tcp|cm OPERATION: that is our end, and how the two ends meet.
perftest_pair() {
  local tool=("ib_$3_bw" -F -n 20) ours theirs ready=tcp_listens address=127.0.0.1
  [[ $3 == atomic ]] || tool+=(-s "$RC_SIZE")
  on_card IPv4
  ours=("${RUN[@]}" "${tool[@]}" -x 0) theirs=("${tool[@]}" -x "$(gid_index IPv4)")
  if [[ $2 == cm ]]; then
    ours=("${RUN[@]}" "${tool[@]}" -R) theirs=("${tool[@]}" -R)
    ready=our_cm_listens address=${OURS[IPv4]%/*}
    [[ $1 == server ]] || ready=cm_listens address=${THEIRS[IPv4]%/*}
  fi
  if [[ $1 == client ]]; then
    serve "$ready" "${theirs[@]}"
    expect_output "$RESULT" "${ours[@]}" "$address"
  else
    serve "$ready" "${ours[@]}"
    expect_output "$RESULT" "${theirs[@]}" "$address"
  fi
  finish server
}

# A peer's atomics need PCIe's, which no driver enables behind QEMU's root ports.
take_card_with_atomics() {
  setpci -d 14e4: CAP_EXP+28.w=0040:0040
  take_card
}

# The second peer takes over the addresses of the first.
replace_rxe() {
  rdma link delete rxe0
  ip address flush dev "$(virtio_interface)"
  ip link set "$(virtio_interface)" down
  start_bnxt_re
}

# peer_checks PEER
peer_checks() {
  local role
  check "rping with $1: we are the client, IPv4" rping_pair client IPv4
  check "rping with $1: we are the server, IPv6" rping_pair server IPv6
  for role in client server; do
    check "ib_write_bw with $1: we are the $role" perftest_pair "$role" tcp write
    check "ib_send_bw with $1: we are the $role" perftest_pair "$role" tcp send
    check "ib_read_bw -R with $1: we are the $role" perftest_pair "$role" cm read
    check "ib_atomic_bw -R with $1: we are the $role" perftest_pair "$role" cm atomic
  done
  check "dmesg: no warning or error from $1" kernel_is_quiet
}

checks() {
  check "vfio-pci: takes our card" take_card_with_atomics
  check "rxe: has an active port" start_rxe
  peer_checks rxe
  check "bnxt_re: has an active port" replace_rxe
  peer_checks bnxt_re
}
