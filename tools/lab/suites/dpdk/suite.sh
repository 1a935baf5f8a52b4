# shellcheck shell=bash
# DPDK's own driver and dpdk-testpmd, on two software NICs that share a wire.

use_layer layer.sh
add_watched_card
add_watched_card
guest_checks guest.sh
