# shellcheck shell=bash
# Programs that use libibverbs alone.

# shellcheck source=tools/lab/suites/ibverbs/programs.sh
source "$LIB/../suites/ibverbs/programs.sh"

# A row of perftest's table: the size, and then the count.
RESULT='^ *[0-9]+ +[0-9]+ +[0-9.]+ '

describes_devices() {
  on_sim
  expect_output 'hca_id:\s+pmd0' "${RUN[@]}" --ip 192.0.2.1/24 -d sim --ip 2001:db8::1/64 ibv_devinfo -v
  output_has 'hca_id:\s+pmd1'
  output_has PORT_ACTIVE
  output_has 'GID\[ +3\]:\s+::ffff:192\.0\.2\.1, RoCE v2'
  output_has 'GID\[ +0\]:\s+2001:db8::1, RoCE v2'
}

links_directly() {
  expect_output pmd0 env PMD_DEVICE=sim LD_LIBRARY_PATH=/run/lab/bin ibv_devices
  expect_output 'PMD_MTU: .x. is not' env PMD_DEVICE=sim PMD_MTU=x LD_LIBRARY_PATH=/run/lab/bin ibv_devices
}

# Every name that Debian's libraries define. rdma_cm is that of a device node.
has_every_name() {
  names() { grep -aoP '\0\K(_*ibv_|rdma_|verbs_)\w+(?=\0)' "$@" | sort -u; }
  local lacking
  lacking=$(comm -23 <(names -h /usr/lib/*/lib{ibverbs,rdmacm}.so.1 | grep -vx rdma_cm) <(names /run/lab/bin/libibverbs.so))
  [[ ! $lacking ]] || fail "the library lacks: $lacking"
}

pingpong() { pair ' iters in ' "ibv_$1_pingpong" -g 0 -c -n 200 "${@:2}"; }

polled_and_with_events() {
  pingpong "$@"
  pingpong "$@" -e
}

perftest() { pair "$RESULT" "$@" -F; }

each_operation() {
  local operation
  for operation in send write read atomic; do perftest "ib_${operation}_$1" "${@:2}"; done
}

bandwidth() { each_operation bw -n 200 "$@"; }

under_loss() { SIM=loss=0.01 each_operation bw -n 200; }

explains_a_mistake() {
  start_server ibv_rc_pingpong -g 0 -m 4096 -r 1000000
  finish server && fail "a million receives were taken"
  ! grep 'ibv_create' "$OUT/server.log" || fail "it explains without being asked"
  expect_failure 'ibv_create_cq: EINVAL: cqe is 1000001; use 1 to [0-9]+' \
    "${RUN[@]}" --log-level warn ibv_rc_pingpong -g 0 -r 1000000
}

wakeups() { awk '/^voluntary_ctxt/ { sum += $2 } END { print sum }' "/proc/$(pid_of server)"/task/*/status; }

is_asleep() { [[ $(ps -L -o state= "$(pid_of server)") != *R* ]]; }

# A timer of a millisecond would wake it a thousand times.
sleeps_while_it_waits() {
  local before
  start_server ibv_rc_pingpong -g 0 -e
  wait_until 60 listens "$EXCHANGE_PORT"
  before=$(wakeups)
  sleep 1
  (($(wakeups) - before < 100))
  wait_until 10 is_asleep
  stop server KILL || true
}

outlives_its_child() {
  on_sim
  "${RUN[@]}" --control "$SCRATCH/parent.sock" python3 - "$SCRATCH/parent.sock" <<'END'
import os, sys
from pyverbs.cq import CQ
from pyverbs.device import Context

context = Context(name="pmd0")
cq = CQ(context, 1)
if os.fork() == 0:
    context.close()
    sys.exit()
assert os.wait()[1] == 0 and os.path.exists(sys.argv[1])
cq.resize(1000)
END
}

ctl() { pmd-ctl --control "$SCRATCH/client.sock" "$@"; }

holds() { ctl "${@:2}" --json 2>/dev/null | jq -e "$1" >/dev/null; }

# The client goes on until its peer is killed, and its writes fail.
is_seen_by_pmd_ctl() {
  start_server ib_write_bw -F -D 600
  wait_until 60 listens "$EXCHANGE_PORT"
  start client "${RUN[@]}" --control "$SCRATCH/client.sock" --state-dir "$SCRATCH/state" \
    ib_write_bw -F -D 600 -u 10 127.0.0.1
  wait_until 60 holds '.send_completions.success > 0 and .counters.tx_bytes > 0' stats
  holds '.qps[0] | .state == "rts" and .tx_messages > 0' res
  expect_output 'send.*success' ctl trace success --send -c 1
  expect_output . ctl top -i 0.2
  stop server KILL || true
  finish client && fail "the client did not notice"
  expect_output retry_exc_err pmd-ctl dump qp-errors --state-dir "$SCRATCH/state"
}

checks() {
  check "ibv_devinfo: describes two devices" describes_devices
  check "ibv_devices: takes its settings from the environment, without pmd-run" links_directly
  check "libibverbs.so: has every name of Debian's two libraries" has_every_name
  check "ibv_rc_pingpong: polled and with events" polled_and_with_events rc
  check "ibv_rc_pingpong: with ibv_wr_*" pingpong rc -N
  check "ibv_ud_pingpong: polled and with events" polled_and_with_events ud -s 1000
  check "ibv_srq_pingpong: polled and with events" polled_and_with_events srq
  check "perftest: bandwidth of send, write, read and atomic" bandwidth
  check "perftest: the same with -q 8" bandwidth -q 8
  check "perftest: the same with -b" bandwidth -b
  check "perftest: the same under 1% loss" under_loss
  check "perftest: latency of send, write, read and atomic" each_operation lat -n 50
  check "perftest: UD, with an SRQ and events" perftest ib_send_bw -c UD -s 1000 -n 200 --use-srq -e
  check "libibverbs.so: its threads sleep while the program waits" sleeps_while_it_waits
  check "libibverbs.so: a child closes its parent's context and exits, and the parent goes on" outlives_its_child
  check "pmd-run: --log-level explains a refused call" explains_a_mistake
  check "pmd-ctl: stats, res, trace, top and dump work on perftest" is_seen_by_pmd_ctl
  check "software NIC: no violation" has_no_violation
}
