# shellcheck shell=bash
# `pmd --tun` processes on software NICs, in network namespaces of this host. No guest.

# stage_unpacked PROGRAM PACKAGE...: from the first of the packages that exists. Installing it would
# start a service, so it is only unpacked.
stage_unpacked() {
  local package folder=$SOCKETS/$1
  if [[ ! -e $LOGS/$1 ]]; then
    update_package_lists
    for package in "${@:2}"; do
      ! apt-cache show "$package" 2>/dev/null | grep '^Version' >/dev/null || break
    done
    note "unpacking $1 from the package $package"
    mkdir "$folder"
    (cd "$folder" && apt-get -qq download "$package") >&2
    dpkg-deb --extract "$folder"/*.deb "$folder"
    mv "$folder"/usr/*bin/"$1" "$LOGS/"
    rm -r "$folder"
  fi
  ln -sf "$LOGS/$1" "$STAGE/bin/"
}

# keepalived's service does not start without a configuration.
use_routing_daemons() {
  local libraries
  exclusively stage_unpacked bird bird2
  mapfile -t libraries < <(apt-cache depends bird2 | awk '/Depends: lib/ { print $2 }')
  use_host_packages keepalived "${libraries[@]}"
}

((EUID == 0)) || die "the netns suite makes network namespaces, so run it as root"
use_host_packages iproute2 iputils-ping jq socat tshark
exclusively stage_unpacked promtool promtool prometheus
use_tools pmd pmd-ctl
host_checks checks.sh
use_routing_daemons
host_checks interface.sh interface
host_checks upkeep.sh upkeep
# shellcheck source=tools/lab/suites/netns/first-release.sh
source "$LAB/suites/netns/first-release.sh"
exclusively stage_first_release
host_checks link.sh link
