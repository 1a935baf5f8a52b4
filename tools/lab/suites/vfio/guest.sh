# shellcheck shell=bash
# Host `near` is card 0. Host `far` is card 1, with its interface in a namespace of that name.

# shellcheck source=../../lib/link.sh
source "$LIB/link.sh"

readonly HUGEPAGES=/sys/kernel/mm/hugepages/hugepages-2048kB
readonly FAR=198.51.100.2
readonly FAR_V6=2001:db8::2

reserves() {
  expect_output 'mounted on /dev/hugepages' hugepage-setup.sh --setup 512M
  (($(<$HUGEPAGES/free_hugepages) == 256))
}

is_idempotent() {
  reserves
  (($(grep -c hugetlbfs /proc/mounts) == 1))
}

refuses_too_much() {
  expect_failure 'cannot grant 32768 pages' hugepage-setup.sh --reserve 64G
  (($(<$HUGEPAGES/free_hugepages) == 256))
}

binds() {
  local card
  for card in "${CARDS[@]}"; do
    pmd-ctl bind "$card"
    [[ $(driver_of "$card") == vfio-pci ]]
  done
  ip netns add far
}

# start_host NAME INDEX FLAG...
start_host() {
  local name=$1 host=$(($2 + 1)) prefix=()
  [[ $name == near ]] || prefix=(nsenter --net=/run/netns/far)
  start "$name" "${prefix[@]}" pmd -d "${CARDS[$2]}" --cores "$2" --control "$SCRATCH/$name.sock" \
    --ip "192.0.2.$host/24" --mtu 9000 --ipoib "198.51.100.$host/24" --ipoib "2001:db8::$host/64" "${@:3}"
  await_up "$name"
}

comes_up() {
  start_host far 1 --mode "$1" --tun ib0
  start_host near 0 --mode "$1" --tun ib0 --peer 192.0.2.2
  json_holds ".simulated == false and .mode == \"$1\"" ctl near status --json
}

carries_tcp() {
  head -c 4M /dev/urandom >"$SCRATCH/sent"
  start receiver nsenter --net=/run/netns/far socat -u TCP-LISTEN:5000,reuseaddr "CREATE:$SCRATCH/received"
  socat -u "OPEN:$SCRATCH/sent" "TCP:$FAR:5000,retry=20"
  finish receiver
  cmp "$SCRATCH"/{sent,received}
}

# uses_transport NAME: shows that connected mode has not merely fallen back on datagrams.
uses_transport() {
  json_holds "any(.neighbours[]; .address == \"$FAR\" and .transport == \"$1\")" ctl near neigh --json
}

# captures MODE: leaves a file for the host's tshark.
captures() {
  start capture pmd-ctl --control "$SCRATCH/near.sock" capture -w "$OUT/ping-$1.pcap"
  wait_until 20 grep -q Capturing "$OUT/capture.log"
  pings $FAR
  stop capture INT
}

spares_pages() {
  expect_output 'keeping [1-9][0-9]* pages' hugepage-setup.sh --clear
  (($(<$HUGEPAGES/free_hugepages) == 0))
  pings $FAR
  hugepage-setup.sh --reserve 512M
}

stops_cleanly() {
  json_holds '.completions.success > 0 and .completions.error == 0' ctl far stats --json
  stop far TERM
  json_holds '.completions.error == 0' ctl near stats --json
  json_holds '.entries == []' ctl near dump qp-errors --json
  stop near INT
  (($(<$HUGEPAGES/free_hugepages) == 256))
}

# thread_of NAME THREAD_NAME
thread_of() { grep -lx "$2" /proc/"$(pid_of "$1")"/task/*/comm | cut -d/ -f5; }

is_traced() { grep -qE '^TracerPid:\s+[1-9]' "/proc/$1/status"; }

# trace NAME THREAD_NAME: lists that thread's system calls in $SCRATCH/THREAD_NAME.calls.
trace() {
  local thread
  thread=$(thread_of "$1" "$2")
  start "strace-$2" strace -q -o "$SCRATCH/$2.calls" -p "$thread"
  wait_until 20 is_traced "$thread"
}

# Without --tun, `far` answers echo requests on its polling core.
polls_without_system_calls() {
  start_host far 1 --mode "$1"
  start_host near 0 --mode "$1" --tun ib0 --peer 192.0.2.2
  pings $FAR
  trace far pmd-core-0
  trace far pmd-control
  expect_output ' 200 received' ping -qc 200 -i 0.01 -W 10 $FAR
  expect_result 130 '' stop strace-pmd-core-0 INT
  expect_result 130 '' stop strace-pmd-control INT
  [[ -s $SCRATCH/pmd-control.calls ]] || fail "strace saw nothing of the control thread either"
  [[ ! -s $SCRATCH/pmd-core-0.calls ]] || fail "the core made calls: $(head "$SCRATCH/pmd-core-0.calls")"
  stop near
  stop far
}

sleeps_of() { awk '/^voluntary_ctxt/ { sum += $2 } END { print sum }' /proc/"$(pid_of "$1")"/task/*/status; }

vfio_interrupts() { awk '/vfio-msix/ { sum += $2 + $3 } END { print sum }' /proc/interrupts; }

sleeps_when_idle() {
  local interrupts sleeps began
  start_host far 1 --idle sleep
  start_host near 0 --idle sleep --tun ib0 --peer 192.0.2.2
  pings $FAR
  interrupts=$(vfio_interrupts)
  expect_output ' 20 received' ping -qc 20 -i 0.2 -W 10 $FAR
  (($(vfio_interrupts) >= interrupts + 20)) || fail "the replies came without interrupts"
  sleeps=$(sleeps_of near) began=$SECONDS
  sleep 5
  sleeps=$((($(sleeps_of near) - sleeps) / (SECONDS - began)))
  echo "$sleeps wake-ups a second"
  ((sleeps < 50))
  stop near
  stop far
}

# bench TEST MODE FILTER FLAG...
bench() {
  local common=("$1" --mode "$2" --verify "${@:4}")
  start server pmd-bench "${common[@]}" -d "${CARDS[1]}" --ip 192.0.2.2/24 --cores 1
  wait_until 60 grep -q "Waiting for a client" "$OUT/server.log"
  json_holds ".simulated == false and (.results[0] | .corrupt == 0 and .received == .sent and $3)" \
    pmd-bench "${common[@]}" -d "${CARDS[0]}" --ip 192.0.2.1/24 --cores 0 --json 192.0.2.2
  finish server
}

kernel_is_quiet() {
  dmesg >"$SCRATCH/dmesg"
  if grep -E 'DMAR.*fault|BUG|WARNING|Call Trace' "$SCRATCH/dmesg"; then fail "the kernel complained"; fi
}

checks() {
  local mode
  check "hugepage-setup.sh: reserves and mounts" reserves
  check "hugepage-setup.sh: a second run changes nothing" is_idempotent
  check "hugepage-setup.sh: refuses more than the machine has" refuses_too_much
  check "pmd-ctl: binds both cards to vfio-pci" binds
  # While the guest still has transparent hugepages: QEMU hands each small page over by itself.
  check "library: a peer reads 512 MiB of heap, and VmLck falls afterwards" vfio_checks memory "${CARDS[@]}"
  check "driver: an armed CQ raises an MSI-X interrupt" vfio_checks interrupt "${CARDS[0]}"
  for mode in ud cm; do
    check "pmd: $mode: both cards come up" comes_up $mode
    check "ping: $mode: IPv4" pings $FAR
    check "ping: $mode: IPv6" pings $FAR_V6
    check "ping: $mode: 60,000 bytes" pings -s 60000 $FAR
    check "socat: $mode: 4 MiB of TCP arrive intact" carries_tcp
    check "pmd-ctl: $mode: the peer is reached in that mode" uses_transport $mode
    check "pmd-ctl: $mode: captures a ping" captures $mode
    [[ $mode == ud ]] || check "hugepage-setup.sh: spares the pages in use" spares_pages
    check "pmd: $mode: stops on a signal, with no error and no page kept" stops_cleanly
    check "strace: $mode: a polling core makes no system call" polls_without_system_calls $mode
    check "pmd-bench: $mode: ipoib_bw" bench ipoib_bw $mode '.sent == 2000 and .gbps > 0' -s 900 -n 2000
    check "pmd-bench: $mode: ipoib_lat" bench ipoib_lat $mode '.sent == 100 and .latency_us.p50 > 0' -n 100
  done
  check "pmd: with --idle sleep, MSI-X wakes it, and little else does" sleeps_when_idle
  check "dmesg: no IOMMU fault or kernel warning" kernel_is_quiet
}
