# shellcheck shell=bash
# shellcheck disable=SC2016 # The user's shell expands what `as_user` is given.
# An ordinary user sets up card 0 by hand. Card 1 is the other host, run by the service.

# dpkg and systemd are slow under emulation, the more so beside spinning pollers.
export CHECK_TIMEOUT=300

# shellcheck source=../../lib/link.sh
source "$LIB/link.sh"

# shellcheck disable=SC2153 # The lab sets CARDS.
readonly CARD=${CARDS[0]}
readonly SERVICE=pmd@${CARDS[1]}
readonly PMD='pmd --ip 192.0.2.1/24 --ipoib 198.51.100.1/24 --peer 192.0.2.2'
readonly RAISE_MEMLOCK='sudo prlimit --memlock=unlimited --pid $$'
readonly USER_SHELL=(
  prlimit --memlock=$((4 << 20)) setpriv --reuid=operator1 --regid=operator1 --init-groups --reset-env
  env -C /home/operator1 bash -ec
)

# as_user COMMAND_LINE: runs it in a fresh shell of the ordinary user, with 4 MiB of memlock.
as_user() { "${USER_SHELL[@]}" "$1"; }

installs() {
  useradd --create-home operator1
  echo 'operator1 ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/operator1
  as_user 'sudo dpkg --install /lab/bnxt-pmd.deb'
  expect_output '^/usr/bin/pmd$' as_user 'command -v pmd'
  id pmd
}

unit_verifies() {
  # This tool takes what follows a colon for an alias.
  expect_output '' systemd-analyze verify --man=no pmd@card.service
  [[ -z $OUTPUT ]]
}

has_interface() { [[ $(interface_of "$1" 2>/dev/null) == en* ]]; }

# Leaves card 0's interface up and with a route.
kernel_pings() {
  local card near far
  for card in "${CARDS[@]}"; do
    wait_until 90 has_interface "$card"
    [[ $(driver_of "$card") == bnxt_en ]]
  done
  udevadm settle
  near=$(interface_of "$CARD") far=$(interface_of "${CARDS[1]}")
  echo "$near" >"$SCRATCH/interface"
  ip netns add far
  ip link set "$far" netns far
  ip -n far address add 203.0.113.2/24 dev "$far"
  ip -n far link set "$far" up
  ip address add 203.0.113.1/24 dev "$near"
  ip link set "$near" up
  pings 203.0.113.2
  expect_failure 'in another network namespace' pmd-ctl bind "${CARDS[1]}"
  ip -n far link set "$far" netns 1
  ip netns delete far
}

lists_devices() {
  expect_output "^$CARD +14e4:17[56]0 +yes +bnxt_en +$(<"$SCRATCH/interface") " as_user 'pmd-ctl devices'
}

doctor_finds_all() {
  expect_failure 'FAIL +driver .*bnxt_en' as_user "pmd-ctl doctor $CARD"
  output_has 'FAIL +hugepages'
  output_has 'FAIL +memlock'
  output_has '(ok|warn) +rdt'
}

# both_say PATTERN...: pmd, with memlock raised, fails with the same words as doctor.
both_say() {
  local command pattern
  for command in "$PMD -d $CARD" "pmd-ctl doctor $CARD"; do
    expect_failure '' as_user "$RAISE_MEMLOCK; $command"
    for pattern; do output_has "$pattern"; done
  done
}

# mend CHECK: runs the command that doctor gives for that check.
mend() {
  local report command
  report=$(as_user "pmd-ctl doctor $CARD --json") || true
  command=$(jq -er ".checks[] | select(.name == \"$1\").command" <<<"$report")
  as_user "set -x; $command"
}

refuses_routed_interface() {
  expect_failure 'is up and has a route.*--force' as_user "sudo pmd-ctl bind $(<"$SCRATCH/interface")"
  [[ $(driver_of "$CARD") == bnxt_en ]]
}

needs_root() { expect_failure 'Run this with sudo' as_user "pmd-ctl bind $CARD --force"; }

binds_by_name() {
  as_user "sudo pmd-ctl bind $(<"$SCRATCH/interface") --force"
  [[ $(driver_of "$CARD") == vfio-pci && $(<"/sys/bus/pci/devices/$CARD/driver_override") == vfio-pci ]]
}

lacks_access() {
  both_say '/dev/vfio/[0-9]+.*Permission denied' "sudo pmd-ctl bind $CARD --user"
  mend access
}

lacks_hugepages() {
  both_say 'node 0 has 0 MiB of hugepages free, [0-9]+ MiB short' 'sudo hugepage-setup.sh --node 0 --setup [0-9]+M'
  mend hugepages
}

lacks_memlock() {
  expect_failure 'memlock limit is 4 MiB, and at least [0-9]+ MiB is needed' as_user "$PMD"
  output_has 'ulimit -l'
  output_has 'LimitMEMLOCK='
}

# The README's steps, which change nothing that is already done.
doctor_passes() {
  as_user "sudo hugepage-setup.sh --setup 256M
    sudo pmd-ctl bind ${CARD#0000:} --user \$USER
    $RAISE_MEMLOCK
    pmd-ctl doctor"
}

probes() {
  as_user "$RAISE_MEMLOCK; pmd-ctl doctor --probe --report probe.txt"
  cp /home/operator1/probe.txt "$OUT/"
  grep -q VER_GET "$OUT/probe.txt"
}

user_pmd_is_up() { json_holds '.state == "up"' as_user 'pmd-ctl status --json' 2>/dev/null; }

starts_as_user() {
  start user-pmd "${USER_SHELL[@]}" "$RAISE_MEMLOCK; exec $PMD"
  wait_until 60 user_pmd_is_up || finish user-pmd 0
  expect_output '^CapEff:\s+0+$' grep CapEff "/proc/$(pid_of user-pmd)/status"
}

service_property() { systemctl show --value --property "$1" "$SERVICE"; }

starts_service() {
  sed -e 's/192.0.2.1/192.0.2.2/; s/100.1\//100.2\//; /^peer/d; $ a cores = 0' \
    /etc/pmd/example.toml >"/etc/pmd/${CARDS[1]}.toml"
  as_user "sudo systemctl enable --now $SERVICE" || journalctl -u "$SERVICE"
  # Readiness means that the interface is there.
  ip link show ib0
  expect_output '^state +up' as_user 'sudo pmd-ctl status'
  [[ $(stat -c %U "/proc/$(service_property MainPID)") == pmd ]]
}

carries_traffic() {
  pings -s 30000 198.51.100.1
  as_user 'pmd-ctl ping 198.51.100.2 -c 3'
}

names_holder() {
  local holder
  holder="pid $(pid_of user-pmd)\b"
  expect_failure "$holder" as_user "$RAISE_MEMLOCK; $PMD -d $CARD"
  # With another control socket, only the kernel stands in its way.
  expect_failure "in use by pmd \($holder" as_user "$RAISE_MEMLOCK; $PMD -d $CARD --control second.sock"
  expect_failure "in use by pmd \($holder" as_user "sudo pmd-ctl unbind $CARD"
  carries_traffic
}

survives_kill() {
  start flood ping -qi 0.01 -s 30000 198.51.100.1
  sleep 1
  expect_result 137 '' stop user-pmd KILL
  stop flood INT || true
  # Two cards are bound by now.
  start user-pmd "${USER_SHELL[@]}" "$RAISE_MEMLOCK; exec $PMD -d $CARD"
  wait_until 60 user_pmd_is_up || finish user-pmd 0
  carries_traffic
}

watchdog_was_fed() { [[ $(service_property WatchdogTimestampMonotonic) != "$1" ]]; }

feeds_watchdog() {
  wait_until 60 watchdog_was_fed "$(service_property WatchdogTimestampMonotonic)"
  (($(service_property NRestarts) == 0))
}

reloads_service() {
  local file=/etc/pmd/${CARDS[1]}.toml
  echo 'peer = "192.0.2.9"' >>"$file"
  as_user "sudo systemctl reload $SERVICE"
  expect_output '^192.0.2.9$' as_user 'sudo pmd-ctl peer list'
  echo 'mode = "ud"' >>"$file"
  ! as_user "sudo systemctl reload $SERVICE" || fail "a change of mode was not refused"
  sed -i '/^peer/d; /^mode/d' "$file"
  (($(service_property NRestarts) == 0))
  carries_traffic
}

has_restarted() { (($(service_property NRestarts) == 1)) && systemctl is-active --quiet "$SERVICE"; }

restarts_service() {
  kill -KILL "$(service_property MainPID)"
  wait_until 90 has_restarted
  carries_traffic
}

unbinds() {
  stop user-pmd
  as_user "sudo systemctl disable --now $SERVICE"
  [[ $(service_property Result) == success ]]
  as_user "sudo pmd-ctl unbind $(<"$SCRATCH/interface"); sudo pmd-ctl unbind ${CARDS[1]}"
}

cleanup() { journalctl --no-pager >"$OUT/journal.log"; }

checks() {
  check "dpkg: the package installs" installs
  check "systemd-analyze: the unit verifies" unit_verifies
  check "ping: the cards start on bnxt_en, and work" kernel_pings
  check "pmd-ctl: devices lists the card" lists_devices
  check "pmd-ctl: doctor finds every problem at once" doctor_finds_all
  check "pmd: vfio-pci is not loaded" both_say 'bound to bnxt_en, not to vfio-pci, which is not loaded'
  check "pmd-ctl: bind refuses an interface with a route" refuses_routed_interface
  check "pmd-ctl: bind asks for root" needs_root
  check "pmd-ctl: bind takes an interface name, and --force" binds_by_name
  check "pmd: no access to the group; doctor's command runs" lacks_access
  check "pmd: no hugepages; doctor's command runs" lacks_hugepages
  check "pmd: memlock is 4 MiB" lacks_memlock
  check "pmd-ctl: doctor passes after the README's steps" doctor_passes
  check "pmd-ctl: doctor --probe gets its loopback packet" probes
  check "pmd: starts as an ordinary user, and finds the card" starts_as_user
  check "systemctl: the service binds its card and reports ready" starts_service
  check "ping: traffic flows" carries_traffic
  check "pmd: a second process is told the first's pid; traffic flows" names_holder
  check "pmd: restarts after kill -9 in mid-traffic; traffic flows" survives_kill
  check "systemctl: the watchdog is fed" feeds_watchdog
  check "systemctl: reload applies the file, and fails if it cannot" reloads_service
  check "systemctl: the service restarts after kill -9; traffic flows" restarts_service
  check "pmd-ctl: unbind gives both cards back" unbinds
  check "ping: bnxt_en works again" kernel_pings
}
