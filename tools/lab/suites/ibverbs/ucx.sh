# shellcheck shell=bash
# UCX and Open MPI. With only these transports, every byte between processes crosses the NICs.

# shellcheck source=tools/lab/suites/ibverbs/programs.sh
source "$LIB/../suites/ibverbs/programs.sh"

export UCX_TLS=rc_verbs,ud_verbs

# ucx TEST FLAG...
ucx() { pair '^Final: +100 ' ucx_perftest -P 0 -p "$EXCHANGE_PORT" -n 100 -w 10 -t "$@"; }

tagged() {
  ucx tag_lat -s 8
  ucx tag_bw -s 300000
}

one_sided() {
  ucx ucp_put_bw -s 10000
  ucx ucp_get -s 10000
  ucx ucp_fadd -s 8
}

datagrams() { UCX_TLS=ud_verbs ucx tag_bw -s 10000; }

finds_the_device() {
  on_sim
  expect_output 'Memory domain: pmd0' "${RUN[@]}" ucx_info -d
  output_has 'Transport: rc_verbs'
  output_has 'Transport: ud_verbs'
  expect_output '^RoCE v2$' "${RUN[@]}" cat /sys/class/infiniband/pmd0/ports/1/gid_attrs/types/3
}

four_ranks() {
  on_sim
  expect_output '^4 ranks agree' "${RUN[@]}" mpirun -n 4 --oversubscribe --bind-to none \
    --mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any --mca btl self \
    --mca coll basic,libnbc,self,tuned "$LIB/../suites/ibverbs/ranks"
}

checks() {
  check "ucx_info: finds the device, whose GIDs sysfs gives as RoCEv2" finds_the_device
  check "ucx_perftest: tagged messages, eager and by rendezvous" tagged
  check "ucx_perftest: put, get and fetch-and-add" one_sided
  check "ucx_perftest: over UD" datagrams
  check "Open MPI: four ranks over UCX check their results" four_ranks
  check "software NIC: no violation" has_no_violation
}
