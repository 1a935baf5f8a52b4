# shellcheck shell=bash
# The link between `pmd --tun` hosts: fairness, multicast, membership, and the first release.

# shellcheck source=tools/lab/lib/namespaces.sh
source "$LIB/namespaces.sh"

# start_member PROGRAM HOST FLAG...: it lists nobody, and its Ethernet MTU is $MTU or 1500.
start_member() {
  start_host "$2" "$1" -d "sim:iface=wire,chip=$CHIP,seed=$2" --mtu "${MTU:-1500}" --tun ib0 \
    --ip "192.0.2.$2/24" --ipoib "198.51.100.$2/24" --ipoib "2001:db8::$2/64" \
    --control "$SCRATCH/$2.sock" "${@:3}"
}

# meets HOST OTHER_HOST
meets() { wait_until 20 answers "$1" "198.51.100.$2"; }

has_no_warning() { holds "$1" '.warnings == []' status; }

introduces() {
  fresh_switch
  start_member pmd 1 --introduce
  start_member pmd 2 --peer 192.0.2.1
  start_member pmd 3 --peer 192.0.2.1
  meets 2 1
  meets 3 1
  meets 2 3
}

is_subscribed() { [[ $(on "$1" ss -Hlun 'sport = 5002') ]]; }

# group_carries HOST BYTES SUBSCRIBER SENDER: from host 1, with those addresses of socat's.
group_carries() {
  head -c "$2" /dev/urandom >"$SCRATCH/sent"
  start_on "$1" subscriber socat -u -b 65536 "$3" "CREATE:$SCRATCH/received"
  wait_until 5 is_subscribed "$1"
  on 1 socat -u -b 65536 "OPEN:$SCRATCH/sent" "$4"
  wait_until 5 cmp -s "$SCRATCH"/{sent,received}
  stop subscriber || true
}

# groups_carry HOST
groups_carry() {
  local bytes
  for bytes in 1400 65000; do
    group_carries "$1" $bytes UDP4-RECV:5002,ip-add-membership=239.1.1.1:ib0 \
      UDP4-SENDTO:239.1.1.1:5002,ip-multicast-if=198.51.100.1
    group_carries "$1" $bytes UDP4-RECV:5002 UDP4-SENDTO:198.51.100.255:5002,broadcast
    group_carries "$1" $bytes UDP6-RECV:5002 'UDP6-SENDTO:[ff02::1]:5002,so-bindtodevice=ib0'
  done
}

# slow_peer_harms_nobody PORT_MBITS OFFERED_MBITS
slow_peer_harms_nobody() {
  on switch tc qdisc add dev port2 root tbf rate "$1mbit" burst 16k latency 20ms
  # shellcheck disable=SC2016 # Perl expands them.
  start_on 1 flood perl -MIO::Socket::INET -e '
    my $socket = IO::Socket::INET->new(PeerAddr => "198.51.100.2:5001", Proto => "udp");
    my $each_10_ms = $ARGV[0] * 1e4 / 8 / 1400;
    for (;;) { $socket->send("x" x 1400) for 0 .. $each_10_ms; select undef, undef, undef, 0.01 }' "$2"
  wait_until 20 holds 1 '.drops.send_queue_full > 100' stats
  answers_each 50 on 1 ping -i 0.05 198.51.100.3
  stop flood || true
  on switch tc qdisc del dev port2 root
}

drops_stale_packets() {
  local slowest
  meets 1 3
  on switch ip link set port3 nomaster
  start_on 1 pinger ping -i 0.2 198.51.100.3
  sleep 8
  holds 1 '.drops.expired > 0' stats
  on switch ip link set port3 master switch
  wait_until 20 grep -q time= "$OUT/pinger.log"
  stop pinger INT
  slowest=$(sed -n 's/.*time=\([0-9]*\).*/\1/p' "$OUT/pinger.log" | sort -n | tail -n 1)
  ((slowest < 1000 + 1000 * PATIENCE)) || fail "an answer took $slowest ms"
}

names_duplicate_ipoib_address() {
  local host
  meets 1 2
  on 3 ip address add 198.51.100.2/32 dev ib0
  for host in 1 2 3; do
    wait_until 10 warns $host 'duplicate IPoIB address 198.51.100.2: .*192.0.2.[23] and 192.0.2.[23]'
  done
  stop pmd3
  on 1 ping -q -c 1 -i 0.1 -w $((2 * PATIENCE)) 198.51.100.2
  for host in 1 2; do wait_until 5 has_no_warning $host; done
}

names_duplicate_underlay_address() {
  local host
  start_host 3 pmd -d "sim:iface=wire,chip=$CHIP,seed=3" --ip 192.0.2.2/24 \
    --ipoib 198.51.100.3/24 --control "$SCRATCH/3.sock"
  for host in 1 2 3; do
    wait_until 10 warns $host 'duplicate underlay address 192.0.2.2: .*:.* and .*:'
  done
  stop pmd3
  on 1 ping -q -c 1 -i 0.1 -w $((2 * PATIENCE)) 198.51.100.2
  for host in 1 2; do wait_until 5 has_no_warning $host; done
}

names_refused_host() {
  fresh_switch
  start_member pmd 1 --allow 192.0.2.2/32 --peer 192.0.2.2
  start_member pmd 3 --peer 192.0.2.1
  wait_until 10 warns 1 'the host 192.0.2.3 is refused'
}

# Host 1 has been probing host 2 since the last check.
late_peer_is_no_junk() {
  sleep 3
  start_member pmd 2 --peer 192.0.2.1
  meets 1 2
  holds 1 '.drops.bad_mad == 0' stats
  holds 2 '.drops.bad_mad == 0' stats
}

# works_with_first_release MODE: host 2 is the old one, and joins last.
works_with_first_release() {
  local host MTU=4200
  fresh_switch
  start_member pmd 1 --mode "$1" --introduce
  start_member pmd 3 --mode "$1" --peer 192.0.2.1
  start_member pmd-first-release 2 --mode "$1" --peer 192.0.2.1
  for host in 1 3; do
    meets $host 2
    pings $host -s 20000 198.51.100.2
    pings 2 -s 20000 "2001:db8::$host"
  done
  groups_carry 2
  for host in 1 3; do
    on $host ip address add 198.51.100.50/32 dev ib0
    on 2 ping -q -c 1 -i 0.1 -w $((2 * PATIENCE)) 198.51.100.50
    on $host ip address del 198.51.100.50/32 dev ib0
  done
  for host in 1 2 3; do holds $host '.drops | .malformed + .unsupported_protocol == 0' stats; done
}

# shares_socket_with_first_release PROGRAM...: of hosts 1 to 3. The first relays for the others.
shares_socket_with_first_release() {
  local host
  fresh_namespaces 1 2 3
  for host in 1 2 3; do
    start_host $host "${!host}" -d "sim:socket=$SCRATCH/wire,chip=$CHIP" --tun ib0 \
      --ip "192.0.2.$host/24" --ipoib "198.51.100.$host/24" --peer "192.0.2.$((host % 3 + 1))" \
      --control "$SCRATCH/$host.sock"
  done
  for host in 1 2 3; do
    meets $host $((host % 3 + 1))
    pings $host -s 20000 "198.51.100.$((host % 3 + 1))"
  done
}

checks() {
  check "pmd --introduce: two hosts that list only the hub reach each other" introduces
  check "socat: multicast and broadcast arrive up to the MTU" groups_carry 2
  check "tc: a peer on a slow port loses its excess, and harms no other" slow_peer_harms_nobody 2 5
  check "ping: after 8 s without a wire, no stale packet arrives" drops_stale_packets
  check "pmd-ctl status: names a duplicate IPoIB address; its owner comes back" \
    names_duplicate_ipoib_address
  check "pmd-ctl status: names a duplicate underlay address; its owner comes back" \
    names_duplicate_underlay_address
  check "pmd-ctl status: names a refused host" names_refused_host
  check "pmd-ctl stats: a peer that starts late causes no bad_mad" late_peer_is_no_junk
  check "pmd 0.1.0: works with this release in connected mode" works_with_first_release cm
  check "pmd 0.1.0: works with this release in datagram mode" works_with_first_release ud
  check "pmd 0.1.0: joins this release's socket wire" \
    shares_socket_with_first_release pmd pmd-first-release pmd
  check "pmd 0.1.0: relays for this release on a socket wire" \
    shares_socket_with_first_release pmd-first-release pmd pmd
  check "software NIC: no violation" has_no_violation
}
