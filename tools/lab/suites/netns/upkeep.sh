# shellcheck shell=bash
# Changes to a running pmd, and disks and logs that fail under it.

# shellcheck source=tools/lab/lib/namespaces.sh
source "$LIB/namespaces.sh"

CONFIG=$SCRATCH/pmd.toml
DISK=$SCRATCH/disk
LINK=(--ipoib 198.51.100.1/24 --tun ib0)

# configure LINE...: host 1's file.
configure() { printf '%s\n' 'tun = "ib0"' "$@" >"$CONFIG"; }

changes_peers() {
  fresh_switch
  start_pmd 2 cm
  start_pmd 3 cm
  configure 'ipoib = "198.51.100.1/24"' 'peer = "192.0.2.2"' 'allow = "192.0.2.2"'
  start_bare 1 --config "$CONFIG"
  wait_until 20 answers 1 198.51.100.2
  pings 1 198.51.100.2
  start_on 1 steady ping -i 0.01 198.51.100.2
  ctl 1 peer add 192.0.2.3
  wait_until 20 answers 1 198.51.100.3
  ctl 1 peer del 192.0.2.3
  wait_until 5 is_cut_off 1 198.51.100.3
}

is_cut_off() { ! answers "$@"; }

reloads() {
  on 3 ip address add 203.0.113.9/32 dev lo
  on 1 ip address add 198.51.100.50/32 dev ib0
  configure 'ipoib = "198.51.100.1/24, 2001:db8::1/64"' 'peer = "192.0.2.2, 192.0.2.3"' \
    'allow = "192.0.2.0/29"' 'route = "203.0.113.0/24=198.51.100.3"' 'log-level = "debug"'
  kill -HUP "$(pid_of pmd1)"
  wait_until 20 answers 1 203.0.113.9
  wait_until 20 answers 3 2001:db8::1
  wait_until 5 has_logged 1 DEBUG

  configure 'ipoib = "198.51.100.1/24"' 'peer = "192.0.2.2, 192.0.2.3"'
  expect_output 'changed: allow, ipoib, log-level, route$' ctl 1 reload
  [[ -z $(on 1 ip route show 203.0.113.0/24)$(on 1 ip address show to 2001:db8::1) ]]
  # What others have put on the interface stays.
  pings 3 198.51.100.50
}

# refuses_reload PATTERN LINE...: each file also asks for a new address.
refuses_reload() {
  configure 'peer = "192.0.2.2"' "${@:2}"
  expect_failure "nothing changed.*$1" ctl 1 reload
  wait_until 5 warns 1 "$1"
  [[ -z $(on 1 ip address show to 198.51.100.7) ]]
  holds 1 '.peers == ["192.0.2.2", "192.0.2.3"]' peer list
}

refuses_bad_reloads() {
  local addresses='ipoib = "198.51.100.1/24, 198.51.100.7/24"'
  refuses_reload 'line 4' "$addresses" 'allow = "everyone"'
  refuses_reload 'mode. needs a restart' "$addresses" 'mode = "ud"'
  on 1 sysctl -qw net.ipv6.conf.ib0.disable_ipv6=1
  refuses_reload 'adding the address 2001:db8::1' 'ipoib = "198.51.100.1/24, 198.51.100.7/24, 2001:db8::1/64"'
}

# The last request may be under way when ping is stopped, so look for gaps before it.
has_lost_nothing() {
  stop steady INT | sed -n 's/.*icmp_seq=\([0-9]*\) .*time=.*/\1/p' | sort -n |
    awk '$1 != NR { exit 1 } END { print NR, "replies"; if (NR < 20) exit 1 }'
}

# The kernel would take a subnet's other addresses away with its first.
renumbers() {
  local route='route = "203.0.113.0/24=198.51.100.3"' peers='peer = "192.0.2.2, 192.0.2.3"'
  on 1 ip address add 198.51.100.60/24 dev ib0
  configure 'ipoib = "198.51.100.11/24"' "$peers" "$route"
  ctl 1 reload
  wait_until 20 answers 2 198.51.100.11
  pings 2 198.51.100.60
  pings 1 203.0.113.9
  is_cut_off 2 198.51.100.1
  holds 1 '.warnings == []' status
}

# in_mounts COMMAND...: runs it among the mounts of host 1's pmd.
in_mounts() { nsenter --target "$(pid_of pmd1)" --mount "$@"; }

# give_disk PREPARATION: host 1's next pmd has a small disk, on which that command has run.
give_disk() {
  stop pmd1
  mkdir -p "$DISK"
  WRAPPER=(sh -ec "mount -t tmpfs -o size=17M disk \"\$0\"; cd \"\$0\"; $1; exec \"\$@\"" "$DISK")
}

# A connection that closes leaves a record, at this level.
make_record() {
  ctl 1 dump level all
  stop pmd2
  start_pmd 2 cm
  wait_until 10 holds 1 '.entries != []' dump qp-errors
  wait_until 20 answers 1 198.51.100.2
}

has_saved_records() {
  holds 1 '.warnings == []' status &&
    in_mounts pmd-ctl dump qp-errors --state-dir "$DISK" --json | jq -e '.entries != []' >/dev/null
}

# outlasts_disk PATTERN PREPARATION REPAIR...
outlasts_disk() {
  give_disk "$2"
  start_bare 1 "${LINK[@]}" --peer 192.0.2.2 --state-dir "$DISK"
  wait_until 20 answers 1 198.51.100.2
  make_record
  wait_until 5 warns 1 "only in memory.*$1"
  in_mounts test ! -e "$DISK/qp-dumps.jsonl.new"
  in_mounts "${@:3}"
  wait_until 15 has_saved_records
}

outlasts_failed_rewrite() {
  local header='{"format":"bnxt-pmd-qp-dumps","version":1}'
  { echo "$header" && head -c $(((16 << 20) - 100)) /dev/zero | tr '\0' x | fold -w 65535 && echo; } >"$SCRATCH/full"
  outlasts_disk 'rewrite.*No space' "cp $SCRATCH/full qp-dumps.jsonl" \
    sh -c "cmp $SCRATCH/full $DISK/qp-dumps.jsonl && mount -o remount,size=32M $DISK"
}

runs_without_socket() {
  give_disk 'mount -o remount,ro .'
  start_on 1 unwatched "${WRAPPER[@]}" env "PMD_RUNTIME_DIR=$DISK/run" \
    pmd -d "sim:iface=wire,chip=$CHIP,seed=1" --ip 192.0.2.1/24 "${LINK[@]}" --peer 192.0.2.2
  wait_until 20 answers 1 198.51.100.2
  expect_output 'no control socket.*Read-only' stop unwatched
}

outlasts_stalled_log() {
  mkfifo "$SCRATCH/log"
  # It holds the pipe open itself, so the pipe has a reader who never reads. And it starts full.
  WRAPPER=(sh -c "exec 1<>\"\$0\" 2>&1; head -c 65536 /dev/zero; exec \"\$@\"" "$SCRATCH/log")
  : >"$CONFIG"
  start_bare 1 --ipoib 198.51.100.1/24 --config "$CONFIG"
  # Each is logged.
  printf '{"version":1,"request":"reload"}\n%.0s' {1..1100} |
    socat -t $((10 * PATIENCE)) - "UNIX-CONNECT:$SCRATCH/1.sock" >/dev/null
  holds 1 '.log_lines_dropped > 0' stats
  ctl 1 peer add 192.0.2.2
  wait_until 20 answers 2 198.51.100.1
  stop pmd1
}

checks() {
  check "pmd-ctl peer add, del: a host becomes reachable, and is shut out again" changes_peers
  check "SIGHUP, pmd-ctl reload: peers, ranges, addresses, routes and the log level change" reloads
  check "pmd-ctl reload: a bad file or a fixed setting is reported, and changes nothing" refuses_bad_reloads
  check "ping: another connection has lost nothing meanwhile" has_lost_nothing
  check "pmd-ctl reload: the first address changes, and the subnet's others stay" renumbers
  check "--state-dir: a full disk only delays the records" \
    outlasts_disk 'No space' 'fallocate -l 17M filler' rm "$DISK/filler"
  check "--state-dir: so does a read-only one" \
    outlasts_disk Read-only 'mount -o remount,ro .' mount -o remount,rw "$DISK"
  check "--state-dir: so does a damaged file" \
    outlasts_disk damaged 'echo junk >qp-dumps.jsonl' rm "$DISK/qp-dumps.jsonl"
  check "--state-dir: a failed rewrite keeps the old file, and leaves no draft" outlasts_failed_rewrite
  check "pmd: runs where no control socket can be made" runs_without_socket
  check "pmd: a stalled log costs counted lines, and neither traffic nor SIGTERM" outlasts_stalled_log
  check "pmd: no software NIC has recorded a violation" has_no_violation
}
