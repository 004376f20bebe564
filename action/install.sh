#!/usr/bin/env bash
# Installs INPUT_PACKAGE, or else the Action's own source, into the folder PACKAGE_FOLDER.
set -euo pipefail
source=$(cd "$(dirname "$0")/.." && pwd)

# A job's own settings for pip may not suit a plain folder. A space empties a list, where pip ignores an empty value.
export PIP_USER=false PIP_REQUIRE_VIRTUALENV=false PIP_REQUIRE_HASHES=false PIP_CONSTRAINT=" " PIP_REQUIREMENT=" "
python=$(command -v python3 || command -v python)
"$python" -m pip install --no-deps --upgrade --target "${PACKAGE_FOLDER:?}" -- "${INPUT_PACKAGE:-$source}"
