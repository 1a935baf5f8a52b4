# shellcheck shell=bash
# What checks call.

fail() {
  echo "$*" >&2
  return 1
}

# expect_output PATTERN COMMAND...: the command succeeds, and prints a match of the pattern.
expect_output() { expect_result 0 "$@"; }

# answers_each COUNT PING_COMMAND...: none of the first so many requests goes unanswered.
# Without a deadline, ping gives the last reply only twice the time that the others took.
answers_each() {
  local number
  expect_output received "${@:2}" -c "$1" -w $((10 * PATIENCE)) || return
  for ((number = 1; number <= $1; number++)); do output_has "icmp_seq=$number .*time=" || return; done
}

# expect_failure PATTERN COMMAND...: the command exits with 1, and prints a match of the pattern.
expect_failure() { expect_result 1 "$@"; }

# expect_result STATUS PATTERN COMMAND...: leaves both of the command's streams in OUTPUT.
expect_result() {
  local status=0
  OUTPUT=$("${@:3}" 2>&1) || status=$?
  echo "$OUTPUT"
  ((status == $1)) || fail "status $status, not $1, from: ${*:3}" || return
  output_has "$2"
}

# output_has PATTERN: the output of the last expect_ call matches this too.
output_has() { grep -qE -- "$1" <<<"$OUTPUT" || fail "the output lacks: $1"; }

# start NAME COMMAND...: runs a program in the background, even beyond this check.
# Its output goes to $OUT/NAME.log.
start() {
  local state=$SCRATCH/$1
  rm -f "$state".{pid,status}
  # A shell's background jobs ignore SIGINT unless told otherwise.
  # shellcheck disable=SC2016 # The inner shell expands them.
  setsid sh -c 'env --default-signal "$@" & echo $! >"$0.pid"; wait $!; echo $? >"$0.status"' \
    "$state" "${@:2}" </dev/null &>"$OUT/$1.log" &
  disown
  wait_until 20 test -s "$state.pid"
}

pid_of() { cat "$SCRATCH/$1.pid"; }

is_running() { [[ -s $SCRATCH/$1.pid && ! -s $SCRATCH/$1.status ]]; }

# finish NAME [SECONDS]: waits for a started program, shows its output, and returns its status.
finish() {
  wait_until "${2:-60}" test -s "$SCRATCH/$1.status" || kill -KILL "$(pid_of "$1")"
  wait_until 10 test -s "$SCRATCH/$1.status" || return
  sed "s/^/$1: /" "$OUT/$1.log"
  return "$(<"$SCRATCH/$1.status")"
}

# stop NAME [SIGNAL]: signals a started program, which must still be running, and finishes it.
stop() {
  is_running "$1" || {
    finish "$1" || true
    fail "$1 had already ended"
    return
  }
  kill "-${2:-TERM}" "$(pid_of "$1")"
  finish "$1"
}

kill_started() {
  local file
  for file in "$SCRATCH"/*.pid; do
    file=$(basename "$file" .pid)
    if is_running "$file"; then
      kill -KILL "$(pid_of "$file")" || true
      wait_until 10 test -s "$SCRATCH/$file.status"
    fi
  done
}

# interface_of PCI_ADDRESS: prints the kernel's interface on that function.
interface_of() { ls "/sys/bus/pci/devices/$1/net"; }

# driver_of PCI_ADDRESS: prints the driver that is bound to that function, if any.
driver_of() { basename "$(readlink "/sys/bus/pci/devices/$1/driver")"; }

# reported CARD FILTER: prints a value of a watched card's report. CARD is its number, such as 0, or
# names one of its virtual functions, such as 0.vf1.
reported() { jq "$2" "$OUT/report${1:0:1}.json${1:1}"; }

has_injected() { (($(reported "$1" .faults_injected) == $(wc -l <"$OUT/faults$1"))); }

# inject FAULT CARD...: has those watched cards' servers inject a fault.
inject() {
  local card
  for card in "${@:2}"; do echo "$1" >>"$OUT/faults$card"; done
  for card in "${@:2}"; do wait_until 20 has_injected "$card"; done
}
