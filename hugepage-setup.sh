#!/usr/bin/env bash
# Reserves, mounts and shows hugepages. The flags are those of DPDK's dpdk-hugepages.py.
set -euo pipefail
shopt -s inherit_errexit nullglob

# Tests point this at a stand-in for the root folder.
readonly SYSROOT=${PMD_SYSROOT:-}
readonly NODES=$SYSROOT/sys/devices/system/node
readonly GLOBAL_POOLS=$SYSROOT/sys/kernel/mm/hugepages
readonly PROGRAM=${0##*/}
readonly DEFAULT_DIRECTORY=/dev/hugepages

usage() {
  cat <<EOF
Usage: $PROGRAM [OPTION]...
Reserve, mount and show hugepages. Sizes are per NUMA node, such as 512M, 2G or 2GiB.

Options:
  -s, --show            Show the pages and the mounts (the default)
  -r, --reserve SIZE    Make the reservation on each node that size
  -c, --clear           Release every page that is not in use
  -m, --mount           Mount hugetlbfs, unless it is mounted already
  -u, --unmount         Unmount hugetlbfs
      --setup SIZE      Reserve, mount and show
  -n, --node NODE       Change only that NUMA node
  -p, --pagesize SIZE   The page size, such as 2M or 1G (default: the kernel's)
  -d, --directory DIR   The mount point (default: $DEFAULT_DIRECTORY)
  -U, --user USER       The owner of the mount point
  -G, --group GROUP     The group of the mount point
  -h, --help            Show this text
      --version         Show the version

Pages that a process is using are never taken from it. The exit status is 1 if the
kernel grants fewer pages than were asked for, and 2 for wrong usage.

Examples:
  $PROGRAM --setup 1G
  $PROGRAM --node 1 --pagesize 1G --reserve 4G
EOF
}

say() { echo "$PROGRAM: $*" >&2; }

die() {
  say "$*"
  exit 1
}

wrong_usage() {
  say "$*; see '$PROGRAM --help'"
  exit 2
}

# parse_kib FLAG SIZE: prints the size in KiB. A bare number counts bytes.
parse_kib() {
  local size=${2//[[:space:]]/}
  [[ ${size^^} =~ ^([0-9]{1,12})(([KMG])(I?B)?|B)?$ ]] ||
    wrong_usage "$1 takes a size such as 512M or 2G, not '$2'"
  local number=$((10#${BASH_REMATCH[1]}))
  case ${BASH_REMATCH[3]} in
    K) echo "$number" ;;
    M) echo $((number << 10)) ;;
    G) echo $((number << 20)) ;;
    *)
      ((number % 1024 == 0)) || wrong_usage "$1 $2 counts bytes; did you mean ${number}M or ${number}G?"
      echo $((number >> 10))
      ;;
  esac
}

format_kib() {
  if (($1 > 0 && $1 % (1 << 20) == 0)); then
    echo "$(($1 >> 20))G"
  elif (($1 % 1024 == 0)); then
    echo "$(($1 >> 10))M"
  else
    echo "$1K"
  fi
}

parse_arguments() {
  local parsed
  parsed=$(getopt -n "$PROGRAM" -o scmur:n:p:d:U:G:h \
    -l show,clear,mount,unmount,reserve:,setup:,node:,pagesize:,directory:,user:,group:,help,version \
    -- "$@") || wrong_usage "wrong usage"
  eval "set -- $parsed"
  SHOW=false CLEAR=false MOUNT=false UNMOUNT=false
  RESERVE_KIB='' PAGE_KIB='' NODE='' OWNER='' GROUP='' DIRECTORY=$DEFAULT_DIRECTORY
  while [[ $1 != -- ]]; do
    case $1 in
      -s | --show) SHOW=true ;;
      -c | --clear) CLEAR=true ;;
      -m | --mount) MOUNT=true ;;
      -u | --unmount) UNMOUNT=true ;;
      --setup) MOUNT=true SHOW=true ;&
      -r | --reserve)
        RESERVE_KIB=$(parse_kib "$1" "$2")
        shift
        ;;
      -p | --pagesize)
        PAGE_KIB=$(parse_kib "$1" "$2")
        shift
        ;;
      -n | --node)
        [[ $2 =~ ^[0-9]{1,4}$ ]] || wrong_usage "$1 takes the number of a NUMA node, not '$2'"
        NODE=$((10#$2)) && shift
        ;;
      -d | --directory) DIRECTORY=$(realpath -m -- "$2") && shift ;;
      -U | --user) OWNER=$2 && shift ;;
      -G | --group) GROUP=$2 && shift ;;
      -h | --help) usage && exit ;;
      --version) echo "$PROGRAM 0.1.0" && exit ;;
    esac
    shift
  done
  (($# == 1)) || wrong_usage "unexpected argument '$2'"
  $CLEAR || $MOUNT || $UNMOUNT || [[ $RESERVE_KIB ]] || SHOW=true
}

# Prints the folder of pools of each chosen node. A kernel without NUMA has only the global one.
node_folders() {
  local folders=("$NODES"/node[0-9]*/hugepages)
  ((${#folders[@]})) || folders=("$GLOBAL_POOLS")
  local folder known=() chosen=()
  for folder in "${folders[@]}"; do
    known+=("$(node_of "$folder/")")
    [[ $NODE && $NODE != "${known[-1]}" ]] || chosen+=("$folder")
  done
  ((${#chosen[@]})) || die "there is no NUMA node $NODE with memory; this machine has: ${known[*]}"
  printf '%s\n' "${chosen[@]}" | sort -V
}

node_of() { if [[ $1 =~ /node([0-9]+)/hugepages/ ]]; then echo "${BASH_REMATCH[1]}"; else echo 0; fi; }

page_kib_of() {
  local name=${1##*/hugepages-}
  echo "${name%kB}"
}

# Prints the chosen page size in KiB, after checking that the machine has it.
chosen_page_kib() {
  local kib=${PAGE_KIB:-$(meminfo_kib Hugepagesize)}
  if [[ ! -d $GLOBAL_POOLS/hugepages-${kib}kB ]]; then
    local pool sizes=()
    for pool in "$GLOBAL_POOLS"/hugepages-*; do sizes+=("$(format_kib "$(page_kib_of "$pool")")"); done
    die "this machine has no pages of $(format_kib "$kib"); it has: ${sizes[*]}"
  fi
  echo "$kib"
}

meminfo_kib() { awk -v name="$1:" '$1 == name { print $2 }' "$SYSROOT/proc/meminfo"; }

# resize POOL PAGES: never goes below the pages in use. A short grant fails, and is given back.
resize() {
  local pool=$1 wanted=$2 kib node total used available granted what
  kib=$(page_kib_of "$pool") node=$(node_of "$pool")
  what="pages of $(format_kib "$kib") on node $node"
  total=$(<"$pool/nr_hugepages")
  used=$((total - $(<"$pool/free_hugepages")))
  if ((wanted < used)); then
    say "keeping $used $what, which are in use"
    wanted=$used
  fi
  ((wanted != total)) || return 0

  # The kernel would try, and leave the machine without memory.
  available=$(meminfo_kib MemAvailable)
  (((wanted - total) * kib < available)) ||
    die "cannot grant $wanted $what: that takes $(format_kib $(((wanted - total) * kib))) more," \
      "and only $((available >> 10))M of memory is available; ask for less"

  [[ -w $pool/nr_hugepages ]] || die "changing the $what needs root; run this with sudo"
  echo "$wanted" >"$pool/nr_hugepages" || die "the kernel refused $wanted $what"
  granted=$(<"$pool/nr_hugepages")
  ((granted < wanted)) || return 0
  echo "$total" >"$pool/nr_hugepages"
  die "the kernel granted only $granted of $wanted $what, as memory is short or fragmented;" \
    "ask for less, or reserve them at boot with the kernel parameters" \
    "hugepagesz=$(format_kib "$kib") hugepages=$node:$wanted"
}

clear_pages() {
  local folder pool kib='*'
  [[ -z $PAGE_KIB ]] || kib=$(chosen_page_kib)
  for folder in "${FOLDERS[@]}"; do
    for pool in "$folder"/hugepages-${kib}kB; do resize "$pool" 0; done
  done
}

reserve_pages() {
  local folder kib
  kib=$(chosen_page_kib)
  for folder in "${FOLDERS[@]}"; do resize "$folder/hugepages-${kib}kB" $((RESERVE_KIB / kib)); done
}

# Prints the mount point and the page size of each hugetlbfs, separated by a tab.
mounts() {
  awk '$3 == "hugetlbfs" {
    gsub(/\\040/, " ", $2); sub(/.*pagesize=/, "", $4); sub(/,.*/, "", $4); print $2 "\t" $4
  }' "$SYSROOT/proc/mounts"
}

mounted_page_size() { mounts | awk -F'\t' -v dir="$DIRECTORY" '$1 == dir { size = $2 } END { print size }'; }

mount_pages() {
  local kib mounted
  kib=$(chosen_page_kib)
  mounted=$(mounted_page_size)
  if [[ -z $mounted ]]; then
    { mkdir -p "$DIRECTORY" && mount -t hugetlbfs -o "pagesize=${kib}K" nodev "$DIRECTORY"; } ||
      die "cannot mount hugetlbfs on $DIRECTORY, which needs root"
  elif (($(parse_kib pagesize "$mounted") != kib)); then
    die "$DIRECTORY is mounted with pages of $mounted; add --unmount, or choose another --directory"
  fi
  [[ -z $OWNER$GROUP ]] || chown "$OWNER${GROUP:+:$GROUP}" "$DIRECTORY" ||
    die "cannot change the owner of $DIRECTORY"
}

unmount_pages() {
  [[ -z $(mounted_page_size) ]] || umount "$DIRECTORY" ||
    die "cannot unmount $DIRECTORY, which needs root; 'fuser -m $DIRECTORY' lists its users"
}

show() {
  local folder pool pages kib row='%-4s  %-4s  %6s  %6s  %6s\n' directory size
  # shellcheck disable=SC2059 # One format serves the heading and the rows.
  printf "$row" Node Size Pages Free Total
  for folder in "${FOLDERS[@]}"; do
    for pool in "$folder"/hugepages-*; do
      pages=$(<"$pool/nr_hugepages") kib=$(page_kib_of "$pool")
      # shellcheck disable=SC2059
      printf "$row" "$(node_of "$pool")" "$(format_kib "$kib")" "$pages" "$(<"$pool/free_hugepages")" \
        "$(format_kib $((pages * kib)))"
    done
  done
  [[ $(mounts) ]] || echo "hugetlbfs is not mounted"
  mounts | while IFS=$'\t' read -r directory size; do echo "Pages of $size are mounted on $directory"; done
}

main() {
  local folders kib
  parse_arguments "$@"
  [[ -d $GLOBAL_POOLS ]] || die "this kernel has no hugepages (CONFIG_HUGETLBFS)"
  folders=$(node_folders)
  mapfile -t FOLDERS <<<"$folders"
  if [[ $RESERVE_KIB ]]; then
    kib=$(chosen_page_kib)
    ((RESERVE_KIB % kib == 0)) ||
      wrong_usage "$(format_kib "$RESERVE_KIB") is not a multiple of the page size, $(format_kib "$kib")"
  fi

  if $UNMOUNT; then unmount_pages; fi
  if $CLEAR; then clear_pages; fi
  if [[ $RESERVE_KIB ]]; then reserve_pages; fi
  if $MOUNT; then mount_pages; fi
  if $SHOW; then show; fi
}

main "$@"
