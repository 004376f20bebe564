#!/usr/bin/env bash
# `install.sh key` names what would be installed, for the cache. `install.sh install` puts it in the cache's folder.
set -euo pipefail
source=$(cd "$(dirname "$0")/.." && pwd)
package=${INPUT_PACKAGE:-$source}

if [[ $1 == key ]]; then
  {
    echo "${INPUT_PACKAGE:-}"
    if [[ -f $package ]]; then cat -- "$package"; fi
    find "$source/Cargo.lock" "$source/crates" -type f | sort | while IFS= read -r file; do cat -- "$file"; done
  } | git hash-object --stdin | sed 's/^/key=/'
elif [[ ! -d ${LOCKSTEP_CACHE:?}/package ]]; then
  "$(command -v python3 || command -v python)" -m pip install --no-deps --target "$LOCKSTEP_CACHE/package" -- "$package"
fi
