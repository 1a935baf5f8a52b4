# shellcheck shell=bash

# compare_commands pf|vf LOG: sets our driver's commands beside those that Linux has sent.
compare_commands() {
  local title="compare_bring_up: our commands differ from Linux's only as docs/bring-up.md says"
  use_examples compare_bring_up
  if "$STAGE/bin/compare_bring_up" "$CHIP" "$1" "$2" "$REPO/docs/bring-up.md" &>"$OUT/compared.log"; then
    report ok "$title" "$(<"$OUT/compared.log")"
  else
    report_failure "$title" "see the log" "$OUT/compared.log"
  fi
}
