# shellcheck shell=bash
# Prints a line per check, and counts them.

readonly FAILURE_LOG_LINES=15

begin_report() {
  RESULTS=$LOGS/results.txt
  : >"$RESULTS"
}

# report ok|FAIL TITLE [DETAIL]
report() {
  printf '%-4s %-12s %s  %s%s\n' "$1" "$SUITE" "$CHIP" "$2" "${3:+ ($3)}" | tee -a "$RESULTS"
}

# report_failure TITLE DETAIL LOG: also shows the end of the log.
report_failure() {
  report FAIL "$1" "$2"
  [[ -s $3 ]] || return 0
  tail -n "$FAILURE_LOG_LINES" "$3" | cut -c1-240 | sed 's/^/       | /' >&2
  echo "       | (the end of $3)" >&2
}

# follow_checks PID: reports each result that lib/checks leaves in $OUT, until that process ends.
follow_checks() {
  local number status seconds title
  tail -n +1 -s 0.2 --pid="$1" -f "$OUT/results" |
    while read -r number status seconds title; do
      case $status in
        0) report ok "$title" "$seconds s" ;;
        timeout) report_failure "$title" "timed out after $seconds s" "$OUT/check-$number.log" ;;
        *) report_failure "$title" "status $status" "$OUT/check-$number.log" ;;
      esac
    done
}

# Fails every check that was declared and left no result.
report_missing_checks() {
  local title
  [[ -s $OUT/declared ]] || report FAIL "lab: the checks are declared" "see $OUT"
  tail -n "+$(($(wc -l <"$OUT/results") + 1))" "$OUT/declared" |
    while read -r title; do report FAIL "$title" "did not run"; done
}

summarize() {
  local passed failed
  passed=$(grep -c '^ok' "$RESULTS" || true)
  failed=$(grep -c '^FAIL' "$RESULTS" || true)
  echo "$passed passed, $failed failed"
  note "took $SECONDS s; the logs are in $LOGS"
  ((passed > 0 && failed == 0))
}
