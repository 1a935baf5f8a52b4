# shellcheck shell=bash
# Our driver on both virtual functions, while Linux keeps the physical one. `pmd` on virtual function
# N is vfN, at 192.0.2.1N on the Ethernet and 198.51.100.1N on the link.

# shellcheck source=../../lib/link.sh
source "$LIB/link.sh"

our_checks() {
  check "pmd-ctl: binds both virtual functions, and finds nothing to mend" binds_vfs
  check "pmd-bench: verified RC between the virtual functions, while Linux pings" vfs_carry_verified_traffic
  check "pmd: a link between the virtual functions" vfs_make_link
  check "pmd: killing one leaves the other and the physical function undisturbed" survive_a_kill
  check "pmd: the killed one's virtual function can be used again" killed_one_returns
  check "pmd: --pfc says what to run on the physical function" pfc_is_refused
  check "pmd-ctl: gives the virtual functions back, with nothing in dmesg" returns_vfs
}

binds_vfs() {
  local vf
  hugepage-setup.sh --setup 256M
  for vf in "${CARDS[@]:1:2}"; do pmd-ctl bind "$vf"; done
  json_holds '[.checks[] | select(.name == "card").message | test("virtual function")] == [true, true]' \
    pmd-ctl doctor --json
}

# Linux pings the second card through the physical function, until `pf_lost_nothing`.
start_pf_pings() {
  start pf-ping ping -O -i 0.2 -W 60 "$FAR"
  wait_until 20 grep -q 'time=' "$OUT/pf-ping.log"
}

has_answer() { grep -q "icmp_seq=$1 .*time=" "$OUT/pf-ping.log"; }

pf_lost_nothing() {
  local last lost
  last=$(grep -o 'icmp_seq=[0-9]*' "$OUT/pf-ping.log" | cut -d= -f2 | sort -n | tail -n 1)
  wait_until 60 has_answer $((last + 1))
  lost=$(seq "$last" | grep -vxFf <(sed -n 's/.*icmp_seq=\([0-9]*\) .*time=.*/\1/p' "$OUT/pf-ping.log")) || true
  [[ -z $lost ]] || fail "these pings were lost: $lost"
  stop pf-ping INT
}

vfs_carry_verified_traffic() {
  local common=(send_bw --verify -s 4096 -n 500)
  start_pf_pings
  start server pmd-bench "${common[@]}" -d "${CARDS[2]}" --ip 192.0.2.11/24 --cores 1
  wait_until 60 grep -q "Waiting for a client" "$OUT/server.log"
  json_holds '.simulated == false and (.results[0] | .corrupt == 0 and .sent == 500 and .received == 500)' \
    pmd-bench "${common[@]}" -d "${CARDS[1]}" --ip 192.0.2.10/24 --cores 0 --json 192.0.2.11
  finish server
  pf_lost_nothing
}

# start_on_vf NUMBER: two that polled would leave the guest no CPU.
start_on_vf() {
  start "vf$1" pmd -d "${CARDS[$1 + 1]}" --cores "$1" --control "$SCRATCH/vf$1.sock" --mode cm --idle sleep \
    --ip "192.0.2.1$1/24" --ipoib "198.51.100.1$1/24" --peer "192.0.2.1$((1 - $1))"
  await_up "vf$1"
}

vfs_reach_each_other() {
  wait_until 60 ctl vf0 ping -c 1 198.51.100.11
  ctl vf1 ping -c 3 -W 30 198.51.100.10
}

vfs_make_link() {
  start_on_vf 0
  start_on_vf 1
  vfs_reach_each_other
}

survive_a_kill() {
  start_pf_pings
  start flood pmd-ctl --control "$SCRATCH/vf0.sock" ping -c 10000 -i 0.02 198.51.100.11
  wait_until 20 grep -q 'time=' "$OUT/flood.log"
  expect_result 137 '' stop vf1 KILL
  stop flood INT || true
  pings 192.0.2.10
  json_holds '.counters.device_failures == 0' ctl vf0 stats --json
  pf_lost_nothing
}

killed_one_returns() {
  start_on_vf 1
  vfs_reach_each_other
  stop vf1
  stop vf0
}

pfc_is_refused() {
  expect_failure 'dcb pfc set dev PF prio-pfc 3:on' \
    pmd -d "${CARDS[1]}" --ip 192.0.2.10/24 --ipoib 198.51.100.10/24 --priority 3 --pfc
}

returns_vfs() {
  local index
  for index in 1 2; do
    pmd-ctl unbind "${CARDS[index]}"
    linux_driver unbind $index
  done
  take_kernel_log
  has_no_complaint
}
