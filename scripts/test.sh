#!/usr/bin/env bash
# Installs into .venv and runs the tests. Arguments go to pytest.
set -euo pipefail
. "$(dirname "$0")/setup.sh"
setup test
# Each worker has a core, and a test that needs more threads asks for them.
OMP_NUM_THREADS=1 pytest --quiet --numprocesses auto --dist worksteal -p no:benchmark "$@"
