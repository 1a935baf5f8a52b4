# shellcheck shell=bash
# A card with two virtual functions, whose physical one stays with Linux, and a second card.

add_watched_card vfs=2
add_watched_card
guest_checks guest.sh
