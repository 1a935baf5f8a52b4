# shellcheck shell=bash
# A card with two virtual functions, whose physical one stays with Linux, and a second card.

use_tools pmd pmd-ctl pmd-bench
add_watched_card vfs=2
add_watched_card
guest_checks guest.sh

# shellcheck source=../linux/compare.sh
source "$LAB/suites/linux/compare.sh"
compare_commands vf "$OUT/linux-vf.jsonl"
