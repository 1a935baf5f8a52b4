# shellcheck shell=bash
# Debian's RDMA programs. rdma-core's tests are among its documents, which the root leaves out.

rm /etc/dpkg/dpkg.cfg.d/99mmdebstrap
apt-get install -y --no-install-recommends fio libfabric-bin openmpi-bin python3-mpi4py \
  python3-pyverbs qperf ucx-utils
echo 127.0.0.1 localhost >/etc/hosts
cd /usr/share/doc/rdma-core/tests || exit
gunzip ./*.gz
rm test_mlx5_* test_efa*
