# shellcheck shell=bash
# Programs that connect with rdma_cm. Each client asks for 127.0.0.1, which on the default wire is
# whoever listens on the port.

# shellcheck source=tools/lab/suites/ibverbs/programs.sh
source "$LIB/../suites/ibverbs/programs.sh"

# A row of perftest's table: the size, and then the count.
RESULT='^ *[0-9]+ +[0-9]+ +[0-9.]+ '
ROUNDS=20
FIO_PORT=8998 QPERF_PORT=19765 FABRIC_PORT=47592

# The server has an rdma_cm listener, or has ended.
cm_listens() {
  ! is_running server ||
    pmd-ctl --control "$SCRATCH/server.sock" res --json 2>/dev/null | jq -e '.listeners[0]' >/dev/null
}

# start_listener [PMD_RUN_FLAG]... COMMAND...
start_listener() {
  start_server --control "$SCRATCH/server.sock" "$@"
  wait_until 60 cm_listens
}

# rping_client WORD...: it prints a round only once it has compared the two buffers.
rping_client() {
  "${RUN[@]}" "$@" -c -V -v -S 20001 -C "$ROUNDS" >"$SCRATCH/rounds"
  (($(grep -c '^ping data' "$SCRATCH/rounds") == ROUNDS))
}

rping_pair() {
  start_listener rping -s -S 20001 "$@"
  rping_client rping -a 127.0.0.1 "$@"
  finish server
}

rping_over_ipv6() {
  start_listener --ip 2001:db8::1/64 rping -s -S 20001 -a ::
  rping_client --ip 2001:db8::2/64 rping -a 2001:db8::1
  finish server
}

# The second client has the first one's address and QP number, while the server still has that.
outlives_a_killed_client() {
  start_listener --ip 192.0.2.1/24 rping -s -P -S 20001
  start client "${RUN[@]}" --ip 192.0.2.2/24 stdbuf -oL rping -c -v -a 192.0.2.1
  wait_until 60 grep -q '^ping data' "$OUT/client.log"
  stop client KILL >/dev/null || true
  rping_client --ip 192.0.2.2/24 rping -a 192.0.2.1
  stop server KILL || true
}

explains_a_refusal() {
  on_sim
  expect_result 255 'RDMA_CM_EVENT_REJECTED: .*nothing listens.*start the server first' \
    "${RUN[@]}" --log-level warn rping -c -a 127.0.0.1
}

# They are written with rdma_create_ep and the helpers of rdma_verbs.h.
synchronous_examples() {
  start_listener rdma_server
  expect_output 'rdma_client: end 0' "${RUN[@]}" rdma_client
  expect_output 'rdma_server: end 0' finish server
}

many_connections() {
  start_listener ucmatose -c 8 -m
  expect_output 'return status 0' "${RUN[@]}" ucmatose -c 8 -m -s 127.0.0.1
  expect_output 'return status 0' finish server
}

perftest() {
  start_listener "$@" -R -F
  expect_output "$RESULT" "${RUN[@]}" "$@" -R -F 127.0.0.1
  finish server
}

each_operation() {
  local operation
  for operation in send write read atomic; do perftest "ib_${operation}_$1" "${@:2}"; done
}

qperf_tests() {
  start_server qperf
  wait_until 60 listens "$QPERF_PORT"
  expect_output 'rc_bw:' "${RUN[@]}" qperf -cm1 -t 1 127.0.0.1 rc_bw rc_rdma_read_lat
  output_has 'bw += +[1-9]'
  output_has 'latency += +[1-9]'
  "${RUN[@]}" qperf 127.0.0.1 quit
  finish server
}

# fio_pair VERB: fio has no flow control and no RNR retries, so the queue holds the whole job.
fio_pair() {
  local job=(fio --name=job --ioengine=rdma --port="$FIO_PORT" --bs=64k --size=1m --iodepth=16)
  start_listener "${job[@]}" --rw=read
  expect_output 'err= 0' "${RUN[@]}" "${job[@]}" --rw=write --hostname=127.0.0.1 --verb="$1"
  output_has 'io=1024KiB'
  expect_output 'err= 0' finish server
}

fio_verbs() {
  local verb
  for verb in send write read; do fio_pair "$verb"; done
}

# fabric PROVIDER ENDPOINT_TYPE SIZE: -c compares the data.
fabric() {
  local command=(fi_pingpong -p "$1" -e "$2" -S "$3" -I "$ROUNDS" -c)
  start_server "${command[@]}"
  wait_until 60 listens "$FABRIC_PORT"
  expect_output " =$ROUNDS " "${RUN[@]}" "${command[@]}" 127.0.0.1
  finish server
}

checks() {
  check "rping: verifies its data" rping_pair
  check "rping: with QPs of its own" rping_pair -q
  check "rping: over IPv6" rping_over_ipv6
  check "rping: a killed client connects again" outlives_a_killed_client
  check "rping: --log-level explains a refused connection" explains_a_refusal
  check "rdma_server and rdma_client: the synchronous form" synchronous_examples
  check "ucmatose: eight connections, and migration" many_connections
  check "perftest -R: bandwidth of send, write, read and atomic" each_operation bw -n 200
  check "perftest -R: with -q 8 and -b" perftest ib_write_bw -n 100 -q 8 -b
  check "perftest -R: latency" perftest ib_send_lat -n 50
  check "perftest -R: UD" perftest ib_send_bw -c UD -s 1000 -n 200
  check "qperf: -cm1" qperf_tests
  check "fio: the rdma engine's send, write and read" fio_verbs
  check "fi_pingpong: msg" fabric verbs msg 20001
  check "fi_pingpong: rxm" fabric 'verbs;ofi_rxm' rdm 20001
  check "fi_pingpong: dgram" fabric verbs dgram 900
  check "software NIC: no violation" has_no_violation
}
