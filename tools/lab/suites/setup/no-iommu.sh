# shellcheck shell=bash
# The machine has an IOMMU, which the kernel was told not to use.

is_told() {
  expect_failure "the IOMMU is off for ${CARDS[0]}" "$@"
  output_has 'intel_iommu=on'
}

checks() {
  check "pmd-ctl: doctor says that the IOMMU is off" is_told pmd-ctl doctor
  check "pmd-ctl: bind says the same" is_told pmd-ctl bind "${CARDS[0]}"
  check "pmd: says the same" is_told pmd -d "${CARDS[0]}" --ip 192.0.2.1/24 --ipoib 198.51.100.1/24
}
