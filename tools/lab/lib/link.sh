# shellcheck shell=bash
# What checks of a running pmd call. An instance is named as it was to `start`, and has its
# control socket at $SCRATCH/NAME.sock.

# ctl NAME ARGUMENT...
ctl() { pmd-ctl --control "$SCRATCH/$1.sock" "${@:2}"; }

# json_holds FILTER COMMAND...: the command succeeds, and the jq filter is true of its output.
json_holds() {
  local json
  json=$("${@:2}") || return
  jq -e "$1" <<<"$json" >/dev/null || fail "false: $1; of: $json"
}

is_up() { json_holds '.state == "up"' ctl "$1" status --json 2>/dev/null; }

has_settled() { is_up "$1" || ! is_running "$1"; }

# await_up NAME
await_up() {
  wait_until 60 has_settled "$1"
  is_running "$1" || finish "$1"
  is_up "$1"
}

# pings ARGUMENT...: once the peer has been found, three echo requests get three replies.
pings() {
  wait_until 30 ping -qc 1 -W 2 "$@"
  answers_each 3 ping -i 0.2 "$@"
}
