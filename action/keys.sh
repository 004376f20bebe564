#!/usr/bin/env bash
# Prints the parts of the caches' keys as a step's outputs: `keys.sh before` the check, and `keys.sh after` it.
set -euo pipefail
source=$(cd "$(dirname "$0")/.." && pwd)

# A program built on one version of a system may not start on another. In a container, this is the container's.
system() {
  if [[ -f /etc/os-release ]]; then
    # shellcheck source=/dev/null
    (. /etc/os-release && echo "$ID-${VERSION_ID:-rolling}")
  elif command -v sw_vers >/dev/null; then
    echo "macos-$(sw_vers -productVersion | cut -d. -f1)"
  else
    uname -s
  fi
}

package_hash() {
  {
    echo "${INPUT_PACKAGE:-}"
    if [[ -f ${INPUT_PACKAGE:-} ]]; then cat -- "$INPUT_PACKAGE"; fi
    find "$source/Cargo.toml" "$source/Cargo.lock" "$source/crates" "$source/python" -type f -print0 | sort -z | xargs -0 cat --
  } | git hash-object --stdin
}

# Whether Lockstep may find a token for the Hub, wherever it comes from.
has_token() {
  local file=${HF_TOKEN_PATH:-${HF_HOME:-${XDG_CACHE_HOME:-~/.cache}/huggingface}/token}
  file=${file/#\~/$HOME}
  # Lockstep expands variables in these paths and this script does not, so such a path may lead to a token.
  [[ -n ${INPUT_HF_TOKEN:-}${HF_TOKEN:-}${HUGGING_FACE_HUB_TOKEN:-}${HF_PROFILE:-} || -s $file || $file == *\$* ]]
}

# contents_hash FOLDER: changes when a file comes or goes. It is empty if there is no folder.
contents_hash() {
  if [[ -d $1 ]]; then (cd "$1" && find . ! -type d ! -name '*.lock' | sort | git hash-object --stdin); fi
}

if [[ $1 == before ]]; then
  echo "system=$(system)-$(uname -m)"
  echo "package=$(package_hash)"
  if has_token; then echo "has-token=true"; else echo "has-token=false"; fi
else
  echo "runtimes=$(contents_hash "${LOCKSTEP_CACHE:?}")"
  echo "models=$(contents_hash "${HF_HUB_CACHE:?}")"
fi
