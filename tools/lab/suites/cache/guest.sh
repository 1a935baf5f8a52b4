# shellcheck shell=bash

checks() {
  check "modprobe: the MSR device appears" modprobe msr
  check "pmd-ctl cmt: says why there is no figure, for each source" cmt_says_why
  check "pmd: runs without RDT, shows no figure and writes no register" pmd_runs_unaffected
  check "perfmon: the MSR device reads and writes each CPU's registers" unit_test the_msr_device
  check "perfmon: each helper runs on its own package" unit_test each_helper_runs
  check "perfmon: a package that goes offline is named, and comes back" unit_test a_package_that_goes_offline
}

cmt_says_why() {
  expect_failure 'no L3 cache monitoring' pmd-ctl cmt
  expect_failure 'no leaf 0xF' pmd-ctl cmt --source msr --cpus 1
  expect_failure 'resctrl is not mounted' pmd-ctl cmt --source resctrl --pid 1
  [[ -z $(pmd-ctl cmt --json || true) ]]
}

pmd_runs_unaffected() {
  local host tainted
  tainted=$(</proc/sys/kernel/tainted)
  for host in 1 2; do
    start "pmd$host" pmd -d "sim:socket=$SCRATCH/wire" --ip "192.0.2.$host/24" \
      --ipoib "198.51.100.$host/24" --peer "192.0.2.$((3 - host))" --cores $((host - 1)) \
      --cache-source msr --control "$SCRATCH/control$host"
  done
  wait_until 60 pmd-ctl --control "$SCRATCH/control1" ping 198.51.100.2 -c 1
  expect_output 'L3 occupancy: not measured: .*no L3 cache monitoring' pmd-ctl --control "$SCRATCH/control1" stats
  pmd-ctl --control "$SCRATCH/control2" stats --json |
    jq -e '.cores[0].cache | .total_bytes == null and (.error | contains("no leaf 0xF"))'
  stop pmd1
  stop pmd2
  # Any write to a register would have tainted the kernel.
  [[ $(</proc/sys/kernel/tainted) == "$tainted" ]]
}

unit_test() { expect_output ' 1 passed' bnxt-perfmon-tests --ignored "guest::$1"; }
