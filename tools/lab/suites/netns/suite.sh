# shellcheck shell=bash
# `pmd --tun` processes on software NICs, in network namespaces of this host. No guest.

# Debian 12 has it only in the server's package, which would start a service. So the package is
# unpacked, not installed.
fetch_promtool() {
  local package=promtool folder=$SOCKETS/promtool
  update_package_lists
  apt-cache show "$package" 2>/dev/null | grep '^Version' >/dev/null || package=prometheus
  note "unpacking promtool from the package $package"
  mkdir "$folder"
  (cd "$folder" && apt-get -qq download "$package") >&2
  dpkg-deb --extract "$folder"/*.deb "$folder"
  mv "$folder/usr/bin/promtool" "$LOGS/"
  rm -r "$folder"
}

stage_promtool() {
  [[ -e $LOGS/promtool ]] || fetch_promtool
  ln -sf "$LOGS/promtool" "$STAGE/bin/"
}

((EUID == 0)) || die "the netns suite makes network namespaces, so run it as root"
use_host_packages iproute2 iputils-ping jq socat tshark
exclusively stage_promtool
use_tools pmd pmd-ctl
host_checks checks.sh
