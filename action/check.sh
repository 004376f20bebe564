#!/usr/bin/env bash
# The Action's logic: runs `lockstep check`, writes the job summary, and exits with the verdict.
# Inputs arrive as variables, and are only ever used as quoted arguments.
set -euo pipefail

export ORT_DISABLE_TELEMETRY=1
# An input that was not given arrives empty, and must leave the job's own token alone.
if [[ -n ${INPUT_HF_TOKEN:-} ]]; then export HF_TOKEN=$INPUT_HF_TOKEN; fi

reports=${REPORTS:?the folder for the reports}
arguments=("--shard=${INPUT_SHARD:-1/1}")
for ending in json xml md html; do
  arguments+=("--report=$reports/report.$ending")
done

# each FLAG LINES: adds the flag once for each line that is not empty.
each() {
  local line
  while IFS= read -r line; do
    if [[ -n $line ]]; then arguments+=("$1=$line"); fi
  done <<<"$2"
}
each --only "${INPUT_ONLY:-}"
each --tag "${INPUT_TAGS:-}"

rm -f -- "$reports/report.md"
status=0
"${LOCKSTEP:-lockstep}" check "${arguments[@]}" -- "${INPUT_CONFIG:-lockstep.toml}" || status=$?

if [[ -n ${GITHUB_STEP_SUMMARY:-} ]]; then
  if [[ -f $reports/report.md ]]; then
    cat -- "$reports/report.md"
  else
    echo "## Lockstep could not run (exit $status): see the log"
  fi >>"$GITHUB_STEP_SUMMARY"
fi
exit "$status"
