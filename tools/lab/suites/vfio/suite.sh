# shellcheck shell=bash
# The unchanged tools on the kernel's vfio-pci and IOMMU, with two cards on one wire.

# count_packets FILE FILTER
count_packets() { tshark -r "$1" -Y "$2" | wc -l; }

# decodes_ping FILE: `pings` has sent three requests or more.
decodes_ping() {
  local far=198.51.100.2 sent=3 echo_request=8 echo_reply=0
  tshark -r "$1" &&
    (($(count_packets "$1" "ipoib && icmp.type == $echo_request && ip.dst == $far") >= sent)) &&
    (($(count_packets "$1" "ipoib && icmp.type == $echo_reply && ip.src == $far") >= sent)) &&
    (($(count_packets "$1" '_ws.malformed || !ipoib') == 0))
}

use_host_packages tshark
use_tools pmd pmd-ctl pmd-bench pmd-sim
use_examples vfio_checks
add_card
add_card
guest_checks guest.sh

for mode in ud cm; do
  title="tshark: $mode: the capture is IPoIB with ICMP inside, and nothing malformed"
  if decodes_ping "$OUT/ping-$mode.pcap" &>"$OUT/tshark-$mode.log"; then
    report ok "$title"
  else
    report_failure "$title" "see the log" "$OUT/tshark-$mode.log"
  fi
done
