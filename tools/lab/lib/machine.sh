# shellcheck shell=bash
# What a suite.sh calls: describe a machine, then run checks on it.

# Settings that a suite may change before it starts a guest.
GUEST_TIMEOUT=1200
GUEST_MEMORY=2G
GUEST_SMP=2
GUEST_INIT=plain # or systemd
GUEST_IOMMU=on
GUEST_ROOT='' # set by use_layer

begin_machine() {
  # Not under target/, since a socket's path may have only 107 bytes.
  SOCKETS=$(mktemp -d)
  # The wire of this machine's cards; a peer of another kind may take one card's place on it.
  WIRE=$SOCKETS/wire
  trap end_machine EXIT
  trap 'exit 130' INT TERM
  forget_machine
}

forget_machine() {
  CARD_OPTIONS=() CARD_FLAGS=() QEMU_FLAGS=() CHECK_VARIABLES=() SERVERS=()
  rm -f "$SOCKETS"/*
}

end_machine() {
  local pid
  for pid in $(jobs -p); do kill "$pid" 2>/dev/null || true; done
  wait
  rm -rf "$SOCKETS"
}

# add_card [SIM_OPTIONS [PMD_SIM_FLAG]...]: a $CHIP card on $WIRE.
# Card N, from 0, has the MAC address 02:00:00:00:00:0(N+1). In the guest, CARDS lists the PCI
# addresses of all, each followed by those of any virtual functions.
# @OUT@ in an argument stands for the folder of this run's logs.
add_card() {
  use_tools pmd-sim
  CARD_OPTIONS+=("chip=$CHIP,mac=02:00:00:00:00:0$((${#CARD_OPTIONS[@]} + 1)),socket=$WIRE${1:+,$1}")
  CARD_FLAGS+=("$(printf '%s\n' "${@:2}")")
}

# add_watched_card [SIM_OPTIONS]: the same, with commandsN.jsonl, reportN.json and faultsN in $OUT.
add_watched_card() {
  local card=${#CARD_OPTIONS[@]}
  add_card "${1:-}" --command-log "@OUT@/commands$card.jsonl" --report "@OUT@/report$card.json" \
    --faults "@OUT@/faults$card"
}

add_qemu_flags() { QEMU_FLAGS+=("$@"); }

# set_variable NAME VALUE: a variable for the next checks to read.
set_variable() { CHECK_VARIABLES+=("$1=${2@Q}"); }

# guest_checks FILE [LABEL]: boots the machine as described, and runs the checks of that file of
# the suite in it. The next machine starts from nothing. Leaves $OUT at the logs.
guest_checks() {
  begin_output "${2:-}"
  boot_guest "/lab/lib/checks /lab/suites/$SUITE/$1"
  follow_checks "$QEMU"
  report_missing_checks
  finish_guest
}

# host_checks FILE [LABEL]: runs the checks of that file of the suite on this machine.
host_checks() {
  begin_output "${2:-}"
  write_variables
  OUT=$OUT PATH=$STAGE/bin:$PATH "$STAGE/lib/checks" "$STAGE/suites/$SUITE/$1" 8>&- &
  follow_checks $!
  wait $!
  report_missing_checks
  CHECK_VARIABLES=()
}

# guest_script GUEST_PATH: boots the machine, and runs that script with the console in view.
guest_script() {
  begin_output ''
  boot_guest "/lab/lib/checks --script $1"
  tail -n +1 -s 0.2 --pid="$QEMU" -f "$OUT/console.log"
  finish_guest
}

begin_output() {
  OUT=$LOGS/$SUITE-$CHIP${1:+-$1}
  rm -rf "$OUT"
  mkdir "$OUT"
  touch "$OUT"/{declared,results,console.log}
}

write_variables() {
  printf '%s\n' "CHIP=$CHIP" "PATIENCE=$PATIENCE" "${CHECK_VARIABLES[@]}" >"$OUT/variables"
}

# start_card INDEX: starts its server, and gives each of its functions a PCIe port of its own.
start_card() {
  local socket=$SOCKETS/card$1 flags port
  mapfile -t flags < <(printf %s "${CARD_FLAGS[$1]//@OUT@/$OUT}")
  "$STAGE/bin/pmd-sim" --listen "$socket" -d "sim:${CARD_OPTIONS[$1]//@OUT@/$OUT}" "${flags[@]}" \
    &>"$OUT/card$1.log" 8>&- &
  SERVERS+=($!)
  wait_until 20 grep -qs 'waits on' "$OUT/card$1.log" || die "pmd-sim did not start: $(cat "$OUT/card$1.log")"
  for socket in "$socket"*; do
    port=$((++PORTS))
    CARD_DEVICES+=(
      -device "pcie-root-port,id=port$port,chassis=$port,hotplug=off"
      -device '{"driver":"vfio-user-pci","bus":"port'"$port"'","socket":{"type":"unix","path":"'"$socket"'"}}'
    )
    CHECK_VARIABLES+=("CARDS[$((port - 1))]=0000:0$port:00.0")
  done
}

# boot_guest COMMAND: sets QEMU to the process that ends with the guest.
boot_guest() {
  local card libraries root
  ensure_root
  root=${GUEST_ROOT:-$ROOT}
  libraries=$ROOT/usr/lib/x86_64-linux-gnu
  CARD_DEVICES=() PORTS=0
  for card in "${!CARD_OPTIONS[@]}"; do start_card "$card"; done
  write_variables
  echo "$1" >"$OUT/job"
  # QEMU aborts on vfio-user without caching-mode. With iommu=pt the kernel's drivers map memory
  # once rather than per buffer, and vfio-pci still gets translation. The timer check panics a guest
  # that a busy host holds up.
  timeout -k 5 $((GUEST_TIMEOUT * PATIENCE)) \
    "$libraries/ld-linux-x86-64.so.2" --library-path "$libraries" "$ROOT/usr/bin/qemu-system-x86_64" \
    -L "$ROOT/usr/share/qemu" -L "$ROOT/usr/share/seabios" -accel tcg \
    -M q35,memory-backend=ram,sata=off,smbus=off,i8042=off \
    -cpu Haswell-v4,check=off -smp "$GUEST_SMP" \
    -object "memory-backend-memfd,id=ram,size=$GUEST_MEMORY,share=on" \
    -nodefaults -no-user-config -nic none -display none -no-reboot -serial "file:$OUT/console.log" \
    -kernel "$root/boot/vmlinux" -initrd "$root/boot/initrd.cpio" \
    -append "console=ttyS0 quiet panic=-1 no_timer_check mitigations=off cryptomgr.notests intel_iommu=$GUEST_IOMMU iommu=pt lab_init=$GUEST_INIT" \
    -device intel-iommu,intremap=on,caching-mode=on "${CARD_DEVICES[@]}" \
    -virtfs "local,path=$root,mount_tag=root,security_model=none,readonly=on" \
    -virtfs "local,path=$STAGE,mount_tag=lab,security_model=none,readonly=on" \
    -virtfs "local,path=$OUT,mount_tag=share,security_model=none" \
    "${QEMU_FLAGS[@]}" </dev/null &>"$OUT/qemu.log" 8>&- &
  QEMU=$!
}

finish_guest() {
  local title="qemu: the guest finishes its job" status=0 card
  wait "$QEMU" || status=$?
  if ((status == 124)); then
    report_failure "$title" "it hung; stopped after $((GUEST_TIMEOUT * PATIENCE)) s" "$OUT/console.log"
  elif ((status != 0)); then
    report_failure "$title" "QEMU's status is $status" "$OUT/qemu.log"
  elif [[ $(cat "$OUT/job-status" 2>/dev/null) != 0 ]]; then
    report_failure "$title" "the job failed or the kernel panicked" "$OUT/console.log"
  else
    report ok "$title"
  fi
  for card in "${!SERVERS[@]}"; do finish_card "$card"; done
  forget_machine
}

# finish_card INDEX: a guest outlives its card's server, so only the server's status tells.
# pmd-sim fails if it has recorded a violation.
finish_card() {
  local title="pmd-sim: card $1 survives, with no violation" pid=${SERVERS[$1]} status=0
  kill "$pid" 2>/dev/null || true
  wait_until 10 has_ended "$pid" || kill -KILL "$pid"
  wait "$pid" || status=$?
  if ((status == 0)); then
    report ok "$title"
  else
    report_failure "$title" "status $status" "$OUT/card$1.log"
  fi
}

has_ended() { ! kill -0 "$1" 2>/dev/null; }
