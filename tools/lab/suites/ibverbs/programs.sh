# shellcheck shell=bash
# Programs under pmd-run, each with a software NIC of its own on the default wire.

readonly EXCHANGE_PORT=18515
readonly VIOLATION='software NIC: violation: '

# on_sim: sets RUN to the words that start a program. A check may set SIM to more options.
on_sim() { RUN=(pmd-run -d "sim:chip=$CHIP${SIM:+,$SIM}"); }

# listens PORT: the server listens on that TCP port, or has ended.
listens() { ! is_running server || [[ $(ss -Hltn "sport = $1") ]]; }

# start_server COMMAND...
start_server() {
  ! is_running server || stop server KILL || true
  on_sim
  start server "${RUN[@]}" "$@"
}

# pair PATTERN TOOL FLAG...: runs a tool whose ends meet over TCP, as server and as client.
pair() {
  start_server "${@:2}"
  wait_until 60 listens "$EXCHANGE_PORT"
  expect_output "$1" "${RUN[@]}" "${@:2}" 127.0.0.1
  finish server
}

# The last check of a file. A software NIC inside a program only logs its violations.
has_no_violation() {
  grep -qF "$VIOLATION" "$(dirname "$(command -v pmd-run)")/libibverbs.so" ||
    fail "the library no longer logs a violation as: $VIOLATION"
  cat "$OUT"/*.log >"$SCRATCH/logs"
  ! grep -F -e "$VIOLATION" -e 'panicked' "$SCRATCH/logs" || fail "the driver broke a rule of the card"
}
