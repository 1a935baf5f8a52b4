# shellcheck shell=bash
# Our driver on vfio-pci against Linux's RDMA stack, on one wire: first Soft-RoCE on a virtio-net
# device, then stock bnxt_re on a second card.

use_tools pmd-ctl
use_examples cm_ping verbs_pingpong

add_watched_card
add_qemu_flags -netdev "stream,id=wire,server=off,addr.type=unix,addr.path=$WIRE" \
  -device virtio-net-pci,netdev=wire,addr=10,romfile=
set_variable PEER rxe
guest_checks guest.sh rxe

add_watched_card
add_watched_card
set_variable PEER bnxt_re
guest_checks guest.sh bnxt_re
