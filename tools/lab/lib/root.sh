# shellcheck shell=bash
# Builds and caches the guest's root folder, which also holds its kernel and the host's QEMU.

readonly DEBIAN_RELEASE=trixie
readonly INITRAMFS_MODULES=(virtio_pci 9pnet_virtio 9p overlay)

# Prints the Debian mirror that this machine's apt uses.
debian_mirror() {
  local mirror=${PMD_LAB_MIRROR:-}
  # shellcheck disable=SC2016 # apt expands the field.
  [[ $mirror ]] || mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
  [[ $mirror ]] || die "apt lists no Debian mirror; run 'apt-get update' or set PMD_LAB_MIRROR"
  echo "$mirror"
}

# ensure_root: sets ROOT to the guest's root, building it if the cache lacks it.
ensure_root() {
  local cache=${PMD_LAB_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/bnxt-pmd/lab} key
  key=$(cat "$LAB/guest/packages" "$LAB/guest/init" "$LAB/lib/root.sh" | sha256sum | cut -c1-12)
  ROOT=$cache/root-$key
  [[ ! -d $ROOT ]] || return 0

  ((EUID == 0)) || die "building the guest's root needs root; later runs do not"
  install_packages mmdebstrap debian-archive-keyring cpio zstd kmod
  mkdir -p "$cache"
  (
    flock 9
    [[ ! -d $ROOT ]] || exit 0
    note "building the guest's root in $ROOT (once; the log is $ROOT.log)"
    trap '[[ -d $ROOT ]] || tail -n 20 "$ROOT.log" >&2' EXIT
    rm -rf --one-file-system "$ROOT.partial"
    {
      bootstrap "$ROOT.partial"
      unpack_kernel "$ROOT.partial"
      build_initramfs "$ROOT.partial"
    } &>"$ROOT.log"
    mv "$ROOT.partial" "$ROOT"
  ) 9>"$cache/lock"
}

# bootstrap DIR: installs the packages, and downloads the kernel's without running its hooks.
bootstrap() {
  local mirror packages
  mirror=$(debian_mirror)
  packages=$(grep -v '^#' "$LAB/guest/packages" | paste -sd,)
  # The host's proxy and date checks apply to the guest's apt too.
  apt-config dump | grep -Ei '^Acquire::(https?::Proxy|Check-)' >"$1.apt" || true
  # Only the backported QEMU has vfio-user.
  # shellcheck disable=SC2016 # mmdebstrap passes the root to its hooks as $1.
  mmdebstrap --variant=apt --aptopt="$1.apt" \
    --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
    --include="$packages" \
    --customize-hook="chroot \"\$1\" apt-get install -y -t $DEBIAN_RELEASE-backports qemu-system-x86" \
    --customize-hook='chroot "$1" sh -c "cd /boot && apt-get download \$(apt-cache depends linux-image-amd64 | sed -n \"s/.*Depends: //p\")"' \
    "$DEBIAN_RELEASE" "$1" \
    "deb $mirror $DEBIAN_RELEASE main" "deb $mirror $DEBIAN_RELEASE-backports main"
  rm "$1.apt"
}

# unpack_kernel DIR: leaves the modules, and /boot/vmlinux, which boots faster than vmlinuz.
unpack_kernel() {
  local root=$1 image zstd_magic='\x28\xb5\x2f\xfd' offset
  dpkg-deb --fsys-tarfile "$root"/boot/linux-image-*.deb | tar -x --keep-directory-symlink -C "$root"
  rm "$root"/boot/linux-image-*.deb
  image=$(echo "$root"/boot/vmlinuz-*)
  chroot "$root" depmod "${image##*/vmlinuz-}"
  offset=$(LC_ALL=C grep -obUaP "$zstd_magic" "$image" | LC_ALL=C sed -n '1s/:.*//p')
  # zstd complains of the bytes that follow the payload.
  tail -c "+$((offset + 1))" "$image" | zstd -dc >"$root/boot/vmlinux" || true
  [[ -s $root/boot/vmlinux ]]
}

# build_initramfs DIR: leaves /boot/initrd.cpio.
build_initramfs() {
  local root=$1 tree=$1/boot/initramfs module name
  mkdir -p "$tree"/{bin,modules}
  cp "$root/usr/bin/busybox" "$tree/bin/"
  install -m 755 "$LAB/guest/init" "$tree/init"
  chroot "$root" modprobe -S "$(ls "$root/usr/lib/modules")" --show-depends -a "${INITRAMFS_MODULES[@]}" |
    awk '$1 == "insmod" && !seen[$2]++ { print $2 }' |
    while read -r module; do
      name=$(basename "$module" .xz)
      chroot "$root" busybox xzcat "$module" >"$tree/modules/$name"
      echo "$name" >>"$tree/modules/order"
    done
  (cd "$tree" && find . | cpio --quiet -o -H newc) >"$root/boot/initrd.cpio"
  rm -r "$tree"
}
