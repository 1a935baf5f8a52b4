# shellcheck shell=bash
# Debian's backported kernel, and the next release's rdma-core: that kernel refuses the QPs of
# this release's provider. They are only unpacked, which spares an initramfs and a new C library.

readonly NEXT_RELEASE=forky
read -r _ mirror release _ </etc/apt/sources.list
echo "deb $mirror $NEXT_RELEASE main" >/etc/apt/sources.list.d/next.list
apt-get -q update -o Acquire::Languages=none
version=$(apt-cache depends "linux-image-amd64/$release-backports" | sed -n 's/.*Depends: linux-image-//p')

cd /tmp || exit
apt-get download linux-{base,binary,modules}"-$version" \
  {ibverbs-providers,ibverbs-utils,libibverbs1,librdmacm1t64,libnl-3-200,libnl-route-3-200}/$NEXT_RELEASE
# shellcheck disable=SC2115 # These are the copy's.
rm -r /boot/* /usr/lib/modules/*
for package in *.deb; do dpkg-deb --fsys-tarfile "$package" | tar -x --keep-directory-symlink -C /; done
rm ./*.deb
ldconfig
depmod "$version"
cp "/usr/lib/modules/$version/vmlinuz" /boot/vmlinux
