# shellcheck shell=bash
# Debian's dpdk-testpmd, with the libraries that it links. Its whole package would bring every
# driver, and DPDK loads all that it finds.

apt-cache depends dpdk-dev | awk '$1 == "Depends:" && $2 ~ /^lib/ && $2 !~ /-dev$/ { print $2 }' |
  xargs apt-get install -y --no-install-recommends 'librte-mempool-ring[0-9]*'
cd /tmp || exit
apt-get download dpdk-dev
dpkg-deb --fsys-tarfile dpdk-dev_*.deb | tar -x -C / ./usr/bin/dpdk-testpmd
rm dpdk-dev_*.deb
