# shellcheck shell=bash
# Debian's unchanged RDMA programs under pmd-run.

# user_checks FILE LABEL: runs the checks of that file on this machine, as `enter` describes.
user_checks() {
  begin_output "$2"
  write_variables
  "$LAB/suites/ibverbs/enter" "$GUEST_ROOT" "$STAGE" "$OUT" \
    /run/lab/lib/checks "/run/lab/suites/ibverbs/$1" 8>&- &
  follow_checks $!
  wait $!
  report_missing_checks
}

((EUID == 0)) || die "the ibverbs suite makes namespaces, so run it as root"
use_host_packages iproute2
use_layer layer.sh
use_tools pmd-run pmd-ctl
use_library

user_checks verbs.sh verbs
user_checks cm.sh cm
user_checks ucx.sh ucx
user_checks pyverbs.sh pyverbs

# Against Linux's RDMA stack, on one wire: Soft-RoCE on a virtio-net device, and stock bnxt_re on a
# second card. The suite interop has both chips do that.
if [[ $CHIP == "${CHIPS[-1]}" ]]; then
  add_card
  add_card
  add_qemu_flags -netdev "stream,id=wire,server=off,addr.type=unix,addr.path=$WIRE" \
    -device virtio-net-pci,netdev=wire,addr=10,romfile=
  guest_checks guest.sh guest
fi
