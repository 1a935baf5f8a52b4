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
user_checks pyverbs.sh pyverbs
