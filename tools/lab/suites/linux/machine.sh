# shellcheck shell=bash
# Boots the guest of this suite and of linux-latest, and runs its checks.

stage_programs() {
  local name
  for name in survivor fickle; do
    [[ -e $STAGE/bin/$name ]] ||
      gcc --sysroot="$ROOT" -B "$ROOT/usr/lib/x86_64-linux-gnu" -O1 -Wall -Wextra \
        -o "$STAGE/bin/$name" "$LAB/suites/linux/$name.c" -libverbs
  done
}

ensure_root
use_host_packages gcc
exclusively stage_programs

add_watched_card seed=0
add_watched_card seed=1
guest_checks ../linux/guest.sh
