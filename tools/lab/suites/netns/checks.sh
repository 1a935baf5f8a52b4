# shellcheck shell=bash

# shellcheck source=tools/lab/lib/namespaces.sh
source "$LIB/namespaces.sh"

TRANSFER_BYTES=100000000
METRICS_PORT=9100
BAD_WIRE=loss=0.02,reorder=0.02,dup=0.02,corrupt=0.02

# The sender's own kernel answers a broadcast too, so look for the other host.
broadcasts() {
  expect_output 'from 198\.51\.100\.2:' on 1 ping -b -c 3 -i 0.2 198.51.100.255
  expect_output 'from fe80::|from 2001:db8::1' on 2 ping -L -c 3 -i 0.2 ff02::1%ib0
}

transfers() {
  head -c "$TRANSFER_BYTES" /dev/urandom >"$SCRATCH/sent"
  start_on 2 receiver socat -u TCP-LISTEN:5000,reuseaddr "CREATE:$SCRATCH/received"
  on 1 socat -u "OPEN:$SCRATCH/sent" TCP:198.51.100.2:5000,retry=50,interval=0.1
  finish receiver 100
  [[ $(sha256sum <"$SCRATCH/sent") == "$(sha256sum <"$SCRATCH/received")" ]] ||
    fail "the checksums differ"
  rm "$SCRATCH"/{sent,received}
}

# has_large_packets HOST rx|tx: on average, those of its interface exceed the MTU.
has_large_packets() {
  on "$1" ip -json -stats link show ib0 | jq -e ".[0] | .stats64.$2.bytes / .stats64.$2.packets > .mtu"
}

has_udp_receiver() { [[ $(on 2 ss -Hlun 'sport = 5000') ]]; }

# After a transfer in datagram mode.
offloads() {
  local sol_udp=17 udp_segment=103 address
  has_large_packets 1 tx
  has_large_packets 2 rx
  head -c 5000000 /dev/urandom >"$SCRATCH/sent"
  start_on 2 receiver socat -u TCP6-LISTEN:5000,reuseaddr "CREATE:$SCRATCH/received"
  on 1 socat -u -b 65536 "OPEN:$SCRATCH/sent" 'TCP6:[2001:db8::2]:5000,retry=50,interval=0.1'
  finish receiver 20
  cmp "$SCRATCH"/{sent,received}
  truncate --size 20500 "$SCRATCH/sent"
  for address in 198.51.100.2 '[2001:db8::2]'; do
    rm "$SCRATCH/received"
    start_on 2 receiver socat -u UDP6-RECV:5000,ipv6only=0 "CREATE:$SCRATCH/received"
    wait_until 5 has_udp_receiver
    on 1 socat -u -b 65536 "OPEN:$SCRATCH/sent" \
      "UDP:$address:5000,setsockopt-int=$sol_udp:$udp_segment:1000"
    wait_until 5 cmp -s "$SCRATCH"/{sent,received}
    stop receiver || true
  done
  on 2 nstat -asz --json '*CsumErrors' | jq -e '[.kernel[]] | add == 0'
}

frames_matching() { tshark -r "$SCRATCH/wire.pcap" -Y "$1" 2>/dev/null | wc -l; }

# decodes MODE OPCODE: tshark does not reassemble, so a message's first to last parts are left out.
decodes() {
  local parts='infiniband.bth.opcode in {0, 1, 2}'
  fresh_pair "$1"
  start_on 1 capture dumpcap -q -P -i wire -w "$SCRATCH/wire.pcap"
  wait_until 20 test -s "$SCRATCH/wire.pcap"
  # A restart, so that address resolution and connection set-up are in the capture.
  stop pmd1
  start_pmd 1 "$1"
  wait_until 20 answers 1 198.51.100.2
  pings 1 198.51.100.2
  pings 1 -s 20000 198.51.100.2
  pings 1 2001:db8::2
  sleep 1
  stop capture
  (($(frames_matching "infiniband.bth.opcode == $2 && icmp && ip.dst == 198.51.100.2") >= 5))
  (($(frames_matching "infiniband.bth.opcode == $2 && icmpv6.type == 128") >= 5))
  (($(frames_matching 'infiniband && arp.hw.size == 20') >= 1))
  (($(frames_matching "_ws.malformed && !($parts)") == 0))
}

refuses_second_instance() {
  expect_failure "$(pid_of pmd1)" on 1 timeout $((20 * PATIENCE)) pmd -d sim:iface=wire --ip 192.0.2.1/24 \
    --ipoib 198.51.100.1/24 --control "$SCRATCH/1.sock"
  pings 1 198.51.100.2
}

start_traffic() {
  start_on "$1" traffic ping -q -i 0.01 -s 8000 "198.51.100.$((3 - $1))"
  sleep 1
}

# survives_kill SURVIVOR: the other host is killed while the survivor sends to it.
survives_kill() {
  local victim=$((3 - $1))
  fresh_pair cm
  start_traffic "$1"
  stop "pmd$victim" KILL || true
  wait_until 15 holds "$1" '.entries != []' dump qp-errors
  sleep 3
  ctl "$1" dump qp-errors
  holds "$1" "[.entries[] | [.status, .peer]] == [[\"retry_exc_err\", \"192.0.2.$victim\"]]" \
    dump qp-errors
  start_pmd "$victim" cm
  wait_until 20 answers "$victim" "198.51.100.$1"
  pings "$1" -s 60000 "198.51.100.$victim"
}

keeps_records_through_kill() {
  stop pmd2 KILL || true
  expect_output retry_exc_err pmd-ctl dump qp-errors --state-dir "$SCRATCH/state-2"
}

parts_cleanly() {
  fresh_pair cm
  start_traffic 1
  stop pmd2 "$1"
  ! on 2 ip link show ib0 || fail "the interface is still there"
  # Longer than every retry would take.
  sleep 10
  ctl 1 stats
  holds 1 '.completions.error == 0' stats
  holds 1 '.entries == []' dump qp-errors
}

routes() {
  fresh_pair cm '' --route 203.0.113.0/24=198.51.100.2
  on 2 ip address add 203.0.113.9/32 dev lo
  pings 1 203.0.113.9
}

scrape() {
  printf 'GET /metrics HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n' |
    on 1 socat -t $((10 * PATIENCE)) - "TCP:127.0.0.1:$METRICS_PORT" | sed '1,/^\r$/d'
}

# promtool_accepts COMMAND...: it would accept empty input too.
promtool_accepts() {
  expect_output '^pmd_up 1$' "$@"
  promtool check metrics <<<"$OUTPUT"
}

has_valid_metrics() {
  fresh_pair cm '' --metrics "$METRICS_PORT"
  # The card's counters are read only once a second.
  wait_until 10 holds 1 '.device != {}' stats
  promtool_accepts ctl 1 metrics
  promtool_accepts scrape
}

rides_out_link_flap() {
  on 2 ip link set wire down
  wait_until 10 holds 1 '.state == "link_down"' status
  ! answers 1 198.51.100.2 || fail "ping works without a link"
  on 2 ip link set wire up
  wait_until 20 answers 1 198.51.100.2
}

# recovers_from FAULT: both cards suffer it again and again.
recovers_from() {
  local index
  fresh_pair cm "fault=$1,every=3"
  index=$(on 1 cat /sys/class/net/ib0/ifindex)
  wait_until 60 holds 1 '.counters.device_failures >= 1' stats
  wait_until 30 answers 1 198.51.100.2
  (($(on 1 cat /sys/class/net/ib0/ifindex) == index))
}

answers_during_hang() {
  fresh_pair cm fault=hang,every=3
  wait_until 20 holds 1 '.control_busy_ms > 200' status
  timeout $((2 * PATIENCE)) pmd-ctl --control "$SCRATCH/1.sock" dump qp-errors
  timeout $((2 * PATIENCE)) pmd-ctl --control "$SCRATCH/1.sock" stats
  wait_until 60 holds 1 '.counters.device_failures >= 1' stats
  wait_until 40 answers 1 198.51.100.2
}

transfers_on_bad_wire() {
  fresh_pair cm "$BAD_WIRE"
  transfers
  holds 1 '.device.retransmissions > 0' stats
}

checks() {
  local mode signal
  for mode in ud cm; do
    check "pmd --tun, $mode: two hosts find each other" fresh_pair "$mode"
    check "ping, $mode: from the host that lists no peer" pings 2 198.51.100.1
    check "ping, $mode: 60,000 bytes" pings 1 -s 60000 198.51.100.2
    check "ping, $mode: IPv6" pings 1 2001:db8::2
    check "ping, $mode: broadcast and multicast" broadcasts
    check "socat, $mode: 100 MB over TCP, with an equal checksum" transfers
    [[ $mode == cm ]] || check "socat, ud: TCP and UDP are segmented, and TCP is merged" offloads
  done
  check "ping, cm: 60,000 bytes in one piece" pings 1 -M 'do' -s 60000 198.51.100.2
  check "pmd: a second instance is refused" refuses_second_instance
  check "tshark, ud: InfiniBand with IP inside, and nothing malformed" decodes ud 100
  check "tshark, cm: InfiniBand with IP inside, and nothing malformed" decodes cm 4
  check "promtool: accepts pmd-ctl metrics, and what pmd --metrics serves" has_valid_metrics
  check "pmd --route: a range behind a router answers" routes
  check "pmd: traffic resumes after a link flap" rides_out_link_flap
  check "pmd: the link returns after a firmware reset, on the same interface" recovers_from reset
  check "pmd: the link returns after a fatal error, on the same interface" recovers_from fatal
  check "pmd-ctl: answers while firmware hangs, and the link returns" answers_during_hang
  check "kill -9 of the listed host: one retry_exc_err, and ping after its restart" survives_kill 1
  check "kill -9 of the listing host: one retry_exc_err, and ping after its restart" survives_kill 2
  check "pmd-ctl dump --state-dir: the record outlives kill -9" keeps_records_through_kill
  for signal in TERM INT; do
    check "SIG$signal: a clean exit, and no error on the peer" parts_cleanly "$signal"
  done
  CHECK_TIMEOUT=300 check "socat, cm: 100 MB with 2% loss, reordering, duplication and corruption" \
    transfers_on_bad_wire
  check "pmd: no software NIC has recorded a violation" has_no_violation
}
