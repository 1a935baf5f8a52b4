# shellcheck shell=bash
# ib0 as operators and their daemons use an interface.

# shellcheck source=tools/lab/lib/namespaces.sh
source "$LIB/namespaces.sh"

FLOATING=198.51.100.50
MANY_ROUTES=100000

# answers_within SECONDS HOST ADDRESS
answers_within() { on "$2" ping -q -c 1 -i 0.05 -w $(($1 * PATIENCE)) "$3"; }

# has_address HOST ADDRESS
has_address() { [[ $(on "$1" ip -o address show dev ib0 to "$2") ]]; }

is_quiet() { holds "$1" '.state == "up" and .warnings == []' status; }

# moves_address CIDR: host 1 has it in its cache when it moves.
moves_address() {
  on 2 ip address add "$1" dev ib0
  answers_within 5 1 "${1%/*}"
  on 2 ip address del "$1" dev ib0
  on 3 ip address add "$1" dev ib0
  answers_within 1 1 "${1%/*}"
  pings 1 "${1%/*}"
  on 3 ip address del "$1" dev ib0
}

reports_unusable_address() {
  on 1 ip address add 192.0.2.77/32 dev ib0
  wait_until 5 warns 1 'not answered for.*192.0.2.77'
  on 1 ip address add 198.51.100.255/32 dev ib0
  on 1 ip address add 198.51.100.51/32 dev ib0
  answers_within 5 2 198.51.100.51
  on 1 ip address del 198.51.100.255/32 dev ib0
  on 1 ip address del 192.0.2.77/32 dev ib0
  wait_until 5 is_quiet 1
}

# follows_route RANGE ADDRESS ROUTER_2 ROUTER_3: only the router in force has the address.
follows_route() {
  on 2 ip address add "$2" dev lo
  on 1 ip route add "$1" via "$3" dev ib0
  answers_within 5 1 "$2"
  on 2 ip address del "$2" dev lo 2>/dev/null
  on 3 ip address add "$2" dev lo
  on 1 ip route replace "$1" via "$4" dev ib0
  answers_within 5 1 "$2"
  on 1 ip route del "$1"
  on 3 ip address del "$2" dev lo 2>/dev/null
}

follows_many_routes() {
  awk -v count=$MANY_ROUTES 'BEGIN { for (n = 0; n < count; n++)
    printf "route add 10.%d.%d.%d/32 via 198.51.100.%d\n", n / 65536, n / 256 % 256, n % 256, 2 + n % 2 }' |
    on 1 ip -batch -
  on 2 ip address add 10.0.0.2/32 dev lo
  on 3 ip address add 10.1.134.159/32 dev lo
  answers_within 20 1 10.1.134.159
  pings 1 10.0.0.2
  pings 1 10.1.134.159
  is_quiet 1
}

reports_policy_route() {
  on 1 ip route add 203.0.113.0/24 via 198.51.100.3 dev ib0 table 100
  on 1 ip rule add from 198.51.100.1 table 100
  wait_until 10 warns 1 'not followed: 203.0.113.0/24: it is in table 100'
  on 1 ip route flush table 100
  wait_until 10 is_quiet 1
}

follows_mtu() {
  fresh_pair ud '' --route 203.0.113.0/24=198.51.100.2
  on 2 ip address add 203.0.113.9/32 dev lo
  on 1 ip link set ib0 mtu 2000
  wait_until 5 holds 1 '.mtu == 2000' status
  pings 1 -s 8000 198.51.100.2
  on 1 ip link set ib0 mtu 9000
  wait_until 5 warns 1 'MTU of 9000.*4092 at most'
  on 1 ip link set ib0 mtu 4092
  wait_until 5 is_quiet 1
}

# carries_all_again: by the addresses and the route that `follows_mtu` gave it.
carries_all_again() {
  wait_until 10 is_quiet 1
  wait_until 10 answers 1 203.0.113.9
  wait_until 10 answers 2 2001:db8::1
}

follows_state() {
  on 1 ip link set ib0 down
  wait_until 5 holds 1 '.state == "link_down" and (.reason | test("ib0 is down"))' status
  on 1 ip link set ib0 up
  carries_all_again
}

remakes_interface() {
  local before
  before=$(ctl 1 stats --json | jq .drops.tun)
  on 1 ip link del ib0
  wait_until 5 has_logged 1 'ib0 was deleted'
  carries_all_again
  # A packet may have come in the gap.
  holds 1 ".drops.tun - $before < 10" stats
}

serves_another_namespace() {
  ip netns add "$(namespace 3)"
  on 1 ip link set ib0 netns "$(namespace 3)"
  on 3 ip address add 198.51.100.1/24 dev ib0
  on 3 ip link set ib0 up
  wait_until 5 warns 1 'another network namespace'
  wait_until 10 answers 3 198.51.100.2
  on 3 ip link del ib0
  carries_all_again
}

# udp_flood HOST ADDRESS COUNT: datagrams of 1,000 bytes.
udp_flood() {
  head -c $(($3 * 1000)) /dev/zero >"$SCRATCH/flood"
  on "$1" socat -u -b 1000 "OPEN:$SCRATCH/flood" "UDP-SENDTO:$2:5001"
}

counts_queue_losses() {
  local lost
  kill -STOP "$(pid_of pmd1)"
  udp_flood 1 198.51.100.2 2000
  kill -CONT "$(pid_of pmd1)"
  lost=$(on 1 cat /sys/class/net/ib0/statistics/tx_dropped)
  ((lost >= 1000))
  wait_until 5 holds 1 ".drops.tun_queue_full >= $lost" stats
  expect_output 'tun_queue_full' ctl 1 stats
}

is_listening() { [[ $(on "$1" ss -Hlun 'sport = 5001') ]]; }

counts_socket_losses() {
  start_on 2 subscriber socat -u UDP-RECV:5001,rcvbuf=4096 OPEN:/dev/null
  wait_until 5 is_listening 2
  kill -STOP "$(pid_of subscriber)"
  udp_flood 1 198.51.100.2 100
  wait_until 5 holds 2 '.kernel_socket_drops > 50' stats
  expect_output 'kernel_socket_drops' ctl 2 stats
}

# echoes_over_tcp HOST SERVER_HOST ADDRESS
echoes_over_tcp() {
  head -c 1000000 /dev/urandom >"$SCRATCH/sent"
  start_on "$2" echo socat TCP-LISTEN:5000,reuseaddr EXEC:cat
  on "$1" socat -t 20 - "TCP:$3:5000,retry=50,interval=0.1" <"$SCRATCH/sent" >"$SCRATCH/echoed"
  cmp "$SCRATCH"/{sent,echoed}
  finish echo
}

works_on_31() {
  fresh_namespaces 1 2
  cable 1 2 wire
  start_bare 2 --ipoib 198.51.100.1/31 --tun ib0
  start_bare 1 --ipoib 198.51.100.0/31 --tun ib0 --peer 192.0.2.2
  wait_until 20 answers 1 198.51.100.1
  echoes_over_tcp 1 2 198.51.100.1
  echoes_over_tcp 2 1 198.51.100.0
}

# refuses_second CORES [FLAG]...: the flags are the first instance's.
refuses_second() {
  fresh_pair cm '' "${@:2}"
  expect_failure 'ib0 is in use by another process' on 1 timeout $((20 * PATIENCE)) pmd -d sim \
    --ip 192.0.2.9/24 --ipoib 198.51.100.9/24 --control "$SCRATCH/second.sock" --tun ib0 --cores "$1"
  ! has_address 1 198.51.100.9 || fail "the second has changed the interface"
  pings 1 198.51.100.2
}

# Its capabilities let it open the wire and this test's files, and not touch an interface.
uses_prepared_interface() {
  local caps=+net_raw,+dac_override
  stop pmd1
  on 1 ip tuntap add ib0 mode tun user nobody "$@"
  on 1 ip link set ib0 up
  WRAPPER=(setpriv --reuid nobody --regid nogroup --clear-groups --inh-caps "$caps" --ambient-caps "$caps")
  start_bare 1 --peer 192.0.2.2 --ipoib 198.51.100.1/24 --tun ib0 --cores 0,1
  wait_until 5 warns 1 'sudo ip address add 198.51.100.1/24 dev ib0'
  on 1 ip address add 198.51.100.1/24 dev ib0
  wait_until 20 answers 1 198.51.100.2
  wait_until 5 is_quiet 1
  pings 2 198.51.100.1
  on 1 ip link del ib0
  wait_until 5 holds 1 '.state == "link_down" and (.reason | test("deleted.*CAP_NET_ADMIN"))' status
}

survives_new_wire() {
  fresh_pair cm
  on 1 ip link del wire
  wait_until 10 holds 1 '.state == "link_down"' status
  cable 1 2 wire
  wait_until 20 answers 1 198.51.100.2
}

# start_keepalived HOST PRIORITY
start_keepalived() {
  local files=$SCRATCH/keepalived$1
  cat >"$files.conf" <<END
global_defs {
  vrrp_version 3
}
vrrp_instance floating {
  interface ib0
  virtual_router_id 50
  priority $2
  advert_int 0.3
  virtual_ipaddress {
    $FLOATING/32
  }
}
END
  start_on "$1" "keepalived$1" keepalived --dont-fork --log-console --no-syslog --vrrp \
    --use-file "$files.conf" --pid "$files.main" --vrrp_pid "$files.vrrp"
}

only_has_floating() { has_address "$1" $FLOATING && ! has_address $((5 - $1)) $FLOATING; }

keepalived_moves_address() {
  fresh_trio cm
  start_keepalived 2 200
  start_keepalived 3 100
  # Host 3 stays a backup only while it hears host 2.
  wait_until 20 only_has_floating 2
  sleep 2
  wait_until 5 only_has_floating 2
  answers_within 5 1 $FLOATING
  stop keepalived2
  wait_until 10 only_has_floating 3
  answers_within 1 1 $FLOATING
  echoes_over_tcp 1 3 $FLOATING
  stop keepalived3
}

# start_bird HOST: it advertises 203.0.113.HOST.
start_bird() {
  local files=$SCRATCH/bird$1
  on "$1" ip address add "203.0.113.$1/32" dev lo
  cat >"$files.conf" <<END
log stderr all;
router id 198.51.100.$1;
protocol device { }
protocol kernel { ipv4 { export all; }; }
protocol ospf v2 {
  ipv4 { import all; };
  area 0 {
    stubnet 203.0.113.$1/32;
    interface "ib0" { type broadcast; hello 1; wait 2; dead 10; retransmit 2; };
  };
}
END
  start_on "$1" "bird$1" bird -f -c "$files.conf" -s "$files.ctl"
}

# has_learned HOST OTHER_HOST
has_learned() { [[ $(on "$1" ip route show "203.0.113.$2" proto bird) == *"via 198.51.100.$2 dev ib0"* ]]; }

bird_learns_routes() {
  local host
  for host in 1 2 3; do start_bird $host; done
  for host in 2 3; do
    wait_until 40 has_learned 1 $host
    echoes_over_tcp 1 $host 203.0.113.$host
  done
  is_quiet 1
  for host in 1 2 3; do stop bird$host; done
}

checks() {
  check "pmd --tun: three hosts find each other" fresh_trio cm
  check "ip address add: answered for, and moves within a second" moves_address $FLOATING/32
  check "ip address add: the same for IPv6" moves_address 2001:db8::50/128
  check "ip address add: one that the link cannot have is reported, and costs no other" reports_unusable_address
  check "ip route add, replace: the next hop is followed" \
    follows_route 203.0.113.0/24 203.0.113.9 198.51.100.2 198.51.100.3
  check "ip route add, replace: the same for IPv6" \
    follows_route 2001:db8:9::/48 2001:db8:9::9 2001:db8::2 2001:db8::3
  check "ip rule: a route of another table is reported" reports_policy_route
  check "ip route add: 100,000 routes carry packets" follows_many_routes
  check "ip link set mtu: followed, or reported if too large" follows_mtu
  check "ip link set down, up: reported, and the settings come back" follows_state
  check "ip link del: the interface is made again, with no false drops" remakes_interface
  check "ip link set netns: reported, and the interface still carries packets" serves_another_namespace
  check "pmd-ctl stats: counts what is lost in the interface's queue" counts_queue_losses
  check "pmd-ctl stats: counts what a slow subscriber's socket loses" counts_socket_losses
  check "socat: TCP both ways on a /31" works_on_31
  check "pmd: a second on the interface is refused" refuses_second 0
  check "pmd: a second on the interface is refused, with several queues" refuses_second 0,1 --cores 0,1
  check "ip tuntap add: an ordinary user's pmd uses that interface" uses_prepared_interface
  check "ip tuntap add: the same with several queues" uses_prepared_interface multi_queue
  check "software NIC: a wire that is made again carries frames" survives_new_wire
  check "keepalived: moves an address between two hosts, and the third follows" keepalived_moves_address
  check "BIRD: three hosts learn routes by OSPF, which carry TCP" bird_learns_routes
  check "pmd: no software NIC has recorded a violation" has_no_violation
}
