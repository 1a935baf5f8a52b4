# shellcheck shell=bash
# The checks of the suite linux, on Debian's newest kernel and rdma-core.

use_layer layer.sh
# shellcheck source=../linux/machine.sh
source "$LAB/suites/linux/machine.sh"
