# shellcheck shell=bash
# Small helpers for the host and the guest alike.

# Multiplies every time limit, for a slow or busy machine.
PATIENCE=${PMD_LAB_PATIENCE:-1}

note() { echo "${PROGRAM:-lab}: $*" >&2; }

die() {
  note "$*"
  exit 1
}

update_package_lists() { apt-get -qq update >&2 || note "apt-get update failed; trying the lists at hand"; }

# install_packages NAME...: installs those Debian packages that are missing, and upgrades none.
install_packages() {
  local name missing=()
  for name; do
    [[ $(dpkg-query -Wf '${db:Status-Status}' "$name" 2>/dev/null) == installed ]] || missing+=("$name")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || die "missing packages; run: sudo apt-get install ${missing[*]}"
  note "installing ${missing[*]}"
  update_package_lists
  DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 install \
    --no-install-recommends --no-upgrade "${missing[@]}" >&2
}

# wait_until SECONDS COMMAND...: repeats the command until it succeeds, or fails at the deadline.
wait_until() {
  local limit=$(($1 * PATIENCE)) deadline=$((SECONDS + $1 * PATIENCE))
  shift
  until "$@"; do
    ((SECONDS < deadline)) || {
      echo "still false after $limit s: $*" >&2
      return 1
    }
    sleep 0.2
  done
}
