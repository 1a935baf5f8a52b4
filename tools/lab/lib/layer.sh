# shellcheck shell=bash
# Layers: cached copies of the guest's root, with what only one suite needs.

# use_layer FILE: this suite's guests get a root in which that script of the suite has run, under
# chroot and with apt's lists at hand. Sets GUEST_ROOT to its folder. A script that replaces
# /boot/vmlinux and its modules removes /boot/initrd.cpio, and gets a new one.
use_layer() {
  local script=$LAB/suites/$SUITE/$1 key
  ensure_root
  key=$(cat "$script" "$LAB/lib/layer.sh" | sha256sum | cut -c1-12)
  GUEST_ROOT=$ROOT-$SUITE-$key
  [[ ! -d $GUEST_ROOT ]] || return 0

  ((EUID == 0)) || die "building the root of suite $SUITE needs root; later runs do not"
  (
    flock 9
    [[ ! -d $GUEST_ROOT ]] || exit 0
    note "building the root of suite $SUITE in $GUEST_ROOT (once; the log is $GUEST_ROOT.log)"
    trap '[[ -d $GUEST_ROOT ]] || tail -n 20 "$GUEST_ROOT.log" >&2' EXIT
    rm -rf --one-file-system "$GUEST_ROOT.partial"
    build_layer "$GUEST_ROOT.partial" "$script" &>"$GUEST_ROOT.log"
    mv "$GUEST_ROOT.partial" "$GUEST_ROOT"
  ) 9>"$GUEST_ROOT.lock"
}

# build_layer DIR SCRIPT
build_layer() {
  cp -a --reflink=auto "$ROOT" "$1"
  cp "$2" "$1/tmp/layer.sh"
  # No package may start its service here.
  printf '#!/bin/sh\nexit 101\n' | install -m 755 /dev/stdin "$1/usr/sbin/policy-rc.d"
  DEBIAN_FRONTEND=noninteractive LC_ALL=C.UTF-8 TMPDIR=/tmp chroot "$1" bash -euo pipefail -c '
    apt-get -q update
    source /tmp/layer.sh
    apt-get clean
    rm -r /tmp/layer.sh /usr/sbin/policy-rc.d /var/lib/apt/lists/*' </dev/null
  [[ -e $1/boot/initrd.cpio ]] || build_initramfs "$1"
}
